import pytest

from raywatch.diagnose.evidence import Frame, Stack
from raywatch.diagnose.stacks import format_stacks, user_frame, waits_in
from raywatch.diagnose.words import format_ranks

STDLIB = "/opt/conda/lib/python3.12"
PACKAGES = f"{STDLIB}/site-packages"
PLUMBING = (
    Frame(f"{STDLIB}/threading.py", 1030, "_bootstrap"),
    Frame(f"{PACKAGES}/ray/train/v2/_internal/execution/worker_group/thread_runner.py", 38, "_run_target"),
    Frame("/src/raywatch/raywatch/ray_train/worker.py", 9, "run"),
)
TRAIN = Frame("/app/train.py", 40, "train")
GET_ITEM = Frame("/app/data.py", 88, "__getitem__")
ALL_REDUCE = Frame(f"{PACKAGES}/torch/distributed/distributed_c10d.py", 3000, "all_reduce")
WAIT = Frame(f"{STDLIB}/threading.py", 355, "wait")


def training(*frames, pid=1):
    return Stack(pid, f"TrainingThread({pid})", PLUMBING + frames, training=True)


@pytest.mark.parametrize(
    ("file", "users"),
    [
        ("/tmp/ray/session_1/runtime_resources/working_dir_files/_ray_pkg_1/model.py", True),
        ("/src/raywatch/examples/gpt.py", True),
        (f"{STDLIB}/queue.py", False),
        ("/usr/lib64/python3.10/socket.py", False),
        ("/usr/lib/python3/dist-packages/PIL/Image.py", False),
        (f"{PACKAGES}/raywatch/trainer.py", False),
        ("/src/raywatch/raywatch/worker/track.py", False),
        ("<frozen importlib._bootstrap>", False),
        ("/tmp/torchinductor_me/ab/cab.py", False),
    ],
)
def test_the_users_frame(file, users):
    inner = Frame(file, 1, "f")
    assert user_frame(training(TRAIN, inner, WAIT)) == (inner if users else TRAIN)


def test_without_a_users_frame_the_innermost_stands_in():
    assert user_frame(training(WAIT)) == WAIT
    assert user_frame(Stack(1, "empty", ())) is None


def test_waits_in_names_the_call_that_the_user_made():
    outer = Frame(ALL_REDUCE.file, 1, "broadcast_object_list")
    assert waits_in(training(TRAIN, outer, Frame(ALL_REDUCE.file, 2, "broadcast"))) == "broadcast_object_list"
    assert waits_in(training(TRAIN, Frame("/app/net.py", 1, "recv"), Frame(ALL_REDUCE.file, 1, "get_rank"))) is None


@pytest.mark.parametrize(
    ("ranks", "text"), [([3], "rank 3"), ([5, 1, 0, 2, 2], "ranks 0-2, 5"), ({4, 6}, "ranks 4, 6"), ([], "no rank")]
)
def test_format_ranks(ranks, text):
    assert format_ranks(ranks) == text


def test_equal_ranks_are_grouped_and_the_odd_one_comes_first():
    helper = Stack(1, "helper", (PLUMBING[0], WAIT))
    by_rank = {rank: [training(TRAIN, ALL_REDUCE, pid=rank), *[helper] * rank] for rank in (0, 1, 2, 5)}
    by_rank[3] = [
        training(TRAIN, WAIT),
        Stack(1, "uploader", (PLUMBING[0], Frame("/app/io.py", 7, "upload"))),
        *(Stack(pid, "MainThread", (GET_ITEM,), child=True) for pid in (8, 9)),
    ]
    by_rank[4] = []
    assert format_stacks(by_rank).splitlines() == [
        "rank 3:",
        "  training thread",
        "    /app/train.py:40 in train",
        "    threading.py:355 in wait",
        "  other thread",
        "    /app/io.py:7 in upload",
        "  2 child processes",
        "    /app/data.py:88 in __getitem__",
        "",
        "rank 4:",
        "  no stacks could be read",
        "",
        "ranks 0-2, 5:",
        "  training thread",
        "    /app/train.py:40 in train",
        "    torch/distributed/distributed_c10d.py:3000 in all_reduce",
    ]


def test_recursion_is_folded_and_names_stay_text():
    text = format_stacks({0: [training(*[Frame("/app/\x1b[2J.py", 1, "f")] * 900)]})
    assert text.splitlines()[2:] == ["    /app/\\x1b[2J.py:1 in f (900 times)"]
