"""Pendulum-v1: `train` on its equations, beside Stable-Baselines3's SAC, which is given no model.

Each runs in a new process, and its time includes imports and compilation.
"""

import json
import subprocess
import sys
import time
from typing import Any

from .timing import header, row

SEEDS, SAC_STEPS = 5, 20_000


def _ours(seed: int) -> Any:
    import dcontrol as dc
    from plants import pendulum

    return dc.train(pendulum.task(), seed=seed, progress=False).policy


def _sac(seed: int) -> Any:
    from stable_baselines3 import SAC

    model = SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=seed).learn(SAC_STEPS)
    return lambda y: model.predict(y, deterministic=True)[0]


def _measured(name: str, seed: int) -> list[float]:
    command = [sys.executable, "-m", __name__, name, str(seed), str(time.time())]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    header("learner", "seed", "return", "seconds", "ratio")
    result, theirs = _measured("sac", 0)
    row("SAC", 0, f"{result:.2f}", theirs, 1)
    for seed in range(SEEDS):
        result, ours = _measured("ours", seed)
        row("`train`", seed, f"{result:.2f}", ours, theirs / ours)


if __name__ == "__main__":
    policy = {"ours": _ours, "sac": _sac}[sys.argv[1]](int(sys.argv[2]))
    seconds = time.time() - float(sys.argv[3])
    from ..measures import pendulum_return

    print(json.dumps([pendulum_return(policy), seconds]))
