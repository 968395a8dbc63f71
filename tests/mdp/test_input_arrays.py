"""An MDP neither changes the caller's arrays nor shares memory with them."""

import numpy as np
import pytest

import jopprl as jp


@pytest.mark.parametrize("probability", [1 / 3, 0.33], ids=["normalized", "rounded"])
def test_transitions_are_independent_of_the_input_array(probability):
    transitions = np.full((3, 2, 3), probability)
    mdp = jp.MDP(transitions, np.eye(3, 2), horizon=4)
    assert (transitions == probability).all()
    transitions[:] = 0
    np.testing.assert_allclose(mdp.transitions, 1 / 3)
