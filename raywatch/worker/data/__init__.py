"""The data's order and position, and the random numbers."""
