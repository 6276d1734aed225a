"""pdb in a running rank."""
