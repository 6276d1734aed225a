"""The store's buffers: touched before they are needed, used again, and given back when they are not."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from raywatch.node.pages import HEAP_BYTES, SMALL_BYTES, buffer_size, touch
from raywatch.node.store_socket import Wants
from raywatch.store.buffers import Buffer

SPARE_S = 3.0
"""How long a buffer that nobody wants is kept. A restart or a new deal often wants it again."""
_LOOK_S = 0.5
_BYTES_A_LOOK = 32 << 20
"""So much is touched between two looks at the free memory."""
_QUICK_BYTES = 8 << 20
"""A buffer up to this size is touched at the usual priority, since that is over at once."""
_MOST_OVERSIZE = 4

_SHORT = {
    "mirror": "so it holds no copies of other nodes' state, and losing one of those may cost more steps",
    "second": "so snapshots are taken less often, and a fault that no rank survives costs more steps",
    "disk": "so snapshots for checkpoints and rescues go through its disk, which is slower",
}


class Pool:
    """Lends the store's buffers out, and makes them ready in the background.

    Hold `changed` for every call. It is notified whenever a buffer becomes free.
    """

    def __init__(self, folder: Path, room: Callable[[], int], warn: Callable[[str, str], None]) -> None:
        self._folder, self._measure, self._warn = folder, room, warn
        self.changed = threading.Condition()
        self._work = threading.Event()
        self._free: list[Buffer] = []
        self._taken: set[Buffer] = set()
        self._attempts: list[str] = []
        self._wants: dict[int, Wants] = {}
        """Of the newest attempt. They outlast its workers, since the next ones will want the same."""
        self._expected: Counter[int] = Counter()
        self.held: Collection[str] = ()
        """The names of the store's shards, as they are at any moment."""
        self._ready: set[int] = set()
        self._said: set[str] = set()
        self.closed = False
        threading.Thread(target=self._tend, name="raywatch-pool", daemon=True).start()

    def want(self, wants: Wants) -> None:
        if wants.attempt not in self._attempts and (wants.twice or wants.once):
            self._attempts.append(wants.attempt)
            self._wants = {}
        if self._attempts[-1:] == [wants.attempt] and self._wants.get(wants.rank) != wants:
            self._wants[wants.rank] = wants
            self._work.set()
            self.changed.notify_all()

    def expect(self, sizes: Sequence[int]) -> None:
        self._expected = Counter(buffer_size(size) for size in sizes if size > SMALL_BYTES)
        self._work.set()

    def ready_for(self, wants: Wants) -> list[Buffer]:
        """The touched buffers, free or not, that this rank may be given."""
        if self._attempts[-1:] != [wants.attempt]:
            return []
        wants = self._wants.get(wants.rank, wants)
        sizes = set(map(buffer_size, (*wants.twice, *(shard.size for shard in wants.once))))
        return [each for each in (*self._free, *self._taken) if each.ready and each.size in sizes]

    def take_ready(self, sizes: Sequence[int], among: Collection[int] | None = None) -> list[Buffer] | None:
        """A touched buffer for each size, or none at all."""
        found: list[Buffer] = []
        for size in map(buffer_size, sizes):
            fitting = (each for each in self._free if each.size == size and each.ready and each not in found)
            buffer = next((each for each in fitting if among is None or each.id in among), None)
            if buffer is None:
                return None
            found.append(buffer)
        return [self._lend(each) for each in found]

    def may_free(self, sizes: Sequence[int]) -> bool:
        """Whether a second buffer of such a size is in use. The older of the two is about to be dropped."""
        taken = Counter(each.size for each in self._taken)
        return any(taken[buffer_size(size)] > 1 for size in sizes)

    def take(self, size: int) -> Buffer:
        """The best there is: touched memory, fresh memory, or a file. Raises OSError."""
        size = buffer_size(size)
        most = size if size < HEAP_BYTES else _MOST_OVERSIZE * size
        fitting = [each for each in self._free if each.size == size or (each.ready and size < each.size <= most)]
        if fitting:
            return self._lend(min(fitting, key=lambda each: (each.size - min(each.touched, each.size), each.size)))
        if self.make_room(size):
            return self._lend(Buffer.in_memory(size))
        self._say("disk")
        return Buffer.in_file(size, self._folder)

    def take_for_mirror(self, size: int) -> Buffer | None:
        """Only what the node's own ranks can do without."""
        size = buffer_size(size)
        spare = [each for each in self._sort(Counter())[1] if each.size == size]
        if spare:
            return self._lend(spare[0], mirror=True)
        return self._lend(Buffer.in_memory(size), mirror=True) if self.has_room_for_mirror(size) else None

    def has_room_for_mirror(self, size: int) -> bool:
        fits = self._room() >= size + sum(self._sort(Counter())[2])
        if not fits:
            self._say("mirror")
        return fits

    def make_room(self, size: int) -> bool:
        """Gives up free buffers, if that makes room for so many bytes."""
        lacking = size - self._room()
        if lacking > sum(each.size for each in self._free):
            return False
        wanted, spare, _ = self._sort(self._expected)
        for buffer in (*spare, *reversed(wanted)):
            if lacking > 0:
                lacking -= buffer.size
                self._release(buffer)
        return True

    def give_back(self, buffer: Buffer, reuse: bool = True) -> None:
        """Without `reuse` where a worker may still write to it."""
        if buffer in self._taken and reuse:
            buffer.shard, buffer.attempt, buffer.used_at = "", "", time.monotonic()
            self._free.append(buffer)
        elif not self.closed:
            buffer.release()
        self._taken.discard(buffer)
        self.changed.notify_all()

    def size(self) -> int:
        return sum(each.size for each in (*self._free, *self._taken))

    def close(self) -> None:
        self.closed, self._free, self._taken = True, [], set()
        self._work.set()
        self.changed.notify_all()

    def _lend(self, buffer: Buffer, mirror: bool = False) -> Buffer:
        buffer.mirror = mirror
        if buffer in self._free:
            self._free.remove(buffer)
        self._taken.add(buffer)
        self._expected -= Counter([buffer.size])
        return buffer

    def _release(self, buffer: Buffer) -> None:
        self._free.remove(buffer)
        buffer.release()
        self.changed.notify_all()

    def _room(self) -> int:
        return self._measure() - sum(each.untouched() for each in (*self._free, *self._taken))

    def _sort(self, expected: Counter[int]) -> tuple[list[Buffer], list[Buffer], list[int]]:
        """The free buffers that are wanted, those that are not, and the sizes that are lacking. Most urgent first."""
        parts = Counter(buffer_size(size) for each in self._wants.values() for size in each.twice)
        lasting = {shard for each in self._wants.values() for shard in each.once if shard.name not in self.held}
        filling = {each.shard for each in self._taken}
        once = Counter(buffer_size(size) for name, size in lasting if name not in filling)
        used = Counter(each.size for each in self._taken if [each.attempt] == self._attempts[-1:])
        # The shards that an attempt has started from are dropped after its first snapshot, and then serve as second.
        coming = Counter(each.size for each in self._taken if each.size not in used)
        first = parts - used + once
        second = parts + parts - used + once - first - coming
        wanted, lacking = [], []
        spare = sorted(self._free, key=lambda each: -each.touched)
        for size in (*first.elements(), *second.elements(), *(expected - first - second).elements()):
            if buffer := next((each for each in spare if each.size == size), None):
                spare.remove(buffer)
                wanted.append(buffer)
            else:
                lacking.append(size)
        return wanted, spare, lacking

    def _say(self, key: str, message: str = "") -> None:
        if key not in self._said:
            self._said.add(key)
            self._warn(message or f"a node's memory is short, {_SHORT[key]}", f"memory_{key}")

    def _tend(self) -> None:
        """Makes buffers ready and frees unwanted ones, until the pool closes.

        Decides at the usual priority, so that no lock is held by a thread that hardly ever gets to run.
        """
        touching: Future[None] | None = None
        with ThreadPoolExecutor(1, "raywatch-touch", _lower_priority) as idle_thread:
            while not self.closed:
                self._work.clear()
                if touching is not None and touching.done():
                    touching = None
                buffer = self._look()
                if buffer is None:
                    self._work.wait(_LOOK_S)
                elif buffer.size <= _QUICK_BYTES:
                    _touch_next(buffer)
                else:
                    touching = touching or idle_thread.submit(_touch_next, buffer)
                    wait([touching], _LOOK_S)

    def _look(self) -> Buffer | None:
        with self.changed:
            if self._ready != (ready := {each.id for each in (*self._free, *self._taken) if each.ready}):
                self._ready = ready
                self.changed.notify_all()
            try:
                return self._next_to_touch()
            except Exception as error:
                self._say("error", f"no memory could be prepared for snapshots ({error})")
                return None

    def _next_to_touch(self) -> Buffer | None:
        wanted, spare, lacking = self._sort(self._expected)
        now = time.monotonic()
        for buffer in wanted:
            buffer.used_at = now
        # Each mirror keeps one spare for the next, whose fresh pages would cost more than its transfer.
        mirrors = Counter(each.size for each in self._taken if each.mirror)
        for buffer in spare:
            if mirrors[buffer.size]:
                mirrors[buffer.size] -= 1
            elif now - buffer.used_at > SPARE_S:
                self._release(buffer)
        if not self._free and not lacking:
            return None
        if self._room() < 0:  # training has grown
            for buffer in (*spare, *reversed(wanted)):
                if buffer in self._free and self._room() < 0:
                    self._release(buffer)
        if begun := next((each for each in wanted if not each.ready and each in self._free), None):
            return begun
        for buffer in spare:
            if lacking and buffer in self._free and self._room() < lacking[0]:
                self._release(buffer)
        if lacking and self._room() >= lacking[0]:
            self._free.append(Buffer.in_memory(lacking[0]))
            return self._free[-1]
        if lacking and self._sort(Counter())[2]:
            self._say("second")
        return None


def _touch_next(buffer: Buffer) -> None:
    """Has the kernel provide the buffer's next pages.

    Takes no lock. Should the buffer be filled meanwhile, the worst is that `touched` says too little.
    """
    stop = min(buffer.size, buffer.touched + _BYTES_A_LOOK)
    touch(buffer.memory, buffer.touched, stop)
    buffer.touched = max(buffer.touched, stop)


def _lower_priority() -> None:
    """Of the calling thread alone."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 19)
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
