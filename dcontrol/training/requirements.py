"""What a run must meet, and the floor on margins that it aims for besides."""

from collections.abc import Mapping
from typing import NamedTuple

from .. import tuning
from ..errors import InputError
from ..model.requirements import AT_LEAST, OF_MARGINS, OF_RESPONSE, checked, missing


class Shortfall(NamedTuple):
    """The largest share that is lacking of what is required, and of the floor. Both are >= 0."""

    required: float = 0.0
    floor: float = 0.0

    def __or__(self, other: "Shortfall") -> "Shortfall":
        return Shortfall(max(self.required, other.required), max(self.floor, other.floor))


class Requirements(NamedTuple):
    """A miss of `required` is an error, and one of `floor` a note. No name is in both."""

    required: dict[str, float]
    floor: dict[str, float]

    @staticmethod
    def of(require: Mapping[str, float | None] | None, stabilize: bool) -> "Requirements":
        required = checked({} if require is None else require, OF_MARGINS + OF_RESPONSE)
        if required and not stabilize:
            raise InputError("`require` needs the stability losses that stabilize=False drops.")
        floor = tuning.FLOOR if stabilize and (require is None or len(require)) else {}
        return Requirements(required, {k: v for k, v in floor.items() if k not in required})

    @property
    def wanted(self) -> dict[str, float]:
        """Both kinds, without those that any stable loop meets."""
        both = self.floor | self.required
        return {name: value for name, value in both.items() if value or name not in AT_LEAST}

    def shortfall(self, found: Mapping[str, float]) -> Shortfall:
        """Of the figures that have been `found`."""

        def worst(wanted: dict[str, float]) -> float:
            return max([0.0, *(missing(k, found[k], v) for k, v in wanted.items() if k in found)])

        return Shortfall(worst(self.required), worst(self.floor))
