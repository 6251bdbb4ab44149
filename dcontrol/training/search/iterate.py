"""A policy at one validation, and how it ranks among others."""

import math
from dataclasses import dataclass

import numpy as np

from ... import tuning
from ...model.training_hooks import Parametrization
from ..requirements import Shortfall
from ..stability_check import Stability

History = tuple[dict[str, float], ...]


@dataclass(frozen=True)
class Iterate:
    """With how it did, and the record of the epochs that led to it.

    Attributes:
        shortfall: of the linearised margins and the response.
        tested: of the margins of the nonlinear loop. That is costly, so it is None for most.
        has_way: whether it finds the goal, so that its margins are worth any cost.
    """

    parameters: Parametrization
    cost: float
    user_loss: float
    close: float
    arrived: float
    limited: float
    has_way: bool
    prediction: float
    stability: Stability | None
    shortfall: Shortfall
    history: History
    fit: tuple[np.ndarray, np.ndarray] | None = None
    tested: Shortfall | None = None

    @property
    def lack(self) -> Shortfall:
        return self.shortfall | (self.tested or Shortfall())

    @property
    def stable(self) -> bool:
        return self.stability is None or self.stability.stable

    @property
    def acceptable(self) -> bool:
        """Whether it is stable and meets what is required, as far as is known."""
        return self.stable and not self.lack.required

    @property
    def sound(self) -> bool:
        """Whether it also meets the floor."""
        return self.acceptable and not self.lack.floor

    def penalty(self, final: bool = False) -> float:
        """A factor on the cost for what else is wrong.

        The model and the tested margins count only in the `final` choice.
        """
        factor = 1.0
        if self.stability is not None:
            factor += tuning.STRAY_PENALTY * (1 - self.arrived)
            factor += tuning.FAR_PENALTY * max(0, tuning.FAR_SHARE - self.close)
            lack = self.lack if final else self.shortfall
            factor += tuning.MARGIN_PENALTY * (lack.required + lack.floor + (not self.stable))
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

    def rank(self) -> tuple[bool, bool, bool, float]:
        """The order of the final choice."""
        settles = self.sound and (self.stability is None or self.close >= tuning.SETTLES)
        return (
            not self.acceptable,
            not (self.sound and self.has_way),
            not settles,
            self.merit(final=True),
        )
