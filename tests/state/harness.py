"""Runs a tracked function under the real Keeper and the real worker code, with no cluster.

A crew is one attempt's ranks. `ThreadCrew` is quick enough to put a fault at every point of a loop, and `ProcessCrew`
has real processes, DDP and SIGKILL.
"""

import itertools
import multiprocessing
import os
import pickle
import random
import signal
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from pyarrow.fs import LocalFileSystem
from raywatch.supervisor.snapshots.keeper import Keeper

import raywatch
from raywatch.checkpoint.snapshot import Written
from raywatch.checkpoint.storage import Storage
from raywatch.diagnose.phases import Phase
from raywatch.messages.link import Link, ReadLeft
from raywatch.messages.snapshots import Halt, Received
from raywatch.node.left import read_left
from raywatch.supervisor.snapshots.rescue import Deadlines
from raywatch.worker import attachment as worker
from raywatch.worker.objects.group import Group
from raywatch.worker.track import TrackedState

PATIENT = Deadlines(first_answer_s=60, other_answers_s=60, blamed_s=10, last_resort_s=10, copy_s=60)


@dataclass(frozen=True)
class Fault:
    """`kind` is "kill" (the rank is gone), "kill_node" (its files too), "raise" (it is blamed but answers),
    "kill_all" or "move" (planned)."""

    kind: str
    rank: int
    point: str
    epoch: int
    batch: int | None = None


class Gone(BaseException):
    """Ends the thread of a rank that counts as killed."""


class Progress:
    def __init__(self):
        self.step, self.phase, self.calls = 0, Phase.SETUP, []

    def track(self, step, epoch):
        self.step = step
        self.calls.append(("track", step, epoch))

    def advance(self, step, epoch):
        self.step = step
        self.calls.append(("advance", step, epoch))

    def enter(self, phase):
        before, self.phase = self.phase, phase
        return before


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def folder(path, keep=3, every_s=300.0, score=None):
    return Storage(LocalFileSystem(), str(path), keep, every_s, score)


class Run:
    """Plays the controller."""

    def __init__(self, storage, config=None, crew=None, deadlines=PATIENT, **keeper_options):
        self.storage, self._crew_type = storage, crew or ThreadCrew
        self.events, self.rescues, self.reached, self.notes = [], [], [], []
        self.keeper = Keeper(storage, config, self._emit, deadlines, **keeper_options)
        self.crew, self.unsaved, self._numbers = None, None, itertools.count(1)

    def _emit(self, kind, **fields):
        self.events.append({"kind": kind, **fields})

    def said(self, kind):
        return [event["message"] for event in self.events if event["kind"] == kind]

    def saved_steps(self):
        return [event["step"] for event in self.events if event["kind"] == "checkpoint"]

    def start(self, function, world_size, fault=None):
        self.crew = crew = self._crew_type(world_size, fault, self.keeper.receive)
        crew.start(function, self.storage, self.keeper.begin_attempt(crew.ask, world_size, next(self._numbers)))
        return crew

    def fail(self, function, world_size, fault):
        """One attempt that ends in this fault. Returns the rescue."""
        crew = self.start(function, world_size, fault)
        try:
            wait_until(lambda: crew.fired or crew.ended())
            assert crew.fired, f"{fault} never fired: {crew.outcomes}"
            if fault.kind == "move":
                # The rank holds still until it has been halted, so the move cannot come too late.
                rescue = self.keeper.rescue(list(range(world_size)), set(), patience_s=60)
            else:
                wait_until(crew.stopped)
                alive = [] if fault.kind == "kill_all" else list(range(world_size))
                rescue = self.keeper.rescue(alive, {fault.rank}, patience_s=0)
            self.reached.append(crew.step())
            self.notes += self.keeper.take_notes()
        finally:
            crew.kill()
        self.rescues.append(rescue)
        return rescue

    def finish(self, function, world_size):
        """One attempt without a fault. Returns what each rank returned, or raises what one raised."""
        crew = self.start(function, world_size)
        try:
            wait_until(crew.ended)
            outcomes = [crew.outcomes[rank] for rank in range(world_size)]
            if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
                raise min(errors, key=lambda error: isinstance(error, ConnectionError))
            self.keeper.secure_last()
            self.notes += self.keeper.take_notes()
        finally:
            crew.kill()
        self.unsaved = self.keeper.finish({"done": True}, outcomes[0])
        return outcomes


