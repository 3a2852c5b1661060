"""The linearizable store: one interface, a client for etcd, and an embedded server with the same API."""
