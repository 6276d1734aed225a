"""Reads log files as people really have them, a block at a time."""

import bz2
import codecs
import gzip
import io
import json
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

logger = logging.getLogger(__name__)

_READ_BYTES = 65_536
_LONGEST_LINE = 1 << 20
# A longer line is cut into pieces that overlap, so that no message is cut in both.
_OVERLAP = 1_024
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\x00": lzma.open}
_UNREADABLE = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd"}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TRACEBACK = "Traceback (most recent call last):"
_JSON_MEMBER = re.compile(r'"([^"]*)": *"')
_MESSAGE_KEYS = ("message", "msg", "log", "textPayload", "MESSAGE", "text", "event")
_LEVEL_KEYS = ("level", "levelname", "severity")


class UnreadableLogError(Exception):
    """The file is in a format that cannot be read as a log."""


def read_log(file: IO[bytes], name: str) -> Iterator[str]:
    """The text of a log in blocks of whole lines, decompressed, decoded, and with JSON records unwrapped."""
    empty = True
    for block in _whole_lines(_decode(_decompress(file, name))):
        empty = empty and not block.strip()
        wrapped = '":' in block or _TRACEBACK in block
        yield "\n".join(map(_unwrap, block.replace("\r", "\n").split("\n"))) if wrapped else block
    if empty:
        logger.warning("%s is empty, so it shows nothing about the run.", name)


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._rest.read(size)


def _decompress(file: IO[bytes], name: str) -> Iterator[bytes]:
    head = file.read(_READ_BYTES)
    for magic, kind in _UNREADABLE.items():
        if head.startswith(magic):
            raise UnreadableLogError(f"{name} is {kind}. Unpack it, and give the log files or pipe them in.")
    stream = _Rejoined(head, file)
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)
    # Unlike `read`, `read1` hands over what it has before it meets the damage in a truncated file.
    read = opener(stream).read1 if opener else stream.read
    started = False
    try:
        while data := read(_READ_BYTES):
            started = True
            yield data
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if not started:
            raise UnreadableLogError(f"{name} is damaged ({error}). Copy it again.") from error
        logger.warning("%s is damaged (%s). Only the part before the damage was read.", name, error)


def _decode(chunks: Iterator[bytes]) -> Iterator[str]:
    decoder = None
    for chunk in chunks:
        decoder = decoder or codecs.getincrementaldecoder(_encoding(chunk))(errors="replace")
        # A crash leaves runs of NUL in a file, and files that were joined keep their byte order marks.
        yield decoder.decode(chunk).replace("\0", "").replace("\ufeff", "")


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _whole_lines(texts: Iterator[str]) -> Iterator[str]:
    rest = ""
    for text in texts:
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if end:
            yield rest + text[:end]
            rest = text[end:]
        else:
            rest += text
        if len(rest) > _LONGEST_LINE:
            yield rest
            rest = rest[-_OVERLAP:]
    yield rest


def _unwrap(line: str) -> str:
    """A JSON record as the text that it holds. Any other line as it is."""
    body = line.strip().removesuffix(",")
    if body in ("{", "}"):
        return ""
    if member := _JSON_MEMBER.match(body):  # One line of an indented record.
        if member[1] not in _MESSAGE_KEYS and "\\n" not in body:
            return line
        body = "{" + body + "}"
    elif not body.startswith(("{", "[{")):
        return _unescape(line)
    try:
        return _text(json.loads(body, strict=False))
    except (ValueError, RecursionError):
        return _unescape(line)


def _unescape(line: str) -> str:
    """A traceback that `repr` or syslog has put on one line, on its own lines again."""
    for newline in ("\\n", "#012"):
        if _TRACEBACK + newline in line:
            return line.replace(newline, "\n").replace('\\"', '"')
    return line


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    if not isinstance(value, dict):
        return _unwrap(value) if isinstance(value, str) else str(value)
    level = next((str(value.pop(key)).upper() for key in _LEVEL_KEYS if key in value), "")
    message = next((_text(value.pop(key)).rstrip() for key in _MESSAGE_KEYS if key in value), "")
    fields, below = [], []
    for key, field in value.items():
        if isinstance(field, (dict, list)) or (isinstance(field, str) and ("\n" in field or "Error" in field)):
            below.append(_text(field))
        else:
            fields.append(f"{key}={field}")
    # The level goes last, since a traceback is read by its indentation.
    first = [message] if message else []
    if not message or "step" in value or "epoch" in value:
        first += fields
    if level.startswith("WARN") and "\n" not in message:
        first.append("[WARNING]")
    return "\n".join([" ".join(first), *below])
