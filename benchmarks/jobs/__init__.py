"""What runs on the nodes: one job, written once for each contender."""
