"""What a snapshot consists of, the plan to restore one, and the stored formats."""
