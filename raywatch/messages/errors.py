"""Errors in words, so that the supervisor never has to open an exception."""

import traceback
from dataclasses import dataclass

from raywatch.diagnose.causes import Cause
from raywatch.journal.events import clip
from raywatch.messages.link import KnownFault

TEXT_LIMIT, HEADLINE_LIMIT = 30_000, 300
_LINE_LIMIT = 2_000


@dataclass(frozen=True)
class Raised:
    """An exception in words, clipped."""

    text: str
    headline: str
    cause: Cause | None = None
    """Given where it is known; otherwise the text is read for it."""
    lasting: bool = False
    """No retry can cure it, whatever its cause."""


@dataclass(frozen=True)
class Died:
    """Ray's account of a process's death."""

    text: str


def describe(error: BaseException, cause: Cause | None = None) -> Raised:
    report = traceback.TracebackException.from_exception(error)
    outer = 0
    while outer < len(report.stack) - 1 and _is_plumbing(report.stack[outer].filename):
        outer += 1
    del report.stack[:outer]
    text = "".join(clip(part, _LINE_LIMIT * 4) for part in report.format())
    words = "".join(clip(part, _LINE_LIMIT) for part in report.format_exception_only())
    headline = next((line for line in words.splitlines() if not line.startswith(" ")), words)
    if isinstance(error, KnownFault):
        return Raised(clip(text, TEXT_LIMIT), clip(error.message, TEXT_LIMIT), error.cause, error.lasting)
    return Raised(clip(text, TEXT_LIMIT), clip(headline, HEADLINE_LIMIT), cause)


def _is_plumbing(file: str) -> bool:
    return any(part in file for part in ("/ray/train/", "/raywatch/ray_train/", "/raywatch/worker/debugger/"))
