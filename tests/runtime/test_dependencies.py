"""A policy is traced again exactly when something that it can read may have changed."""

import textwrap

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dcontrol as dc
from dcontrol.model import policy_snapshot
from dcontrol.runtime.user_code.dependencies import dependencies
from tests.common import linear_plant

PLANT = linear_plant([[0.5]], [[1.0]], dt=1, discrete=True)

CHANGES = {
    "global": ("k = 1.0\ndef policy(y): return k * y", "k = 2.0"),
    "nested": ("k = 1.0\ndef policy(y): return (lambda: k)() * y", "k = 2.0"),
    "helper": ("k = 1.0\ndef g(): return k\ndef policy(y): return g() * y", "k = 2.0"),
    "new helper": ("def g(): return 1.0\ndef policy(y): return g() * y", "def g(): return 2.0"),
    "code": ("policy = lambda y: y", "policy.__code__ = (lambda y: 2 * y).__code__"),
    "default": ("def policy(y, k=1.0): return k * y", "policy.__defaults__ = (2.0,)"),
    "attribute": ("def policy(y): return policy.k * y\npolicy.k = 1.0", "policy.k = 2.0"),
    "builtin": ("def policy(y): return abs(1.0) * y", "abs = lambda k: 2 * k"),
    "closure": (
        "policy = (lambda k: lambda y: k * y)(1.0)",
        "policy.__closure__[0].cell_contents = 2.0",
    ),
    "dict": ("p = {'k': [1.0]}\ndef policy(y): return p['k'][0] * y", "p['k'][0] = 2.0"),
    "numpy": ("k = np.ones(1)\ndef policy(y): return k * y", "k[0] = 2.0"),
    "jax": ("k = jnp.ones(1)\ndef policy(y): return k * y", "k = 2 * k"),
    "object": ("class P: k = 1.0\np = P()\ndef policy(y): return p.k * y", "p.k = 2.0"),
    "class": ("class P: k = 1.0\ndef policy(y): return P.k * y", "P.k = 2.0"),
    "by name": ("k = 1.0\ndef policy(y): return globals()['k'] * y", "k = 2.0"),
    "partial": (
        "k = 1.0\ng = jax.tree_util.Partial(lambda: k)\npolicy = lambda y: g() * y",
        "k = 2.0",
    ),
    "vmap": ("k = 1.0\ng = jax.vmap(lambda a: k * a)\npolicy = lambda y: g(y)", "k = 2.0"),
    "static": ("k = 1.0\npolicy = eqx.nn.Lambda(lambda y: k * y)", "k = 2.0"),
    "property": (
        """k = 1.0
class Base(eqx.Module):
    gain = property(lambda self: k)
class P(Base):
    def __call__(self, y): return self.gain * y
policy = P()""",
        "k = 2.0",
    ),
    "class attribute": (
        """class P(dc.Policy):
    k = 1.0
    def init(self, y): return ()
    def step(self, state, y): return state, self.k * y
policy = P()""",
        "P.k = 2.0",
    ),
    "constructor": (
        """k = 1.0
class P(eqx.Module):
    gain: float
    def __init__(self): self.gain = k
    def __call__(self, y): return P().gain * y
policy = P()""",
        "k = 2.0",
    ),
    "tuple's method": (
        """import typing
k = 1.0
class Pair(typing.NamedTuple):
    a: float
    def _scaled(self): return k * self.a
def policy(y): return Pair(y)._scaled()""",
        "k = 2.0",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_way_to_change_a_policy_is_seen(name):
    space = {"np": np, "jax": jax, "jnp": jnp, "eqx": eqx, "dc": dc, "__name__": __name__}
    for source, expected in zip(CHANGES[name], (1.0, 2.0), strict=True):
        exec(textwrap.dedent(source), space)
        policy = policy_snapshot.as_policy(space["policy"], PLANT)
        assert policy.step(policy.init(np.ones(1)), jnp.ones(1))[1] == expected


def test_a_plain_network_is_traced_once(monkeypatch):
    network = lambda seed: eqx.nn.MLP(1, 1, 3, 1, jnp.tanh, key=jax.random.key(seed))
    dc.simulate(PLANT, network(0), [1.0], steps=1)
    monkeypatch.setattr(policy_snapshot, "_traces", None)
    found = dc.simulate(PLANT, network(1), [1.0], steps=1).u[0]
    np.testing.assert_allclose(found, network(1)(jnp.ones(1)), 1e-6)


def test_code_that_may_read_the_outside_has_no_list():
    assert dependencies(lambda y: y * np.random.rand()) is None
    assert dependencies(lambda y: y * jnp.load("gain.npy")) is None
    assert dependencies(lambda y: jnp.tanh(y)) is not None
