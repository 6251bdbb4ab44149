"""The settings that candidates train with."""

from typing import NamedTuple


class Recipe(NamedTuple):
    """How a candidate trains.

    Attributes:
        rate: Adam's step, in units of each parameter's own step size.
        forgetting: by how many e-folds over an episode the gradient is damped on its way back.
        settling: the weight of a cost that keeps pulling in where a quadratic one has gone flat.
        narrowness: how near the goal a latent LQR's linear part hands over to its network.
        spread: how widely the extra starts scatter, in units of each state's size.
        jolt: the size of a random change of the policy before it starts.
        leak: the share of the gradient that passes a limit, if it leads back inside.
    """

    rate: float = 1e-2
    forgetting: float = 0.0
    settling: float = 0.0
    narrowness: float = 0.0
    spread: float = 0.0
    jolt: float = 0.0
    leak: float = 0.3


GENTLE = (Recipe(rate=3e-3), Recipe(forgetting=2, narrowness=0.03))
"""For a start that already brings the episodes home."""

ADAPTING = Recipe(rate=4e-3, forgetting=2, settling=0.05, leak=0.0)
"""For a start that was trained on readings, and now sees pictures."""

ROUNDS = (
    (
        Recipe(forgetting=6, settling=0.1, narrowness=0.3),
        Recipe(forgetting=5, settling=0.1, narrowness=1, rate=2e-2),
        Recipe(forgetting=3, settling=0.2, narrowness=0.2),
        Recipe(forgetting=4, narrowness=0.05),
    ),
    (
        Recipe(forgetting=1, settling=1, narrowness=0.3, spread=1, jolt=0.1),
        Recipe(forgetting=4, settling=1, narrowness=1, spread=0.5, jolt=0.1),
        Recipe(forgetting=12, settling=0.5, narrowness=0.1, spread=0.3),
        Recipe(forgetting=0, settling=0.5, narrowness=0.03, spread=0.3, rate=3e-3),
    ),
    (
        Recipe(forgetting=2, settling=3, narrowness=1, spread=1, jolt=0.3),
        Recipe(forgetting=6, settling=3, narrowness=0.3, spread=1, jolt=0.3),
        Recipe(forgetting=3, settling=1, narrowness=3, spread=2, jolt=0.1, rate=5e-3),
        Recipe(forgetting=8, settling=0.3, narrowness=0.2, jolt=0.2, rate=2e-2),
    ),
)
"""For a start that does not. Each round is bolder, and runs only if the last one found no way."""


def refinements(recipe: Recipe) -> tuple[Recipe, Recipe]:
    """Nearer to the gradient of the user's own cost, now that a way to the goal is known."""
    if not recipe.forgetting:
        recipe = recipe._replace(leak=0.0)
        return recipe, recipe._replace(rate=2 * recipe.rate)
    recipe = recipe._replace(spread=0.0, settling=recipe.settling / 2, leak=0.0)
    return (
        recipe._replace(forgetting=0.7 * recipe.forgetting, rate=2e-2),
        recipe._replace(forgetting=0.3 * recipe.forgetting, rate=5e-3),
    )
