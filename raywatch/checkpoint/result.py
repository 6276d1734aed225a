"""How a run finished, as it is kept in storage. Both calls block, and return their warnings by key."""

import pickle
from typing import Any, NamedTuple

from raywatch import files
from raywatch.checkpoint.storage import Storage

_VALUES = ("metrics", "return_value")


class Result(NamedTuple):
    checkpoint: str | None
    metrics: Any = None
    return_value: Any = None


def write_result(storage: Storage, result: Result) -> dict[str, str]:
    parts: dict[str, Any] = {"format": 1, "checkpoint": result.checkpoint}
    problems = {}
    for name in _VALUES:
        try:
            parts[name] = pickle.dumps(getattr(result, name), protocol=4)
        except Exception as error:
            message = f"the run's {name} cannot be pickled ({error}), so a repeated fit() will return None for it"
            problems[f"result:{name}"] = message
    files.write(storage.filesystem, _path(storage), pickle.dumps(parts, protocol=4))
    return problems


def read_result(storage: Storage) -> tuple[Result | None, dict[str, str]]:
    try:
        parts = pickle.loads(files.read(storage.filesystem, _path(storage)))
        result = Result(parts["checkpoint"])
    except FileNotFoundError:
        return None, {}
    except OSError:
        raise
    except Exception as error:
        return None, {"result": f"cannot read {_path(storage)} ({error})"}
    problems = {}
    for name in filter(parts.__contains__, _VALUES):
        try:
            result = result._replace(**{name: pickle.loads(parts[name])})
        except Exception as error:
            problems[f"result:{name}"] = f"cannot unpickle the stored {name} ({error})"
    return result, problems


def _path(storage: Storage) -> str:
    return f"{storage.path.rstrip('/')}/raywatch/result.pkl"
