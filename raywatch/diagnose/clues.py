"""Turns lines into clues, minding the tracebacks that they stand in."""

import re
from dataclasses import dataclass

from raywatch.diagnose.causes import Cause
from raywatch.diagnose.marks import Mark
from raywatch.diagnose.matching import Match, excerpt
from raywatch.diagnose.signatures import RAISED_IN, Strength

_EXCEPTION_NAME = re.compile(r"(?:[\w<>]{1,80}\.){0,12}[A-Z]+[a-z]\w{0,80}(?:: |$)")
# faulthandler leaves out a comma, and no exception follows its frames.
_DUMPED_FRAME = re.compile(r", line \d+ in ")


@dataclass(frozen=True)
class Clue:
    cause: Cause
    strength: Strength
    lines: tuple[str, ...]
    raised: bool = False
    """It is an exception, and no mere message."""
    traced: bool = False
    """It is the exception under a traceback's frames."""
    passing: bool = False
    """It is a warning or a handled error, which one more step of training disproves."""


class ClueFinder:
    """Takes a log's lines in order."""

    def __init__(self) -> None:
        self.frame: str | None = None
        """The innermost frame so far, while a traceback's frames are being read."""
        self._column = 0
        """Where `File` stands in that frame's line, after whatever prefix the launcher adds."""
        self._fault_raised = False
        """The last exception named a fault."""
        self._follows_fault = False
        """The next exception was raised because of that one, and so adds nothing."""

    def quotes_source(self, line: str, match: Match) -> bool:
        """Whether this line is a traceback's frame, or the source code shown under one."""
        if Mark.FRAME in match.marks and Mark.EXCEPTION not in match.marks:
            self.frame, self._column = line, line.find('File "')
            return True
        return self.frame is not None and line[self._column : self._column + 2] == "  "

    def clue(self, line: str, match: Match) -> Clue | None:
        """What a line shows that does not quote source."""
        frame, self.frame = self.frame, None
        marks, signature = match.marks, match.signature
        if Mark.CAUSED in marks or Mark.DURING in marks:
            self._follows_fault = self._fault_raised
            return None
        exception = line[max(self._column - 2, 0) :] if frame and not _DUMPED_FRAME.search(frame) else ""
        traced = bool(_EXCEPTION_NAME.match(exception))
        raised = traced or Mark.EXCEPTION in marks
        if (Mark.HARMLESS in marks and not traced) or not (signature or raised):
            return None

        strength = signature.strength if signature else Strength.FAILED
        shown = (excerpt(line, signature.pattern if signature else Mark.EXCEPTION.value),)
        where = (excerpt(frame),) if frame and traced else ()
        if strength < Strength.LIKELY and (cause := _cause_by_place(frame or "", exception)):
            clue = Clue(cause, Strength.LIKELY, where + shown, raised, traced)
        elif signature and (strength > Strength.FAILED or not raised):
            clue = Clue(signature.cause, strength, shown, raised, traced)
        elif self._follows_fault or Mark.WRAPPER in marks or line.rstrip().endswith(":"):
            clue = Clue(Cause.UNKNOWN, Strength.FAILED, shown, raised, traced)
        else:
            clue = Clue(Cause.USER_ERROR, Strength.LIKELY, where + shown, raised, traced)

        if raised:
            names_fault = clue.cause is not Cause.USER_ERROR and clue.strength > Strength.FAILED
            self._fault_raised = self._follows_fault or (names_fault and Mark.CONTROL_FLOW not in marks)
            self._follows_fault = False
        return clue


def _cause_by_place(frame: str, exception: str) -> Cause | None:
    return next((cause for file, names, cause in RAISED_IN if file in frame and exception.startswith(names)), None)
