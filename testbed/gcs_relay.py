"""Runs on the head and answers `gcs.Gcs`, a JSON line at a time. It is no driver, so it starts no job or worker."""

import json
import os
import sys
import time
from typing import Any

import grpc
from ray._private.state import GlobalState
from ray._raylet import GcsClient, GcsClientOptions  # type: ignore[attr-defined]
from ray.core.generated import autoscaler_pb2, common_pb2, gcs_service_pb2, gcs_service_pb2_grpc


class Relay:
    def __init__(self, address: str) -> None:
        self._address = address
        self._client = GcsClient(address=address)
        self._state = GlobalState()
        self._state._initialize_global_state(
            GcsClientOptions.create(address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False)
        )

    def nodes(self) -> dict[str, str]:
        """The id of each node that Ray takes to be alive, by address."""
        return {node["NodeManagerAddress"]: node["NodeID"] for node in self._state.node_table() if node["Alive"]}

    def draining(self) -> dict[str, int]:
        """Deadlines in Unix milliseconds, by node id."""
        return self._state.get_draining_nodes()

    def actors(self) -> list[dict[str, Any]]:
        return [
            {"class": actor["ActorClassName"], "address": actor["Address"]["IPAddress"], "pid": actor["Pid"]}
            for actor in self._state.actor_table(None).values()
            if actor["State"] != "DEAD"
        ]

    def placement_groups(self) -> list[str]:
        groups = self._state.placement_group_table().items()
        return [f"{group['name'] or key} ({group['state']})" for key, group in groups if group["state"] != "REMOVED"]

    def drain(self, node_id: str, seconds: float) -> None:
        reason = autoscaler_pb2.DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
        accepted, why = self._client.drain_node(node_id, reason, "test", int((time.time() + seconds) * 1000))
        if not accepted:
            raise RuntimeError(why)

    def forget(self, node_id: str) -> None:
        """Say the goodbye that a vanished raylet never said, which spares the wait for Ray's health checks."""
        request = gcs_service_pb2.UnregisterNodeRequest(node_id=bytes.fromhex(node_id))
        request.node_death_info.reason = common_pb2.NodeDeathInfo.EXPECTED_TERMINATION
        metadata = [
            ("authorization", f"Bearer {os.environ['RAY_AUTH_TOKEN']}"),
            ("ray_cluster_id", self._client.cluster_id.hex()),
        ]
        with grpc.insecure_channel(self._address) as channel:
            gcs_service_pb2_grpc.NodeInfoGcsServiceStub(channel).UnregisterNode(request, metadata=metadata, timeout=60)


def main() -> None:
    # Ray's own messages must not land among the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    relay = Relay(os.environ["RAY_ADDRESS"])
    for line in sys.stdin:
        question, *arguments = json.loads(line)
        try:
            reply = {"answer": getattr(relay, question)(*arguments)}
        except Exception as error:
            reply = {"error": repr(error)}
        print(json.dumps(reply), file=answers, flush=True)


if __name__ == "__main__":
    main()
