import sys

from tests.runs.harness import assert_nothing_left

SCRIPT = """
import ray
from raywatch.sentinel.sentinel import Sentinel
ray.init()
controller = ray.remote(num_cpus=0)(type("Controller", (), {})).remote()
ray.get(controller.__ray_ready__.remote())
sentinel = ray.remote(num_cpus=0)(Sentinel).options(lifetime="detached").remote("run", controller._actor_id.hex())
ray.get(sentinel.reaches.remote([]))
"""


def test_a_sentinel_that_was_never_asked_for_a_heartbeat_ends_after_its_controller(local_ray):
    local_ray.head.run([sys.executable, "-c", SCRIPT], check=True)
    assert_nothing_left(local_ray)
