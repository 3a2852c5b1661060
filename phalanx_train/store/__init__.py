"""The linearizable store: one interface, an etcd client, and an embedded server that speaks to it."""
