"""On the path of every process that the tests start. Collecting garbage less often nearly halves their imports."""

import gc

gc.set_threshold(500_000)
