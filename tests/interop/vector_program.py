"""A user's program, run by `test_vector_environments.py` in a process of its own."""

import multiprocessing
import sys
import threading

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import dcontrol as dc


def task(pole=0.5):
    plant = dc.discrete(lambda x, u, p: pole * x + u, dt=0.5, states=1, inputs=1, sensor_noise=0.1)
    return dc.Task(plant, cost=lambda x, u: x @ x, start=dc.uniform(-1, 1), horizon=4)


def wrapped(task):
    env = dc.to_gymnasium(task, terminate=lambda x: jnp.abs(x).max() > 1.5)
    return gymnasium.wrappers.TransformReward(env, lambda reward: jnp.tanh(reward))


def episodes(vector):
    rows = [vector.reset(seed=3)[0].ravel()]
    for u in np.random.default_rng(0).uniform(-1, 1, (10, vector.num_envs, 1)):
        *signals, info = vector.step(u)
        rows += [np.ravel(part) for part in (*signals, info["state"])]
    vector.set_attr("dt", 2.0)
    rows.append(vector.get_attr("dt"))
    return np.array(rows, float)


def agrees(makers, context):
    vector = AsyncVectorEnv(makers, context=context)
    np.testing.assert_array_equal(episodes(vector), episodes(SyncVectorEnv(makers)))
    with pytest.raises(dc.InputError, match="x0"):
        vector.reset(options={"x0": [1.0, 2.0]})
    vector.close(terminate=True)


def built_inside(context):
    agrees([lambda: wrapped(task()), lambda: wrapped(task(0.9))], context)


def closed_over(context):
    ready = task()
    agrees([lambda: wrapped(ready)], context)


def refused(context):
    env, lock = dc.to_gymnasium(task()), threading.Lock()
    env.reset()
    with pytest.raises(dc.InputError, match="cannot be pickled"):
        AsyncVectorEnv([lambda: lock and dc.to_gymnasium(task())], context=context)

    def child():
        for call in (env.reset, lambda: env.step([0.0]), lambda: dc.to_gymnasium(task(0.7))):
            with pytest.raises(dc.InputError, match="spawn"):
                call()

    process = multiprocessing.get_context(context).Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
