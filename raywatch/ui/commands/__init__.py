"""One module for each `raywatch` command. Each exposes a click command named `command`."""
