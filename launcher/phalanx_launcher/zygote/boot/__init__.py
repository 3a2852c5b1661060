"""What a worker that starts cold finds first on its path, where the job is watched for hangs."""
