"""What the processes of one node share. It imports no torch."""
