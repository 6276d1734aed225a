"""Imports DeepSpeed for CPUs."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed

# Its shared-memory all-reduce would be compiled first, and would pass Gloo by.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
