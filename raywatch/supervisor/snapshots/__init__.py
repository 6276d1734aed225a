"""The supervisor's end of tracked state."""
