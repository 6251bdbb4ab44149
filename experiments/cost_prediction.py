"""Learn from costs alone on linear plants whose costly states hide among louder distractors.

python -m experiments.cost_prediction accuracy [plants] [seeds]     the main case, and rank one
python -m experiments.cost_prediction variants [plants] [seeds]     other sizes, noise and logs
python -m experiments.cost_prediction rivals [plants]               against PCA and an autoencoder

Every figure is a controller's mean cost on the true plant over that of exact LQG.
"""

import sys
import time
from collections.abc import Callable
from itertools import product
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import dcontrol as dc

from .benchmarks.timing import header, row
from .hidden_plants import Hidden, affine_law, random_plant

FIRST_PLANT, SAMPLES = 1000, 50_000

MAIN = {"4 states, 12 distractors, 32 outputs": {}, "the same, rank-one cost": {"rank": 1}}
LARGE = {"states": 8, "distractors": 24, "outputs": 64, "inputs": 3}
VARIANTS = {
    "2 states, 6 distractors, 16 outputs, 1 input": {
        "states": 2,
        "distractors": 6,
        "outputs": 16,
        "inputs": 1,
    },
    "8 states, 24 distractors, 64 outputs, 3 inputs": LARGE,
    "the same, rank-one cost": LARGE | {"rank": 1},
    "12 outputs, fewer than the states": {"outputs": 12},
    "1 output, 1 input, no distractors": {"outputs": 1, "inputs": 1, "distractors": 0},
    "1024 outputs": {"outputs": 1024},
    "distractors 100 times as loud as the states": {"loudness": 100.0},
    "distractors that the inputs move": {"driven": True},
    "5 times the sensor noise": {"sensor": 1.5},
    "5,000 samples": {"samples": 5000},
    "latent=12": {"latent": 12},
    "an unstable plant, logged under feedback": {"radii": (1.0, 1.1), "feedback": True},
}


def learned(
    plant: int,
    seed: int,
    samples: int = SAMPLES,
    latent: int | None = None,
    feedback: bool = False,
    **sizes: Any,
) -> tuple[float, float, float]:
    """The cost ratio, and the seconds that the fit took on the clock and on the processor."""
    true = random_plant(FIRST_PLANT + plant, **sizes)
    gain = dc.dare(true.A, true.B, true.Q, 10 * true.R).K @ np.linalg.pinv(true.C)
    log = true.log(samples, 100 * plant + seed, gain if feedback else None)
    fit, clock, cpu = dc.fit_latent, time.perf_counter(), time.process_time()
    policy = fit(log, latent=latent or sizes.get("states", 4), R=true.R, seed=seed).policy
    clock, cpu = time.perf_counter() - clock, time.process_time() - cpu
    return true.cost(affine_law(policy)) / true.floor(), clock, cpu


def table(cases: dict[str, Any], plants: int, seeds: int) -> None:
    header("plants", "fits", "median", "worst", "median s", "longest s", "median CPU s")
    for name, options in cases.items():
        runs = [learned(*pair, **options) for pair in product(range(plants), range(seeds))]
        ratios, clock, cpu = np.transpose(runs)
        figures = (f"{np.median(ratios):.4f}", f"{ratios.max():.4f}")
        row(name, len(runs), *figures, np.median(clock), clock.max(), np.median(cpu))


def regulator(z: np.ndarray, log: Any, R: np.ndarray) -> np.ndarray:
    """The LQR gain for a given code z of the outputs, with A, B and Q by least squares."""
    n = z.shape[1]
    both = np.linalg.lstsq(np.hstack([z, log.u])[:-1], z[1:])[0].T
    i, j = np.triu_indices(n)
    products = np.column_stack([z[:, i] * z[:, j], np.ones(len(z))])
    Q = np.zeros((n, n))
    state_cost = log.cost - np.sum(log.u @ R * log.u, 1)
    Q[i, j] = np.linalg.solve(products.T @ products, products.T @ state_cost)[:-1]
    values, vectors = np.linalg.eigh((Q + Q.T) / 2)
    return dc.dare(both[:, :n], both[:, n:], vectors * np.maximum(values, 1e-9) @ vectors.T, R).K


