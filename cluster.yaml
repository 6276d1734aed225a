# A Ray cluster on Google Cloud: a small on-demand head, and spot GPU workers that come and go with demand.
# Replace YOUR_PROJECT (twice) and YOUR_BUCKET (once). Then, from this folder:
#
#     ray up -y cluster.yaml
#     ray submit cluster.yaml examples/image_classifier.py
#     ray down -y cluster.yaml
#
# See docs/gcp.md. Keep every top-level key: one that is left out gets Ray's default, and those do harm here.

cluster_name: raywatch
max_workers: 8
upscaling_speed: 8  # replace all the workers at once, if they are preempted together
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

head_node_type: head

available_node_types:
  head:
    resources: {CPU: 0}  # keeps training off the machine that runs the controller
    node_config:
      machineType: n2-standard-4
      disks:
        - &boot_disk
          boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 150
            diskType: zones/us-central1-a/diskTypes/pd-balanced  # in the zone above. G2 takes no standard disk
            # Ubuntu 24.04 has Python 3.12. Ray has no wheel for 22.04's Python 3.10.
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580

  spot_gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      machineType: g2-standard-8  # comes with one L4
      disks:
        - *boot_disk
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
        automaticRestart: false
        preemptionNoticeDuration: {seconds: 120}  # keep --notice-s below equal to this
      # Ray gives workers no account, so they could not write checkpoints. This is the one that `ray up` makes for
      # the head, limited by its scope to storage.
      serviceAccounts:
        - email: ray-autoscaler-sa-v1@YOUR_PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/devstorage.read_write]

# Only what the package is built from: Ray reads every file of a mounted folder, even an excluded virtualenv.
file_mounts:
  ~/raywatch-src/raywatch: ./raywatch
  ~/raywatch-src/pyproject.toml: ./pyproject.toml
  ~/raywatch-src/README.md: ./README.md
rsync_exclude: [__pycache__]

setup_commands:
  - |
    cat > ~/.raywatch-env <<'END'
    export RAYWATCH_STORAGE='gs://YOUR_BUCKET/runs'
    export PATH="$HOME/raywatch-venv/bin:$PATH"
    # The image's login shell sets NCCL up for gIB, Google's RDMA network. Without that network, NCCL then fails.
    if [[ $NCCL_NET == gIB || $LD_LIBRARY_PATH == */gib/* ]] && ! compgen -G '/sys/class/infiniband/*' > /dev/null; then
      unset ${!NCCL_*}
      LD_LIBRARY_PATH=$(tr : '\n' <<< "$LD_LIBRARY_PATH" | grep -v /gib/ | paste -sd :)
    fi
    END
    grep -qs raywatch-env ~/.bashrc || echo '. ~/.raywatch-env' >> ~/.bashrc
  # A VM that has just booted may still be running its own apt.
  - >-
    /usr/bin/python3 -c 'import ensurepip' 2> /dev/null ||
    timeout 600 sh -c 'until sudo apt-get update -q && sudo apt-get install -qy python3-venv; do sleep 5; done'
  - /usr/bin/python3 -m venv ~/raywatch-venv && ~/raywatch-venv/bin/pip install -q uv
  # Exact versions, because a worker that starts next week must match the head. Add your own packages here.
  - >-
    ~/raywatch-venv/bin/uv pip install --python ~/raywatch-venv --reinstall-package raywatch
    ~/raywatch-src ray==2.61.0 torch==2.13.0 scikit-learn==1.9.1

head_setup_commands:
  - ~/raywatch-venv/bin/uv pip install --python ~/raywatch-venv google-api-python-client

worker_setup_commands: []

# `nohup setsid -f` lets a process outlive the SSH session that starts it.
head_start_ray_commands:
  # `ray stop` does not know the panel that an earlier `ray up` started.
  - >-
    panel=$(cat ~/raywatch-panel.pid 2> /dev/null) && grep -qsz '^dashboard$' /proc/$panel/cmdline && kill $panel;
    ray stop
  - >-
    ulimit -n 65536 2> /dev/null || ulimit -n hard;
    ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --proxy-server-url=http://127.0.0.1:8266
  # raywatch's trainer makes this folder itself. Ray Tune and TorchTrainer lack the rights to make a bucket's first one.
  - >-
    timeout 60 python -c 'import os, pyarrow.fs, raywatch.files;
    raywatch.files.prepare_bucket(*pyarrow.fs.FileSystem.from_uri(os.environ["RAYWATCH_STORAGE"]))'
    || echo "Cannot reach $RAYWATCH_STORAGE yet"
  - >-
    nohup setsid -f sh -c 'echo $$ > ~/raywatch-panel.pid; exec raywatch dashboard --port 8266'
    < /dev/null >> ~/raywatch-panel.log 2>&1

worker_start_ray_commands:
  - ray stop
  # Before Ray, so that no work reaches this VM unwatched.
  - >-
    nohup setsid -f raywatch notices gce --notice-s 120 --address $RAY_HEAD_IP:6379
    < /dev/null >> ~/raywatch-notices.log 2>&1
  - >-
    ulimit -n 65536 2> /dev/null || ulimit -n hard;
    ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
