"""Small problems with known return distributions, for D4PG, SDPG and VDGL."""

import gymnasium as gym
import numpy as np
from scipy import stats

from drl_agents import ReturnDistribution


class TrackingEnv(gym.Env):
    """Three steps, each with a target x ~ U(-1, 1) and the reward -4(a - x)² + noise.

    The noise is N(0, 0.5²), then 3 with probability 0.3, then Exp(1). The first target is 0.5.
    All rewards are multiplied by `scale`.
    """

    GAMMA = 0.9
    NOISES = (stats.norm(scale=0.5), stats.rv_discrete(values=([0, 3], [0.7, 0.3])), stats.expon())
    START = np.array([1, 0, 0, 0.5], np.float32)

    def __init__(self, scale=1.0):
        self.scale = scale
        self.observation_space = gym.spaces.Box(-1, 1, (4,))
        self.action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_index, self.target = 0, 0.5
        return self.START.copy(), {}

    def step(self, action):
        noise = self.NOISES[self.step_index].rvs(random_state=self.np_random)
        reward = self.scale * float(noise - 4 * (action[0] - self.target) ** 2)
        self.step_index, self.target = self.step_index + 1, self.np_random.uniform(-1, 1)
        observation = np.append(np.arange(3) == self.step_index, self.target).astype(np.float32)
        return observation, reward, self.step_index == 3, False, {}

    def compute_optimal_distribution(self):
        """Return the distribution of the discounted noise, from 100 quantiles of each term."""
        levels = (np.arange(100) + 0.5) / 100
        terms = [self.GAMMA**step * noise.ppf(levels) for step, noise in enumerate(self.NOISES)]
        returns = self.scale * sum(np.ix_(*terms)).ravel()
        return ReturnDistribution(returns, np.full(returns.size, 1 / returns.size))


class StakeEnv(gym.Env):
    """Two steps. The first pays 0 with probability 1/8, else 4, whatever the action.

    The second action is a stake s in [0, 1], which pays 2 - 2s or 2 + 4s evenly. The best CVaR at
    25% is 4.5, with s = 1 after 0 and s = 0 after 4. Without memory of the reward it is 4.
    """

    def __init__(self):
        self.observation_space = gym.spaces.Discrete(2)
        self.action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_first_step = True
        return 0, {}

    def step(self, action):
        if self.is_first_step:
            self.is_first_step = False
            return 1, 4.0 * (self.np_random.random() >= 1 / 8), False, False, {}
        return 1, 2 + float(action[0]) * self.np_random.choice([-2, 4]), True, False, {}

    @staticmethod
    def evaluate_agent(agent):
        """Return the exact distribution of an agent's undiscounted return."""
        _, state = agent.predict(0, deterministic=True)
        returns = []
        for reward in (0, 4):
            (stake,), _ = agent.predict(1, state, deterministic=True, reward=reward)
            returns += [reward + 2 - 2 * stake, reward + 2 + 4 * stake]
        return ReturnDistribution(returns, np.array([1, 1, 7, 7]) / 16)


class VectorRewardEnv(gym.Env):
    """A random finite MDP with two actions, whose two rewards are correlated.

    Each transition (s, a, s') has a fixed reward vector, drawn with the given `correlation` and
    unit variances, and then multiplied by `scales`. Its mean is `scales` too.
    """

    def __init__(self, model_seed, correlation, termination, scales=(1, 1), n_states=5):
        rng = np.random.default_rng(model_seed)
        self.observation_space = gym.spaces.Discrete(n_states)
        self.action_space = gym.spaces.Discrete(2)
        self.cdfs = rng.dirichlet(np.ones(n_states), (n_states, 2)).cumsum(axis=2)
        covariance = [[1, correlation], [correlation, 1]]
        self.rewards = rng.multivariate_normal([1, 1], covariance, self.cdfs.shape) * scales
        self.policy = rng.dirichlet([2, 2], n_states)
        self.termination = termination

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action):
        (next_state,), (reward,), (terminated,) = self._sample_outcomes(
            np.array([self.state]), np.array([action]), self.np_random
        )
        self.state = int(next_state)
        return self.state, reward, bool(terminated), False, {}

    def simulate_returns(self, gamma, episode_count, rng):
        """Return discounted returns (n, 2) of `policy` from state 0, cut off below weight 1e-4."""
        states, weights = np.zeros(episode_count, int), np.ones(episode_count)
        returns = np.zeros((episode_count, 2))
        while weights.max() > 1e-4:
            actions = (rng.random(episode_count) > self.policy[states, 0]).astype(int)
            states, rewards, terminated = self._sample_outcomes(states, actions, rng)
            returns += weights[:, None] * rewards
            weights *= gamma * ~terminated
        return returns

    def _sample_outcomes(self, states, actions, rng):
        next_states = (self.cdfs[states, actions] > rng.random((states.size, 1))).argmax(axis=1)
        terminated = rng.random(states.size) < self.termination
        return next_states, self.rewards[states, actions, next_states], terminated
