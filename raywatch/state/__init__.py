"""Tracked state: position, rescue and checkpoints."""
