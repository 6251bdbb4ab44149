"""`value_and_grad` at a large batch, beside the kernels alone of Dr.Jit's LLVM back end.

Dr.Jit has no reverse mode for such a loop, so it traces all the steps at every call. That time, and
its compilation, are left out. So is the sum of its episodes' gradients: with a copy of the weights
for each episode it needs no atomic additions. Ours is the whole call from Python.
"""

from typing import Any

import drjit as dr
import numpy as np
from drjit.llvm.ad import ArrayXf, Float

import dcontrol as dc

from .machines import MACHINES
from .rollouts import difference, near_lqr, rk4, starts, task_of
from .timing import header, row, seconds

STEPS, BATCH = 40, 32768


def _pendulums(x: Any, u: Any) -> Any:
    n = len(x) // 2
    pull = [sum(x[j] - x[i] for j in (i - 1, i + 1) if 0 <= j < n) for i in range(n)]
    pull[0], pull[-1] = pull[0] + u[0], pull[-1] + u[1]
    rates = [x[n + i] for i in range(n)]
    return ArrayXf(rates + [4 * pull[i] - 9.81 * dr.sin(x[i]) - 0.2 * rates[i] for i in range(n)])


def _theirs(gain: np.ndarray, x0: np.ndarray, dt: float) -> tuple[float, tuple]:
    """The seconds that its kernels took, and the mean cost and its gradient."""
    weights = [[dr.opaque(Float, float(w), len(x0)) for w in line] for line in gain]
    dr.enable_grad(weights)
    x, total = ArrayXf(np.ascontiguousarray(x0.T)), Float(0)
    dr.eval(x)
    with dr.scoped_set_flag(dr.JitFlag.KernelHistory):
        for _ in range(STEPS):
            u = ArrayXf([dr.dot(ArrayXf(line), x) for line in weights])
            total += dr.dot(x, x) + 0.1 * dr.dot(u, u)
            x = rk4(_pendulums, x, u, dt)
        dr.backward(total / len(x0))
        slopes = dr.grad(weights)
        dr.eval(total, slopes)
        dr.sync_thread()
        taken = sum(kernel["execution_time"] for kernel in dr.kernel_history()) / 1e3
    sums = [[w.numpy().sum(dtype=float) for w in line] for line in slopes]
    return taken, (np.mean(total.numpy()), np.array(sums))


def main(sizes: tuple[int, ...] = (4, 12, 24)) -> None:
    header("states", "dcontrol (ms)", "Dr.Jit's kernels (ms)", "ratio", "difference")
    for states in sizes:
        machine = MACHINES["pendulums"]._replace(states=states)
        task, x0 = task_of(machine, STEPS), starts(BATCH, states)
        policy = near_lqr(task, ())
        program, ours, theirs = dc.compile(task, policy), [], []
        for _ in range(4):
            taken, found = _theirs(np.asarray(policy.weights[0]), np.asarray(x0), machine.dt)
            theirs.append(taken)
            ours += seconds(lambda p=program, k=policy, x=x0: p.value_and_grad(k, x), budget=0.2)
        apart = difference(program.value_and_grad(policy, x0), found)
        mine, peer = np.median(ours[1:]), np.median(theirs[1:])
        row(states, 1e3 * mine, 1e3 * peer, peer / mine, f"{apart:.0e}")
