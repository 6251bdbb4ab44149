"""One line of descent in the search: a policy, its optimiser, its recipe and its record."""

import copy
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..design.local_design import LocalDesign
from ..eager import to_numpy
from ..model.episodes import goal_moves
from .checkpoints import Checkpoints
from .coordinates import Trainable, control_steps, prediction_steps
from .descent import Demands, Pair, Summary, descend, start_optimizer
from .inspection import Inspection, Inspector
from .look import STRETCH, draw, look
from .objective import Shaping
from .problem import Problem
from .recipes import Recipe

GOOD_PREDICTION = 0.25
"""The latent model's squared error, over that of guessing that the cost stays as it is."""


History = tuple[dict[str, float], ...]


@dataclass(frozen=True)
class Context:
    """What all candidates of one run share."""

    problem: Problem
    design: LocalDesign
    inspector: Inspector | None
    checkpoints: Checkpoints
    side_by_side: bool
    on_readings: bool = False
    """Whether the outputs come from a lens, whose slope is too unsure to give up margins."""

    def typed(self, tree: Any) -> Any:
        """Numbers as arrays of the precision that training runs in, so that none is compiled in."""

        def one(leaf: Any) -> Any:
            if not isinstance(leaf, float | np.ndarray | np.generic):
                return leaf
            floating = np.issubdtype(np.asarray(leaf).dtype, np.floating)
            kind = self.problem.x_scale.dtype if floating else np.asarray(leaf).dtype
            return np.asarray(leaf, jax.dtypes.canonicalize_dtype(kind))

        return jax.tree.map(one, tree)


@dataclass(frozen=True)
class Snapshot:
    """A policy at one look, with how it did, and the record of the looks that led to it."""

    trainable: Trainable
    loss: float
    close: float
    near: float
    prediction: float
    inspection: Inspection | None
    history: History
    fit: Any = None

    @property
    def acceptable(self) -> bool:
        return self.inspection is None or (
            self.inspection.stable and self.inspection.shortfall <= 0
        )

    def badness(self, final: bool = False) -> tuple[float, float]:
        """What the search minimises. A good latent model counts only in the `final` choice."""
        factor = 1.0
        if self.inspection is not None:
            factor += 3 * (1 - self.near) + 0.5 * max(0, 0.98 - self.close)
            factor += 3 * min(self.inspection.shortfall, 1) + 3 * (not self.inspection.stable)
        if final:
            factor += min(1, max(0, self.prediction - GOOD_PREDICTION))
        loss = self.loss * factor if self.loss > 0 else self.loss / factor
        return float(final and not self.acceptable), loss


