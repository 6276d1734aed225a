"""Chooses what an attempt starts from, and sees to it that its shards reach the attempt's nodes."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from raywatch.checkpoint.folders import Manifest
from raywatch.checkpoint.plan import RestorePlan, find_holders, plan_restore
from raywatch.checkpoint.snapshot import Key, Position, Snapshot
from raywatch.diagnose.causes import Cause
from raywatch.messages.link import KnownFault
from raywatch.messages.stores import StoreLost
from raywatch.supervisor.snapshots.archive import Archive
from raywatch.supervisor.snapshots.attempt import AttemptSnapshots
from raywatch.supervisor.snapshots.inventory import ShardInventory
from raywatch.supervisor.snapshots.kept import KeptSnapshots
from raywatch.supervisor.snapshots.waiting import Deadlines
from raywatch.supervisor.snapshots.writer import CheckpointWriter


class Restorer:
    def __init__(
        self,
        archive: Archive,
        inventory: ShardInventory,
        kept: KeptSnapshots,
        writer: CheckpointWriter,
        deadlines: Deadlines,
    ) -> None:
        self._archive, self._inventory, self._kept = archive, inventory, kept
        self._writer, self._deadlines = writer, deadlines
        self._restoring: tuple[AttemptSnapshots, Snapshot] | None = None
        """An attempt and what it starts from, until it has taken a step."""
        inventory.on_restart = self._deliver_again

    def plan(self, nodes: Sequence[str] = ()) -> RestorePlan | None:
        """From the stores alone."""
        stored = self._archive.newest.position.key if self._archive.newest else None
        return plan_restore(self._kept.all, self._inventory.view(also=nodes), nodes, stored)

    def safe_key(self) -> Key:
        """The newest moment that the run could go on from without a rescue."""
        plan, stored = self.plan(), self._archive.newest
        return (plan.snapshot.position if plan else stored.position if stored else Position()).key

    async def choose(
        self, nodes: Sequence[str], secure: Callable[[], Awaitable[None]]
    ) -> tuple[RestorePlan | None, Manifest | None]:
        """Also returns the checkpoint, if one had to be loaded."""
        await self._inventory.refresh(also=nodes)
        plan = self.plan(nodes)
        if plan is None or self._writer.is_ahead_of(plan.snapshot):
            await self._writer.flush()
            plan = self.plan(nodes)
        if plan is not None:
            if not (self._restoring and self._inventory.fetch_failed and plan.fetches):
                return plan, None
            # The last start's shards did not arrive. Nodes that cannot reach each other may both reach storage.
            await secure()
            stored = self._archive.newest
            if stored is None or (stored.position.key, False) != plan.snapshot.moment:
                return plan, None
        if (chosen := await self._archive.choose(partial(self._load, nodes[0]))) is None:
            return plan, None
        manifest, loaded = chosen
        self._inventory.add(nodes[0], loaded.shards)
        snapshots = [plan.snapshot, loaded] if plan else [loaded]
        return plan_restore(snapshots, self._inventory.view(also=nodes), nodes), manifest

    def deliver(self, attempt: AttemptSnapshots, plan: RestorePlan | None) -> None:
        """Nobody waits for it here: the workers do, once their function has set up."""
        self._restoring, self._inventory.fetch_failed = (attempt, plan.snapshot) if plan else None, False
        if plan is not None:
            self._kept.deliver(plan.fetches)

    def tick(self, under_way: bool) -> None:
        if under_way:
            self._restoring = None
        if self._restoring and self._inventory.fetch_failed and self._kept.is_idle():
            for node in sorted(self._restoring[0].nodes):
                self._deliver_again(node)

    async def _load(self, node: str, manifest: Manifest) -> Snapshot:
        storage, folder = self._archive.storage, self._archive.folders.path(manifest.name)
        timeout_s = self._deadlines.for_storage(manifest.size)
        try:
            return await self._inventory.call(node, lambda store: store.load(storage, folder, manifest), timeout_s)
        except StoreLost as error:
            message = f"the state of step {manifest.position.step:,} did not reach rank 0's node: {error}"
            raise KnownFault(message, Cause.NETWORK, lasting=False) from None

    def _deliver_again(self, node: str) -> None:
        """A worker may be waiting for what its store lacks. A shard that no other node has fails it at once."""
        if self._restoring is None:
            return
        attempt, snapshot = self._restoring
        if attempt.trains and node in attempt.nodes:
            holders = find_holders(snapshot.shards, self._inventory.view())
            if lacking := {shard: nodes for shard, nodes in holders.items() if node not in nodes}:
                self._kept.deliver({node: lacking})
