"""Turns lines into clues, minding the tracebacks that they stand in."""

import re
from dataclasses import dataclass

from raywatch.diagnose.causes import Cause
from raywatch.diagnose.marks import Mark
from raywatch.diagnose.matching import Match, excerpt
from raywatch.diagnose.signatures import Strength

_EXCEPTION_NAME = re.compile(r"(?:[\w<>]{1,80}\.){0,12}[A-Z]\w{0,80}(?:: |$)")


@dataclass(frozen=True)
class Clue:
    cause: Cause
    strength: Strength
    lines: tuple[str, ...]
    raised: bool = False
    """It is an exception, and no mere message."""
    passing: bool = False
    """It is a warning or a handled error, which one more step of training disproves."""


class ClueFinder:
    """Takes a log's lines in order."""

    def __init__(self) -> None:
        self._frame: str | None = None
        """The innermost frame so far, while a traceback's frames are being read."""
        self._column = 0
        """Where `File` stands in that frame's line, after whatever prefix the launcher adds."""
        self._previous: Clue | None = None
        self._follows_fault = False
        """The next exception was raised because of one that names a fault, and so adds nothing."""

    def quotes_source(self, line: str, match: Match) -> bool:
        """Whether this line is a traceback's frame, or the source code shown under one."""
        if Mark.FRAME in match.marks and Mark.EXCEPTION not in match.marks:
            self._frame, self._column = line, line.find('File "')
            return True
        return self._frame is not None and line[self._column : self._column + 2] == "  "

    def clue(self, line: str, match: Match) -> Clue | None:
        """What a line shows that does not quote source."""
        frame, self._frame = self._frame, None
        marks, signature = match.marks, match.signature
        if marks & {Mark.CAUSED, Mark.DURING}:
            self._follows_fault = self._previous is not None and self._previous.cause is not Cause.USER_ERROR
            return None
        ends_traceback = frame is not None and bool(_EXCEPTION_NAME.match(line, max(self._column - 2, 0)))
        raised = ends_traceback or Mark.EXCEPTION in marks
        if Mark.HARMLESS in marks and not ends_traceback:
            return None

        if signature and (signature.strength > Strength.FAILED or not raised or Mark.WRAPPER in marks):
            clue = Clue(signature.cause, signature.strength, (excerpt(line, signature.pattern),), raised)
        elif not raised:
            return None
        elif self._follows_fault or Mark.WRAPPER in marks or line.rstrip().endswith(":"):
            clue = Clue(Cause.UNKNOWN, Strength.FAILED, (excerpt(line),), raised)
        else:
            where = (excerpt(frame),) if frame else ()
            clue = Clue(Cause.USER_ERROR, Strength.LIKELY, (*where, excerpt(line, Mark.EXCEPTION.value)), raised)

        if raised:
            self._follows_fault = False
            self._previous = None
        if clue.strength > Strength.FAILED and Mark.CONTROL_FLOW not in marks:
            self._previous = clue
        return clue
