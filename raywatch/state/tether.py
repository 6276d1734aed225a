"""A tracked state's tie to the run around it. Outside a run, every call does nothing."""

from collections.abc import Callable

import torch.distributed

from raywatch.diagnose.phases import Phase
from raywatch.state.data import Pass
from raywatch.state.group import Group
from raywatch.state.messages import Hello, Say
from raywatch.state.snapshot import LoaderState, Own, Position, Snapshot
from raywatch.state.store import Store
from raywatch.state.vault import Vault
from raywatch.state.worker import Attachment


class Tether:
    def __init__(self, attachment: Attachment | None, group: Group, seeds: dict[str, int]) -> None:
        """Restores the group, and replaces `seeds` by this rank's stored ones."""
        self._attachment, self._group, self._seeds = attachment, group, seeds
        self._link = link = attachment.link if attachment else None
        self._vault: Vault | None = None
        self._snapshot: Snapshot | None = None
        self._own = Own(None, {}, None)
        self._said: set[str] = set()
        self._hello: Hello | None = None
        self.has_stored_seeds = False
        """The seeds are from a later point of the run than the seeding that the function is about to do again."""
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.world_size = link.world_size if link else torch.distributed.get_world_size() if distributed else 1
        self.start = Position(world_size=self.world_size)
        if attachment is None or link is None:
            return
        if attachment.vault is not None:
            raise ValueError("raywatch.track was called twice. Pass everything to one call: track(a=a, b=b)")
        self._snapshot = link.resume.snapshot
        if link.resume.checkpoint is not None:
            before = link.progress.enter(Phase.SAVING)
            store = Store(link.storage)
            self._snapshot = store.load(store.manifest(link.resume.checkpoint))
            link.progress.enter(before)
        if self._snapshot is not None:
            group.require_alike(self._snapshot)
            self._own = self._snapshot.ranks.get(link.rank, self._own)
            group.restore(self._snapshot, self._own.state)
            first = self._snapshot.ranks.get(0, self._own).seeds
            seeds.update({name: value for name, value in first.items() if name.startswith("all ranks")})
            seeds.update(self._own.seeds)
            self.has_stored_seeds = bool(self._own.seeds)
            self.start = self._snapshot.position
        self._vault = Vault(link, group, seeds, self.start.step)

    @property
    def resuming(self) -> bool:
        return self._snapshot is not None

    def begin(self, on_finish: Callable[[], None]) -> None:
        if self._attachment is not None and self._link is not None:
            self._attachment.vault, self._attachment.on_finish = self._vault, on_finish
            if self._attachment.halt is not None:
                self._attachment.answer(self._attachment.halt)
            self._link.progress.track(self.start.step, self.start.epoch)
            self._link.send(Hello(dict(self._seeds)))

    def restore_again(self) -> None:
        if self._snapshot is not None:
            self._group.restore(self._snapshot, self._own.state)
            self.forget_snapshot()
        else:
            self._group.refresh()

    def forget_snapshot(self) -> None:
        self._snapshot = None

    def loader_state(self) -> LoaderState | None:
        state, self._own = self._own.loader, self._own._replace(loader=None)
        return state

    def opened(self, data: Pass) -> None:
        hello = Hello(dict(self._seeds), data.global_batch_size)
        if self._link is not None and hello != self._hello:
            self._hello = hello
            self._link.send(hello)
        if data.note:
            self.say(data.note)

    def say(self, message: str, key: str | None = None) -> None:
        if self._link is not None and self._link.rank == 0 and message not in self._said:
            self._said.add(message)
            self._link.send(Say(message, key))

    def advance(self, step: int, epoch: int) -> None:
        if self._link is not None:
            self._link.progress.advance(step, epoch)

    def enter(self, phase: Phase) -> None:
        if self._link is not None:
            self._link.progress.enter(phase)

    @property
    def vault(self) -> "Vault | NoVault":
        return self._vault or NoVault()


class NoVault:
    """Takes every call that the training thread makes to a `Vault`."""

    def _ignore(self, *args: object, **kwargs: object) -> None:
        pass

    before_update = after_update = dirty = raised = broke = boundary = edge = _ignore
    between_epochs = loops_ended = finish = _ignore
