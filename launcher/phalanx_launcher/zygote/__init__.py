"""The zygote: a fork server that does the slow imports once, and then forks each epoch's workers.

A worker forked from it starts warm, and one in a new interpreter starts cold. The agent uses `starter` and `client`;
`server` is the zygote's process, and `worker` runs in each fork. Whatever `server` imports at the top is in every warm
worker before its script begins, so keep those imports few.
"""
