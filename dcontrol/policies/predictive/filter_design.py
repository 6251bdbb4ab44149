"""The noise, first-state prior and offsets with which a predictive controller estimates."""

import numpy as np
from jaxtyping import Float

from ...design.local_design import sensor_variances
from ...design.local_model import EPISODES, LocalModel, sample_episodes
from ...design.sizes import Values, scan, sqrt
from ...estimation.estimator import Estimator
from ...linear.dense import module, solve
from ...linear.equations.riccati import dare
from ...model.signals import wrap
from ...model.task import Task
from ...runtime.arrays import Array

_EXAMPLES = 32


def estimator_for(task: Task, model: LocalModel, offset_free: bool) -> Estimator:
    """Where the plant states no process noise, 3% of each input's scale is assumed.

    `filter_gain` chooses that level for an exact linear model. It is often so high that the state
    estimate absorbs a disturbance, and the offsets take many times as long to follow it.
    """
    xp, plant, n, m = module(model.A), task.plant, len(task.goal.x), len(task.goal.u)
    signals, eye, delay = plant.signals, xp.eye(n), plant.signals.delay_steps
    # The held inputs are known, so B is the effect of the one that acts, whenever it was sent.
    B = model.A[:n, n + (delay - 1) * m : n + delay * m] if delay else model.B[:n]
    A, C, x, sensor = model.A[:n, :n], model.C[:, :n], model.x_scale[:n], sensor_variances(model)
    level = 1e-4 if signals.process_noise.any() and plant.data is None else 0.03
    pace = sqrt(xp.sum((A - eye) ** 2, 1) + xp.sum(B**2, 1)) + 1 / task.horizon
    process = model.process[:n, :n] + level**2 * (B @ B.T + xp.diag((pace / 10) ** 2))
    starts = sample_episodes(task, EPISODES)[0].x0
    away = wrap(starts - starts[:1], signals.state_angles[None])
    mean, spread = starts[0] + away.mean(0), (away - away.mean(0)[None]) / x[None]
    first = spread.T @ spread / len(away) + (0.3 if plant.starts is None else 0.01) ** 2 * eye
    units = xp.concatenate([model.u_scale, x, model.y_scale])
    roots, offsets = [xp.linalg.cholesky(M) for M in (process, first)], xp.zeros((len(units), 0))
    if offset_free:
        steady = dare(A.T, C.T, process, xp.diag(sensor))
        # Where the state is measured, its estimate should agree with the sensors.
        ranks = [1, 0.1, 0.01] if plant.output is None else [1, 0.01, 0.1]
        offsets, effect = _offsets(A, B, C, steady.K.T, np.repeat(ranks, [m, n, len(C)]))
        # A random walk that lets the estimate follow a step within a tenth of an episode, unless
        # it would then be larger than is likely. Noisy sensors leave less room for a sensor bias.
        drift = solve(effect, xp.linalg.cholesky(C @ steady.P @ C.T + xp.diag(sensor)))
        drift *= min(0.3, 20 / task.horizon)
        likely = xp.where(offsets[:m].any(0), 0.03, 0.01 if signals.sensor_noise.any() else 0.03)
        drift /= xp.maximum(1, sqrt(task.horizon * xp.sum(drift**2, 1)) / likely)[:, None]
        apart = xp.zeros((n, len(C)))
        roots = [xp.block([[root, apart], [apart.T, drift]]) for root in roots]
        x, mean = xp.pad(x, (0, len(C)), constant_values=1), xp.pad(mean, (0, len(C)))
    return Estimator(
        offsets * units[:, None],
        roots[0] * x[:, None],
        xp.sqrt(sensor) * model.y_scale,
        mean,
        roots[1] * x[:, None],
        xp.concatenate([task.goal.x[None], starts[: _EXAMPLES - 1]]),
        exact=plant.output is None and not (offset_free or signals.sensor_noise.any()),
    )


def _offsets(
    A: Values, B: Values, C: Float[Values, "p n"], gain: Float[Array, "n p"], priority: Values
) -> tuple[Float[Values, "all p"], Float[Values, "p p"]]:
    """One offset for each output, as offset-free control needs (Pannocchia and Rawlings, 2003).

    They are picked by pivoted Gram-Schmidt, to explain any steady innovation of the filter with
    the predictor `gain`. The results are their columns among the offsets of (input, state, output),
    and the steady innovation for a unit of each.
    """
    xp, (p, n) = module(A), C.shape
    into_state = xp.concatenate([B, xp.eye(n), -gain], 1)
    effect = C @ solve(xp.eye(n) - A + gain @ C, into_state)
    effect += xp.eye(p, effect.shape[1], B.shape[1] + n)
    size = sqrt(xp.sum(effect**2, 0))
    shows = size > np.finfo(A.dtype).eps ** 0.6 * sqrt(xp.sum(into_state**2, 0))

    def pick(remainder: Values) -> tuple[Values, Values]:
        lengths = sqrt(xp.sum(remainder**2, 0))
        best = xp.argmax(lengths * priority)
        direction = remainder[:, best] / xp.where(lengths[best] > 0, lengths[best], 1)
        return remainder - xp.outer(direction, direction @ remainder), best

    picked = scan(pick, effect / xp.where(shows, size, np.inf)[None], p)
    return xp.eye(len(size))[:, picked], effect[:, picked]
