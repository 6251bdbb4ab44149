"""The extended Kalman filter inside a predictive controller."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..linear.factors import times
from ..model import sampled
from ..model.plant import Plant
from ..model.signals import wrap
from ..runtime.arrays import Array
from ..runtime.registry import stored
from ..runtime.trees import all_finite, chosen
from .belief import Belief, corrected, difference, predicted, with_slope
from .disturbed import Disturbed


class Estimate(NamedTuple):
    """`mean` is the state, then the offsets. `root` is None where the state is measured exactly."""

    mean: Array
    root: Array | None
    held: Array
    """The inputs that the plant still holds. They are known."""
    begun: Array


@stored("Estimator")
class Estimator(eqx.Module):
    """Covariances are given as square roots, of the state followed by the estimated offsets."""

    offsets: Float[Array, "m+n+p d"]
    process: Array
    sensor: Float[Array, " p"]
    first_mean: Array
    first_root: Array
    examples: Float[Array, "k n"]
    """States from which to start the search for one that explains the first output."""
    exact: bool = eqx.field(static=True)

    def model(self, plant: Plant, mean: Array) -> Disturbed:
        """The plant under the offsets in `mean`."""
        d = mean[len(plant.states) :]
        return Disturbed(plant, times(self.offsets, d) if len(d) else None)

    def output(self, plant: Plant, mean: Array, held: Array) -> Array:
        return self.model(plant, mean).measure(sampled.Sampled(mean[: len(plant.states)], held))

    def _corrected(self, plant: Plant, belief: Belief, at: Array, held: Array, y: Array) -> Belief:
        expected, C = with_slope(lambda mean: self.output(plant, mean, held), at)
        error = difference(y, expected, plant.signals.output_angles) + times(C, at - belief.mean)
        return corrected(belief, error, C, self.sensor, jnp.isfinite(y))[0]

    def init(self, plant: Plant, y: Array, u: Array) -> Estimate:
        """The likeliest state for the first output, after `u` has been held.

        It is the iterated Kalman update, from the nearest example. `run_smoother` iterates the
        same correction, but would also compile the plant's step and a backward pass.
        """
        held, begun = sampled.steady(plant, y, u).held, jnp.array(False)
        if self.exact:
            return Estimate(jnp.where(jnp.isfinite(y), y, self.first_mean), None, held, begun)
        extra = len(self.first_mean) - len(plant.states)
        examples = jnp.pad(self.examples, ((0, 0), (0, extra)))

        def misfit(mean: Array) -> Array:
            error = difference(y, self.output(plant, mean, held), plant.signals.output_angles)
            return jnp.nan_to_num(jnp.sum((error / self.sensor) ** 2), nan=jnp.inf)

        nearest = examples[jnp.argmin(jax.vmap(misfit)(examples))]
        angles = np.pad(plant.signals.state_angles, (0, extra))
        prior = Belief(nearest + wrap(self.first_mean - nearest, angles), self.first_root)

        def refine(_: int, at: Array) -> Array:
            new = self._corrected(plant, prior, at, held, y).mean
            return jnp.where(jnp.isfinite(misfit(new) + new.sum()), new, at)

        return Estimate(lax.fori_loop(0, 4, refine, nearest), self.first_root, held, begun)

    def update(self, plant: Plant, before: Estimate, last: Array, y: Array) -> Estimate:
        """After the input `last` has been sent and `y` measured. NaN in `y` is a missing value."""
        n = len(plant.states)

        def advance(mean: Array) -> tuple[Array, Array]:
            after = self.model(plant, mean).advance(sampled.Sampled(mean[:n], before.held), last)
            return jnp.concatenate([after.x, mean[n:]]), after.held

        mean, held = chosen(before.begun, advance(before.mean), (before.mean, before.held))
        if before.root is None:
            return Estimate(jnp.where(jnp.isfinite(y), y, mean), None, held, jnp.array(True))
        belief, A = Belief(before.mean, before.root), jax.jacfwd(advance)(before.mean)[0]
        belief = chosen(before.begun, predicted(belief, mean, A, self.process), belief)
        belief = self._corrected(plant, belief, belief.mean, held, y)
        # A filter that has left the model's domain starts afresh, not stuck with NaN for good.
        finite = all_finite(belief)
        return Estimate(
            *chosen(finite, belief, Belief(self.first_mean, self.first_root)), held, finite
        )
