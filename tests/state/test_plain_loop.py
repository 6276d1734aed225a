"""Each program runs with plain loops and with tracked ones. Only the random numbers may differ, not their pattern."""

import copy
import pickle
import random
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import raywatch
from tests.state.harness import Fault, ProcessCrew, folder
from tests.state.run import Run
from tests.state.test_released_numbers import WORKERS, Eager, Noisy, draw

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

SEEDERS = {"torch": torch.manual_seed, "numpy": np.random.seed, "random": random.seed}


def seed(value, libraries=SEEDERS):
    for name in libraries:
        SEEDERS[name](value)


class Plain:
    """The loops that `track` replaces."""

    epoch = batch = 0

    def epochs(self, count):
        for self.epoch in range(count):
            yield self.epoch

    def batches(self, loader):
        outer = self.batch
        for self.batch, batch in enumerate(loader):
            yield batch
        self.batch = outer

    def steps(self, count):
        return self.batches(range(count))


class Alone:
    """Stands in for a rank of the harness, outside a run."""

    world_size, aside = 2, nullcontext

    def __init__(self, rank=0, tracked=True):
        self.rank, self.track = rank, raywatch.track if tracked else lambda **_: Plain()

    def point(self, *_):
        pass

    def mean(self, tensor):
        return tensor


class Job:
    """A model that learns from what all ranks draw, so any difference in the numbers shows in its weight."""

    def __init__(self, me, before=0):
        self.me, self.model, self.seen = me, torch.nn.Linear(1, 1, False, dtype=torch.float64), []
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0)
        seed(before)
        self.state = me.track(model=self.model, optimizer=self.optimizer)

    def learn(self, *numbers, update=True):
        self.seen.append([int(each) for each in numbers])
        gradient = self.me.mean(torch.tensor(float(hash(tuple(self.seen[-1])) % 100_003), dtype=torch.float64))
        (self.model.weight * gradient).sum().backward()
        if update:
            with self.me.aside():
                self.optimizer.step()
            self.optimizer.zero_grad()

    @property
    def weight(self):
        return self.model.weight.item()


def accumulate(me, shape):
    job = Job(me)
    state, where = job.state, []

    def evaluate():
        for _ in state.batches(range(3)):
            where.append(state.batch)

    if shape == "evaluation before":
        evaluate()
    if shape == "second epochs loop":
        list(state.epochs(2))
        for _ in state.epochs(1):
            job.learn(1)
    for epoch in range(3) if shape in ("own epochs", "evaluation before") else state.epochs(3):
        if shape == "evaluation first":
            evaluate()
        if shape == "second epochs loop":
            where.append(state.epoch)
        for sample in state.batches(DataLoader(range(4))):
            if shape == "evaluation inside":
                evaluate()
            where.append(state.batch)
            job.learn(epoch, sample, update=(state.batch + 1) % 2 == 0)
    assert job.weight and not job.model.weight.grad
    return where, job.weight


@pytest.mark.parametrize(
    "shape", ["own epochs", "evaluation before", "evaluation first", "evaluation inside", "second epochs loop"]
)
def test_accumulation_by_state_batch_updates_as_in_the_plain_loop(shape):
    assert accumulate(Alone(), shape) == accumulate(Alone(tracked=False), shape)


def test_a_loop_that_updates_without_the_position_is_warned_of(storage):
    run = Run(storage)
    run.finish(partial(accumulate, shape="evaluation first"), 1)
    assert ["a second loop" in warning for warning in run.said("warning")] == [True]


def test_state_batch_stays_the_main_loops_beside_a_zipped_one(storage):
    def function(me):
        job = Job(me)
        for batch, _ in zip(job.state.batches(range(5)), job.state.batches(range(9)), strict=False):
            assert job.state.batch == batch
            me.point("top", 0, batch)
            job.learn(batch)

    run = Run(storage)
    assert run.fail(function, 1, Fault("move", 0, "top", 0, 3)).step == 3
    run.finish(function, 1)


def seed_worker(value, libraries, worker):
    seed(value + worker, libraries)


def seed_from_torch(rank, _):
    seed((torch.initial_seed() + rank) % 2**32)


class SeedingSampler(DistributedSampler):
    def set_epoch(self, epoch):
        super().set_epoch(epoch)
        self.seed_all(epoch)


