"""The worker's end of tracked state: what `raywatch.ray_train` calls in a worker process."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from raywatch.messages.link import Link
from raywatch.messages.snapshots import Compared, Give, GiveLast, GiveOwn, Halt, Received, Save
from raywatch.worker.vault import Vault


class AlreadyFinished(BaseException):
    """Leaves the training function of a run that has nothing more to do. No `except Exception` stops it."""


@dataclass
class Attachment:
    link: Link
    vault: Vault | None = None
    on_finish: Callable[[], None] | None = None
    halt: Halt | None = None
    """A halt that came before the function called `track`."""

    def answer(self, request: Any) -> Any:
        if isinstance(request, Halt):
            self.halt = request
        vault = self.vault
        if vault is None:
            return None
        match request:
            case Halt():
                return vault.halt(request)
            case GiveOwn(key):
                return vault.own.answer(key)
            case GiveLast():
                return vault.give_last()
            case Compared():
                vault.checks.hear(request)
            case Give():
                return vault.give(request)
            case Save():
                vault.save(request)
            case Received(name):
                vault.saver.received(name)
        return None


_attachment: Attachment | None = None


def attach(link: Link) -> None:
    """Call before the training function starts."""
    global _attachment
    _attachment = Attachment(link)


def current_attachment() -> Attachment | None:
    return _attachment


def answer(request: Any) -> Any:
    """Runs on the actor thread, whatever the training thread is doing or has died of."""
    return _attachment.answer(request) if _attachment is not None else None


def reported(metrics: Mapping[str, Any], scored: bool) -> None:
    """Call on the training thread before each report, and with `scored` after it. A good score is then saved."""
    if _attachment is not None and _attachment.vault is not None:
        _attachment.vault.reported(metrics, scored)


def finish() -> None:
    """Call on the training thread after the function has returned. Writes the last checkpoint, if it is tracked."""
    if _attachment is not None and _attachment.on_finish is not None:
        _attachment.on_finish()
