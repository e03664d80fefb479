"""Tabular agents with the real Stable-Baselines3."""

import copy
import csv

import gymnasium as gym
import numpy as np
import pytest

from drl_agents import CategoricalQLearning, ModelBasedCategorical, QLearning, TabularAgent
from tests.drl_agents.tabular.envs import AGENTS, TransitionRecorder, build_agent, build_chain_env

pytest.importorskip("stable_baselines3")

from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecMonitor, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.filterwarnings("error:Training and eval env")


def build_lake_env():
    return Monitor(gym.make("FrozenLake-v1", is_slippery=False))


def build_lock_env():
    return gym.make("drl_envs:CombinationLock-v0", n_states=5)


@pytest.mark.parametrize("agent_class", AGENTS)
def test_evaluate_policy_on_the_agents_own_env(agent_class):
    agent = build_agent(agent_class, build_lock_env(), lambda observation: 1).learn(5000)
    assert evaluate_policy(agent, agent.get_env()) == pytest.approx((14.97, 0))


@pytest.mark.parametrize("make_env", [build_lake_env, build_lock_env])
def test_eval_callback_stops_at_a_threshold_and_keeps_the_best(make_env, tmp_path):
    stop = callbacks.StopTrainingOnRewardThreshold(0.9)
    eval_callback = callbacks.EvalCallback(
        Monitor(make_env()), stop, eval_freq=500, best_model_save_path=tmp_path, verbose=0
    )
    assert (
        CategoricalQLearning(make_env(), seed=0).learn(100_000, eval_callback).num_timesteps
        < 100_000
    )
    assert evaluate_policy(TabularAgent.load(tmp_path / "best_model"), Monitor(make_env()))[0] > 0.9


def test_stopping_without_improvement_or_after_episodes():
    stop = callbacks.StopTrainingOnNoModelImprovement(2)
    eval_callback = callbacks.EvalCallback(
        Monitor(build_chain_env()), callback_after_eval=stop, eval_freq=10
    )
    assert QLearning(build_chain_env()).learn(1000, eval_callback).num_timesteps == 40
    episode_limit = callbacks.StopTrainingOnMaxEpisodes(5)
    assert (
        QLearning(make_vec_env(build_chain_env, 3)).learn(1000, episode_limit).num_timesteps == 30
    )


def test_checkpoints_count_sweeps_in_generative_mode(tmp_path):
    QLearning(build_lock_env()).learn(100, callbacks.CheckpointCallback(4, tmp_path))
    assert {path.name for path in tmp_path.iterdir()} == {
        f"rl_model_{n}_steps.zip" for n in (40, 80)
    }
    assert QLearning.load(tmp_path / "rl_model_80_steps.zip").visits.sum() == 80


def test_checkpoints_find_vec_normalize(tmp_path):
    env = VecNormalize(make_vec_env(build_chain_env), norm_obs=False)
    QLearning(env).learn(5, callbacks.CheckpointCallback(5, tmp_path, save_vecnormalize=True))
    assert (tmp_path / "rl_model_vecnormalize_5_steps.pkl").exists()


def test_callback_events_follow_sb3_order():
    events = []

    class Spy(callbacks.BaseCallback):
        def _on_step(self):
            events.append((self.num_timesteps, self.locals["dones"].tolist()))
            return True

    for name in ("training_start", "rollout_start", "rollout_end", "training_end"):
        setattr(Spy, f"_on_{name}", lambda self, name=name: events.append(name))

    def is_before_step_three(local_variables, global_variables):
        return local_variables["self"].num_timesteps < 3

    QLearning(build_chain_env(), train_freq=2).learn(10, [Spy(), is_before_step_three])
    assert events == [
        *("training_start", "rollout_start", (1, [False]), (2, [True]), "rollout_end"),
        *("rollout_start", (3, [False]), "rollout_end", "training_end"),
    ]


