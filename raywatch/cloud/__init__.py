"""Preemption notices."""
