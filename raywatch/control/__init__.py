"""The Ray Train subclasses. They translate between Ray Train and `raywatch.recover`."""
