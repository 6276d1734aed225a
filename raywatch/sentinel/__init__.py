"""One process on each node, which watches its workers, GPUs and logs. It imports no torch."""