class _Rank:
    """What a training function sees of its crew."""

    def __init__(self, rank, world_size, fault):
        self.rank, self.world_size, self.fault = rank, world_size, fault

    def point(self, name, epoch, batch=None):
        fault = self.fault
        if fault and (fault.rank, fault.point, fault.epoch, fault.batch) == (self.rank, name, epoch, batch):
            self.fault = None
            self.fire(fault.kind)

    def report(self, **metrics):
        self.attachment().vault.reported(metrics, scored=False)
        self.mean(torch.zeros(1))
        self.attachment().vault.reported(metrics, scored=True)

    def wait_for_storage(self):
        with self.aside():
            assert self.attachment().vault.saver.wait(120)


class _Nodes:
    """A folder for each rank, and the sentinel's reading of it."""

    def __init__(self, fault):
        self._root, self._fault = tempfile.TemporaryDirectory(ignore_cleanup_errors=True), fault
        self.close = self._root.cleanup

    def folder(self, rank):
        path = Path(self._root.name, str(rank))
        path.mkdir(exist_ok=True)
        return path

    def read(self, rank, pid, request):
        if self._fault and (self._fault.kind, self._fault.rank) == ("kill_node", rank):
            raise ConnectionError(f"the node of rank {rank} is gone")
        future = Future()
        future.set_result(read_left(self.folder(rank), pid, request.key))
        return future


class _TurnTakingProgress(Progress):
    """A rank that waits for the others or for the controller lets them run meanwhile."""

    def __init__(self):
        super().__init__()
        self.me, self._waiting = None, ExitStack()

    def enter(self, phase):
        self._waiting.close()
        if phase in (Phase.REPORT, Phase.SAVING) and self.me:
            self._waiting.enter_context(self.me.aside())
        return super().enter(phase)


class ThreadCrew:
    on_non_finite = "rollback"
    # Threads share the random generators, so only one rank computes at a time, with its own generators put in place.
    _turn = threading.Lock()

    def __init__(self, world_size, fault, receive):
        self.world_size, self._fault, self._receive = world_size, fault, receive
        self.fired, self.outcomes, self.dead = False, {}, set()
        self.attachments, self._threads = {}, []
        self._actors = [ThreadPoolExecutor(1) for _ in range(world_size)]
        self._changed = threading.Condition()
        self._sums, self._nodes = defaultdict(dict), _Nodes(fault)

    def start(self, function, storage, resume):
        for rank in range(self.world_size):
            ends = _TurnTakingProgress(), self._sender(rank), self._nodes.folder(rank), self.on_non_finite
            link = Link(rank, self.world_size, rank < 2, storage, _shipped(resume), *ends)
            self.attachments[rank] = worker.Attachment(link)
            self._threads.append(threading.Thread(target=self._main, args=(function, rank), daemon=True))
        for thread in self._threads:
            thread.start()

    def _sender(self, rank):
        def send(message):
            if rank not in self.dead:
                self._receive(rank, message)
            elif isinstance(message, Written):  # lets the dead rank's writer thread end
                self.attachments[rank].answer(Received(message.name))

        return send

    def ask(self, rank, request):
        if isinstance(request, ReadLeft):
            return self._nodes.read(rank, os.getpid(), request)
        if rank in self.dead:
            raise ConnectionError(f"rank {rank} is dead")
        return self._actors[rank].submit(lambda: _shipped(self.attachments[rank].answer(request)))

    def ended(self):
        return len(self.outcomes) == self.world_size

    stopped = ended

    def step(self):
        return max(attachment.link.progress.step for attachment in self.attachments.values())

    def kill(self):
        with self._changed:
            self.dead.update(range(self.world_size))
            self._changed.notify_all()
        for rank, actor in enumerate(self._actors):
            actor.shutdown()
            self.attachments[rank].answer(Halt(step=1 << 60))
        for thread in self._threads:
            thread.join(120)
        self._nodes.close()

    def _main(self, function, rank):
        progress = self.attachments[rank].link.progress
        try:
            with self._turn:
                progress.me = _ThreadRank(self, rank)
                outcome = function(progress.me)
                progress.me = None
            if self.attachments[rank].on_finish and rank not in self.dead:
                self.attachments[rank].on_finish()
        except BaseException as error:
            outcome = error
        with self._changed:
            self.outcomes[rank] = outcome
            self._changed.notify_all()


