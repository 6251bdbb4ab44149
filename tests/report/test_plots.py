import numpy as np
import pytest

import dcontrol as dc
from tests.common import pendulum

NAMES = ("$\\oops{", "<b>$a$")


def test_names_stay_text_in_every_plot(tmp_path):
    plant = pendulum(states=NAMES, inputs=["$_{$"], angles=NAMES[:1])
    policy = lambda y: -25 * y[0] - 7 * y[1]
    results = (
        dc.simulate(plant, policy, [[0.1, 0], [0.2, 0]], steps=50),
        dc.margins(plant, policy),
        dc.region_of_attraction(plant, policy, samples=200),
    )
    for i, result in enumerate(results):
        result.plot(tmp_path / f"{i}.png")
        assert (tmp_path / f"{i}.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    "loop", [dc.tf(2, [1, 3, 3, 1]), dc.tf(1, [1, 0], delay=1), dc.tf(3, [1, -1], dt=1)]
)
def test_the_bode_plot_shows_the_loop(loop):
    w, decibels = dc.margins(loop).plot().axes[0].lines[0].get_data()
    np.testing.assert_allclose(
        10 ** (decibels / 20), np.abs(loop.frequency_response(w)[:, 0, 0]), rtol=1e-6
    )
