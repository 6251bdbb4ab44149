"""One line of descent in the search: a policy, its optimiser, its recipe and its record."""

import copy
import dataclasses
import math
from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np

from ... import tuning
from ...errors import InputError
from ...model.episodes import goal_moves
from ...model.policy import Scales
from ...model.requirements import OF_MARGINS, missing, only, tightened
from ...model.training_hooks import Parametrization
from ...runtime.arrays import cast, to_numpy
from ...runtime.trees import like
from ...simulation.actuator import Actuator
from ..descent import Progress, Steps, Summary, descend
from ..requirements import Shortfall
from ..rollout_loss import Shaping
from ..sampling import Draws
from ..stability_loss import StabilityTargets
from ..stress import Stress
from ..validation import validate
from .context import Context, scores_of
from .iterate import History, Iterate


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
        self._response_weights = {"settled": 0.0} | dict.fromkeys(
            context.problem.response, tuning.RESPONSE_WEIGHT
        )
        self._response: dict[str, float] = {}
        self.stress = tuning.STRESS_WEIGHT
        sees_all = np.linalg.matrix_rank(design.model.C) == len(design.A)
        self._starts_optimal = (
            start.starts_as_regulator and sees_all and not goal_moves(context.problem.task)
        )
        self.now = self._anchor = self._validated(None)
        self._first_decay = self.now.stability.decay if self.now.stability else 0.0
        self.record = [self.now]
        """The iterates since the search last took them."""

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
        cost = tuning.LINEAR_SHRINK**2 * float(
            self.context.tried(self.parameters, tuning.LINEAR_SHRINK).scores.mean()
        )
        return math.isclose(cost, self.now.cost, rel_tol=tuning.LINEAR_TOLERANCE)

    def branch(self, recipe: tuning.Recipe, seed: Sequence[int]) -> "Candidate":
        """A copy that goes on from here with another recipe."""
        other = copy.copy(self)
        other.recipe, other._rng, other.diverged = recipe, np.random.default_rng(seed), 0
        other.record, other._response_weights = [], dict(self._response_weights)
        if recipe.widening != 1:
            other.parameters = cast(
                self.parameters.widened(recipe.widening), self.context.problem.dtype
            )
            other.now = other._anchor = other._validated(None)
            other.recipe, other._history = recipe._replace(widening=1), self._history
        return other

    def _validated(self, summary: Summary | None) -> Iterate:
        context = self.context
        random = context.typed((Draws.of(context.problem, self._rng), float(self.recipe.spread)))
        policy, found, self._batches = to_numpy(validate(context.problem, self.parameters, *random))
        median = float(np.median(np.abs(found.scores)))
        scores = scores_of(found)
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
        stability, shortfall = context.check and context.check(policy, self._rng), Shortfall()
        self._response = {name: float(value) for name, value in found.response.items()}
        if context.check and stability:
            shortfall = stability.shortfall | Shortfall(max([0.0, *self._missing().values()]))
        return Iterate(
            self.parameters,
            float(scores.mean()),
            float(np.nan_to_num(found.user_loss, nan=np.inf)),
            float(found.close),
            float(found.arrived),
            float(found.limited),
            context.linear or context.is_patient or float(found.close) >= tuning.HAS_WAY,
            prediction,
            stability,
            shortfall,
            self._history,
            summary.fit if summary else None,
        )

    def _missing(self) -> dict[str, float]:
        aims = self.context.problem.response
        return {name: missing(name, self._response[name], float(aims[name])) for name in aims}

    @property
    def _arrives(self) -> bool:
        context = self.context
        return bool(context.check) and not context.is_patient and self.now.arrived >= tuning.ARRIVED

    @property
    def _is_slow(self) -> bool:
        """Whether episodes find the goal, but too many of them do not get close to it in time."""
        return self._arrives and self.now.close < tuning.CLOSE_ENOUGH

    def _shaping(self) -> Shaping:
        recipe, weights = self.recipe, self._response_weights
        lacking = self._missing()
        if self._arrives:
            weights["settled"] = max(weights["settled"], tuning.RESPONSE_WEIGHT)
            lacking["settled"] = max(lacking.get("settled", 0), float(self._is_slow))
        for name, share in lacking.items():
            factor = tuning.RESPONSE_GROWTH if share > 0 else tuning.MARGIN_DECAY
            weights[name] = float(np.clip(factor * weights[name], *tuning.RESPONSE_WEIGHTS))
        discount = max(
            tuning.LEAST_DISCOUNT, 1 - recipe.forgetting / self.context.problem.task.horizon
        )
        own = (discount, float(recipe.settling), float(recipe.leak))
        return Shaping(self._typical, *own, dict(weights), self.stress, self.context.line)

    def _actuators(self) -> Actuator | None:
        check, problem, stability = self.context.check, self.context.problem, self.now.stability
        if not (self.context.line and check and stability):
            return None
        stress = Stress.of(check.requirements.wanted, stability.crossover, problem.task.plant.dt)
        return stress.actuators(self._rng, len(problem.u_scale), self.context.line)

    def _targets(self) -> StabilityTargets | None:
        context, stability = self.context, self.now.stability
        if context.check is None or stability is None:
            return None
        decay = min(context.brisk, max(1 / context.problem.task.horizon, self._first_decay))
        required = only(OF_MARGINS, context.check.requirements.wanted)
        fast = required.pop("fast_mode_radius", None)
        # Press harder for as long as a requirement is missed.
        factor = tuning.MARGIN_GROWTH if any(stability.shortfall) else tuning.MARGIN_DECAY
        least, most = tuning.MARGIN_WEIGHTS
        most = most if stability.shortfall.required else tuning.FLOOR_WEIGHT
        self._margin_weight = float(np.clip(factor * self._margin_weight, least, most))
        return StabilityTargets(
            stability.points,
            decay,
            {k: tightened(k, value, tuning.MARGIN_HEADROOM) for k, value in required.items()},
            self._margin_weight,
            fast and tuning.FAST_MODE_HEADROOM * fast,
        )

    def let_go(self) -> None:
        """Never go back to where it is now. That may be a lucky point, which no step can match."""
        self._anchor = dataclasses.replace(self.now, cost=math.inf)

    def backtrack(self) -> None:
        """Go back to the best point of this line, if the steps since have done harm.

        The cost jumps where an episode needs one more swing, and a gradient does not see that.
        """
        anchor = self._anchor
        harm = self.now.merit() - anchor.merit()
        allowed = tuning.SETBACK if self.stress == tuning.STRESS_WEIGHT else tuning.STRESS_SETBACK
        if harm > math.log1p(allowed / anchor.penalty()) and anchor.acceptable:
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
        if (self.now.lack.floor or self._is_slow) and not self.context.estimated:
            is_free = self._is_slow and self.context.problem.loaded
            return 1.0 if is_free else tuning.LOCAL_STEP
        if self.context.estimated:
            return tuning.LOCAL_STEP_ESTIMATED
        return tuning.LOCAL_STEP_OPTIMAL if self._starts_optimal else tuning.LOCAL_STEP

    def advance(self, share: float) -> None:
        """One epoch at this share of the recipe's rate, and a validation of the result."""
        context, recipe, is_first = self.context, self.recipe, len(self._history) == 1
        need = min(1, math.sqrt(self.now.prediction / tuning.PREDICTION_ENOUGH))
        need = tuning.PREDICTION_WARM_UP if is_first else 1 if context.problem.losses else need
        numbers, fixed = eqx.partition(self.parameters, eqx.is_inexact_array)
        settings = (
            self._progress._replace(numbers=numbers),
            Steps(self._step_sizes(self.parameters, self._local_step()), share * recipe.rate),
            Steps(self._prediction_sizes, share * tuning.PREDICTION_RATE * need),
            self._batches,
            self._actuators(),
            self._shaping(),
            self._targets(),
            np.asarray(self._rng.integers(2**31), np.uint32),
        )
        self._progress, summary = context.checkpoints.through(
            descend, (settings[0], Summary()), context.problem, fixed, *context.typed(settings)
        )
        self.parameters = eqx.combine(cast(self._progress.numbers, context.problem.dtype), fixed)
        self.diverged += int(summary.diverged)
        if is_first and self.record:  # It barely moves the model, so its error is also the start's.
            own = {"prediction": summary.prediction, "fit": summary.fit}
            self.record[0] = dataclasses.replace(self.record[0], **own)
        self.now = self._validated(summary)
        self.record.append(self.now)
        # The start is no anchor: its model is untrained.
        self._anchor = self.now if is_first else min(self._anchor, self.now, key=Iterate.merit)
