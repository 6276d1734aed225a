"""The shard store: one process on each node, which holds snapshots, fetches them and writes them. It has no torch."""
