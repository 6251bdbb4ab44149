"""The search over candidates: several short starts, of which the best go on.

The schedule counts steps, never seconds, so a seed gives the same policy on a fast machine as on a
slow one.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ... import tuning
from ...model.training_hooks import Parametrization
from ...runtime import cores
from ...runtime.arrays import Array
from ...tuning import Recipe
from ..stress import Stress
from .candidate import Candidate
from .context import Context
from .detuning import robust_start
from .iterate import Iterate
from .shortlist import Shortlist

Report = Callable[[str, float, float, Iterate | None], None]
"""Told the name of a phase, how far along that and the whole search are, and the best so far."""

_LATER = {"Improving": 2 * tuning.REFINING_EPOCHS, "Selecting": 2 * tuning.REFINING_EPOCHS}
_LATER["Exploring"] = _LATER["Selecting"] + 2 * tuning.SELECTING_EPOCHS
"""The epochs that usually follow a phase, over all candidates."""


class Search:
    def __init__(self, context: Context, seed: int, effort: float, report: Report) -> None:
        self._context, self._effort, self._report = context, effort, report
        self._seeds = ([seed, number] for number in itertools.count())
        self._all: list[Candidate] = []
        self._shortlist, self._epochs = Shortlist(context), 0

    def best(self) -> Iterate:
        for candidate in self._all:
            self._shortlist.add(candidate.record)
            candidate.record = []
        return self._shortlist.best()

    @property
    def has_begun(self) -> bool:
        return bool(self._all)

    @property
    def diverged(self) -> int:
        return sum(candidate.diverged for candidate in self._all)

    def run(self, start: Parametrization) -> Iterate:
        start = robust_start(
            self._context, start, lambda done: self._report("Designing", done, 0, None)
        )
        start, first = self._settled_on(start)
        begun = first.now
        if self._context.linear or (begun.arrived >= tuning.ARRIVED and begun.stable):
            field = [first, *self._new(start, tuning.GENTLE[1:])]
            leader = self._race("Improving", field, tuning.IMPROVING_EPOCHS)[0]
            if self._likely().loss >= begun.loss - tuning.NO_GAIN and self._is_done(begun):
                return self.best()
        else:
            leader = self._explore(start)
            leader.amplify()
        leader = self._finish("Refining", leader, leader.recipe.refinements())[0]
        failures, before = 0, None
        for count in range(tuning.EXTENSIONS):
            likely = self._likely()
            is_hopeless = count >= tuning.EXTENSIONS // 2 and (
                any(likely.shortfall) or not likely.has_way
            )
            if self._is_done(begun, patient=count == 0) or is_hopeless:
                break
            pull = likely.arrived > tuning.WORTH_PULLING and not self._settles(likely, begun)
            tested = self._shortlist.tested
            if failed := tested(likely).lack != likely.shortfall:
                leader.stress, failures = (
                    min(leader.stress * tuning.STRESS_GROWTH, tuning.MOST_STRESS),
                    failures + 1,
                )
            recipes = leader.recipe.extensions(
                pull, failed * failures, begun.arrived < tuning.PROMISING
            )
            if leader.now.history is before:
                leader.let_go()
            before, field = leader.now.history, self._finish("Extending", leader, recipes)
            leader = (
                min(field, key=lambda c: tested(c.now).merit(final=True)) if failed else field[0]
            )
        return self.best()

    def _settled_on(self, start: Parametrization) -> tuple[Parametrization, Candidate]:
        """Fix what all candidates will share, and give the start and its first candidate."""
        context, (first,) = self._context, self._new(start, tuning.GENTLE[:1])
        problem, begun = context.problem, first.now
        linear = context.design.linear_range == math.inf and begun.limited <= tuning.RARELY_LIMITED
        linear = linear and begun.stable and start.kept_linear() is not start
        if begun.arrived < tuning.ARRIVED and (linear or first.behaves_linearly()):
            # No other way to the goal exists: the cost's own optimum is just that slow.
            problem = dataclasses.replace(problem, slack=problem.slack + np.float32(np.inf))
        if linear:
            start = start.kept_linear()
        elif context.check and begun.stability:
            wanted, crossover = context.check.requirements.wanted, begun.stability.crossover
            line = Stress.of(wanted, crossover, problem.task.plant.dt).line
            context = dataclasses.replace(context, line=line)
        self._context = dataclasses.replace(context, problem=problem, linear=linear)
        self._all, self._shortlist = [], Shortlist(self._context)
        return start, self._new(start, tuning.GENTLE[:1])[0]

    def adapt(self, start: Parametrization) -> Iterate:
        """Go on, briefly and gently, with a policy that has found its way on a like task."""
        # One candidate: on a second thread, glibc's heap grows by gigabytes under large products.
        field = self._new(start, [tuning.ADAPTING])
        for name in ("Adapting", *["Extending"] * (tuning.EXTENSIONS // 2)):
            self._race(name, field, tuning.ADAPTING_EPOCHS, cooling=True)
            if (likely := self._likely()).sound and likely.arrived >= tuning.ARRIVED:
                break
        return self.best()

    def again(self, response: dict[str, Array]) -> Iterate:
        """Go on with these aims for the response, or a case that the best policy fails."""
        best, recipe = (
            self.best(),
            self._all[-1].recipe._replace(perturbation=0, rate=tuning.Recipe().rate),
        )
        problem = dataclasses.replace(self._context.problem, response=response)
        self._context = dataclasses.replace(self._context, problem=problem)
        self._shortlist = Shortlist(self._context)
        (fresh,) = self._new(best.parameters, [recipe])
        fresh.stress = tuning.STRESS_GROWTH * self._all[-2].stress
        self._finish("Extending", fresh, recipe.extensions(pull=False, failures=1, far=True))
        return self.best()

    def _likely(self) -> Iterate:
        """The best so far, with no more tests."""
        waiting = [iterate for candidate in self._all for iterate in candidate.record]
        return min(
            [*waiting, self._shortlist.likely] if self._shortlist else waiting, key=Iterate.rank
        )

    def _is_done(self, begun: Iterate, patient: bool = True) -> bool:
        """Whether the best is good enough, and no failed test has made it much costlier.

        Only while it is `patient` does the search go on for the sake of the model alone.
        """
        likely, best = self._likely(), self.best()
        complete = best.sound and (best.prediction <= tuning.POOR_PREDICTION or not patient)
        return complete and self._settles(best, begun) and best.loss <= likely.loss + tuning.SETBACK

    def _settles(self, best: Iterate, begun: Iterate) -> bool:
        """Whether to stop pressing. A start that nothing improves on is the cost's own optimum."""
        optimal = best.loss >= begun.loss - tuning.LITTLE_GAIN and best.arrived >= tuning.ARRIVED
        noisy = best.arrived >= tuning.ARRIVED and best.close < tuning.HOPELESS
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

    def _finish(self, name: str, leader: Candidate, recipes: Sequence[Recipe]) -> list[Candidate]:
        branches = [leader.branch(recipe, next(self._seeds)) for recipe in recipes]
        self._all += branches
        return self._race(name, branches, tuning.REFINING_EPOCHS, cooling=True)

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
        later = round(self._effort * _LATER.get(name, 0))
        for done, share in enumerate(shares):
            whole = self._epochs / (self._epochs + len(field) * (length - done) + later)
            self._report(name, done / length, whole, self._likely())
            self._epochs += len(field)
            in_turn = not self._context.side_by_side
            cores.each(functools.partial(advance, share=share), field, in_turn)
        for candidate in field:
            candidate.backtrack()
        self._report(name, 1.0, self._epochs / (self._epochs + later), self._likely())
        return _ranked(field)


def _ranked(field: list[Candidate]) -> list[Candidate]:
    return sorted(field, key=lambda candidate: candidate.now.merit())
