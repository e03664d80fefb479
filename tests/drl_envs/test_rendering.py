import gymnasium as gym
import numpy as np
import pytest

from drl_envs import FiniteMDPEnv
from drl_envs.rendering import AGENT_COLOUR, TERMINAL_COLOUR, CellLayout
from tests.drl_envs.models import build_random_mdp, make_small_env


@pytest.mark.parametrize(
    ("env_id", "expected"),
    [
        ("CombinationLock-v0", "state 1 of 6\n.@...G\n"),
        ("NoisyGrid-v0", "row 0, column 1\n.@.\n...\n..G\n"),
        ("Inventory-v0", "period 0 of 2, stock 1 of 2\n.@.\n...\nGGG\n"),
    ],
)
def test_text_frame_marks_current_and_terminal_states(env_id, expected):
    env = make_small_env(env_id, render_mode="ansi")
    env.reset()
    env.s = 1
    assert env.render() == expected


@pytest.mark.parametrize("size", [2, 25, 250])
def test_image_marks_current_and_terminal_states_in_their_cells(size):
    env = gym.make("NoisyGrid-v0", size=size, render_mode="rgb_array")
    env.reset()
    env.render()
    env.s = size * (size // 2) + size // 3
    image = env.render()
    assert image.dtype == np.uint8
    for colour, cell in (
        (AGENT_COLOUR, [size // 2, size // 3]),
        (TERMINAL_COLOUR, [size - 1, size - 1]),
    ):
        centre = np.argwhere((image == colour).all(axis=2)).mean(axis=0)
        assert (centre * size // image.shape[:2]).tolist() == cell


@pytest.mark.parametrize(("n_states", "n_columns"), [(1, 1), (7, 3), (3000, 2), (10**6, 1000)])
def test_agent_marker_is_visible_in_every_layout(n_states, n_columns):
    layout = CellLayout(n_states, n_columns)
    for state in (0, n_states - 1):
        assert (layout.render_image(state) == AGENT_COLOUR).all(axis=2).any()


def test_generic_env_renders_only_with_a_render_mode():
    assert FiniteMDPEnv(build_random_mdp(0)).render() is None
    assert (
        FiniteMDPEnv(build_random_mdp(0), render_mode="ansi").render_state(2)
        == "state 2 of 4\n..\n@.\n"
    )


def test_layout_above_cell_limit_raises():
    with pytest.raises(ValueError, match="100,000,000 cells"):
        CellLayout(10**8, 10**4)
