"""The rollout loss: the cost of a batch of episodes, with gradients that survive bad ones."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..eager import Array
from ..model.faults import control_law
from ..model.policy import Policy, changed
from ..model.signals import clip, excess
from ..model.task import Episode
from ..policies.derivative import rewrapped, unwrapped
from ..policies.frame import Frame, Framed
from ..simulation import devices
from ..simulation.rollout import Drive, noise, rollout
from .problem import Problem, Target

_LARGEST_COTANGENT = 5.0


class Shaping(NamedTuple):
    """The typical cost of an episode, then the settings that `Recipe` describes."""

    cost: Array
    discount: Array
    settling: Array
    leak: Array


def _finite(cotangent: Array) -> Array:
    return jnp.where(jnp.isfinite(cotangent), cotangent, 0)


@jax.custom_vjp
def _guarded(u: tuple[Array, ...]) -> tuple[Array, ...]:
    """The identity, which keeps a NaN in one episode's plant out of the policy's gradient."""
    return u


_guarded.defvjp(lambda u: (u, None), lambda _, cotangent: (jax.tree.map(_finite, cotangent),))


@jax.custom_vjp
def _leaky(wanted: Array, limited: Array, opening: Array) -> Array:
    """`limited`. The share `|opening|` of a gradient of `opening`'s sign reaches `wanted`."""
    return limited


_leaky.defvjp(
    lambda wanted, limited, opening: (limited, opening),
    lambda opening, g: (jnp.where(opening * g > 0, jnp.abs(opening) * g, 0), g, None),
)


@functools.cache
def _opened(kind: type[Frame]) -> type[Frame]:
    """That kind of frame, but leaving the input unlimited."""
    return type(f"Open{kind.__name__}", (kind,), {"limit": lambda _, u: u})


class _Leaking(Policy):
    """The same law, but some of the gradient that would bring an input off a limit gets through."""

    inner: Framed
    leak: Array

    @staticmethod
    def around(policy: Any, leak: Array) -> Any:
        core = unwrapped(policy)
        if not isinstance(core, Framed):
            return policy
        frame = _opened(type(core.frame))(**core.frame.parts())
        return rewrapped(policy, _Leaking(changed(core, frame=frame), leak))

    def init(self, y: Any) -> Any:
        return self.inner.init(y), jnp.array(self.inner.goal.u.astype(y.dtype))

    def step(self, state: Any, y: Any, reference: Any = None, applied: Any = None) -> Any:
        inner, wanted = control_law(self.inner)(
            state[0], y, reference, state[1] if applied is None else applied
        )
        past = excess(wanted, *self.inner.limits) / self.inner.frame.u_scale.astype(y.dtype)
        opening = self.leak * jnp.sign(past) / (1 + past**2)
        rows = zip(wanted, clip(wanted, *self.inner.limits), opening, strict=True)
        u = jnp.stack([_leaky(*row) for row in rows])
        return (inner, u), u


def _clipped(weights: Array, discount: Array, carry: list[list[Array]]) -> list[list[Array]]:
    """Discount an episode's cotangent, and scale it down once its weighted norm has grown large.

    Gradients through an unstable stretch grow exponentially, and the few episodes that have one
    would drown all others. The last two leaves, the running cost and its flag, pass unchanged.
    """
    x = [_finite(part) for part in carry[0]]
    if len(x) == 1:
        size = jnp.sum(x[0] ** 2 * weights)
    else:
        size = sum(part**2 * weights[i] for i, part in enumerate(x))
    factor = jnp.minimum(discount, _LARGEST_COTANGENT * jax.lax.rsqrt(size + 1e-30))
    return [[_finite(part) * factor for part in parts] for parts in carry[:-2]] + carry[-2:]


def losses(
    problem: Problem, policy: Any, episodes: Episode, targets: Target, key: Any, shaping: Shaping
) -> tuple[Array, Array]:
    """The loss of each episode, in units of the typical cost; and which did not diverge."""
    task, x0 = problem.task, episodes.x0
    drive = noise(task.plant, key, len(x0), task.horizon, x0.dtype)
    return devices.sharded(_losses, (problem, policy, shaping), episodes, targets, drive)


def _losses(shared: Any, episodes: Episode, targets: Target, drive: Drive) -> tuple[Array, Array]:
    problem, policy, shaping = shared
    task = problem.task

    def score(now: Any) -> Array:
        away = jnp.sum(problem.error(now.before.plant.x, now.extra) ** 2)
        return problem.score(now) + shaping.settling * shaping.cost / task.horizon * jnp.log(
            1 + away / 0.1**2
        )

    # Near the goal the true cotangent is 2 P x, so it is measured by P.
    weights = problem.x_scale**2 / (1 + jnp.diag(problem.to_go) / shaping.cost)
    result = rollout(
        task.plant,
        _Leaking.around(policy, shaping.leak),
        episodes,
        drive,
        steps=task.horizon,
        held=task.goal.u,
        score=score,
        extra=targets,
        bound=problem.in_range,
        at_command=lambda u: jnp.stack(_guarded(tuple(u))),
        backward=jax.tree_util.Partial(_clipped, weights, shaping.discount),
    )
    error = jax.vmap(problem.error)(result.last.plant.x, targets)
    to_go = jnp.einsum("bi,ij,bj->b", error, problem.to_go, error) / shaping.cost
    # The quadratic cost-to-go holds only near the goal, and one costly episode is not a thousand.
    total = result.total / shaping.cost + 0.1 * jnp.log1p(10 * to_go)
    total = jnp.where(total > 4, 4 * (1 + jnp.log(jnp.maximum(total, 4) / 4)), total)
    return total, result.ok
