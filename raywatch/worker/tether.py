"""A tracked state's tie to the run around it. Outside a run, every call does nothing."""

from collections.abc import Callable

import torch.distributed

from raywatch.checkpoint.folders import Store
from raywatch.checkpoint.snapshot import LoaderState, Own, Position, Snapshot
from raywatch.diagnose.phases import Phase
from raywatch.messages.snapshots import Hello, Restored, Say
from raywatch.worker.attachment import Attachment
from raywatch.worker.data.cursor import Pass
from raywatch.worker.objects.group import Group
from raywatch.worker.objects.merge import describe_resize, own_state
from raywatch.worker.vault import Vault


class Tether:
    def __init__(self, attachment: Attachment | None, group: Group, seeds: dict[str, int]) -> None:
        """Restores the group, and replaces `seeds` by this rank's stored ones."""
        self._attachment, self._group, self._seeds = attachment, group, seeds
        self._link = link = attachment.link if attachment else None
        self._vault: Vault | None = None
        self._snapshot: Snapshot | None = None
        self._own = Own(None, {}, None)
        self._said: set[str] = set()
        self._told: tuple[dict[str, int], int | None] | None = None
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
            if link.world_size != self._snapshot.position.world_size:  # a loader's state fits only its number of ranks
                self._own = self._own._replace(loader=None)
            resized = describe_resize(group, self._snapshot, link.world_size) if link.rank == 0 else ""
            for note in filter(None, [resized, self._restore(self._snapshot)]):
                link.send(Restored(note))
            first = self._snapshot.ranks.get(0, self._own).seeds
            seeds.update({name: value for name, value in first.items() if name.startswith("all ranks")})
            seeds.update(self._own.seeds)
            self.has_stored_seeds = bool(self._own.seeds)
            self.start = self._snapshot.position
        self._vault = Vault(link, group, seeds, self.start.step, self._snapshot.metrics if self._snapshot else None)

    def _restore(self, snapshot: Snapshot) -> str:
        assert self._link is not None
        own, note = own_state(self._group, snapshot, self._link.rank)
        self._group.restore(snapshot, own)
        return note

    @property
    def resuming(self) -> bool:
        return self._snapshot is not None

    def begin(self, on_finish: Callable[[], None]) -> None:
        if self._attachment is not None and self._link is not None:
            self._attachment.vault, self._attachment.on_finish = self._vault, on_finish
            if self._attachment.halt is not None:
                self._attachment.answer(self._attachment.halt)
            self._link.progress.track(self.start.step, self.start.epoch)
            self._link.send(Hello(self.start.key, dict(self._seeds)))

    def restore_again(self) -> None:
        if self._snapshot is not None:
            self._restore(self._snapshot)
            self.forget_snapshot()
        else:
            self._group.refresh()

    def forget_snapshot(self) -> None:
        self._snapshot = None

    def loader_state(self) -> LoaderState | None:
        state, self._own = self._own.loader, self._own._replace(loader=None)
        return state

    def opened(self, data: Pass) -> None:
        news = dict(self._seeds), data.global_batch_size
        if self._link is not None and news != self._told:
            self._told = news
            self._link.send(Hello(data.start._replace(inside=True).key, *news))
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
    between_epochs = loops_ended = gradients_left = finish = _ignore
