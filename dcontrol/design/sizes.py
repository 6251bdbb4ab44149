"""How large a linear system's signals get, on NumPy or JAX arrays alike."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from ..linear.dense import module, product, repeat
from ..linear.factors import root
from ..linear.spectra import spectral_radius
from ..runtime.arrays import Array, is_eager

if TYPE_CHECKING:
    Values: TypeAlias = np.ndarray
    """The arrays of a local design. Under a transformation they are JAX's, with the same methods,
    but no trained policy is made there."""
else:
    Values = Array

State = TypeVar("State")
Result = TypeVar("Result")


def current_module() -> ModuleType:
    """NumPy in an eager call, and JAX's under a transformation."""
    return np if is_eager() else jax.numpy


def scan(step: Callable[[State], tuple[State, Result]], state: State, count: int) -> Result:
    """The stacked results of `state, result = step(state)`. An eager call compiles nothing."""
    if not is_eager():
        return jax.lax.scan(lambda state, _: step(state), state, length=count)[1]
    results = []
    for _ in range(count):
        state, result = step(state)
        results.append(result)
    return jax.tree.map(lambda *rows: np.array(rows), *results)


def constant(tree: State) -> State:
    """The same values, with no derivative."""
    return tree if is_eager() else jax.lax.stop_gradient(tree)


def sqrt(square: Array) -> Values:
    """The square root, whose derivative is taken to be zero at zero."""
    return module(square).asarray(np.sqrt(square) if module(square) is np else root(square))


def radius(M: Array) -> float:
    """The spectral radius."""
    if module(M) is np:
        return float(np.abs(np.linalg.eigvals(M)).max())
    return spectral_radius(M)  # pyright: ignore[reportReturnType]


def moments(closed: Values, start: Values, noise: Values, steps: int) -> Float[Values, "k n n"]:
    """The second moment of the state at each step: `X' = closed X closed' + noise`."""
    return scan(lambda X: (closed @ X @ closed.T + noise, X), start, min(steps, 1000) + 1)


def reached(
    A: Array, B: Float[Array, "n m"], spread: Array, steps: int, noise: Array | float = 0.0
) -> tuple[Float[Values, " n"], Float[Values, "n m"]]:
    """The largest size of each state as the second moment `spread` evolves for some steps.

    The second result is how far a unit of each input can move each state in that time. Growth is
    taken out of A first, as a controller would take it out.
    """
    xp = module(A, B, spread)
    A = A / xp.maximum(1, radius(A))

    def step(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        spread, most, response, effect = state
        spread = product(A, spread, A.T) + noise
        most = xp.maximum(most, xp.diagonal(spread))
        return spread, most, product(A, response), effect + abs(response)

    _, most, _, effect = repeat(steps, step, (spread, xp.diagonal(spread), B, xp.zeros_like(B)))
    return sqrt(most), xp.asarray(effect)
