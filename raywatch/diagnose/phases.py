"""What a rank can be doing."""

from enum import IntEnum


class Phase(IntEnum):
    STARTING = 0
    RENDEZVOUS = 1
    SETUP = 2
    """In the training function, before its first batch."""
    STEP = 3
    BETWEEN_EPOCHS = 4
    """Outside the loop over batches: evaluation, or the code after the last epoch."""
    REPORT = 5
    """Waiting in `ray.train.report` for the other ranks."""
    SAVING = 6
    """Waiting for storage or the controller, on raywatch's or Ray Train's behalf."""
    DONE = 7
    FAILED = 8
