"""How tracked objects are captured and restored."""
