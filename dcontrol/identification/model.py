"""What `identify` returns."""

import os
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PyTree

from ..errors import InputError
from ..estimation.sequence import plant_inputs
from ..estimation.states import smooth_states
from ..model.log import Log, check_same_signals, held_inputs
from ..model.plant import Plant
from ..runtime import checks
from ..runtime.arrays import Array
from ..runtime.jit import jit
from ..runtime.precision import precise
from ..runtime.registry import stored

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@stored("Model")
class Model(eqx.Module):
    """A plant that was fitted to logs.

    The last fifth of each log was held out to choose the model and to measure `rmse`, and was then
    fitted too. So `rmse` and `held_out` are those of the model before that last fit.
    """

    plant: Plant
    rmse: Float[Array, " p"]
    """Each output's root-mean-square error in a free run over the held-out samples."""
    spread: Float[Array, " p"]
    """Each output's standard deviation, to compare `rmse` with."""
    held_out: Float[Array, "2 steps p"]
    """Some measured outputs, and that free run; NaN where it was not running."""
    std_errors: PyTree
    """For a user's own plant, shaped like its `params`."""
    examples: Float[Array, "k n+2*m"]
    """Rows of (the filtered state, the inputs before and after it), for `DirectControl`."""
    kind: str = eqx.field(static=True)
    samples: int = eqx.field(static=True)

    @property
    def params(self) -> PyTree:
        return self.plant.params

    @precise
    def simulate(self, log: Log, warmup: int = 50) -> Float[Array, "steps p"]:
        """The outputs for the log's inputs, having seen only its first `warmup` outputs."""
        plant, warmup = self.plant, checks.count(warmup, "warmup", least=0)
        if not isinstance(log, Log):
            raise InputError(f"`log` must be a dc.Log, not a {type(log).__name__}.")
        check_same_signals(log, plant.dt, plant.inputs, plant.outputs, "The log", "the model")
        u, seen = held_inputs(log.u), max(1, min(warmup, len(log)))
        early = smooth_states(plant, (u[:seen], log.y[:seen] * (1 if warmup else np.nan)))
        held, acting = plant_inputs(plant.signals, u)
        return np.concatenate(
            [early.y, _free_run(plant, early.x[-1], acting[seen - 1 : -1], held[seen:])]
        )

    def plot(self, path: str | os.PathLike | None = None, *, log: Log | None = None) -> "Figure":
        """A matplotlib figure of the free run on the held-out samples, or on `log`."""
        from ..report.model import plot_model

        return plot_model(self, log, path)

    def to_dict(self) -> dict[str, Any]:
        """The figures, as JSON holds them."""
        plant = self.plant

        def plain(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda a: np.ma.masked_invalid(a).tolist(), tree)

        def by_output(values: Array) -> dict[str, float]:
            return dict(zip(plant.outputs, plain(values), strict=True))

        found = {"model": self.kind, "states": len(plant.states), "dt": plant.dt}
        found |= {"samples": self.samples, "inputs": plant.inputs, "outputs": plant.outputs}
        found |= {"rmse": by_output(self.rmse), "spread": by_output(self.spread)}
        if isinstance(self.std_errors, dict):
            found |= {"params": plain(self.params), "std_errors": plain(self.std_errors)}
        return found

    def __repr__(self) -> str:
        plant = self.plant
        lines = [
            f"Model({self.kind}, {len(plant.states)} states, dt={plant.dt:g}, "
            f"from {self.samples} samples)",
            "Free-run RMSE on held-out data:",
        ]
        for name, error, spread in zip(plant.outputs, self.rmse, self.spread, strict=True):
            share = f"{error / spread:.0%} of its standard deviation"
            runaway = "it runs away, as the right model of an unstable plant also would"
            lines.append(f"  {name}: {error:.4g} ({share if error < 5 * spread else runaway})")
        pairs = zip(jax.tree.leaves(self.params), jax.tree.leaves_with_path(self.std_errors))  # noqa: B905
        for value, (path, error) in pairs:
            if np.any(error):
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                with np.printoptions(formatter={"float": "{:.5g}".format}):
                    shown = [np.array2string(np.array(a)) for a in (value, error)]
                unseen = " (the logs do not determine it)" * bool(np.isinf(error).any())
                lines.append(f"{name} = {' ± '.join(shown)}{unseen}")
        return "\n".join(lines)


@jit
def _free_run(plant: Plant, x: Array, acting: Array, held: Array) -> Array:
    states = jax.lax.scan(lambda x, u: (x := plant.advance(x, u), x), x, acting)[1]
    return jax.vmap(plant.measure)(states, held)
