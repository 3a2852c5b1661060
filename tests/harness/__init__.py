"""Real agents, workers and etcd members on loopback, for the tests and the benchmarks."""
