"""Pure decisions: no Ray, no torch, no clock."""
