"""Real Ray clusters on one machine, for tests and benchmarks.

The calling process never joins Ray: start drivers with `cluster.head.run(...)` or `cluster.head.popen(...)`.
"""

from testbed.cluster import Cluster
from testbed.local import LocalRay
from testbed.namespaces import why_no_namespaces
from testbed.node import Node
from testbed.waiting import wait_until

__all__ = ["Cluster", "LocalRay", "Node", "wait_until", "why_no_namespaces"]
