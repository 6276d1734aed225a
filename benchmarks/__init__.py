"""Benchmarks on the test cluster. docs/benchmarks.md gives the method."""
