"""The controller's process: the lifecycle, seats, nodes, incidents and snapshot rounds."""
