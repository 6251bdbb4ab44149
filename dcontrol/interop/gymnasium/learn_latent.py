"""Learn in an environment, by turns of collecting logs and fitting a latent LQR to all of them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...latent_fit.fit import LatentFitter
from ...latent_fit.result import LatentFit
from ...model.log import Log
from ...policies.latent.lqr import LatentLQR
from ...runtime import checks
from ...runtime.arrays import ArrayLike
from .collect import ResetOptions, action_limits, collect, opened

if TYPE_CHECKING:
    from gymnasium import Env


class Round(NamedTuple):
    """One turn of collecting."""

    steps: int
    """Taken so far, with this round's."""
    cost: float
    """The mean stage cost while collecting, exploration included."""
    error: float
    """The held-out error of the fit that followed."""


@dataclass(frozen=True, eq=False)
class LatentRun:
    """The chosen `fit`, all the `logs`, and a `history` with an entry for each round."""

    fit: LatentFit
    logs: list[Log]
    history: tuple[Round, ...]

    @property
    def policy(self) -> LatentLQR:
        return self.fit.policy

    @property
    def steps(self) -> int:
        """Every step that the environment took."""
        return self.history[-1].steps

    def __repr__(self) -> str:
        costs = ", ".join(f"{each.cost:.3g}" for each in self.history)
        return f"LatentRun({self.steps} steps; mean cost in each round: {costs})\n{self.fit}"


def learn_latent(
    env: "Env | str",
    *,
    latent: int,
    R: ArrayLike,
    steps: int = 20_000,
    rounds: int = 4,
    noise: ArrayLike | None = None,
    episode_steps: int | None = None,
    options: ResetOptions = None,
    observer: str = "linear",
    hidden: Sequence[int] = (64, 64),
    seed: int = 0,
) -> LatentRun:
    """Spend `steps` in a Gymnasium environment, in `rounds` equal shares, and fit after each.

    The first round has random inputs. Each later one runs the last policy with `noise` added.
    The result is the last fit, unless the rounds show that refitting has made things worse: then
    it is the fit that collected at the least cost. The other keywords are those of `collect` and
    `fit_latent`.
    """
    rounds = checks.count(rounds, "rounds")
    ends = checks.count(steps, "steps", least=rounds) * np.arange(rounds + 1) // rounds
    seeds = np.random.default_rng(checks.count(seed, "seed", least=0)).integers(2**31, size=rounds)
    logs: list[Log] = []
    batches: list[list[Log]] = []
    fits: list[LatentFit] = []
    history: list[Round] = []
    with opened(env, "learn_latent") as env:
        limits = action_limits(env)
        fitter = LatentFitter(len(limits[0]), latent, R, observer, hidden)
        if noise is not None:
            checks.for_each(noise, len(limits[0]), "noise")
        for count, own in zip(np.diff(ends).tolist(), seeds.tolist(), strict=True):
            new = collect(
                env,
                fits[-1].policy if fits else None,
                steps=count,
                noise=noise if fits else None,
                episode_steps=episode_steps,
                options=options,
                seed=own,
            )
            batches.append(new)
            logs += new
            fits.append(fitter.fit(logs, limits, seed))
            history.append(Round(sum(map(len, logs)), float(_costs(new).mean()), fits[-1].error))
    fit = fits[_chosen(batches)]
    for problem in fit.problems:
        warnings.warn(problem, stacklevel=2)
    return LatentRun(fit, logs, tuple(history))


def _chosen(rounds: list[list[Log]]) -> int:
    """Which fit to keep. Round i + 1 tried fit i, and the last fit is untried.

    That one has seen the most, so it is kept unless the one before it was clearly not the best.
    """
    if len(rounds) < 3:
        return -1
    means = np.array([_costs(logs).mean() for logs in rounds])
    best = 1 + int(means[1:].argmin())
    variance = 0.0
    for logs in (rounds[best], rounds[-1]):
        # Episodes differ by their starts; the parts of one long episode have to stand in for them.
        parts = np.array_split(_costs(logs), min(max(len(logs), 4), len(_costs(logs))))
        variance += np.var([part.mean() for part in parts]) / max(len(parts) - 1, 1)
    slack = 3 * np.sqrt(variance) + 0.1 * abs(means[0] - means[best])
    return best - 1 if means[-1] > means[best] + slack else -1


def _costs(logs: list[Log]) -> np.ndarray:
    costs = np.concatenate([np.asarray(log.cost) for log in logs])
    return costs[~np.isnan(costs)]
