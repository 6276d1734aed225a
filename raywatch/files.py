"""Small reads and writes on the run's storage, which may fail for a moment."""

import errno
import posixpath
import uuid
from collections.abc import Callable
from typing import TypeVar

from pyarrow.fs import FileSelector, FileSystem, FileType
from tenacity import Retrying, retry_if_exception, stop_after_attempt, stop_after_delay, wait_exponential

T = TypeVar("T")

_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST}


def patiently(action: Callable[[], T]) -> T:
    """Rides out a passing error, such as a bucket's 503."""
    return Retrying(
        retry=retry_if_exception(_may_pass),
        stop=stop_after_attempt(7) | stop_after_delay(60),
        wait=wait_exponential(multiplier=0.1),
        reraise=True,
    )(action)


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, OSError) and not isinstance(error, FileNotFoundError) and error.errno not in _LASTING


def is_bucket(filesystem: FileSystem) -> bool:
    return getattr(filesystem, "base_fs", filesystem).type_name in ("s3", "gcs")


def make_folder(filesystem: FileSystem, path: str) -> None:
    if not is_bucket(filesystem):  # a bucket has no folders, and asking for one needs rights to the bucket itself
        filesystem.create_dir(path)


def read(filesystem: FileSystem, path: str) -> bytes:
    def attempt() -> bytes:
        with filesystem.open_input_file(path) as file:
            return file.read()

    return patiently(attempt)


def write(filesystem: FileSystem, path: str, content: bytes) -> None:
    """Readers see all of the content or none."""

    def attempt() -> None:
        make_folder(filesystem, posixpath.dirname(path))
        draft = path if is_bucket(filesystem) else f"{path}.{uuid.uuid4().hex[:8]}.part"
        with filesystem.open_output_stream(draft, compression=None) as stream:
            stream.write(content)
        if draft != path:
            filesystem.move(draft, path)

    patiently(attempt)


def sizes(filesystem: FileSystem, folder: str) -> dict[str, int]:
    """Every file below the folder, by its relative path."""
    found = patiently(lambda: filesystem.get_file_info(FileSelector(folder, allow_not_found=True, recursive=True)))
    return {posixpath.relpath(info.path, folder): info.size for info in found if info.type == FileType.File}
