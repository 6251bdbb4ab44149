"""One process of a training run: worker.py FOLDER DEVICES [PROCESSES RANK PORT]."""

import json
import os
import sys

import jax
import numpy as np

folder, count, *cluster = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(count))
jax.config.update("jax_compilation_cache_dir", os.path.join(os.path.dirname(folder), "cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
if cluster:
    processes, rank, port = map(int, cluster)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        processes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

import dcontrol as dc  # noqa: E402
from dcontrol.training.search.candidate import Candidate  # noqa: E402
from tests.common import balancing, linear_plant  # noqa: E402

if stretches := int(os.environ.get("DIE_AFTER", 0)):
    advance, calls = Candidate.advance, iter(range(stretches))
    Candidate.advance = lambda *a: advance(*a) if next(calls, None) is not None else os._exit(9)

plant = linear_plant([[1.1, 0.1], [0, 1]], [[0], [1]], dt=0.1, discrete=True, sensor_noise=1e-4)
task, policy = balancing(plant, horizon=40), dc.PID([[3.0, 0.9]], dt=0.1)
x0 = np.random.default_rng(0).normal(size=(37, 2))
gradient = dc.compile(task, policy).value_and_grad(policy, x0)[1].kp
run = dc.train(task, policy, out=folder, effort=0.3, fast_mode_penalty=False, progress=False)
print(json.dumps({"gradient": np.asarray(gradient).tolist(), "cost": run.evaluation.cost}))