class Candidate:
    def __init__(self, context: Context, trainable: Trainable, recipe: Recipe, seed: Any) -> None:
        self.context, self.recipe, self._rng = context, recipe, np.random.default_rng(seed)
        self.trainable = context.typed(self._varied(trainable))
        self._optimizer = start_optimizer(self.trainable)
        self._prediction_steps = context.typed(prediction_steps(trainable, context.design))
        self._history: History = ()
        self._margin_weight, self._cost = 1.0, math.inf
        self.diverged = 0
        memoryless = trainable.actions is not None and trainable.core.encoder.memoryless
        sees_all = np.linalg.matrix_rank(context.design.model.C) == len(context.design.A)
        self._starts_optimal = memoryless and sees_all and not goal_moves(context.problem.task)
        self.now = self.best = self._anchor = self._look(None)

    def _varied(self, trainable: Trainable) -> Trainable:
        encoder: Any = getattr(trainable.core, "encoder", None)
        blend = getattr(encoder, "blend", None) if trainable.actions is not None else None
        if blend is not None and not blend.narrowness:
            blend = dataclasses.replace(blend, narrowness=np.asarray(self.recipe.narrowness, float))
            trainable = trainable.with_core(encoder=dataclasses.replace(encoder, blend=blend))
        numbers, rest = eqx.partition(to_numpy(trainable), eqx.is_inexact_array)
        numbers = jax.tree.map(
            lambda a, size: a + self.recipe.jolt * size * self._rng.standard_normal(np.shape(a)),
            numbers,
            self._control_steps(trainable, 0.0),
        )
        return eqx.combine(numbers, rest)

    def _control_steps(self, trainable: Trainable, local: float) -> Any:
        return control_steps(
            trainable, self.context.design, self.context.problem.task.plant.dt, local
        )

    def behaves_linearly(self) -> bool:
        """Whether a tenth of the starts and noise costs a hundredth, as in a linear loop."""
        context = self.context
        x0, goals = context.problem.episodes.x0, context.problem.targets.x
        nearer = eqx.tree_at(lambda p: p.episodes.x0, context.problem, goals + (x0 - goals) / 10)
        draws = draw(nearer, self._rng) | {"loudness": 0.1}
        seen = look(nearer, self.trainable, *context.typed((draws, 0.0)))[1]
        return math.isclose(100 * float(seen.scores.mean()), self.now.loss, rel_tol=0.02)

    def branch(self, recipe: Recipe, seed: Any) -> "Candidate":
        """A copy that goes on from here with another recipe."""
        other = copy.copy(self)
        other.recipe, other._rng, other.diverged = recipe, np.random.default_rng(seed), 0
        return other

    def _look(self, report: Summary | None) -> Snapshot:
        context = self.context
        draws, spread = context.typed((draw(context.problem, self._rng), float(self.recipe.spread)))
        policy, seen, self._batches = look(context.problem, self.trainable, draws, spread)
        seen, self._batches = to_numpy((seen, self._batches))
        typical = float(np.median(np.abs(seen.scores)))
        scores = np.where(seen.ok, seen.scores, np.maximum(seen.scores, 30 * typical))
        self._cost = float(np.minimum(np.abs(scores), 10 * typical).mean()) or 1.0
        latent = self._batches.windows is not None
        prediction = math.inf if latent else 0.0
        if latent and report:
            prediction = report.prediction
        row = {
            "step": float(STRETCH * len(self._history)),
            "cost": float(seen.cost) if seen.ok.all() else math.inf,
            "settled": float(seen.settled),
            "diverged": float(report.diverged) if report else 0.0,
            "stability_loss": float(report.stability) / STRETCH if report else math.nan,
            "prediction_error": prediction if latent and report else math.nan,
        }
        self._history += (row,)
        inspection = context.inspector and context.inspector(policy)
        shares = float(seen.close), float(seen.near)
        return Snapshot(
            self.trainable,
            float(scores.mean()),
            *shares,
            prediction,
            inspection,
            self._history,
            report and report.fit,
        )

    def _demands(self) -> Demands | None:
        inspector, inspection, design = (
            self.context.inspector,
            self.now.inspection,
            self.context.design,
        )
        if inspector is None or inspection is None:
            return None
        decay = min(1 / self.context.problem.task.horizon, -math.log(design.radius + 1e-9) / 2)
        # Aim a little past each requirement, and press harder for as long as one is missed.
        margins = {name: 1.06 * value for name, value in inspector.required.items() if value}
        fast = (
            margins.pop("fast_mode_radius", None) and 0.95 * inspector.required["fast_mode_radius"]
        )
        self._margin_weight *= 1.3 if inspection.shortfall > 0 else 0.95
        self._margin_weight = min(max(self._margin_weight, 0.3), 100.0)
        return Demands(inspection.resting, decay, margins, self._margin_weight, fast)

    def retreat(self) -> None:
        """Go back to the anchor, the best point of this line, if the steps since have done harm.

        A gradient cannot see an episode tip over into taking one more swing. The look can.
        """
        anchor = self._anchor
        harm = self.now.badness()[1] - anchor.badness()[1]
        if harm > 0.015 * abs(anchor.loss) and anchor.acceptable:
            self._return_to(anchor)

    def sharpen(self) -> None:
        """Scale up the network's action, if that does better.

        Where the best input jumps from one limit to the other, the gradient towards that is faint.
        """
        for _ in range(3):
            before, actions = self.now, self.trainable.actions
            if actions is None or len(actions) < 2:
                return
            louder = (actions[0], 1.5 * actions[1])
            self.trainable = dataclasses.replace(self.trainable, actions=louder)
            seen = self._look(None)
            self._history = before.history
            if seen.badness()[1] > before.badness()[1] - 1e-3 * abs(before.loss):
                self._return_to(before)
                return
            self.now = self._anchor = dataclasses.replace(
                seen, history=before.history, prediction=1.0
            )

    def _return_to(self, snapshot: Snapshot) -> None:
        self.trainable = snapshot.trainable
        self._look(None)
        self.now, self._history = snapshot, snapshot.history

    def advance(self, share: float) -> None:
        """One stretch of steps at this share of the recipe's rate, and a look at the result."""
        context, recipe, inspection = self.context, self.recipe, self.now.inspection
        # A model that already predicts well is left nearly alone.
        eagerness = min(1, math.sqrt(self.now.prediction / 0.1)) if len(self._history) > 1 else 0.1
        rates = Pair(share * recipe.rate, share * 1e-2 * eagerness)
        discount = max(0.5, 1 - recipe.forgetting / context.problem.task.horizon)
        short = inspection is not None and (inspection.shortfall > 0 or not inspection.stable)
        # With the state known, the local LQR is already optimal at the goal. Moving it would trade
        # its margins for a little cost further out, which is the network's business.
        local = 0.03 if context.on_readings else 0.1 if self._starts_optimal else 0.3
        local = 1.0 if short else local
        sizes = Pair(self._control_steps(self.trainable, local), self._prediction_steps)
        settings = (
            sizes,
            rates,
            self._batches,
            Shaping(self._cost, discount, float(recipe.settling), float(recipe.leak)),
        )
        seed = np.asarray(self._rng.integers(2**31), np.uint32)
        state = (self.trainable, self._optimizer)
        args = (context.problem, *context.typed((*state, *settings, self._demands())), seed)
        trainable, self._optimizer, report = context.checkpoints.through(
            descend, (*state, Summary()), *args
        )
        self.trainable = context.typed(trainable)
        self.diverged += int(report.diverged)
        if len(self._history) == 1:
            # The first stretch barely moves the model, so its error is also the start's.
            self.best = dataclasses.replace(self.best, prediction=report.prediction, fit=report.fit)
        self.now = self._look(report)
        self.best = min(self.best, self.now, key=lambda snapshot: snapshot.badness(final=True))
        if len(self._history) == 2:  # The start is no anchor: its latent model is untrained.
            self._anchor = self.now
        self._anchor = min(self._anchor, self.now, key=Snapshot.badness)
