"""Identify the cascaded tanks, and run each model free over the test record.

DCONTROL_REFERENCE_DATA=FOLDER python -m experiments.measured_logs [SEEDS]

The data are by M. Schoukens, P. Mattsson, T. Wigren and J.-P. Noël (doi:10.4121/12960104).
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

import dcontrol as dc
from experiments.benchmarks.timing import header, row
from plants import tanks


def main(seeds: int = 3) -> None:
    path = Path(os.environ["DCONTROL_REFERENCE_DATA"], "logs", "cascaded_tanks.csv")
    fit, test = (dc.read_log(path, inputs=f"u{s}", outputs=f"y{s}", dt=4) for s in ("Est", "Val"))
    header("Model", "States", "Test RMSE (V) for each seed", "Seconds for the first")
    for kind in ("linear", "piecewise", "neural", tanks.plant()):
        errors, times = [], []
        for seed in range(1 if kind == "linear" else seeds):
            start = time.perf_counter()
            model = dc.identify(fit, model=kind, seed=seed)
            times.append(time.perf_counter() - start)
            errors.append(f"{np.sqrt(np.mean((model.simulate(test) - test.y) ** 2)):.3f}")
        row(model.kind, len(model.plant.states), ", ".join(errors), times[0])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
