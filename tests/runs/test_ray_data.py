"""Ray Data through faults. The job's weights count the rows, so they show what was really trained on."""

from collections import defaultdict

from tests.runs.faults import Fault
from tests.runs.harness import Run
from tests.runs.rows import EPOCHS, ROWS, is_kept

ONCE_EACH = [[int(is_kept({"id": row})) for row in range(ROWS)]] * EPOCHS
SMALL_READS = {"RAY_DATA_PARQUET_FOOTER_NUM_ACTORS": "4", "RAY_DATA_PARQUET_BIN_PACKING_BYTES": "500"}


def batches_by_step(run, rank):
    found = defaultdict(list)
    for path in run.folder.glob(f"rows-{rank}-*"):
        for step, *rows in map(str.split, path.read_text().splitlines()):
            found[int(step)].append(rows)
    return found


def test_a_shuffle_in_memory_through_crashes_and_a_relaunch_with_more_workers(local_ray):
    job = {"job": "rows.count_rows", "dataset": "from_memory", "config": {"step_s": 0}}
    both = [Fault("kill", rank, 25) for rank in (0, 1)]  # With no survivor, the run goes back to a snapshot.
    faults = [Fault("kill", 0, 19), *both, Fault("bug", 1, 29)]
    first = Run(local_ray, faults=faults, failures={"max_failures": 2}, **job)
    assert "a bug of the user's own" in first.finish()["message"]
    assert len(batches_by_step(first, 1)[19]) > 1
    for tries in batches_by_step(first, 1).values():
        assert all(rows == tries[0] for rows in tries), "with as many workers, a step gets the same batch again"

    second = Run(local_ray, name=first.name, workers=3, **job)
    assert second.value() == ONCE_EACH
    assert min(batches_by_step(second, 2)) == 29
    assert "epoch starts again" not in first.output + second.output


def test_parquet_through_a_node_lost_after_an_update_and_a_notice(cluster, request):
    cluster.add_node(labels={"role": "data"})
    run = Run(
        cluster,
        "rows.count_rows",
        [Fault("vanish", 0, 9, point="updated"), Fault("notice", 1, 20, seconds=6, after=0)],
        dataset="from_parquet",
        workers=(1, 3),
        scaling={"label_selector": {"role": "!data"}},
        config={"parquet": str(cluster.shared / request.node.name), "step_s": 0, "slow_from": 20},
        env=SMALL_READS,
        linger=True,
    )
    run.wait(lambda: len(run.lines("incidents")) >= 2, "the move")
    run.hurry()
    assert run.value() == ONCE_EACH
    assert run.story == [("node_lost", [0], 0), ("preemption", [1], 0)]
    assert [attempt["workers"] for attempt in run.status["attempts"]] == [3, 2, 1]
    assert "rescued after the update of step 10" in run.incidents[0]["note"]
