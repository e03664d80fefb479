"""Errors name the invalid input, and errors during `learn` lose no samples."""

import itertools
import signal

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose

from drl_agents import SCPE, CategoricalTD, CVaR, QLearning, SpeedyCategoricalControl
from drl_agents.tabular.learners import td
from drl_envs import FiniteMDP
from tests.drl_agents.tabular.envs import AGENTS, build_agent, build_walk_env
from tests.models import build_random_mdp

MDP, POLICY = build_random_mdp(0), [0, 1, 0, 1]
MASKED_BANDIT = FiniteMDP.from_outcomes([[[(1, 0, 0, True)]] * 2], action_mask=[[True, False]])
INPUT_ERRORS = (ValueError, TypeError)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.01}, r"gamma must be in \[0, 1\]"),
        ({"gamma": np.nan}, "gamma must be finite"),
        ({"v_min": 1, "v_max": 1}, "v_min must be below v_max"),
        ({"v_max": np.inf}, "v_max must be finite"),
        ({"n_atoms": 1}, "n_atoms must be at least 2"),
        ({"n_atoms": 10**9}, r"4 × 2 × 1,000,000,000 entries \(59.6 GiB\)"),
        ({"omega": 0.5, "learning_rate": 0.1}, "not both"),
        ({"learning_rate": 0}, "learning_rate must be in"),
        ({"train_freq": (1, "episode")}, "train_freq must be a whole number"),
        ({"sampling": "both"}, "sampling must be 'generative' or 'trajectory'"),
        ({"initial": "zeros"}, 'initial must be "random" or an array'),
        ({"initial": [0.5, 0.5]}, "v_min and v_max must give their support"),
        ({"initial": [0.5, 0.6], "v_min": -999, "v_max": 999}, "initial sums to 1.1"),
        ({"initial": np.ones((3, 2)) / 2, "v_min": -999, "v_max": 999}, "initial must have shape"),
        ({"epsilon": 0.1}, "no keyword 'epsilon'"),
    ],
)
def test_invalid_keyword_raises_an_error_that_names_it(settings, message):
    with pytest.raises(INPUT_ERRORS, match=message):
        CategoricalTD(MDP, POLICY, **settings)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SCPE(MDP, [0, 1, 2, 0]), r"policy\[2\]"),
        (lambda: SCPE(MDP, np.full((4, 2), 0.6)), r"policy\[0\] sums to 1.2"),
        (lambda: SCPE(MDP, None), "policy cannot be None"),
        (lambda: SCPE(MASKED_BANDIT, [1]), "action 1 in state 0, where it is masked"),
        (lambda: SCPE(MASKED_BANDIT, [0]).learn(1).distribution(0, 1), "it is masked"),
        (lambda: SpeedyCategoricalControl(MDP, rule="fast"), "rule must be"),
        (lambda: QLearning("CartPole-v1"), "DiscretizeObservation"),
        (lambda: QLearning("Nowhere-v0"), "cannot make the env .Nowhere-v0"),
        (lambda: QLearning([MDP]), "env must be an id"),
        (
            lambda: QLearning(MDP).set_env("FrozenLake-v1"),
            r"the agent's observation space Discrete\(4\), not Discrete\(16\)",
        ),
        (lambda: QLearning(MDP).learn(-1), "total_timesteps must be at least 0"),
        (lambda: QLearning(MDP).learn(1, callback=3), "callback must be"),
        (lambda: QLearning(MDP).predict(4), "observation must be an integer from 0 to 3, not 4"),
        (lambda: QLearning(MDP).predict([0, -1]), r"observation\[1\] must be"),
        (lambda: QLearning(MDP).predict(np.nan), "not nan"),
        (lambda: QLearning(MDP).predict(0.5), "not 0.5"),
        (lambda: QLearning(MDP).predict("0"), "must hold integers"),
        (lambda: QLearning(MDP).predict(np.zeros((2, 2))), r"not \(2, 2\)"),
        (lambda: QLearning("Blackjack-v1").predict((20, 11, 0)), r"observation\[1\] must be"),
        (lambda: QLearning("Blackjack-v1").predict((20, 1)), "2 components, not 3"),
        (lambda: QLearning(MDP).learn(8).distribution(0), "learns only the means"),
        (lambda: SCPE(MDP, POLICY).learn(8).distribution(0, 2), "action must be an integer"),
        (lambda: SCPE(MDP, POLICY).learn(8).distribution([0, 1]), "not a batch"),
        (lambda: SCPE(MDP, POLICY).learn(8).predict(0, objective=CVaR), "objective must be"),
    ],
)
def test_invalid_argument_raises_an_error_that_names_it(call, message):
    with pytest.raises(INPUT_ERRORS, match=message):
        call()


def test_keyword_of_another_agent_warns():
    with pytest.warns(UserWarning, match="SCPE ignores omega"):
        SCPE(MDP, POLICY, omega=0.7)


def test_oversized_space_raises_before_allocation():
    env = build_walk_env()
    env.observation_space = gym.spaces.MultiBinary(80)
    with pytest.raises(ValueError, match="observation space needs 1,208,925"):
        QLearning(env)


def raise_error(error):
    raise error


@pytest.mark.parametrize("agent_class", AGENTS)
@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        (lambda: np.nan, ValueError, "reward of nan for action 0 at observation"),
        (lambda: raise_error(OSError("unplugged")), OSError, "unplugged"),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, None),
    ],
)
def test_env_error_keeps_every_earlier_step(agent_class, fail, error, message):
    steps = itertools.count()
    env = gym.wrappers.TransformReward(
        build_walk_env(), lambda r: fail() if next(steps) == 1003 else r
    )
    agent = build_agent(agent_class, env)
    with pytest.raises(error, match=message):
        agent.learn(5000)
    assert agent.num_timesteps == agent.visits.sum() == 1003
    assert 0 < agent.q_values[4, 0] < 1
    assert agent.learn(100, reset_num_timesteps=False).num_timesteps == 1103


def test_nan_reward_in_a_vector_env_raises():
    env = gym.vector.SyncVectorEnv(
        [lambda: gym.wrappers.TransformReward(build_walk_env(), lambda r: np.nan)]
    )
    with pytest.raises(ValueError, match="reward of nan"):
        QLearning(env).learn(10)


@pytest.mark.parametrize("sampling", ["generative", "trajectory"])
def test_sigint_during_an_update_is_deferred(monkeypatch, sampling):
    move, calls = td.move_towards, itertools.count()

    def move_with_interrupt(table, targets, step):
        table *= 0.5
        if next(calls) == 5:
            signal.raise_signal(signal.SIGINT)
        table *= 2
        move(table, targets, step)

    monkeypatch.setattr(td, "move_towards", move_with_interrupt)
    agent = CategoricalTD(MDP, POLICY, sampling=sampling, seed=0)
    with pytest.raises(KeyboardInterrupt):
        agent.learn(10**9)
    assert_allclose(agent.probabilities.sum(axis=-1), 1)
    assert agent.num_timesteps == agent.visits.sum() > 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
