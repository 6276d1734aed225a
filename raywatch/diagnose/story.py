"""Follows one log from start to end, and keeps the few clues that could still explain how it ends."""

import re
from dataclasses import replace

from raywatch.diagnose.causes import Cause
from raywatch.diagnose.clues import Clue, ClueFinder
from raywatch.diagnose.marks import STEP, Mark
from raywatch.diagnose.matching import Match, match_block, match_line
from raywatch.diagnose.signatures import Strength

_CLUES_OF_A_KIND = 3
# After a rank fails, the others may still finish and print the step that they were in.
_STEPS_THAT_DISPROVE = 2
_STEP = re.compile(STEP, re.IGNORECASE)
_ALWAYS_READ = frozenset({Mark.FINISHED, Mark.RESTARTED, Mark.OTHER_LOG, Mark.EXCEPTION, Mark.FRAME})


class Story:
    def __init__(self) -> None:
        self.open: list[Clue] = []
        """What training has not been seen to get past, in order."""
        self.background: list[Clue] = []
        """What training seemed to get past in this attempt, but which would explain a later symptom."""
        self._before_restart: list[Clue] = []
        """What ended the attempt before, until this one trains."""
        self._other_logs: list[Clue] = []
        self._finder = ClueFinder()
        self._ended = False
        self._finished = False
        self._steps = 0
        self._step: list[str] = []
        self._last_marks: frozenset[Mark] = frozenset()
        self._last_clue: Clue | None = None
        self._in_handled_traceback = False

    def read(self, block: str) -> None:
        """Take the next whole lines. Most blocks of a long log hold nothing that could change the story."""
        match = match_block(block)
        moves_on = match.marks & {Mark.PROGRESS, Mark.RECOVERED, Mark.HANDLED, Mark.DURING, Mark.CAUSED}
        waiting = self.open or self._before_restart or self._finished
        if match.signature or match.marks & _ALWAYS_READ or (waiting and moves_on):
            lines = block.split("\n")
        else:
            self._finder, self._last_clue = ClueFinder(), None
            lines = [block.rstrip().rpartition("\n")[2]]  # It may introduce a traceback in the next block.
        for line in lines:
            if line and not line.isspace():
                self._read_line(line, match_line(line))

    def clues(self) -> list[Clue]:
        """The clues to the failure with which the log ends. None, if it ends well."""
        explained = any(clue.strength >= Strength.SYMPTOM for clue in self.open)
        return self._other_logs + ([] if explained else self._before_restart) + self.open

    def _read_line(self, line: str, match: Match) -> None:
        if self._finder.quotes_source(line, match):
            return
        marks = match.marks
        handled = Mark.HANDLED in marks and Mark.GAVE_UP not in marks
        clue = self._finder.clue(line, match)
        self._reconsider_last_exception(marks, handled and not (clue and clue.raised))
        if Mark.TRACEBACK in marks and not self._last_marks & {Mark.CAUSED, Mark.DURING}:
            self._in_handled_traceback = Mark.HANDLED in self._last_marks and Mark.GAVE_UP not in self._last_marks

        if clue and (clue.raised or Mark.TRACEBACK in marks):
            # An exception's own message often suggests retrying or ignoring, so only its surroundings count.
            announced = handled and Mark.WARNING in marks
            self._keep(_handled(clue) if self._in_handled_traceback or announced else clue)
        elif clue:
            self._keep(_handled(clue) if handled else _warned(clue) if Mark.WARNING in marks else clue)
        if not (clue and clue.raised):
            self._follow(line, marks, eventful=clue is not None)
        self._ended |= Mark.ENDED in marks and Mark.HARMLESS not in marks
        self._last_marks = marks
        self._last_clue = clue if clue and clue.raised else None

    def _reconsider_last_exception(self, marks: frozenset[Mark], handled: bool) -> None:
        """The line after an exception may show that it was caught."""
        caught = Mark.DURING in marks and Mark.CONTROL_FLOW in self._last_marks
        if self._last_clue and self._last_clue in self.open and (handled or caught):
            self.open.remove(self._last_clue)
            if handled:
                self._keep(_handled(self._last_clue))

    def _follow(self, line: str, marks: frozenset[Mark], eventful: bool) -> None:
        if Mark.OTHER_LOG in marks:
            self._other_logs = _few(self.clues())
            self.open, self._before_restart, self._ended, self._finished = [], [], False, False
        elif Mark.RESTARTED in marks:
            self._before_restart = [clue for clue in self.open if not clue.passing] or self._before_restart
            self.open, self.background, self._ended, self._finished = [], [], False, False
        elif eventful:
            return
        elif Mark.FINISHED in marks:
            self._get_past()
            self._before_restart, self._ended, self._finished = [], False, True
        elif Mark.PROGRESS in marks:
            self._advance(_STEP.findall(line[:1000]))
        elif Mark.RECOVERED in marks:
            self.open = [clue for clue in self.open if not (clue.passing and clue.strength <= Strength.VAGUE)]

    def _advance(self, step: list[str]) -> None:
        if step and step == self._step:
            return
        self._step, self._finished = step, False
        self._steps += 1
        self.open = [clue for clue in self.open if not clue.passing]
        if self._steps < _STEPS_THAT_DISPROVE or not self.open:
            if not self.open and not self._ended:
                self._before_restart = []
        elif self._ended:
            self._before_restart, self.open = self.open, []
        else:
            self._get_past()
            self._before_restart = []

    def _get_past(self) -> None:
        lasting = [
            clue for clue in self.open if not clue.passing and (clue.raised or clue.strength is Strength.DECISIVE)
        ]
        self.background, self.open = _few(lasting + self.background), []

    def _keep(self, clue: Clue) -> None:
        if self._finished and (clue.passing or clue.strength is Strength.VAGUE):
            return  # Processes that shut down in no set order complain about each other.
        if clue.passing and clue.strength is Strength.FAILED:
            return
        if not clue.passing:
            self._steps = 0
        _add(self.open, clue)


def _handled(clue: Clue) -> Clue:
    if clue.strength is Strength.DECISIVE or clue.cause is Cause.NODE_LOST:
        return clue
    return replace(clue, strength=min(clue.strength, Strength.VAGUE), passing=True)


def _warned(clue: Clue) -> Clue:
    if clue.strength is Strength.DECISIVE or clue.cause is Cause.NODE_LOST:
        return clue
    return replace(clue, strength=min(clue.strength, Strength.WARNED), passing=True)


def _add(clues: list[Clue], clue: Clue) -> None:
    """Keep only the first few of each kind, so that memory does not grow with the log."""
    kind = (clue.cause, clue.strength, clue.passing)
    alike = [other for other in clues if (other.cause, other.strength, other.passing) == kind]
    if len(alike) < _CLUES_OF_A_KIND and clue not in alike:
        clues.append(clue)


def _few(clues: list[Clue]) -> list[Clue]:
    kept: list[Clue] = []
    for clue in clues:
        _add(kept, clue)
    return kept