class _ThreadRank(_Rank):
    def __init__(self, crew, rank):
        super().__init__(rank, crew.world_size, crew._fault)
        self._crew, self._calls, self._aside = crew, itertools.count(), False

    def attachment(self):
        return self._crew.attachments[self.rank]

    def track(self, **objects):
        return TrackedState(Group(objects), self.attachment())

    def wrap(self, model):
        return model

    def backward(self, loss, model):
        loss.backward()
        grads = [parameter.grad for parameter in model.parameters()]
        flat = self.mean(torch.cat([grad.flatten() for grad in grads]))
        for grad, part in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(part.view_as(grad))

    def mean(self, tensor):
        crew, parts = self._crew, self._crew._sums[next(self._calls)]
        with self.aside(), crew._changed:
            parts[self.rank] = tensor.clone()
            crew._changed.notify_all()
            crew._changed.wait_for(lambda: not set(range(self.world_size)) - {*parts, *crew.outcomes, *crew.dead})
            if len(parts) < self.world_size:
                raise ConnectionError("a peer is gone")
        return sum(parts[rank] for rank in range(self.world_size)) / self.world_size

    @contextmanager
    def aside(self):
        """Lets the other ranks run. Wrap whatever may wait in this."""
        if self._aside:
            yield
            return
        self._aside = True
        saved = torch.get_rng_state(), np.random.get_state(), random.getstate()
        ThreadCrew._turn.release()
        try:
            yield
        finally:
            ThreadCrew._turn.acquire()
            self._aside = False
            torch.set_rng_state(saved[0]), np.random.set_state(saved[1]), random.setstate(saved[2])
        if self.rank in self._crew.dead:
            raise Gone

    def fire(self, kind):
        crew = self._crew
        if kind.startswith("kill"):
            crew.dead.update(range(self.world_size) if kind == "kill_all" else [self.rank])
        crew.fired = True
        if kind == "move":
            with self.aside():
                wait_until(lambda: all(each.halt for each in crew.attachments.values()))
        else:
            for each in crew.attachments.values():  # as the rescue would, which here comes only when all have ended
                each.vault and each.vault.checks.halt()
            raise RuntimeError("the planted fault") if kind == "raise" else Gone


def _shipped(value):
    """As Ray would deliver it: a copy, with read-only arrays."""
    buffers = []
    pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(pickled, buffers=[bytes(buffer.raw()) for buffer in buffers])


