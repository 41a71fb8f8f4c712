"""The first batch of a new Python worker, on a new host and on one that has run a job."""

import json
import os
import subprocess
import sys

WORKER = """
import json, sys, time
started = time.perf_counter()
import numpy as np
from sparknorm import nn, optim
net = nn.Sequential(nn.MulConstant(2), nn.BatchNorm(8), nn.Normalize())
x = np.ones((4, 8), np.float32)
if {train}:
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm(8), nn.ReLU(), nn.Linear(8, 2))
    optim.Trainer(net, optim.SGD(0.1), nn.CrossEntropy()).step(x, [0, 1, 0, 1])
else:
    net.predict(x)
seconds = time.perf_counter() - started
modules = [m for name, m in sys.modules.items() if name.startswith("sparknorm.kernels.jit.")]
loops = {f for m in modules for f in vars(m).values() if hasattr(f, "stats")}
print(json.dumps([seconds, sum(len(f.stats.cache_misses) for f in loops)]))
"""


def first_batches(scratch):
    """Rows of: the work, then seconds and kernels compiled for the first and the second worker."""
    for work, train in {"Transform": False, "MLP training step": True}.items():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(scratch / f"numba-{train}")}
        command = [sys.executable, "-c", WORKER.format(train=train)]
        first, second = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
        )
        yield work, *first, *second