def test_csv_logs_have_sb3s_keys_and_monitors_rewards(tmp_path):
    agent = QLearning(gym.wrappers.TransformReward(Monitor(build_chain_env()), lambda reward: 0))
    agent.set_logger(configure(str(tmp_path), ["csv"]))
    agent.learn(40, log_interval=5)
    with (tmp_path / "progress.csv").open() as file:
        first = next(csv.DictReader(file))
    expected = {"rollout/ep_rew_mean": 3, "rollout/ep_len_mean": 2, "time/total_timesteps": 10}
    assert {key: float(first[key]) for key in expected} == expected
    assert [episode["r"] for episode in copy.deepcopy(agent).ep_info_buffer] == [3] * 20
    assert {"time/fps", "time/episodes", "rollout/exploration_rate"} <= first.keys()


def test_tensorboard_log_records_episode_returns(tmp_path):
    QLearning(build_chain_env(), tensorboard_log=tmp_path).learn(40, log_interval=10)
    points = EventAccumulator(str(tmp_path / "QLearning_1")).Reload().Scalars("rollout/ep_rew_mean")
    assert [(point.step, point.value) for point in points] == [(20, 3), (40, 3)]


def test_subprocess_envs_and_set_env():
    env = make_vec_env(
        "Taxi-v4", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    )
    agent = ModelBasedCategorical(env, seed=0).learn(400)
    env.close()
    agent.set_env(recorder := TransitionRecorder(gym.make("Taxi-v4")))
    assert agent.learn(100).visits.sum() == 500
    assert len(recorder.steps) == 100
    assert np.all(agent.visits[~agent.action_mask] == 0)


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("vectorization_mode", ["vector_entry_point", "sync", "async"])
@pytest.mark.filterwarnings("error:Evaluation environment is not wrapped")
def test_evaluate_policy_accepts_get_env_after_make_vec(vectorization_mode, autoreset_mode):
    keywords = {"autoreset_mode": autoreset_mode}
    if vectorization_mode != "vector_entry_point":
        keywords = {"vector_kwargs": keywords}
    env = gym.make_vec("drl_envs:CombinationLock-v0", 2, vectorization_mode, n_states=5, **keywords)
    agent = ModelBasedCategorical(env, seed=0).learn(400)
    returns, lengths = evaluate_policy(agent, agent.get_env(), 6, return_episode_rewards=True)
    agent.env.close()
    assert (returns, lengths) == (pytest.approx([14.97] * 6), [4] * 6)


@pytest.mark.parametrize(
    "vectorise", [lambda make: make(), make_vec_env, lambda make: gym.vector.SyncVectorEnv([make])]
)
def test_learn_resets_an_env_that_evaluate_policy_has_used(vectorise):
    agent = ModelBasedCategorical(vectorise(build_chain_env), gamma=1).learn(1)
    evaluate_policy(agent, agent.get_env(), 1)
    assert agent.learn(2, reset_num_timesteps=False).q_values.ravel().tolist() == [3, 2, 0]


def test_copy_keeps_a_vec_normalize_env():
    agent = QLearning(VecNormalize(make_vec_env(build_chain_env), norm_obs=False), seed=0).learn(20)
    duplicate = copy.deepcopy(agent)
    assert duplicate.get_vec_normalize_env() is not agent.get_vec_normalize_env()
    assert duplicate.learn(20).q_values.tolist() == agent.learn(20).q_values.tolist()


def test_training_env_of_sweeps_has_one_copy_per_pair_and_reads_the_real_env():
    observed = []

    def read_env(local_variables, global_variables):
        env = local_variables["self"].get_env()
        observed.append((env.num_envs, env.get_attr("step_limit")))

    QLearning(build_lock_env()).learn(1, read_env)
    assert observed == [(10, [100])]


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_vec_normalize_does_not_change_the_learned_distribution():
    callback_rewards = []

    def record_rewards(local_variables, global_variables):
        callback_rewards.extend(local_variables["rewards"])

    env = make_vec_env("CliffWalking-v1", 2)
    expected = ModelBasedCategorical(env, seed=0).learn(2000)
    env = VecMonitor(VecNormalize(make_vec_env("CliffWalking-v1", 2), norm_obs=False))
    agent = ModelBasedCategorical(env, seed=0).learn(2000, record_rewards)
    assert agent.probabilities.tolist() == expected.probabilities.tolist()
    assert agent.start_distribution().mean() == pytest.approx(-(1 - 0.99**13) / 0.01)
    assert min(callback_rewards) >= -10
