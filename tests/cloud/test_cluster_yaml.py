"""cluster.yaml, checked without any call to a cloud."""

import copy
import json
import re
import subprocess
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from testbed import Cluster, wait_until
from testbed.metadata import NodeMetadata
from tests.launcher.image import GIB_PROFILE

ROOT = Path(__file__).parents[2]
TEXT = (ROOT / "cluster.yaml").read_text()
CONFIG = yaml.safe_load(TEXT)
HEAD, WORKER = (CONFIG["available_node_types"][name]["node_config"] for name in ("head", "spot_gpu"))
JSON_TYPES = {"string": str, "boolean": bool, "integer": int, "array": list, "object": dict}


@pytest.fixture(scope="module")
def schemas():
    document = files("googleapiclient") / "discovery_cache/documents/compute.v1.json"
    return json.loads(document.read_text())["schemas"]


def mismatches(value, schema, schemas, path="node_config"):
    """Where `value` departs from a schema of the Compute API's discovery document."""
    schema = schemas.get(schema.get("$ref"), schema)
    expected = (int, str) if schema.get("format") == "int64" else JSON_TYPES[schema["type"]]
    if not isinstance(value, expected) or value not in schema.get("enum", [value]):
        yield path
    elif isinstance(value, list):
        for item in value:
            yield from mismatches(item, schema["items"], schemas, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            if field := schema.get("properties", {}).get(key, schema.get("additionalProperties")):
                yield from mismatches(item, field, schemas, f"{path}.{key}")
            else:
                yield f"{path}.{key}"


def test_ray_accepts_it_and_adds_no_command_of_its_own():
    prepared = prepare_config(copy.deepcopy(CONFIG))
    validate_config(prepared)
    commands = {key for key in prepared if key.endswith("_commands") and prepared[key]}
    assert commands <= set(CONFIG)
    assert set(prepared["available_node_types"]) == {"head", "spot_gpu"}


@pytest.mark.parametrize("node_config", [HEAD, WORKER], ids=["head", "worker"])
def test_the_compute_api_accepts_it(node_config, schemas):
    assert not list(mismatches(node_config, schemas["Instance"], schemas))


@pytest.mark.parametrize(
    "scheduling",
    [[{"preemptible": True}], {"provisioningModel": "spot"}, {"preemptionNotice": {}}, {"automaticRestart": "no"}],
)
def test_that_check_finds_mistakes(scheduling, schemas):
    assert list(mismatches({"scheduling": scheduling}, schemas["Instance"], schemas))


def test_only_workers_are_spot_and_their_watcher_knows_the_notice():
    assert "scheduling" not in HEAD
    assert WORKER["scheduling"]["provisioningModel"] == "SPOT"
    assert WORKER["scheduling"]["preemptionNoticeDuration"] == {"seconds": 120}
    assert "notices gce --notice-s 120 " in " ".join(CONFIG["worker_start_ray_commands"])


def test_workers_may_write_the_bucket_and_do_nothing_else():
    from ray.autoscaler._private.gcp import config as gcp

    email = gcp.SERVICE_ACCOUNT_EMAIL_TEMPLATE.format(
        account_id=gcp.DEFAULT_SERVICE_ACCOUNT_ID, project_id=CONFIG["provider"]["project_id"]
    )
    scope = "https://www.googleapis.com/auth/devstorage.read_write"
    assert WORKER["serviceAccounts"] == [{"email": email, "scopes": [scope]}]
    assert "roles/storage.objectAdmin" in gcp.DEFAULT_SERVICE_ACCOUNT_ROLES


def test_no_dashboard_is_open_to_the_network():
    assert "--dashboard-host=127.0.0.1" in " ".join(CONFIG["head_start_ray_commands"])
    assert "0.0.0.0" not in TEXT and CONFIG["auth_mode"] == "token"


def test_the_user_edits_only_the_project_and_the_bucket():
    assert set(re.findall(r"YOUR_\w+", TEXT)) == {"YOUR_PROJECT", "YOUR_BUCKET"}


def test_nodes_get_the_versions_that_are_tested_and_every_file_the_build_needs():
    pins = dict(re.findall(r"([\w-]+)==([\d.]+)", " ".join(CONFIG["setup_commands"])))
    tested = dict(re.findall(r"^([\w-]+)==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    assert pins == {name: tested[name] for name in ("ray", "torch", "scikit-learn")}
    mounted = {Path(source).name for source in CONFIG["file_mounts"].values()}
    named = {path.name for path in ROOT.iterdir() if f'"{path.name}"' in (ROOT / "pyproject.toml").read_text()}
    assert all((ROOT / name).exists() for name in mounted)
    assert {"pyproject.toml", "raywatch"} | {name for name in named if (ROOT / name).is_file()} <= mounted


def test_the_image_has_a_python_that_ray_supports_and_the_disk_suits_g2():
    for node_config in (HEAD, WORKER):
        [disk] = (each["initializeParams"] for each in node_config["disks"])
        assert "-ubuntu-2404-" in disk["sourceImage"]
        assert disk["diskType"] == f"zones/{CONFIG['provider']['availability_zone']}/diskTypes/pd-balanced"


@pytest.mark.parametrize(
    ("login", "rdma", "left"),
    [
        (GIB_PROFILE, False, {"LD_LIBRARY_PATH": "/usr/local/cuda/lib64"}),
        (GIB_PROFILE, True, None),
        ("export NCCL_NET=Socket NCCL_DEBUG=INFO LD_LIBRARY_PATH=/usr/lib", False, None),
    ],
    ids=["an L4", "a machine with the network", "another image"],
)
def test_a_login_keeps_gib_s_settings_only_where_they_work(tmp_path, login, rdma, left):
    (tmp_path / ("rdma/mlx5_0" if rdma else "rdma")).mkdir(parents=True)
    env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    setup = CONFIG["setup_commands"][0].replace("/sys/class/infiniband", str(tmp_path / "rdma"))
    subprocess.run(["bash", "-c", setup], env=env, check=True)

    def settings(script):
        shown = subprocess.check_output(["bash", "-c", f"{login}\n{script}\nenv"], env=env, text=True)
        return dict(re.findall(r"^(NCCL_\w+|LD_LIBRARY_PATH)=(.*)", shown, re.MULTILINE))

    assert settings(". ~/.bashrc") == (left or settings(""))


def test_the_bucket_reaches_later_shells_however_often_setup_runs(tmp_path):
    env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    for bucket in ("old", "new"):
        subprocess.run(["bash", "-c", f"({CONFIG['setup_commands'][0].replace('YOUR_BUCKET', bucket)})"], env=env)
    shown = subprocess.check_output(["bash", "-c", ". ~/.bashrc; echo $RAYWATCH_STORAGE $PATH"], env=env, text=True)
    assert shown.split() == ["gs://new/runs", f"{tmp_path}/raywatch-venv/bin:/usr/bin:/bin"]


@pytest.mark.ray
@pytest.mark.namespaces
def test_a_workers_start_commands_leave_it_watched():
    with Cluster(nodes=0) as cluster:
        node = cluster.add_machine({"GCE_METADATA_HOST": NodeMetadata.host, "RAY_HEAD_IP": cluster.head.address})
        metadata = NodeMetadata(node)
        ask = ["python", "-c", "from raywatch.cloud.presence import missing_watcher; print(missing_watcher())"]
        assert "no notice watcher" in node.run(ask).stdout
        for command in CONFIG["worker_start_ray_commands"]:
            node.run(["bash", "-c", command], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(lambda: node.address in cluster.gcs.ask("nodes"), 120, "the worker to join")
        wait_until(lambda: node.run(ask).stdout == "None\n", 120, "the watcher to show itself")
        metadata.preempt()
        wait_until(lambda: node.address not in cluster.gcs.ask("nodes"), 120, "the idle worker to be drained away")
        assert "Compute Engine is preempting" in (node.home / "raywatch-notices.log").read_text()
