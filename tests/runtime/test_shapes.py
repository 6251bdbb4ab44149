import numpy as np
import pytest

from dcontrol.design.tolerance import is_on_goal
from dcontrol.model.task import Uniform


def test_the_tests_check_annotated_shapes():
    assert is_on_goal(np.zeros((3, 2)), np.ones(2)).all()
    with pytest.raises(AssertionError, match="`size` of is_on_goal"):
        is_on_goal(np.zeros((3, 2)), np.ones(1))
    with pytest.raises(AssertionError, match=r"Uniform\.high"):
        Uniform(np.zeros(2), np.ones(3))
