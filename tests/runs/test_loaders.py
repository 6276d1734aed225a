"""Data other than a plain map-style loader, through real faults."""

import numpy as np

from tests.runs.faults import Fault
from tests.runs.harness import Run
from tests.runs.loaders import SIZE


def test_accelerates_loader_a_stream_and_a_generator_go_on_from_the_very_next_batch(local_ray):
    run = Run(local_ray, "loaders.accelerated", [Fault("kill", 1, 3), Fault("freeze", 0, 8)])
    assert run.value() == 12
    assert [incident["steps_redone"] for incident in run.incidents] == [0, 0]
    ranks = [list({tuple(line[:2]): line for line in run.lines(f"seen-{rank}")}.values()) for rank in range(2)]
    for epoch in range(2):
        samples = [sample for lines in ranks for line in lines if line[0] == epoch for sample in line[2]]
        assert sorted(samples) == list(range(SIZE))
    rng = np.random.default_rng(0)
    expected = [[number, rng.integers(1000)] for number in range(24)]
    assert [[line[3:] for line in lines] for lines in ranks] == [expected] * 2
