"""The output of `kubectl logs` with `--timestamps` or `--prefix`, and the node's own files that it comes from."""

import itertools
import re
import sys
from collections.abc import Iterator

from raywatch.ui.logfiles.order import Exported, parse_time
from raywatch.ui.logfiles.records import unwrap

_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:\d\d)"
_TIMES = re.compile(rf"(?<![^\r\n]){_TIME}(?: (?:std(?:out|err) F )?|(?![^\r\n]))")
_PREFIX = re.compile(rf"\[pod/([^\]\s]+)\] ?(?:({_TIME})(?: |$))?")
_FIRST_LINES = 20


def has_times(head: str) -> bool:
    return _starts_most_lines(_TIMES, head)


def has_prefixes(head: str) -> bool:
    return _starts_most_lines(_PREFIX, head)


def strip_times(block: str) -> str:
    return _TIMES.sub("", block)


def read_prefixed(text: str) -> Iterator[Exported]:
    """A line with no prefix, such as kubectl's own complaint, stays with the line above it."""
    source, time_ns = "", None
    for found in re.finditer(r"[^\r\n]+", text):
        line = found[0]
        if prefix := _PREFIX.match(line):
            source, line = sys.intern(prefix[1]), line[prefix.end() :]
            time_ns = parse_time(prefix[2]) if prefix[2] else time_ns
        yield Exported(time_ns, source, unwrap(line))


def _starts_most_lines(pattern: re.Pattern[str], head: str) -> bool:
    lines = list(itertools.islice(filter(str.strip, head.split("\n")), _FIRST_LINES))
    return 2 * sum(bool(pattern.match(line)) for line in lines) >= max(len(lines), 1)
