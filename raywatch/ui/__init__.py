"""What people see: the command line, the panel and the demo."""
