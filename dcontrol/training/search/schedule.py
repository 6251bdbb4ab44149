"""The search over candidates: several short starts, of which the best go on.

The schedule counts steps, never seconds, so a seed gives the same policy on a fast machine as on a
slow one.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import equinox as eqx
import numpy as np

from ... import tuning
from ...model.training_hooks import Parametrization
from ...runtime import cores
from ...tuning import Recipe
from .candidate import Candidate, Context, Iterate

Report = Callable[[str, float, Iterate], None]
"""Told the name of a phase, how far along it is, and the best iterate so far."""


class Search:
    def __init__(self, context: Context, seed: int, effort: float, report: Report) -> None:
        self._context, self._effort, self._report = context, effort, report
        self._seeds = ([seed, number] for number in itertools.count())
        self._all: list[Candidate] = []

    @property
    def best(self) -> Iterate:
        return min((c.best for c in self._all), key=Iterate.rank)

    @property
    def has_begun(self) -> bool:
        return bool(self._all)

    @property
    def diverged(self) -> int:
        return sum(candidate.diverged for candidate in self._all)

    def run(self, start: Parametrization) -> Iterate:
        first = self._new(start, tuning.GENTLE[:1])
        if first[0].now.arrived < tuning.ARRIVED and first[0].behaves_linearly():
            # No other way to the goal exists: the cost's own optimum is just that slow.
            problem = self._context.problem
            patient = eqx.tree_at(lambda p: p.slack, problem, problem.slack + np.float32(np.inf))
            self._context, self._all = dataclasses.replace(self._context, problem=patient), []
            first = self._new(start, tuning.GENTLE[:1])
        begun = first[0].now
        if begun.arrived >= tuning.ARRIVED and (begun.stability is None or begun.stability.stable):
            field = first + self._new(start, tuning.GENTLE[1:])
            leader, best = self._race("Improving", field, tuning.IMPROVING_EPOCHS)[0], self.best
            nothing_to_gain = best.loss >= begun.loss - tuning.NO_GAIN
            if nothing_to_gain and self._complete(best) and self._settles(best, begun):
                return self.best
        else:
            leader = self._explore(start)
            leader.amplify()
        leader = self._finish("Refining", leader, leader.recipe.refinements())
        for _ in range(tuning.EXTENSIONS):
            if self._complete(self.best) and self._settles(self.best, begun):
                break
            pull = self.best.arrived > tuning.WORTH_PULLING and not self._settles(self.best, begun)
            leader = self._finish("Extending", leader, leader.recipe.extensions(pull))
        return self.best

    def adapt(self, start: Parametrization) -> Iterate:
        """Go on, briefly and gently, with a policy that has found its way on a like task."""
        # One candidate: on a second thread, glibc's heap grows by gigabytes under large products.
        field = self._new(start, [tuning.ADAPTING])
        for name in ("Adapting", *["Extending"] * tuning.EXTENSIONS):
            self._race(name, field, tuning.ADAPTING_EPOCHS, cooling=True)
            if self.best.acceptable and self.best.arrived >= tuning.ARRIVED:
                break
        return self.best

    def again(self) -> Iterate:
        """Go on after the check has been given a case that the best policy fails."""
        leader = min(self._all, key=lambda c: c.best.rank())
        self._all = []
        recipe = leader.recipe._replace(perturbation=0)
        (fresh,) = self._new(leader.best.parameters, [recipe])
        self._finish("Extending", fresh, recipe.extensions(pull=False))
        return self.best

    def _complete(self, best: Iterate) -> bool:
        return best.acceptable and best.prediction <= tuning.POOR_PREDICTION

    def _settles(self, best: Iterate, begun: Iterate) -> bool:
        """Whether to stop pressing. A start that nothing improves on is the cost's own optimum."""
        optimal = best.loss >= begun.loss - tuning.LITTLE_GAIN and best.arrived >= tuning.ARRIVED
        noisy = best.arrived >= tuning.ARRIVED and best.close < tuning.PROMISING
        return best.stability is None or best.close >= tuning.CLOSE_ENOUGH or optimal or noisy

    def _explore(self, start: Parametrization) -> Candidate:
        leaders: list[Candidate] = []
        for recipes in tuning.ROUNDS:
            ranked = self._race("Exploring", self._new(start, recipes), tuning.EXPLORING_EPOCHS)
            finalists = _ranked(ranked + leaders[:1])[:2]
            leaders = self._race("Selecting", finalists, tuning.SELECTING_EPOCHS)
            if leaders[0].now.arrived >= tuning.PROMISING or self._context.check is None:
                break
        return leaders[0]

    def _new(self, start: Parametrization, recipes: Sequence[Recipe]) -> list[Candidate]:
        made = [Candidate(self._context, start, recipe, next(self._seeds)) for recipe in recipes]
        self._all += made
        return made

    def _finish(self, name: str, leader: Candidate, recipes: Sequence[Recipe]) -> Candidate:
        branches = [leader.branch(recipe, next(self._seeds)) for recipe in recipes]
        self._all += branches
        return self._race(name, branches, tuning.REFINING_EPOCHS, cooling=True)[0]

    def _race(
        self, name: str, field: list[Candidate], length: int, cooling: bool = False
    ) -> list[Candidate]:
        """Advance the candidates side by side, and rank them."""
        length = max(2, round(length * self._effort))

        def advance(candidate: Candidate, share: float) -> None:
            candidate.advance(share)
            if cooling:
                candidate.backtrack()

        shares = np.geomspace(1, tuning.COOLING if cooling else 1, length).tolist()
        for done, share in enumerate(shares):
            self._report(name, done / length, self.best)
            in_turn = not self._context.side_by_side
            cores.each(functools.partial(advance, share=share), field, in_turn)
        for candidate in field:
            candidate.backtrack()
        self._report(name, 1.0, self.best)
        return _ranked(field)


def _ranked(field: list[Candidate]) -> list[Candidate]:
    return sorted(field, key=lambda candidate: candidate.now.merit())
