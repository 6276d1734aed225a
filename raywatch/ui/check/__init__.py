"""`raywatch check`: a minute's trial of a real cluster."""
