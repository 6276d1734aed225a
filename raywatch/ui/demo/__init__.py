"""`raywatch demo`: a small real run, broken on purpose."""
