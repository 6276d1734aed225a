"""Gives Ray Data a position: it runs a plan so that its blocks repeat, and deals their rows to the ranks."""
