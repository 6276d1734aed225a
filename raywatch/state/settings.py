"""`train_loop_config` as text, to tell a user who resumes a run what they have changed."""

import hashlib
import re
import reprlib
from collections.abc import Mapping
from typing import Any

_SECRET = re.compile(r"(^|[._-])(token|secret|password|key|apikey|credentials?)($|[._-])", re.IGNORECASE)
_MOST = 1000


def describe(config: Any, prefix: str = "") -> dict[str, str]:
    if not isinstance(config, Mapping):
        return {}
    described = {}
    for key, value in list(config.items())[:_MOST]:
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value and name.count(".") < 4:
            described.update(describe(value, f"{name}."))
        elif isinstance(value, str) and _SECRET.search(name):
            described[name] = f"<hidden {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:4]}>"
        else:
            short = reprlib.Repr()
            short.maxstring = short.maxother = 200
            short.maxlist = short.maxtuple = 20
            described[name] = re.sub(r" at 0x[0-9a-f]+", "", short.repr(value))
    return described


def changes(before: dict[str, str], after: dict[str, str]) -> str | None:
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    if not names:
        return None
    listed = "; ".join(f"{name}: {before.get(name, 'unset')} -> {after.get(name, 'unset')}" for name in names[:20])
    message = f"train_loop_config differs from the checkpoint's ({listed}{'; and more' if len(names) > 20 else ''})"
    if any(re.search(r"(^|[._])(lr|learning_rate|weight_decay|momentum)($|[._])", name) for name in names):
        message += ". A restored optimizer keeps its old settings, lr among them"
    return message
