"""Describes all that a program can rely on: API, commands, routes, JSON fields and metrics.

`pinned.json` is this module's output for the last release. To pin a new one, run it on that release's source:

    python -m tests.release.surface > tests/release/pinned.json
"""

import dataclasses
import importlib
import inspect
import json
import os
import re
import tempfile
import urllib.request
from pathlib import Path
from unittest import mock

import click
from click.testing import CliRunner

import raywatch
from raywatch.journal.metrics import Metrics, samples
from raywatch.journal.reader import find_run
from raywatch.ui.cli import main
from raywatch.ui.dashboard.server import make_app
from tests.journal.simulated import eventful_run
from tests.ui.serving import dashboard

HELPERS = ("raywatch.lightning.fit", "raywatch.huggingface.train")


def api():
    """Flat, as all of these are, so that a later release must only keep each entry."""
    found = {f"Cause.{cause.name}": cause.value for cause in raywatch.Cause}
    for name in raywatch.__all__:
        thing = getattr(raywatch, name)
        found[name] = "class" if inspect.isclass(thing) else "function"
        if thing not in (raywatch.Cause, raywatch.TrackedState):  # Programs make neither.
            found |= parameters(name, thing)
        for member, value in vars(thing).items() if inspect.isclass(thing) else ():
            if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
                found[f"{name}.{member}"] = type(value).__name__
                found |= parameters(f"{name}.{member}", value) if inspect.isfunction(value) else {}
        if dataclasses.is_dataclass(thing):
            found |= {f"{name}.{field.name}": "field" for field in dataclasses.fields(thing)}
    return found


def helpers():
    found = {}
    for name in HELPERS:
        module, _, function = name.rpartition(".")
        found |= parameters(name, getattr(importlib.import_module(module), function))
    return found


def parameters(name, function):
    every = inspect.signature(function).parameters.values()
    variadic = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    found = {
        f"{name} requires": [each.name for each in every if each.default is each.empty and each.kind not in variadic]
    }
    for place, each in enumerate(every):
        if each.kind in variadic:
            found[f"{name}({variadic[each.kind]})"] = "accepted"
            continue
        if each.kind is not each.KEYWORD_ONLY:
            found[f"{name}[{place}]"] = each.name
        if each.kind is not each.POSITIONAL_ONLY:
            found[f"{name}({each.name}=)"] = "accepted"
        if each.default is not each.empty:
            found[f"{name}({each.name}=) default"] = repr(each.default)
    return found


def commands():
    found, context = {}, click.Context(main)
    for name, command in {"": main, **{n: main.get_command(context, n) for n in main.list_commands(context)}}.items():
        prefix = f"raywatch {name}".strip()
        found[f"{prefix} requires"] = []
        places = (str(place) for place in range(len(command.params)))
        for each in command.params:
            info = each.to_info_dict()
            kind = "flag" if info.get("is_flag") else "value" if each.nargs == 1 else "values"
            default = info["default"] if isinstance(info["default"], int | float | str) else None
            for word in [next(places)] if isinstance(each, click.Argument) else each.opts:
                found[f"{prefix} requires"] += [word] * each.required
                found[f"{prefix} {word}"] = kind + (f", by default {default}" if default else "")
                found |= {f"{prefix} {word} {choice}": "choice" for choice in info["type"].get("choices", ())}
    return found


def routes():
    every = (route for route in make_app().router.routes() if route.method == "GET")
    # The page's own files are nobody else's business.
    paths = (re.sub(r"\{\w+\}", "{}", route.resource.canonical) for route in every)
    return {path: "GET" for path in paths if "." not in path}


def outputs(folder):
    """The JSON and the metrics of a run in which everything has happened."""
    path = Path(folder, "run")
    run = eventful_run(path, workers=2)
    run.journal.emit("note", message="resuming")
    incident = run.fault()
    run.start_attempt()
    run.observe()
    run.end()
    (log := Path(folder, "log")).write_text("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n")

    def printed(*arguments):
        return json.loads(CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False).stdout)

    documents = {"status RUN": printed("status", path), "status": printed("status"), "explain": printed("explain", log)}
    documents["Incident.to_dict"] = incident.to_dict()
    with dashboard(path) as address:
        known = find_run(str(path)).id
        for route in ("runs", "runs/{}", "runs/{}/incidents/1"):
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{address}/raywatch/api/{route.format(known)}"
            ) as reply:
                documents[f"api/{route}"] = json.load(reply)
    for segment in sorted(path.glob("raywatch/journal/*.jsonl")):
        for event in map(json.loads, segment.read_text().splitlines()):
            documents.setdefault(f"journal {event.get('kind', 'header')}", []).append(event)
    found = {}
    for name, document in documents.items():
        for field, kind in fields(f"{name}: ", document):
            found[field] = kind or found.get(field)
    with mock.patch("ray.util.metrics.Gauge") as gauge:
        Metrics("run").publish(documents["status RUN"])
    found |= {f"metric {call.args[0]}": " ".join(sorted(call.kwargs["tag_keys"])) for call in gauge.call_args_list}
    for name, tags, _ in samples(documents["status RUN"]):
        found |= {f"metric raywatch_{name} {tag}={value}": "series" for tag, value in tags.items()}
    return found


def fields(path, value):
    """Each field's JSON type. One that is null here is pinned only as being there."""
    yield path, "number" if type(value) in (int, float) else None if value is None else type(value).__name__
    if isinstance(value, dict):
        for key, part in value.items():
            yield from fields(f"{path}.{key}", part)
    elif isinstance(value, list):
        for part in value:
            yield from fields(f"{path}[]", part)


def broken(pinned, now):
    """What is gone or has changed. There may be more than before, and less may be required."""

    def kept(name):
        return set(now[name]) <= set(pinned[name]) if name.endswith(" requires") else pinned[name] in (None, now[name])

    lost = (name for name in pinned if name not in now or not kept(name))
    return {name: f"was {pinned[name]!r}, is {now.get(name, 'gone')!r}" for name in lost}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RAYWATCH_HOME"] = scratch
        parts = {part.__name__: part() for part in (api, helpers, commands, routes)}
        print(json.dumps({**parts, "outputs": outputs(scratch)}, indent=0))
