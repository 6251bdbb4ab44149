"""The coordinates in which a latent LQR is trained, and the losses that make its model true.

It acts by `K @ readout`. In its own coordinates, every improvement of the latent model would shift
K and so disturb the action. It is therefore trained with that product as a parameter: each step
solves the Riccati equation and moves the readout along K until the product is met. The policies
that can be reached, and the losses, are the same.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self
from typing import cast as as_type

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from ... import tuning
from ...design.detuning import Detuning, detuned
from ...design.local_design import LocalDesign, filter_gain, local_design
from ...errors import SolveError
from ...linear.dense import module, product, solve
from ...linear.equations.riccati import improved_gain
from ...linear.spectra import spectral_radius
from ...model.faults import control_law
from ...model.policy import Policy, Scales, core_of, with_core
from ...model.policy_snapshot import snapshot_of
from ...model.task import Task
from ...model.training_hooks import Parametrization, PredictionErrors, Segments
from ...runtime.arrays import Array, cast
from ...runtime.trees import changed, filled, parts_of
from ...runtime.user_code.snapshot import Mode
from ..integral import IntegralAction
from ..scaling import Scaling
from . import model as latent_model
from .encoder import Encoder, EncoderDesign, LatentState, relative_step
from .model import LatentModel

if TYPE_CHECKING:
    from .lqr import LatentLQR


def with_actions(encoder: Encoder, gain: Array | None, actions: Sequence[Array]) -> Encoder:
    """The nearest encoder for which `gain @ readout[i]` is `actions[i]`."""
    assert gain is not None
    xp, gram = module(gain, *actions), product(gain, gain.T)
    slack = 10 * np.finfo(gram.dtype).eps * xp.trace(gram) + np.finfo(gram.dtype).tiny
    back = solve(gram + slack * np.eye(len(gram), dtype=gram.dtype), gain).T
    readout = tuple(
        part + product(back, action - product(gain, part))
        for part, action in zip(encoder.readout, actions, strict=True)
    )
    return changed(encoder, readout=readout)


class ActionParametrization(Parametrization):
    """The model holds the gain from the last step.

    Attributes:
        actions: the gain times each block of the readout.
        known: how many latent coordinates are the plant's own. The others are spare.
        slowest: the largest spectral radius that the spare ones may have.
        linear: whether the network is switched off.
    """

    actions: tuple[Array, ...]
    known: int = eqx.field(static=True)
    slowest: float = eqx.field(static=True)
    linear: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(cls, policy: Policy, design: LocalDesign) -> Self:
        core = as_type("LatentLQR", core_of(policy)).prepared()
        actions = tuple(np.asarray(core.model.gain) @ np.asarray(a) for a in core.encoder.readout)
        known, slowest = (
            len(design.model.A) + core.integral.size,
            1 - tuning.SPARE_DECAY * design.pace,
        )
        if core.model.root_effort is None:  # So that a detuned design compiles nothing more.
            core = changed(core, model=changed(core.model, root_effort=np.zeros_like(core.model.G)))
        if core.restraint is None and core.integral.size and core.encoder.is_gated:
            first = tuning.RESTRAINTS[not design.model.holding.any()]
            core = changed(core, restraint=np.full(core.integral.size, first))
        return cls(with_core(policy, core), actions, known, round(slowest, 4))

    @property
    def core(self) -> "LatentLQR":
        return as_type("LatentLQR", core_of(self.policy))

    @property
    def model(self) -> LatentModel:
        return self.core.model

    def _with(self, **fields: eqx.Module | Array | None) -> Self:
        return changed(self, policy=with_core(self.policy, changed(self.core, **fields)))

    def with_model(self, model: eqx.Module | None) -> Self:
        return self._with(model=model)

    def assembled(self) -> Policy:
        encoder = with_actions(self.core.encoder, self.model.gain, self.actions)
        return self._with(encoder=encoder).policy

    def finished(self) -> Policy:
        """Its gain is exactly its model's, and is not stored."""
        effort = self.model.root_effort
        model = changed(self.model, gain=None, root_effort=effort if np.any(effort) else None)
        encoder, actions = cast((self.core.encoder, self.actions), np.float64)
        encoder = with_actions(encoder, model.solved().gain, actions)
        return self._with(encoder=cast(encoder, model.A.dtype), model=model).policy

    @property
    def starts_as_regulator(self) -> bool:
        return self.core.encoder.memoryless

    @property
    def _is_fresh(self) -> bool:
        """Whether the encoder has a network, which does not act yet."""
        return self.core.encoder.is_gated and bool(np.abs(self.actions[1]).max() < 1e-6)

    def detuner(self, task: Task) -> Callable[[Detuning], Self | None] | None:
        core = cast(self.core, np.float64)
        if not core.encoder.is_gated or core.extractor is not None:
            return None
        design = local_design(task, bool(core.integral.size))
        if (Scaling.of(task, design), IntegralAction.of(design)) != (core.scaling, core.integral):
            return None  # It was made for another task.
        if not core.encoder.memoryless:
            design = dataclasses.replace(design, process=filter_gain(design, task.horizon)[0])
        embed, rng = latent_model.embedding(design, len(core.model.A)), np.random.default_rng(0)

        def with_design(by: Detuning) -> Self | None:
            try:
                # A loop whose own model hardly decays in an episode would never be seen to settle.
                other, slowest = detuned(design, by), np.exp(-0.2 / task.horizon)
                if not other.ok or other.radius > max(design.radius, slowest):
                    return None
                context = EncoderDesign(core.scaling, other, embed, task.horizon, (), rng)
                encoder = core.encoder.redesigned(context, self._is_fresh)
                model = latent_model.detuned(core.model, design, other, embed)
            except (SolveError, np.linalg.LinAlgError):
                return None
            actions = (other.K @ np.linalg.pinv(embed) @ encoder.readout[0], *self.actions[1:])
            return changed(self._with(encoder=encoder, model=model), actions=actions)

        return with_design

    def kept_linear(self) -> Self:
        if not self._is_fresh:
            return self
        linear, top = self.core.encoder.readout
        encoder = changed(self.core.encoder, readout=(linear, np.zeros_like(top)))
        actions = (self.actions[0], np.zeros_like(self.actions[1]))
        return changed(self._with(encoder=encoder, restraint=None), actions=actions, linear=True)

    def faded(self, fade: float) -> Self:
        return self if self.linear else self._with(encoder=self.core.encoder.faded(fade))

    def widened(self, factor: float) -> Self:
        return self._with(encoder=self.core.encoder.widened(factor))

    def amplified(self, factor: float) -> Self | None:
        linear, *others = self.actions
        return changed(self, actions=(linear, *(factor * a for a in others))) if others else None

    def resolved(self) -> Self:
        """The last gain is near, so one Newton step (Hewer, 1971) finds the new one."""
        model = self.model
        assert model.gain is not None
        gain = improved_gain(model.A, model.B, *model.weights(), model.gain)
        return self.with_model(changed(model, gain=gain))

    def projected(self) -> Self:
        """No input steers the spare coordinates, so they must decay."""
        A, k = jnp.asarray(self.model.A), self.known
        if k >= len(A):
            return self
        shrink = jnp.minimum(1, self.slowest / spectral_radius(A[k:, k:]))
        return self.with_model(changed(self.model, A=A.at[k:, k:].multiply(shrink)))

    def step_sizes(self, scales: Scales, design: LocalDesign, local: float) -> Self:
        encoder, (linear, *others) = self.core.encoder.step_sizes(design, local), self.actions
        sizes = super().step_sizes(scales, design, local)
        restraint = jax.tree.map(np.abs, self.core.restraint)
        sizes = sizes._with(encoder=encoder, model=filled(self.model, 0.0), restraint=restraint)
        return changed(
            sizes, actions=(local * relative_step(linear), *filled(others, 1.0 - self.linear))
        )

    def prediction_step_sizes(self, design: LocalDesign) -> Self:
        own, encoder = self.model, self.core.encoder
        known = np.arange(len(own.A)) < self.known
        firm = tuning.KNOWN_STEP_OBSERVER if encoder.uses_prior else tuning.KNOWN_STEP
        rows = np.where(known, firm, 0)[:, None]
        model = changed(
            filled(own, 1.0),
            A=design.pace * np.where(known[None], rows, 1),
            B=(design.pace + np.abs(design.B).mean()) * rows * np.ones(own.B.shape),
            G=tuning.COST_STEP * np.tril(np.ones(own.G.shape)) * np.abs(np.diag(own.G))[:, None],
            **filled({"r": own.r, "c": own.c}, tuning.COST_STEP),
            **filled({"root_extra": own.root_extra, "gain": own.gain}, 0.0),
            root_effort=filled(own.root_effort, 0.0),
            # An observer's estimate moves with the gain, which these columns set.
            F=np.where(known[None] & encoder.uses_prior, tuning.KNOWN_STEP, 1)
            * np.ones(own.F.shape),
        )
        features = filled(encoder, 0.0) if self.linear else encoder.prediction_step_sizes()
        return filled(self, 0.0)._with(encoder=features, model=model)

    def recorded(self, state: PyTree, y: Array) -> tuple[LatentState, Array]:
        return parts_of([state], LatentState)[0], self.core.sensed(y)

    def prediction_loss(self, segments: Segments) -> tuple[Array, PredictionErrors]:
        """The error in predicting each segment's costs, and its latent states, from its first."""
        core = as_type("LatentLQR", core_of(self.assembled())).with_extractor(None)
        sizes = segments.y.shape[-1], segments.applied.shape[-1]
        law = control_law(snapshot_of(core, *sizes, Mode(only=segments.y.dtype)))

        def one(segment: Segments) -> tuple[Array, ...]:
            def encode(state: LatentState, row: tuple[Array, Array]) -> tuple[LatentState, Array]:
                state, _ = law(state, row[0], segment.reference, row[1])
                return state, state.z

            z = lax.scan(encode, segment.state, (segment.y, segment.applied))[1]
            inputs = core.model_inputs(segment.applied[1:], segment.reference)
            predicted, costs = core.model.predict(z[0], inputs)
            true, later = segment.cost[:-1] / core.cost_scale, lax.stop_gradient(z[1:])
            moved = later - lax.stop_gradient(z[0])[None]
            errors = (costs - true, true - true[0], predicted - later, moved)
            return *(jnp.mean(e**2) for e in errors), jnp.stack([true, costs]) * core.cost_scale

        missed, naive, drift, moved, both = jax.vmap(one)(segments)
        tiny, knee = jnp.finfo(missed.dtype).eps, tuning.PREDICTION_KNEE
        # A segment with a gross error counts for less: it is where a linear model ends.
        loss = knee * jnp.log1p(missed / (naive.mean() + tiny) / knee).mean()
        loss += tuning.CONSISTENCY * drift.mean() / (moved.mean() + tiny)
        return loss, PredictionErrors(segments.weight @ missed, segments.weight @ naive, both)
