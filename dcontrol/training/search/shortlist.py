"""The best iterates so far. Their margins are tested only when a choice among them is due."""

import dataclasses

from ... import tuning
from ...model.user_policy import as_given
from ..requirements import Shortfall
from .context import Context
from .iterate import Iterate


class Shortlist:
    def __init__(self, context: Context) -> None:
        self._context, self._iterates = context, list[Iterate]()

    def __bool__(self) -> bool:
        return bool(self._iterates)

    def add(self, iterates: list[Iterate]) -> None:
        self._iterates += iterates

    @property
    def likely(self) -> Iterate:
        """The best, if the nonlinear loop has the margins of the linearised one."""
        return min(self._iterates, key=Iterate.rank)

    def best(self) -> Iterate:
        """The best of those whose margins have been tested.

        The likeliest is tested first. Neighbours tend to fail alike, so after a failure the search
        passes over more and more of the next likeliest, and ends at the earliest.
        """
        untested = sorted(
            (each for each in self._iterates if each.tested is None), key=Iterate.rank
        )
        self._iterates = [each for each in self._iterates if each.tested is not None]
        earliest = min(
            untested, key=lambda each: (each.rank()[:2], len(each.history)), default=None
        )
        places = [place for place in tuning.TESTED_PLACES if place < len(untested)]
        for iterate in [*(untested[place] for place in places), *filter(None, [earliest])]:
            if not (self._iterates and self.likely.rank() <= iterate.rank()):
                self.tested(iterate)
        return self.likely

    def tested(self, iterate: Iterate) -> Iterate:
        """The iterate with the result of its test, which is kept."""
        known = (
            e for e in self._iterates if e.tested is not None and e.parameters is iterate.parameters
        )
        if (found := next(known, None)) is None:
            self._iterates.append(
                found := dataclasses.replace(iterate, tested=self._tested(iterate))
            )
        return found

    def _tested(self, iterate: Iterate) -> Shortfall:
        check = self._context.check
        if check is None or self._context.linear or not iterate.stable:
            return Shortfall()
        return check.tested(as_given(iterate.parameters.finished()))
