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

from ..simulation import cores
from .candidate import GOOD_PREDICTION, Candidate, Context, Snapshot
from .coordinates import Trainable
from .recipes import ADAPTING, GENTLE, ROUNDS, Recipe, refinements

_HOME = 0.97
_EXTENSIONS = 3

Report = Callable[[str, float, Snapshot], None]
"""Told the name of a phase, how far along it is, and the best snapshot so far."""


class Search:
    def __init__(self, context: Context, seed: int, effort: float, report: Report) -> None:
        self._context, self._effort, self._report = context, effort, report
        self._seeds = ([seed, number] for number in itertools.count())
        self._all: list[Candidate] = []

    @property
    def best(self) -> Snapshot:
        return min((c.best for c in self._all), key=lambda snapshot: snapshot.badness(final=True))

    @property
    def has_begun(self) -> bool:
        return bool(self._all)

    @property
    def diverged(self) -> int:
        return sum(candidate.diverged for candidate in self._all)

    def run(self, start: Trainable) -> Snapshot:
        first = self._new(start, GENTLE[:1])
        if first[0].now.near < _HOME and first[0].behaves_linearly():
            # No other way to the goal exists: the cost's own optimum is just that slow.
            problem = self._context.problem
            patient = eqx.tree_at(lambda p: p.slack, problem, problem.slack + np.float32(np.inf))
            self._context, self._all = dataclasses.replace(self._context, problem=patient), []
            first = self._new(start, GENTLE[:1])
        begun = first[0].now
        if begun.near >= _HOME and (begun.inspection is None or begun.inspection.stable):
            leader = self._race("Improving", first + self._new(start, GENTLE[1:]), 6)[0]
            nothing_to_gain = self.best.loss >= 0.998 * begun.loss and self._complete(self.best)
            if nothing_to_gain and self._settles(self.best, begun):
                return self.best
        else:
            leader = self._explore(start)
            leader.sharpen()
        leader = self._finish("Refining", leader, refinements(leader.recipe))
        for _ in range(_EXTENSIONS):
            if self._complete(self.best) and self._settles(self.best, begun):
                break
            leader = self.extend(
                leader, self.best.near > 0.3 and not self._settles(self.best, begun)
            )
        return self.best

    def adapt(self, start: Trainable) -> Snapshot:
        """Go on, briefly and gently, with a policy that has found its way on a like task."""
        # One candidate: on a second thread, glibc's heap grows by gigabytes under large products.
        field = self._new(start, [ADAPTING])
        for name in ("Adapting", *["Extending"] * _EXTENSIONS):
            self._race(name, field, 4, cooling=True)
            if self.best.acceptable and self.best.near >= _HOME:
                break
        return self.best

    def extend(self, leader: Candidate, pull: bool) -> Candidate:
        """Go on from `leader`, pulling harder towards the goal if asked to."""
        recipe = leader.recipe
        recipe = recipe._replace(settling=2 * recipe.settling + 0.2) if pull else recipe
        return self._finish("Extending", leader, (recipe, recipe._replace(rate=recipe.rate / 10)))

    def again(self) -> Snapshot:
        """Go on after the inspector has been given a case that the best policy fails."""
        leader = min(self._all, key=lambda c: c.best.badness(final=True))
        self._all = []
        self.extend(self._new(leader.best.trainable, [leader.recipe._replace(jolt=0)])[0], False)
        return self.best

    def _complete(self, best: Snapshot) -> bool:
        return best.acceptable and best.prediction <= 1.4 * GOOD_PREDICTION

    def _settles(self, best: Snapshot, begun: Snapshot) -> bool:
        """Whether to stop pressing. A start that nothing improves on is the cost's own optimum."""
        optimal = best.loss >= 0.99 * begun.loss and best.near >= _HOME
        noisy = best.near >= _HOME and best.close < 0.5
        return best.inspection is None or best.close >= 0.985 or optimal or noisy

    def _explore(self, start: Trainable) -> Candidate:
        leaders: list[Candidate] = []
        for recipes in ROUNDS:
            ranked = self._race("Exploring", self._new(start, recipes), 6)
            leaders = self._race("Selecting", _ranked(ranked + leaders[:1])[:2], 10)
            if leaders[0].now.near >= 0.5 or self._context.inspector is None:
                break
        return leaders[0]

    def _new(self, start: Trainable, recipes: Sequence[Recipe]) -> list[Candidate]:
        made = [Candidate(self._context, start, recipe, next(self._seeds)) for recipe in recipes]
        self._all += made
        return made

    def _finish(self, name: str, leader: Candidate, recipes: Sequence[Recipe]) -> Candidate:
        branches = [leader.branch(recipe, next(self._seeds)) for recipe in recipes]
        self._all += branches
        return self._race(name, branches, 16, cooling=True)[0]

    def _race(
        self, name: str, field: list[Candidate], length: int, cooling: bool = False
    ) -> list[Candidate]:
        """Advance the candidates side by side, and rank them."""
        length = max(2, round(length * self._effort))

        def advance(candidate: Candidate, share: float) -> None:
            candidate.advance(share)
            if cooling:
                candidate.retreat()

        for done, share in enumerate(np.geomspace(1, 0.05 if cooling else 1, length).tolist()):
            self._report(name, done / length, self.best)
            cores.each(
                functools.partial(advance, share=share), field, not self._context.side_by_side
            )
        for candidate in field:
            candidate.retreat()
        self._report(name, 1.0, self.best)
        return _ranked(field)


def _ranked(field: list[Candidate]) -> list[Candidate]:
    return sorted(field, key=lambda candidate: candidate.now.badness())