@dataclass(frozen=True)
class Seeding:
    """Seeds at one place: by rank where the ranks were seeded alike before `track`, or the other way round."""

    place: str
    libraries: tuple = tuple(SEEDERS)
    apart: bool = True
    persistent: bool = False

    def __call__(self, me):
        job, rank = Job(me, before=0 if self.apart else me.rank), me.rank if self.apart else 0
        state = job.state

        def at(place, number=0):
            if place == self.place:
                seed(10 * number + rank, self.libraries)

        at("after track")
        options = {"persistent_workers": self.persistent, **WORKERS} if "worker" in self.place else {}
        if self.place == "worker_init_fn":
            options["worker_init_fn"] = partial(seed_worker, 10 * rank, self.libraries)
        if self.place == "worker's own seed":
            options["worker_init_fn"] = partial(seed_from_torch, rank)
        if "generator" in self.place:
            options["generator"] = torch.Generator().manual_seed(rank if self.place == "workers' generator" else 7)
        sampler = (SeedingSampler if self.place == "set_epoch" else DistributedSampler)(range(6), 1, 0)
        sampler.seed_all = partial(at, "set_epoch")
        loader = DataLoader(Noisy(), 2, sampler=sampler, **options)
        for epoch in state.epochs(3):
            above = draw()
            at("top", epoch)
            at(f"top of epoch {epoch}")
            if self.place == "workers' generator, later" and epoch == 1:
                loader.generator.manual_seed(rank)
            sampler.set_epoch(epoch)
            me.point("above", epoch)
            for batch in state.batches(loader):
                me.point("top", epoch, state.batch)
                job.learn(*batch[0, 1:], *draw(), *above)
                at("every step", 3 * epoch + state.batch)
                at(f"step {3 * epoch + state.batch}")
            me.point("below", epoch)
            at(f"after epoch {epoch}")
        return job.seen, job.weight


PLACES = ["after track", "top", "top of epoch 1", "set_epoch", "step 0", "every step", "after epoch 0"]
SEEDINGS = [
    *(Seeding(place, libraries) for place in PLACES for libraries in [tuple(SEEDERS), *zip(SEEDERS)]),
    *(Seeding(place, apart=False) for place in PLACES),
    Seeding("nowhere"),
    Seeding("step 4"),
    Seeding("worker_init_fn", ("numpy",)),
    Seeding("worker_init_fn", persistent=True),
    Seeding("worker's own seed", persistent=True),
    Seeding("workers' generator"),
    Seeding("workers' generator, later"),
]


def name_of(program):
    return " ".join(str(value) for value in vars(program).values())


@pytest.mark.parametrize("program", SEEDINGS, ids=name_of)
@pytest.mark.slow
def test_ranks_draw_alike_where_they_do_in_the_plain_loop(program):
    def alike(tracked):
        """In the last epoch: for each library, in loading, in the step and at the epoch's top."""
        first, second = (np.array(program(Alone(rank, tracked))[0][-3:]) for rank in range(2))
        return (first == second).tolist()

    expected = alike(tracked=False)
    assert alike(tracked=True) == expected
    assert np.all(expected) == (program.place == "nowhere" or not program.apart)


def check_faults(tmp_path, program, faults, **options):
    """The weight, which all ranks' numbers go into, is that of a run with no fault."""
    expected = Run(folder(tmp_path / "whole"), **options).finish(program, 2)[0][-1]
    for number, fault in enumerate(faults):
        run = Run(folder(tmp_path / str(number)), **options)
        run.fail(program, 2, fault)
        assert run.finish(program, 2)[0][-1] == expected, (fault, run.rescues)
        assert run.said("warning") == []


FAULTS = [
    *(Fault("kill", 1, "top", epoch, batch) for epoch, batch in [(0, 1), (1, 0), (1, 1), (1, 2), (2, 1)]),
    *(Fault("kill", 0, point, 1) for point in ("above", "below")),
    *(Fault("kill_all", 0, "top", epoch, 2) for epoch in (1, 2)),
    Fault("move", 1, "top", 1, 2),
]


@pytest.mark.parametrize("program", [*map(Seeding, [*PLACES, "step 4"]), Seeding("step 0", ("numpy",))], ids=name_of)
def test_later_seeding_goes_through_a_fault(tmp_path, program):
    check_faults(tmp_path, program, FAULTS)


@pytest.mark.parametrize("program", SEEDINGS[-4:], ids=name_of)
def test_the_seeding_of_loader_workers_goes_through_a_fault(tmp_path, program):
    check_faults(tmp_path, program, [Fault("kill", 1, "top", 2, 1)], crew=ProcessCrew)


def eager_with_persistent_workers(me):
    job, loader = Job(me), DataLoader(range(6), 2, sampler=Eager(), persistent_workers=True, **WORKERS)
    for epoch in job.state.epochs(2):
        for batch in job.state.batches(loader):
            me.point("top", epoch, job.state.batch)
            job.learn(*batch)
    return [job.weight]


def test_persistent_workers_that_begin_at_a_resume_do_not_change_the_order(tmp_path):
    faults = [Fault("kill", 1, "top", epoch, 1) for epoch in (0, 1)]
    check_faults(tmp_path, eager_with_persistent_workers, faults, crew=ProcessCrew)


class Shards:
    """Deals eight samples to two ranks, which is right only if they draw alike."""

    def __init__(self, rank, library, seeds_in):
        self.rank, self.library, self.seeds_in, self.epoch = rank, library, seeds_in, 0

    def seed(self, place):
        if place == self.seeds_in:
            SEEDERS[self.library](self.epoch)

    def set_epoch(self, epoch):
        self.epoch = epoch
        self.seed("set_epoch")

    def __iter__(self):
        self.seed("__iter__")
        return self.deal()

    def deal(self):
        self.seed("first draw")
        left = list(range(8))
        while left:
            pair = [left.pop(draw()[list(SEEDERS).index(self.library)] % len(left)) for _ in range(2)]
            yield pair[self.rank]


