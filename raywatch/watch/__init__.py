"""Evidence from a node. Importing anything here imports no torch."""
