"""The coordinates in which a policy is trained, and how far each loss may move each of them.

A latent LQR acts by `K @ readout`. In its own coordinates, every improvement of the latent model
would shift K and so disturb the action. It is therefore trained with that product as a parameter:
each step solves the Riccati equation and moves the readout along K until the product is met. The
policies that can be reached, and the losses, are the same.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..design.local_design import LocalDesign
from ..eager import Array, cast
from ..linear.riccati import improved_gain
from ..linear.spectra import spectral_radius
from ..model.policy import Scales, changed, filled
from ..policies.derivative import rewrapped, unwrapped
from ..policies.encoders import ObserverEncoder
from ..policies.latent_lqr import LatentLQR, with_actions


class Trainable(eqx.Module):
    """A policy under training. A latent LQR's model holds the gain from the last step."""

    policy: Any
    actions: tuple[Array, ...] | None = None
    known: int = eqx.field(static=True, default=0)
    """How many latent coordinates are the plant's own. The rest are spare."""
    slowest: float = eqx.field(static=True, default=1.0)

    @staticmethod
    def of(policy: Any, design: LocalDesign) -> "Trainable":
        """For a policy that has been prepared, so that its gain is known."""
        core = unwrapped(policy)
        if not isinstance(core, LatentLQR):
            return Trainable(policy)
        gain = np.asarray(core.model.gain)
        actions: Any = tuple(gain @ np.asarray(part) for part in core.encoder.readout)
        known = len(design.model.A) + core.integral.size
        return Trainable(policy, actions, known, round(1 - design.pace / 10, 4))

    @property
    def core(self) -> Any:
        return unwrapped(self.policy)

    def with_core(self, **changes: Any) -> "Trainable":
        return changed(self, policy=rewrapped(self.policy, changed(self.core, **changes)))

    def with_model(self, **changes: Any) -> "Trainable":
        return self.with_core(model=dataclasses.replace(self.core.model, **changes))

    def resolved(self) -> "Trainable":
        """With the gain that the model now has. The last one is near, so one Newton step does."""
        model = self.core.model
        Q, R = model.weights()
        return self.with_model(gain=improved_gain(model.A, model.B, Q, R, model.gain))

    def contained(self) -> "Trainable":
        """With the spare coordinates made to decay. No input steers them, so they must."""
        A, k = self.core.model.A, self.known
        if k >= len(A):
            return self
        shrink = jnp.minimum(1, self.slowest / spectral_radius(A[k:, k:]))
        return self.with_model(A=A.at[k:, k:].multiply(shrink))

    def assemble(self) -> Any:
        if self.actions is None:
            return self.policy
        encoder = with_actions(self.core.encoder, self.core.model.gain, self.actions)
        return self.with_core(encoder=encoder).policy

    def finished(self) -> Any:
        """The policy as users get it: its gain is exactly its model's, and is not stored."""
        if self.actions is None:
            return self.policy
        dtype, unsolved = self.core.model.A.dtype, self.with_model(gain=None)
        wide = cast(unsolved.with_core(model=unsolved.core.model.solved()), np.float64)
        encoder = cast(unwrapped(wide.assemble()).encoder, dtype)
        return unsolved.with_core(encoder=encoder).policy


def _relative(array: Any) -> np.ndarray:
    size = np.abs(np.asarray(array))
    return size + np.median(size, axis=-1, keepdims=True) + 0.03


def control_steps(now: Trainable, design: LocalDesign, dt: float, local: float) -> Any:
    """How far the rollout and stability losses may move each number, in one unit of step.

    `local` scales the steps of what decides a latent LQR's linearisation at the goal.
    """
    scales = Scales(design.model.u_scale, design.model.y_scale, dt / design.pace)
    sizes = changed(now, policy=now.policy.step_sizes(scales))
    if now.actions is None:
        return sizes
    own = now.core.encoder
    encoder = filled(own, 1.0)
    if hasattr(own, "blend"):
        narrowness = 0.3 * np.abs(own.blend.narrowness)
        blend = dataclasses.replace(
            encoder.blend, gauge=0 * encoder.blend.gauge, narrowness=narrowness
        )
        encoder = dataclasses.replace(encoder, blend=blend)
    if now.core.lens is not None:
        encoder = dataclasses.replace(encoder, lens=now.core.lens.step_sizes())
    # Without memory, the action is all that a rollout sees of the readout.
    readout = filled(own.readout, 0.0)
    if isinstance(own, ObserverEncoder):
        plant_rows = (np.arange(len(readout[0])) < len(design.model.A))[:, None]
        readout = (local * design.pace * 0.3 * plant_rows * _relative(own.readout[0]), *readout[1:])
    encoder = dataclasses.replace(encoder, readout=readout)
    actions = (local * _relative(now.actions[0]), *filled(now.actions[1:], 1.0))
    return changed(
        sizes.with_core(encoder=encoder, model=filled(now.core.model, 0.0)), actions=actions
    )


def prediction_steps(now: Trainable, design: LocalDesign) -> Any:
    """The same for the prediction losses. What the local design already knows moves least."""
    sizes = filled(now, 0.0)
    if now.actions is None:
        return sizes
    own, encoder = now.core.model, sizes.core.encoder
    known = np.arange(len(own.A)) < now.known
    # An observer runs on the model, so there the model's errors would be the controller's.
    observing = isinstance(encoder, ObserverEncoder)
    firm = 0.003 if observing else 0.1
    rows = np.where(known, firm, 0)[:, None]
    model = dataclasses.replace(
        filled(own, 1.0),
        A=design.pace * np.where(known[None], rows, 1),
        B=(design.pace + np.abs(design.B).mean()) * rows * np.ones(own.B.shape),
        G=0.1 * np.tril(np.ones(own.G.shape)) * np.abs(np.diag(own.G))[:, None],
        r=np.full(own.r.shape, 0.1),
        c=np.full((), 0.1),
        root_extra=np.zeros(own.root_extra.shape),
        gain=np.zeros(own.gain.shape),
    )
    linear = np.full(encoder.readout[0].shape, 0.0 if observing else firm)
    encoder = dataclasses.replace(encoder, readout=(linear, *filled(encoder.readout[1:], 1.0)))
    if hasattr(encoder, "blend"):
        encoder = eqx.tree_at(lambda e: e.blend.trunk, encoder, filled(encoder.blend.trunk, 0.3))
    else:
        encoder = dataclasses.replace(encoder, function=filled(encoder.function, 0.3))
    return sizes.with_core(encoder=encoder, model=model)
