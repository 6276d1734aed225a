"""Reads checkpoints outside a run: with no Ray, no process group, and without running any code that they name."""
