"""Deep agents with hyperparameters for small discrete problems, for `compare` and the CLI."""

from typing import Any

from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import LinearSchedule

from drl_agents.deep.c51 import C51
from drl_agents.deep.quantile import FQF, IQN, NCQRDQN, NDQFN, SPLDQN
from drl_agents.planning.models import resolve_discount

DEFAULT_HYPERPARAMETERS = frozendict[str, Any](
    # The noise of the quantiles is proportional to the learning rate, so the rate decays.
    learning_rate=LinearSchedule(3e-3, 1e-4, end_fraction=1),
    buffer_size=100_000,
    learning_starts=200,
    batch_size=64,
    train_freq=4,
    n_steps=1,
    target_update_interval=100,
    exploration_fraction=0.5,
    exploration_final_eps=0.1,
    device="cpu",
)


class DeepAgentFactory[Agent: QRDQN]:
    """A callable ``factory(env, **kwargs)`` that builds an agent with `DEFAULT_HYPERPARAMETERS`.

    Parameters
    ----------
    algorithm : type
        The agent class.
    **policy_kwargs
        Default entries of the agent's `policy_kwargs`.

    Examples
    --------
    >>> model = iqn("FrozenLake-v1", n_quantiles=8, seed=0)
    >>> model.n_quantiles, model.batch_size, model.gamma
    (8, 64, 0.99)
    """

    def __init__(self, algorithm: type[Agent], **policy_kwargs: Any) -> None:
        self.algorithm, self.policy_kwargs = algorithm, policy_kwargs

    def __call__(self, env: GymEnv | str, **kwargs: Any) -> Agent:
        """Build an untrained agent.

        Parameters
        ----------
        env : gymnasium.Env, VecEnv or str
            The env or its id.
        **kwargs
            Arguments of the agent class, which override the defaults unless they are None. `gamma`
            defaults to the discount of the env's model, or else 0.99. `policy` defaults to
            "MultiInputPolicy" for `Dict` observations, or else "MlpPolicy".

        Returns
        -------
        Agent
        """
        env = maybe_make_env(env, verbose=0)
        overrides = {name: value for name, value in kwargs.items() if value is not None}
        arguments = {**DEFAULT_HYPERPARAMETERS, **overrides}
        arguments["policy_kwargs"] = self.policy_kwargs | arguments.get("policy_kwargs", {})
        mdp = getattr(env.unwrapped, "mdp", None)
        arguments["gamma"] = resolve_discount(
            arguments.get("gamma"), mdp, horizon=arguments.get("horizon")
        )
        is_dict = isinstance(env.observation_space, spaces.Dict)
        arguments.setdefault("policy", "MultiInputPolicy" if is_dict else "MlpPolicy")
        return self.algorithm(env=env, **arguments)


c51 = DeepAgentFactory(C51)
iqn = DeepAgentFactory(IQN, n_quantiles=16)
fqf = DeepAgentFactory(FQF, n_quantiles=16)
ncqrdqn = DeepAgentFactory(NCQRDQN, n_quantiles=32)
ndqfn = DeepAgentFactory(NDQFN)
spldqn = DeepAgentFactory(SPLDQN)
qrdqn = DeepAgentFactory(QRDQN, n_quantiles=32)
