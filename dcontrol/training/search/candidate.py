"""One line of descent in the search: a policy, its optimiser, its recipe and its record."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np

from ... import tuning
from ...design.local_design import LocalDesign
from ...errors import InputError
from ...model.episodes import goal_moves
from ...model.policy import Scales
from ...model.training_hooks import Parametrization
from ...runtime.arrays import cast, to_numpy
from ...runtime.trees import like
from ..checkpoints import Checkpoints
from ..descent import Progress, Steps, Summary, descend
from ..problem import TrainingProblem
from ..rollout_loss import Shaping
from ..sampling import Draws
from ..stability_check import Stability, StabilityCheck
from ..stability_loss import StabilityTargets
from ..validation import validate

T = TypeVar("T")
History = tuple[dict[str, float], ...]


@dataclass(frozen=True)
class Context:
    """What all candidates of one run share."""

    problem: TrainingProblem
    design: LocalDesign
    check: StabilityCheck | None
    checkpoints: Checkpoints
    side_by_side: bool
    estimated: bool = False
    """Whether the outputs are estimates, whose slope is too unsure to give up margins."""

    def typed(self, tree: T) -> T:
        """Floats as arrays of the precision that training runs in, so that none is compiled in."""
        arrays = jax.tree.map(lambda a: np.asarray(a) if isinstance(a, float) else a, tree)
        return cast(arrays, self.problem.dtype)


@dataclass(frozen=True)
class Iterate:
    """A policy at one validation, with how it did, and the record of the epochs that led to it."""

    parameters: Parametrization
    cost: float
    user_loss: float
    close: float
    arrived: float
    prediction: float
    stability: Stability | None
    history: History
    fit: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def acceptable(self) -> bool:
        return self.stability is None or (self.stability.stable and self.stability.shortfall <= 0)

    def penalty(self, final: bool = False) -> float:
        """A factor on the cost for what else is wrong. The model counts in the `final` choice."""
        factor = 1.0
        if self.stability is not None:
            factor += tuning.STRAY_PENALTY * (1 - self.arrived)
            factor += tuning.FAR_PENALTY * max(0, tuning.FAR_SHARE - self.close)
            missing = min(self.stability.shortfall, 1) + (not self.stability.stable)
            factor += tuning.MARGIN_PENALTY * missing
        return factor + final * min(1, max(0, self.prediction - tuning.GOOD_PREDICTION))

    @property
    def loss(self) -> float:
        """The logarithm of the cost, as each gradient is over a typical cost, and the user's terms.

        It rises with the cost on both sides of zero.
        """
        size = math.log(abs(self.cost) + 1e-300) - math.log(1e-300)
        return math.copysign(size, self.cost) + self.user_loss

    def merit(self, final: bool = False) -> float:
        """What the search minimises."""
        return self.loss + math.log(self.penalty(final))

    def rank(self) -> tuple[bool, float]:
        """The order of the final choice."""
        return not self.acceptable, self.merit(final=True)


class Candidate:
    def __init__(
        self, context: Context, start: Parametrization, recipe: tuning.Recipe, seed: Sequence[int]
    ) -> None:
        self.context, self.recipe, self._rng = context, recipe, np.random.default_rng(seed)
        self.parameters = cast(self._perturbed(start.faded(recipe.fade)), context.problem.dtype)
        self._progress, design = Progress.start(self.parameters), context.design
        self._prediction_sizes = like(self.parameters, start.prediction_step_sizes(design))
        self._history: History = ()
        self._margin_weight, self._typical, self.diverged = 1.0, math.inf, 0
        sees_all = np.linalg.matrix_rank(design.model.C) == len(design.A)
        self._starts_optimal = (
            start.starts_as_regulator and sees_all and not goal_moves(context.problem.task)
        )
        self.now = self.best = self._anchor = self._validated(None)

    def _perturbed(self, start: Parametrization) -> Parametrization:
        numbers, others = eqx.partition(to_numpy(start), eqx.is_inexact_array)
        share, normal = self.recipe.perturbation, self._rng.standard_normal
        sizes = self._step_sizes(start, 0.0)
        numbers = jax.tree.map(lambda a, size: a + share * size * normal(a.shape), numbers, sizes)
        return eqx.combine(numbers, others)

    def _step_sizes(self, parameters: Parametrization, local: float) -> Parametrization:
        design, dt = self.context.design, self.context.problem.task.plant.dt
        scales = Scales(design.model.u_scale, design.model.y_scale, dt / design.pace)
        sizes = parameters.step_sizes(scales, design, local)
        given, wanted = (
            [a.shape for a in jax.tree.leaves(tree) if eqx.is_inexact_array(a)]
            for tree in (sizes, parameters)
        )
        if given != wanted:
            raise InputError(f"`step_sizes` must give arrays of the shapes {wanted}, not {given}.")
        return like(parameters, sizes)

    def behaves_linearly(self) -> bool:
        """Whether the cost falls with the square of the starts and noise, as in a linear loop."""
        problem, shrink = self.context.problem, tuning.LINEAR_SHRINK
        x0, goals = problem.episodes.x0, problem.targets.x
        nearer = eqx.tree_at(lambda p: p.episodes.x0, problem, goals + (x0 - goals) / shrink)
        draws = Draws.of(nearer, self._rng)._replace(noise_level=1 / shrink)
        found = validate(nearer, self.parameters, *self.context.typed((draws, 0.0)))[1]
        cost = shrink**2 * float(found.scores.mean())
        return math.isclose(cost, self.now.cost, rel_tol=tuning.LINEAR_TOLERANCE)

    def branch(self, recipe: tuning.Recipe, seed: Sequence[int]) -> "Candidate":
        """A copy that goes on from here with another recipe."""
        other = copy.copy(self)
        other.recipe, other._rng, other.diverged = recipe, np.random.default_rng(seed), 0
        return other

    def _validated(self, summary: Summary | None) -> Iterate:
        context = self.context
        random = context.typed((Draws.of(context.problem, self._rng), float(self.recipe.spread)))
        policy, found, self._batches = to_numpy(validate(context.problem, self.parameters, *random))
        median = float(np.median(np.abs(found.scores)))
        lost = np.maximum(found.scores, tuning.DIVERGED_COST * median)
        scores = np.where(found.ok, found.scores, lost)
        self._typical = float(np.minimum(np.abs(scores), tuning.TYPICAL_CAP * median).mean()) or 1.0
        predicts = self._batches.segments is not None
        prediction = (summary.prediction if summary else math.inf) if predicts else 0.0
        row = {
            "step": float(tuning.EPOCH * len(self._history)),
            "cost": float(found.cost) if found.ok.all() else math.inf,
            "settled": float(found.settled),
            "diverged": float(summary.diverged) if summary else 0.0,
            "stability_loss": float(summary.stability) / tuning.EPOCH if summary else math.nan,
            "prediction_error": prediction if predicts and summary else math.nan,
        }
        self._history += (row,)
        return Iterate(
            self.parameters,
            float(scores.mean()),
            float(np.nan_to_num(found.user_loss, nan=np.inf)),
            float(found.close),
            float(found.arrived),
            prediction,
            context.check and context.check(policy),
            self._history,
            summary.fit if summary else None,
        )

    def _targets(self) -> StabilityTargets | None:
        context, stability = self.context, self.now.stability
        if context.check is None or stability is None:
            return None
        decay = min(1 / context.problem.task.horizon, -math.log(context.design.radius + 1e-9) / 2)
        required = {name: value for name, value in context.check.required.items() if value}
        fast = required.pop("fast_mode_radius", None)
        # Press harder for as long as a requirement is missed.
        factor = tuning.MARGIN_GROWTH if stability.shortfall > 0 else tuning.MARGIN_DECAY
        self._margin_weight = float(np.clip(factor * self._margin_weight, *tuning.MARGIN_WEIGHTS))
        return StabilityTargets(
            stability.points,
            decay,
            {name: tuning.MARGIN_HEADROOM * value for name, value in required.items()},
            self._margin_weight,
            fast and tuning.FAST_MODE_HEADROOM * fast,
        )

    def backtrack(self) -> None:
        """Go back to the best point of this line, if the steps since have done harm.

        The cost jumps where an episode needs one more swing, and a gradient does not see that.
        """
        anchor = self._anchor
        harm = self.now.merit() - anchor.merit()
        if harm > math.log1p(tuning.SETBACK / anchor.penalty()) and anchor.acceptable:
            self._return_to(anchor)

    def amplify(self) -> None:
        """Scale up the network's action, if that does better.

        Where the best input jumps from one limit to the other, the gradient towards that is faint.
        """
        for _ in range(tuning.AMPLIFICATIONS):
            before, amplified = self.now, self.parameters.amplified(tuning.AMPLIFICATION)
            if amplified is None:
                return
            self.parameters = amplified
            found, self._history = self._validated(None), before.history
            if found.merit() > before.merit() - tuning.AMPLIFICATION_GAIN / before.penalty():
                self._return_to(before)
                return
            found = dataclasses.replace(found, history=before.history, prediction=1.0)
            self.now = self._anchor = found

    def _return_to(self, iterate: Iterate) -> None:
        self.parameters = iterate.parameters
        self._validated(None)
        self.now, self._history = iterate, iterate.history

    def _local_step(self) -> float:
        """How freely the linearisation at the goal may move.

        With the state known, the local LQR is already optimal there. Moving it would trade its
        margins for a little cost further out, which is the network's business.
        """
        if not self.now.acceptable or self.context.problem.losses:
            return 1.0
        if self.context.estimated:
            return tuning.LOCAL_STEP_ESTIMATED
        return tuning.LOCAL_STEP_OPTIMAL if self._starts_optimal else tuning.LOCAL_STEP

    def advance(self, share: float) -> None:
        """One epoch at this share of the recipe's rate, and a validation of the result."""
        context, recipe, is_first = self.context, self.recipe, len(self._history) == 1
        need = min(1, math.sqrt(self.now.prediction / tuning.PREDICTION_ENOUGH))
        need = tuning.PREDICTION_WARM_UP if is_first else 1 if context.problem.losses else need
        discount = max(tuning.LEAST_DISCOUNT, 1 - recipe.forgetting / context.problem.task.horizon)
        numbers, fixed = eqx.partition(self.parameters, eqx.is_inexact_array)
        settings = (
            self._progress._replace(numbers=numbers),
            Steps(self._step_sizes(self.parameters, self._local_step()), share * recipe.rate),
            Steps(self._prediction_sizes, share * tuning.PREDICTION_RATE * need),
            self._batches,
            Shaping(self._typical, discount, float(recipe.settling), float(recipe.leak)),
            self._targets(),
            np.asarray(self._rng.integers(2**31), np.uint32),
        )
        self._progress, summary = context.checkpoints.through(
            descend, (settings[0], Summary()), context.problem, fixed, *context.typed(settings)
        )
        self.parameters = eqx.combine(cast(self._progress.numbers, context.problem.dtype), fixed)
        self.diverged += int(summary.diverged)
        if is_first:  # That epoch barely moves the model, so its error is also the start's.
            self.best = dataclasses.replace(
                self.best, prediction=summary.prediction, fit=summary.fit
            )
        self.now = self._validated(summary)
        self.best = min(self.best, self.now, key=Iterate.rank)
        # The start is no anchor: its model is untrained.
        self._anchor = self.now if is_first else min(self._anchor, self.now, key=Iterate.merit)
