"""The training process: its loops, its tracked objects and its debugger."""
