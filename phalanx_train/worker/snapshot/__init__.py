"""Taking a snapshot: copying a rank's state into its agent's buffer. Begin with `snapshotter`."""
