"""VDGL: the joint distribution of a fixed policy's vector return, learnt by a GAN."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from drl_agents.core.distribution import ReturnDistribution
from drl_agents.deep.bellman_gan import BellmanGAN
from drl_agents.deep.buffers import (
    Batch,
    Observation,
    TransitionBuffer,
    convert_to_tensor,
    take_rows,
)
from drl_agents.deep.evaluated_policy import EvaluatedPolicy, check_action
from drl_agents.deep.losses import Particles
from drl_agents.deep.memory import find_model
from drl_agents.deep.observations import convert_input, count_rows, select_rows
from drl_agents.deep.replay import ReplayAlgorithm
from drl_agents.deep.updates import LossTerm
from drl_agents.planning.models import resolve_discount
from drl_agents.planning.policies import PolicyLike
from drl_envs.arrays import Floats, Ints, Seed
from drl_envs.checks import check_count, check_finite, check_numbers

DEFAULT_LEARNING_RATE = LinearSchedule(1.5e-3, 0, end_fraction=1)
# The critic must track the generator. A higher rate does so at less cost than more steps.
CRITIC_RATE_FACTOR = 4
# The key that MO-Gymnasium's `LinearReward` wrapper uses.
REWARD_KEY = "vector_reward"
DISTRIBUTION_SAMPLE_COUNT = 10_000


class VDGL(ReplayAlgorithm):
    """Value distribution GAN learning: the joint distribution of a policy's vector return.

    A generator turns noise into samples of Z(s, a), and a critic tells them from samples of
    r + γⁿ Z(s', a'). Only the observations and actions that the policy visits are learnt.

    Parameters
    ----------
    env : gymnasium.Env, VecEnv or str
        The env or its id. Its reward is a number or an array (D,). SB3's vector envs pass only
        numbers, so there the array must be in ``info["vector_reward"]``. The constructor takes one
        step to find D.
    policy : Policy, callable or array_like
        The policy to evaluate: an object with `predict`, or a function of one observation, which
        returns an action or, for `Discrete` actions, their probabilities. With `Discrete`
        observations and actions it may be actions (S,) or probabilities (S, A).
    gamma : float, optional
        The discount. The default is that of the env's model or of the policy, or else 0.99.
    n_steps : int, default 16
        The number n of rewards in a target. The data follow the policy, so no n adds bias.
    learning_rate : float or callable, default from 1.5e-3 to 0 over a call of `learn`
        Adam's rate for the generator, or a function of the remaining progress. The critic's is
        four times as high.
    buffer_size, learning_starts, batch_size, train_freq, gradient_steps
        As in SB3's off-policy algorithms. By default there is one update for each four
        transitions of any env.
    replay_buffer_class, replay_buffer_kwargs : optional
        `PrioritizedReplayBuffer` or another subclass of `TransitionBuffer`, and its options.
    compile : bool, default False
        Whether to compile the update.
    stats_window_size, tensorboard_log, policy_kwargs, verbose, seed, device
        As in SB3. `policy_kwargs` configures both networks; `net_arch` is ``[64, 64]`` by default.

    Attributes
    ----------
    reward_size : int
        The number D of components of a reward.

    Raises
    ------
    TypeError
        If `policy` has another form, or depends on the step or on earlier rewards.
    ValueError
        If an argument is out of range, or an action or a reward is invalid.

    References
    ----------
    Freirich, Shimkin, Meir and Tamar, 2019.

    Examples
    --------
    >>> from gymnasium.wrappers import TransformReward
    >>> env = TransformReward(gym.make("FrozenLake-v1"), lambda reward: [reward, 1])
    >>> model = VDGL(env, np.full((16, 4), 0.25), learning_starts=20, seed=0).learn(40)
    >>> model.sample_returns(0, 500).shape
    (500, 2)
    """

    policy: BellmanGAN  # type: ignore[assignment]
    replay_buffer: TransitionBuffer

    def __init__(
        self,
        env: GymEnv | str,
        policy: PolicyLike,
        *,
        gamma: float | None = None,
        n_steps: int = 16,
        learning_rate: float | Schedule = DEFAULT_LEARNING_RATE,
        buffer_size: int = 1_000_000,
        learning_starts: int = 200,
        batch_size: int = 64,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int | None = None,
        replay_buffer_class: type[TransitionBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        compile: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        if not issubclass(replay_buffer_class or TransitionBuffer, TransitionBuffer):
            raise TypeError(
                "replay_buffer_class must be a subclass of TransitionBuffer, which stores vector "
                f"rewards, not {replay_buffer_class}"
            )
        super().__init__(
            BellmanGAN,
            env,
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size,
            train_freq=train_freq,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            n_steps=n_steps,
            compile=compile,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=dict(policy_kwargs or {}),
            verbose=verbose,
            seed=seed,
            device=device,
            support_multi_env=True,
            sde_support=False,
        )
        # SB3's `load` passes the network's class as `policy`, and then sets all attributes.
        if not _init_setup_model:
            return
        self.gamma = resolve_discount(gamma, find_model(self.env), policy)
        self.gradient_steps = self.n_envs if gradient_steps is None else gradient_steps
        self._evaluated_policy = EvaluatedPolicy(policy, self.observation_space, self.action_space)
        self._rng = np.random.default_rng(seed)
        self.policy_kwargs["reward_size"] = self._probe_reward_size()
        self._setup_model()

    @property
    def reward_size(self) -> int:
        """The number D of components of a reward."""
        return int(self.policy_kwargs["reward_size"])

    def sample_returns(
        self, obs: Any, n_samples: int = 1000, action: Any = None, rng: Seed = None
    ) -> Floats:
        """Draw vectors from the learnt joint distribution of the return.

        Parameters
        ----------
        obs : array_like or dict
            One observation.
        n_samples : int, default 1000
            The number of independent samples.
        action : optional
            The first action. By default the policy selects one for each sample.
        rng : int or numpy.random.Generator, optional
            A seed or a generator. Sampling never uses the generators of training.

        Returns
        -------
        ndarray, shape (n_samples, D)

        Raises
        ------
        ValueError
            If `obs` is not one valid observation, or `action` is not in the action space.
        """
        count, rng = check_count("n_samples", n_samples), np.random.default_rng(rng)
        observations, is_batch = convert_input(self.policy, obs)
        if count_rows(observations) != 1:
            raise ValueError(f"obs must be one observation, not {count_rows(observations)}")
        if action is None:
            observation = select_rows(obs, 0) if is_batch else obs
            actions = self._evaluated_policy.sample_actions(observation, count, rng)
        else:
            actions = check_action("action", action, self.action_space)[None].repeat(count, axis=0)
        self.policy.set_training_mode(False)
        noise = rng.standard_normal((count, 1, self.reward_size), np.float32)
        with torch.no_grad():
            returns = self.policy.generator.forward(
                observations,
                self.policy.encode_actions(convert_to_tensor(actions, self.device)),
                convert_to_tensor(noise, self.device),
            )
        return returns.squeeze(1).numpy(force=True).astype(np.float64)

    def distribution(
        self, obs: Any, action: Any = None, weights: ArrayLike | None = None
    ) -> ReturnDistribution:
        """Return the distribution of a weighted sum of the return's components.

        Parameters
        ----------
        obs : array_like or dict
            One observation.
        action : optional
            The first action. By default the policy selects it.
        weights : array_like, shape (D,), optional
            The weights; ``[1, 0]`` gives the first of two marginals. The default is all ones.

        Returns
        -------
        ReturnDistribution
            The empirical distribution of 10,000 samples, drawn with a fixed seed.

        Raises
        ------
        ValueError
            If `obs`, `action` or `weights` is invalid.
        """
        shape, count = (self.reward_size,), DISTRIBUTION_SAMPLE_COUNT
        weights = check_numbers("weights", np.ones(shape) if weights is None else weights, shape)
        returns = self.sample_returns(obs, count, action, rng=0) @ check_finite("weights", weights)
        return ReturnDistribution(returns, np.full(count, 1 / count))

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """Draw the evaluated policy's action for one observation or for each in a batch.

        Parameters
        ----------
        observation : array_like or dict
            One observation, or a batch.
        state, episode_start, deterministic : optional
            Unused; part of SB3's interface.

        Returns
        -------
        actions : numpy.int64 or ndarray
        state
            The argument `state`.
        """
        rng = np.random.default_rng()
        if convert_input(self.policy, observation)[1]:
            return self._sample_policy_actions(observation, rng), state
        return self._evaluated_policy.sample_action(observation, rng)[()], state

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, gym.Env):
            env = MoveRewardToInfo(env)
        return ReplayAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    @classmethod
    def _apply_policy_options(cls, saved: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        if "policy" in kwargs:
            raise ValueError(
                "cannot load with another policy: the weights describe the saved one; "
                "create a new VDGL to change it"
            )
        return super()._apply_policy_options(saved, kwargs)

    def _probe_reward_size(self) -> int:
        assert self.env is not None
        actions = self._sample_policy_actions(self.env.reset(), np.random.default_rng(0))
        _, rewards, _, infos = self.env.step(actions)
        return _read_rewards(rewards, infos)[0].size

    def _setup_model(self) -> None:
        if self.policy_class is not BellmanGAN:  # type: ignore[comparison-overlap]
            raise ValueError("the model was not saved by VDGL")
        super()._setup_model()

    def _build_buffer(self, observation_space: gym.Space[Any], **kwargs: Any) -> ReplayBuffer:
        return super()._build_buffer(observation_space, reward_size=self.reward_size, **kwargs)

    def _on_learn_start(self) -> None:
        # The policy acts on normalised observations, so the buffer stores those as they are.
        self._vec_normalize_env = None

    def _on_reset(self) -> None:
        super()._on_reset()
        self._pending_actions = self._sample_policy_actions(self._last_obs, self._rng)

    def _sample_policy_actions(self, observations: Any, rng: np.random.Generator) -> np.ndarray:
        rows = (select_rows(observations, row) for row in range(count_rows(observations)))
        return np.stack([self._evaluated_policy.sample_action(each, rng) for each in rows])

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._pending_actions, self._pending_actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observation,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Draw the next actions a', and store them with the transitions."""
        rewards = _read_rewards(reward, infos)
        for size in {each.size for each in rewards} - {self.reward_size}:
            raise ValueError(f"the env's reward must have {self.reward_size} entries, not {size}")
        self._pending_actions = self._sample_policy_actions(new_obs, self._rng)
        next_actions = self._pending_actions.copy()
        for index in np.flatnonzero(dones):
            # `new_obs` belongs to the next episode, but a truncated one continues in the target.
            if infos[index].get("TimeLimit.truncated"):
                observation = infos[index]["terminal_observation"]
                next_actions[index] = self._evaluated_policy.sample_action(observation, self._rng)
        self.replay_buffer.annotate("next_actions", next_actions)
        vectors = np.reshape(rewards, self.replay_buffer.rewards.shape[1:])
        super()._store_transition(replay_buffer, buffer_action, new_obs, vectors, dones, infos)

    def _add_contexts(self, batch: Batch, indices: Ints, last_indices: Ints) -> Batch:
        next_actions = take_rows(self.replay_buffer.columns["next_actions"], last_indices)
        return batch._replace(
            context=self.policy.encode_actions(batch.actions),
            next_context=self.policy.encode_actions(convert_to_tensor(next_actions, self.device)),
        )

    def _compute_next_distribution(self, batch: Batch) -> Particles:
        return Particles(self.policy.generate_returns(batch.next_observations, batch.next_context))

    def _compute_target(self, batch: Batch) -> Particles:
        """Return samples (B, K, D) of r + γⁿ Z(s', a')."""
        next_returns = self._compute_next_distribution(batch).values
        targets = batch.rewards.unsqueeze(1) + batch.discounts.unsqueeze(1) * next_returns
        self.policy.units.update_moments(targets.flatten(end_dim=1))
        return Particles(targets)

    def _get_loss_terms(self) -> list[LossTerm]:
        gan = self.policy
        return [
            LossTerm(
                "critic_loss", gan.compute_critic_losses, gan.critic.optimizer, CRITIC_RATE_FACTOR
            ),
            LossTerm("generator_loss", gan.compute_generator_losses, gan.generator.optimizer),
        ]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.generator.optimizer", "policy.critic.optimizer"], []


class MoveRewardToInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Puts the reward into `info` and returns its sum, because SB3 takes only scalar rewards."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        vector = check_finite("the env's reward", np.array(reward))
        return observation, vector.sum(), terminated, truncated, {REWARD_KEY: vector} | info


def _read_rewards(rewards: np.ndarray, infos: list[dict[str, Any]]) -> list[np.ndarray]:
    """Return each env's reward vector."""
    pairs = zip(rewards, infos, strict=True)
    return [np.ravel(info.get(REWARD_KEY, reward)) for reward, info in pairs]
