"""Learn a plant from logs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..errors import InputError, SolveError
from ..model import signals
from ..model.log import Log, as_logs, check_same_signals
from ..model.plant import Plant
from ..runtime import checks
from ..runtime.arrays import is_eager
from . import stages
from .black_box import BlackBox
from .data import Data, pieces
from .fit import Fit, misses
from .grey_box import grey_box, standard_errors
from .model import Model

_KINDS = ("linear", "piecewise", "neural")
_MOST_WEIGHTS = 4000


def identify(
    logs: Log | Sequence[Log],
    *,
    states: int | None = None,
    model: str | Plant = "neural",
    angles: Sequence[Any] = (),
    input_limits: Any = None,
    seed: int = 0,
    width: int = 24,
    fit: Sequence[str] | None = None,
    x0: Any = None,
) -> Model:
    """Fit a state-space model, and its noise levels, by the extended Kalman filter's likelihood.

    Args:
        states: the model's order. By default it is chosen on held-out data.
        model: "linear", "piecewise", "neural", or a plant whose `params` are to be fitted,
            starting from the values that it has.
        angles: the outputs that wrap, in radians; by name or index.
        input_limits: the plant's. Logged inputs beyond them are taken to have been cut off.
        width: the hidden units of a neural or piecewise model.
        fit: for a plant, the names of the parameters to fit. By default all.
        x0: for a plant, a guess of the state at which the logs begin.
    """
    if not is_eager():
        raise InputError("`identify` cannot run under jit, vmap or grad.")
    logs = as_logs(logs)
    first, found = logs[0], pieces(logs)
    states = None if states is None else checks.count(states, "states")
    seed = checks.count(seed, "seed", least=0)
    with jax.enable_x64(True):
        if isinstance(model, Plant):
            check_same_signals(first, model.dt, model.inputs, model.outputs, "The log", "`model`")
            if states not in (None, len(model.states)) or len(angles) or input_limits is not None:
                raise InputError("A plant has its own `states`, `angles` and `input_limits`.")
            data = Data.of(found, model.signals)
            best = grey_box(model, data, fit, x0, seed)
            return _finished(best, stages.on_all_data(best, data), data, "grey box")
        if model not in _KINDS:
            raise InputError(f"`model` must be one of {_KINDS} or a plant, not {model!r}.")
        if fit is not None or x0 is not None:
            raise InputError("`fit` and `x0` go with a plant as the `model`.")
        angles = [angles] if isinstance(angles, str) else list(angles)
        angles = [dict(enumerate(first.outputs)).get(a, a) for a in angles]
        checks.known(angles, first.outputs, "angles")
        limits = signals.limits(input_limits, len(first.inputs), "input_limits")
        width = checks.count(width, "width") * (model != "linear")
        _check_size(states or min(len(first.outputs) + 2, 12), first, width)
        found = [piece.with_inputs(np.clip(piece.u, *limits)) for piece in found]
        search = BlackBox(found, np.isin(first.outputs, angles), seed)
        if model == "linear":
            best, final = search.linear(states)
        else:
            best, final = search.nonlinear(model, states, width)
        return _finished(best, final, search.data, model, limits)


def _check_size(states: int, log: Log, width: int) -> None:
    m, p = len(log.inputs), len(log.outputs)
    weights = (states + m + 1) * (states + width) + states * (width + p)
    if weights > _MOST_WEIGHTS or p > 64:
        raise InputError(
            f"This model has {p} outputs and about {weights} weights; the limits are 64 and "
            f"{_MOST_WEIGHTS}. Use fewer `states`, outputs or `width`, or dc.fit_latent."
        )


def _finished(best: Fit, fit: Fit, data: Data, kind: str, limits: Any = None) -> Model:
    """`best` has not seen the held-out rows, and `fit` has. A black box has `limits`."""
    few, n = data.sample(), len(fit.plant.states)
    error, y = misses(stages.with_its_noise(best, few.fitted()), data), data.joined("y")
    seen = ~np.isnan(error)
    with np.errstate(all="ignore"):
        rmse = np.sqrt(np.sum(np.where(seen, error, 0) ** 2, 0) / seen.sum(0))
    shown = slice(len(data.chunks[0].y))
    held_out = np.stack([y[shown], y[shown] + error[shown]])

    errors = standard_errors(fit, data) if limits is None else None
    fit = stages.with_its_noise(fit, few)
    examples = np.hstack([fit.errors(few).x, few.joined("held"), few.joined("acting")])
    examples = examples[stages.visited(few)]
    examples = examples[np.isfinite(examples).all(1)]
    if not len(examples):
        raise SolveError("The fit diverged. Try fewer `states`, or another `seed`.")
    plant, levels = fit.plant, np.exp(fit.noise.levels)
    if fit.prior.scale is best.prior.scale and kind in ("neural", "piecewise"):
        # A network errs more on new data than on its own, and a filter must allow for that.
        unseen = np.exp(stages.with_its_noise(best, few.held_out()).noise.levels)
        levels[:n] = np.maximum(levels, unseen)[:n]
    low, high = limits or plant.input_limits
    examples[:, :n] = signals.wrap(examples[:, :n], plant.signals.state_angles)
    plant = dataclasses.replace(
        plant,
        signals=dataclasses.replace(
            plant.signals, low=low, high=high, process_noise=levels[:n], sensor_noise=levels[n:]
        ),
        data=examples[np.linspace(0, len(examples) - 1, 256).astype(int), : -len(plant.inputs)],
    )
    samples = int(np.isfinite(y).any(1).sum())
    return Model(plant, rmse, fit.sizes[n:], held_out, errors, examples[:5000], kind, samples)
