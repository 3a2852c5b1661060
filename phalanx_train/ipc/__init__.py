"""How a worker and its agent communicate: a Unix socket, and a page of shared memory."""
