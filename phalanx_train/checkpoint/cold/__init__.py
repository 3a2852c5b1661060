"""The cold tier: sealed checkpoints in a folder or a bucket, readable without the store."""
