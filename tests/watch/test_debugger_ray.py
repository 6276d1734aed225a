import re
import sys
from pathlib import Path


def test_breakpoint_sigusr1_and_attach_in_a_ray_actor(local_ray):
    driver = Path(__file__).with_name("debugger_driver.py")
    done = local_ray.head.run([sys.executable, driver], input="print('layers:', len(model))\ncontinue\n" * 3)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("\nlayers: 50\n") == 3
    assert len(re.findall(r"^debugger_driver.py:\d+ in train$", done.stdout, re.MULTILINE)) == 3