class ProcessCrew:
    # Forking from a server that has imported torch saves seconds for each process.
    _context = multiprocessing.get_context("forkserver")
    _context.set_forkserver_preload(["torch._dynamo", __name__])

    def __init__(self, world_size, fault, receive):
        self.world_size, self._fault, self._receive = world_size, fault, receive
        self.fired, self.outcomes, self.processes = False, {}, []
        self._lines, self._listeners, self._pending = [], [], defaultdict(list)
        self._lock = threading.Lock()
        self._steps = self._context.RawArray("q", world_size)
        self._rendezvous, self._nodes = tempfile.TemporaryDirectory(), _Nodes(fault)

    def start(self, function, storage, resume):
        for rank in range(self.world_size):
            ours, theirs = self._context.Pipe()
            arguments = function, rank, self._fault, storage, resume, theirs, self._steps, self._rendezvous.name
            arguments += (self._nodes.folder(rank),)
            self.processes.append(self._context.Process(target=_process_main, args=arguments))
            self.processes[rank].start()
            theirs.close()
            self._lines.append(_Line(ours))
        for rank in range(self.world_size):
            self._listeners.append(threading.Thread(target=self._listen, args=(rank,), daemon=True))
            self._listeners[rank].start()

    def ask(self, rank, request):
        if isinstance(request, ReadLeft):
            return self._nodes.read(rank, self.processes[rank].pid, request)
        future = Future()
        with self._lock:
            if self._pending[rank] is None:
                raise ConnectionError(f"rank {rank} is dead")
            self._pending[rank].append(future)
            self._lines[rank].send(request)
        return future

    def _listen(self, rank):
        with suppress(EOFError, OSError):
            while True:
                kind, value = self._lines[rank].receive()
                if kind == "answer":
                    self._pending[rank].pop(0).set_result(value)
                elif kind == "message":
                    self._receive(rank, value)
                elif kind == "outcome":
                    self.outcomes[rank] = value
                else:
                    self.fired = True
                    if value.startswith("kill"):
                        for victim in self.processes if value == "kill_all" else [self.processes[rank]]:
                            _kill(victim)
        with self._lock:
            pending, self._pending[rank] = self._pending[rank], None
        for future in pending:
            future.set_exception(ConnectionError(f"rank {rank} is dead"))
        self.outcomes.setdefault(rank, ConnectionError(f"rank {rank} is dead"))

    def ended(self):
        return len(self.outcomes) == self.world_size

    def stopped(self):
        """In Gloo's ring, a third rank may never hear of a death: it waits for a survivor that has given up."""
        return self.ended() or (len(self.outcomes) >= 2 and len(set(self._steps)) == 1)

    def step(self):
        return max(self._steps)

    def kill(self):
        for process in self.processes:
            _kill(process)
        for each in (*self.processes, *self._listeners):
            each.join(120)
        self._rendezvous.cleanup()
        self._nodes.close()


def _kill(process):
    with suppress(ProcessLookupError):
        if process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)  # with its loader's workers
    process.kill()


class _Line:
    """A pipe that sends arrays without a copy, and tensors by value."""

    def __init__(self, connection):
        self._connection, self._lock = connection, threading.Lock()

    def send(self, value):
        buffers = []
        pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        with self._lock:
            self._connection.send((pickled, [buffer.raw().nbytes for buffer in buffers]))
            for view in (buffer.raw() for buffer in buffers):
                while len(view):
                    view = view[os.write(self._connection.fileno(), view) :]

    def receive(self):
        pickled, sizes = self._connection.recv()
        buffers = [memoryview(np.empty(size, np.uint8)) for size in sizes]
        for view in buffers:
            while len(view):
                if not (count := os.readv(self._connection.fileno(), [view])):
                    raise EOFError
                view = view[count:]
        return pickle.loads(pickled, buffers=[buffer.toreadonly() for buffer in buffers])


class _SharedProgress(Progress):
    def __init__(self, steps, rank):
        super().__init__()
        self._steps, self._rank = steps, rank

    def advance(self, step, epoch):
        self._steps[self._rank] = step


class _ProcessRank(_Rank):
    attachment = staticmethod(worker.current_attachment)
    track = staticmethod(raywatch.track)

    def __init__(self, rank, world_size, fault, line):
        super().__init__(rank, world_size, fault)
        self._line = line

    def wrap(self, model):
        return torch.nn.parallel.DistributedDataParallel(model) if self.world_size > 1 else model

    def backward(self, loss, model):
        loss.backward()

    def mean(self, tensor):
        total = tensor.clone()
        dist.all_reduce(total)
        return total / self.world_size

    def aside(self):
        return nullcontext()

    def fire(self, kind):
        self._line.send(("fired", kind))
        wait_until(lambda: kind == "move" and worker.current_attachment().halt)


def _process_main(function, rank, fault, storage, resume, connection, steps, rendezvous, node_folder):
    os.setpgrp()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    line, world_size = _Line(connection), len(steps)
    progress = _SharedProgress(steps, rank)
    ends = progress, lambda message: line.send(("message", message)), node_folder
    worker.attach(Link(rank, world_size, rank < 2, storage, resume, *ends))

    def train():
        try:
            dist.init_process_group("gloo", f"file://{rendezvous}/store", rank=rank, world_size=world_size)
            outcome = function(_ProcessRank(rank, world_size, fault, line))
            worker.finish()
        except BaseException:
            outcome = RuntimeError(traceback.format_exc())
        line.send(("outcome", outcome))

    threading.Thread(target=train, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            line.send(("answer", worker.answer(line.receive())))
    os.killpg(0, signal.SIGKILL)