def pca(true: Hidden, log: Any, size: int) -> float:
    basis = np.linalg.eigh(np.cov(log.y.T))[1][:, -size:]
    law = -regulator(log.y @ basis, log, true.R) @ basis.T
    return true.cost(np.pad(law, ((0, 0), (0, 1))))


@eqx.filter_jit
def _autoencoder(y: jax.Array, size: int, key: jax.Array) -> Any:
    first, second, third = jax.random.split(key, 3)
    p, optimiser = y.shape[1], optax.adam(optax.cosine_decay_schedule(3e-3, 3000))
    networks = tuple(
        eqx.nn.MLP(a, b, 64, 1, jnp.tanh, key=k)
        for a, b, k in ((p, size, first), (size, p, second))
    )
    arrays, rest = eqx.partition(networks, eqx.is_array)

    def loss(arrays: Any, y: jax.Array) -> jax.Array:
        encoder, decoder = eqx.combine(arrays, rest)
        return jnp.mean((jax.vmap(decoder)(jax.vmap(encoder)(y)) - y) ** 2)

    def step(carry: Any, rows: jax.Array) -> tuple[Any, None]:
        change, state = optimiser.update(jax.grad(loss)(carry[0], y[rows]), carry[1])
        return (optax.apply_updates(carry[0], change), state), None

    rows = jax.random.randint(third, (3000, 256), 0, len(y))
    return eqx.combine(jax.lax.scan(step, (arrays, optimiser.init(arrays)), rows)[0][0], rest)[0]


def autoencoder(true: Hidden, log: Any, size: int) -> float:
    scale = log.y.std()
    encode = jax.jit(jax.vmap(_autoencoder(jnp.asarray(log.y / scale), size, jax.random.key(0))))
    z = np.asarray(encode(log.y / scale), float)
    centre = z.mean(0)
    gain = regulator(z - centre, log, true.R)
    return simulated(true, lambda y: (centre - np.asarray(encode(y / scale))) @ gain.T)


def simulated(true: Hidden, law: Callable[[np.ndarray], np.ndarray]) -> float:
    """The mean cost of a nonlinear law, over 200 runs of 500 steps that follow 200 more."""
    rng, x, costs = np.random.default_rng(0), np.zeros((200, len(true.A))), []
    process, sensor = np.linalg.cholesky(true.W).T, np.linalg.cholesky(true.V).T
    for _ in range(700):
        u = law(x @ true.C.T + rng.standard_normal((200, len(true.C))) @ sensor)
        costs.append(np.sum(x @ true.Q * x, 1) + np.sum(u @ true.R * u, 1))
        x = x @ true.A.T + u @ true.B.T + rng.standard_normal(x.shape) @ process
    return float(np.mean(costs[200:]))


def rivals(plants: int) -> None:
    titles = (
        "cost prediction",
        "PCA",
        "autoencoder",
        "PCA with a component for every state",
        "no control",
    )
    header("distractors", *titles)
    for distractors in (0, 2, 4, 12, 24, 48):
        ratios = []
        for plant in range(plants):
            true = random_plant(FIRST_PLANT + plant, distractors=distractors)
            log = true.log(SAMPLES, plant)
            costs = (
                true.cost(affine_law(dc.fit_latent(log, latent=4, R=true.R).policy)),
                pca(true, log, 4),
                autoencoder(true, log, 4),
                pca(true, log, min(true.C.shape)),
                true.cost(np.zeros((len(true.R), len(true.C) + 1))),
            )
            ratios.append(np.array(costs) / true.floor())
        row(distractors, *(f"{ratio:.3f}" for ratio in np.median(ratios, 0)))


def main(part: str, plants: int | None = None, seeds: int | None = None) -> None:
    if part == "accuracy":
        table(MAIN, plants or 20, seeds or 5)
    elif part == "variants":
        table(VARIANTS, plants or 5, seeds or 1)
    elif part == "rivals":
        rivals(plants or 5)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "", *map(int, sys.argv[2:]))
