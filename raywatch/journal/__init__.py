"""The journal, goodput and metrics."""
