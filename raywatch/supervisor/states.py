"""The states of a run, the ways between them, and how long each may last."""

from enum import Enum

from raywatch.config import WatchConfig

_ENDING_S = 900.0


class State(Enum):
    WAITING = "waiting"
    """For enough empty seats, and for Ray Train to ask for an attempt."""
    STARTING = "starting"
    """The workers warm up and join."""
    TRAINING = "training"
    RESCUING = "rescuing"
    """The attempt is over, and its workers give up their state and their last reports."""
    CLEARING = "clearing"
    """The workers are killed. If the run ends, its state is saved and its seats are given back."""
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"


ENDS = (State.FINISHED, State.STOPPED, State.FAILED)

TRANSITIONS: dict[State, tuple[State, ...]] = {
    State.WAITING: (State.STARTING, State.CLEARING),
    State.STARTING: (State.TRAINING, State.CLEARING),
    State.TRAINING: (State.RESCUING,),
    State.RESCUING: (State.CLEARING,),
    State.CLEARING: (State.WAITING, *ENDS),
    **dict.fromkeys(ENDS, ()),
}


def deadline_s(state: State, config: WatchConfig, saving_s: float) -> float | None:
    """How long a state may last. `saving_s` is the measured time of a rescue and a checkpoint.

    Each wait within RESCUING and CLEARING has a shorter deadline of its own, so theirs are a last resort.
    """
    ending_s = _ENDING_S + 5 * saving_s
    return {State.STARTING: config.startup_timeout_s, State.RESCUING: ending_s, State.CLEARING: ending_s}.get(state)
