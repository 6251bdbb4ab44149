"""Learn a plant from logs."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from ..errors import InputError, SolveError
from ..model import signals
from ..model.log import Log, as_logs, check_same_signals
from ..model.plant import Plant
from ..runtime import checks
from ..runtime.arrays import ArrayLike, is_eager
from .black_box import BlackBox
from .data import Data, packed, usable_pieces
from .fit import Fit, filtered_rows, on_all_data, with_likeliest_noise
from .grey_box import grey_box, standard_errors
from .model import Model
from .selection import held_out_errors

_KINDS = ("linear", "piecewise", "neural")
_MOST_WEIGHTS = 4000


def identify(
    logs: Log | Sequence[Log],
    *,
    states: int | None = None,
    model: str | Plant = "neural",
    angles: Sequence[str | int] = (),
    input_limits: signals.Limits | None = None,
    seed: int = 0,
    width: int = 24,
    fit: Sequence[str] | None = None,
    x0: ArrayLike | None = None,
) -> Model:
    """Fit a state-space model, and its noise levels, by the prediction-error method.

    That is maximum likelihood, with the likelihood from an extended Kalman filter.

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
    first, pieces = logs[0], usable_pieces(logs)
    states = None if states is None else checks.count(states, "states")
    seed = checks.count(seed, "seed", least=0)
    with jax.enable_x64(True):
        if isinstance(model, Plant):
            check_same_signals(first, model.dt, model.inputs, model.outputs, "The log", "`model`")
            if states not in (None, len(model.states)) or len(angles) or input_limits is not None:
                raise InputError("A plant has its own `states`, `angles` and `input_limits`.")
            data = packed(pieces, model.signals)
            best = grey_box(model, data, fit, x0, seed)
            return _finished(best, on_all_data(best, data), data, "grey box")
        if model not in _KINDS:
            raise InputError(f"`model` must be one of {_KINDS} or a plant, not {model!r}.")
        if fit is not None or x0 is not None:
            raise InputError("`fit` and `x0` go with a plant as the `model`.")
        by_index: dict[str | int, str] = dict(enumerate(first.outputs))
        angles = [angles] if isinstance(angles, str) else list(angles)
        angles = [by_index.get(a, a) for a in angles]
        checks.known(angles, first.outputs, "angles")
        limits = signals.limits(input_limits, len(first.inputs), "input_limits")
        width = checks.count(width, "width") * (model != "linear")
        _check_size(states or min(len(first.outputs) + 2, 12), first, width)
        pieces = [piece.with_inputs(np.clip(piece.u, *limits)) for piece in pieces]
        search = BlackBox(pieces, np.isin(first.outputs, angles), seed)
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


def _finished(
    best: Fit, fit: Fit, data: Data, kind: str, limits: tuple[np.ndarray, np.ndarray] | None = None
) -> Model:
    """`best` has not seen the held-out rows, and `fit` has. A black box has `limits`."""
    few, n = data.subset(), len(fit.plant.states)
    error, y = held_out_errors(with_likeliest_noise(best, few.training()), data), data.y
    with np.errstate(all="ignore"):
        rmse = np.sqrt(np.nansum(error**2, 0) / np.sum(~np.isnan(error), 0))
    held_out = np.stack([y[: data.length], y[: data.length] + error[: data.length]])

    errors = standard_errors(fit, data) if limits is None else None
    fit = with_likeliest_noise(fit, few)
    examples = np.hstack([fit.errors(few).x, few.held, few.acting])[filtered_rows(few)]
    examples = examples[np.isfinite(examples).all(1)]
    if not len(examples):
        raise SolveError("The fit diverged. Try fewer `states`, or another `seed`.")
    plant, levels = fit.plant, np.exp(fit.noise.levels)
    if fit.prior.scale is best.prior.scale and kind in ("neural", "piecewise"):
        # A network errs more on new data than on its own, and a filter must allow for that. The
        # levels of `best` apply only if `fit` descends from it, and so has the same states.
        unseen = np.exp(with_likeliest_noise(best, few.held_out()).noise.levels)
        levels[:n] = np.maximum(levels, unseen)[:n]
    low, high = limits or plant.input_limits
    examples[:, :n] = signals.wrap(examples[:, :n], plant.signals.state_angles)
    plant = replace(
        plant,
        signals=replace(
            plant.signals, low=low, high=high, process_noise=levels[:n], sensor_noise=levels[n:]
        ),
        data=examples[np.linspace(0, len(examples) - 1, 256).astype(int), : -len(plant.inputs)],
    )
    samples = int(np.isfinite(y).any(1).sum())
    return Model(plant, rmse, fit.sizes[n:], held_out, errors, examples[:5000], kind, samples)
