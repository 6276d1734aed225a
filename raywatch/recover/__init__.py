"""Seats, start-up and restarts: acting on verdicts."""