def sharded(me, library, place):
    job, sampler = Job(me, before=100 + me.rank), Shards(me.rank, library, place)
    loader = DataLoader(range(8), sampler=sampler)
    for epoch in job.state.epochs(3):
        sampler.set_epoch(epoch)
        sampler.seed("top")
        for batch in job.state.batches(loader):
            me.point("top", epoch, job.state.batch)
            job.learn(batch)
        me.point("below", epoch)
    return job.seen, job.weight


@pytest.mark.parametrize("place", ["top", "set_epoch", "__iter__", "first draw"])
@pytest.mark.parametrize("library", SEEDERS)
def test_a_sampler_that_shards_after_seeding_covers_every_sample(tmp_path, library, place):
    for tracked in (False, True):
        seen = np.array([sharded(Alone(rank, tracked), library, place)[0] for rank in range(2)]).reshape(2, 3, 4)
        assert [sorted(seen[:, epoch].flat) for epoch in range(3)] == [list(range(8))] * 3
        assert seen[:, 0].tolist() != seen[:, 1].tolist()
    check_faults(tmp_path, partial(sharded, library=library, place=place), FAULTS[3:4])


@pytest.mark.parametrize("options", [{}, WORKERS], ids=["no workers", "workers"])
def test_a_loader_that_is_changed_between_epochs(options):
    def batches(state):
        loader, seen = DataLoader(range(4), 2, **options), []
        for epoch in state.epochs(3):
            loader.collate_fn = partial(sum, start=100 * epoch)
            loader.batch_sampler.batch_size = epoch + 1
            seen += state.batches(loader)
        return seen

    assert batches(raywatch.track(sums={})) == batches(Plain())


class Wrapping:
    """A batch sampler that passes `set_epoch` on."""

    def __init__(self, sampler):
        self.sampler = sampler

    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)

    def __iter__(self):
        return ([index] for index in self.sampler)


def own_set_epoch(me, how):
    job, sampler = Job(me), DistributedSampler(range(8), 2, me.rank)
    loader = DataLoader(range(8), **{"batch_sampler": Wrapping(sampler)} if how == "wrapped" else {"sampler": sampler})
    if how == "once":
        sampler.set_epoch(7)
    for epoch in job.state.epochs(3):
        if how not in ("below", "once"):
            sampler.set_epoch({"zero": 0, "constant": 7}.get(how, 100 + 3 * epoch))
        me.point("above", epoch)
        for batch in job.state.batches(loader):
            me.point("top", epoch, job.state.batch)
            job.learn(batch, job.state.batch)
        me.point("below", epoch)
        if how == "below":
            sampler.set_epoch(50 + epoch)
    assert type(pickle.loads(pickle.dumps(sampler)).epoch) is type(copy.deepcopy(sampler).epoch) is int
    return job.seen, job.weight


@pytest.mark.parametrize("how", ["offset", "zero", "constant", "below", "wrapped"])
def test_the_users_own_set_epoch_decides_the_order(tmp_path, how):
    assert own_set_epoch(Alone(), how) == own_set_epoch(Alone(tracked=False), how)
    check_faults(tmp_path, partial(own_set_epoch, how=how), FAULTS)


def test_a_single_set_epoch_above_the_loop_goes_through_a_fault(tmp_path):
    check_faults(tmp_path, partial(own_set_epoch, how="once"), FAULTS)


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("loop", ["batches", "steps", "epochs"])
def test_repeated_passes_without_an_update_draw_alike_only_if_seeded_alike(loop, seeded):
    def different(me):
        state, passes = Job(me).state, []
        for _ in range(3):
            if seeded:
                seed(0)
            items = state.batches(DataLoader(Noisy(), 2, True)) if loop == "batches" else getattr(state, loop)(2)
            passes.append(str([(item, draw()) for item in items]))
        return len(set(passes))

    assert different(Alone()) == different(Alone(tracked=False)) == (1 if seeded else 3)


def evaluation_before(me, kind, once):
    job = Job(me, before=me.rank)
    state = job.state
    if not (once and state.step):
        for _ in state.epochs(2) if kind == "epochs" else [0]:
            list(state.batches(DataLoader(Noisy(), 2)))
    split = [] if once else draw()
    for epoch in state.epochs(1) if kind != "batches" else [0]:
        for batch in state.batches(DataLoader(range(5), shuffle=True)):
            me.point("top", epoch, state.batch)
            job.learn(batch, *draw(), *split)
    return [job.weight]


@pytest.mark.parametrize("once", [False, True], ids=["at every start", "at step 0"])
@pytest.mark.parametrize("kind", ["batches", "epochs", "batches, then epochs"])
def test_an_evaluation_before_the_training_loop_does_not_take_its_position(tmp_path, kind, once):
    faults = [Fault("kill", 1, "top", 0, batch) for batch in (0, 3)]
    check_faults(tmp_path, partial(evaluation_before, kind=kind, once=once), faults)
