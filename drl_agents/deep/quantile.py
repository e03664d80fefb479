"""The quantile agents. Each is the shared training step with its own head."""

from drl_agents.deep.algorithm import DistributionalDQN
from drl_agents.deep.heads.implicit import FractionHead, ImplicitHead
from drl_agents.deep.heads.monotone import NonCrossingHead, PiecewiseLinearHead, SplineHead


class IQN(DistributionalDQN):
    """Implicit quantile network: the quantile level τ is an input of the network.

    Parameters
    ----------
    policy : {"MlpPolicy", "CnnPolicy", "MultiInputPolicy"} or type
        The policy class.
    env : gymnasium.Env, VecEnv or str
        The env or its id. The action space must be `Discrete` and start at 0.
    n_quantiles : int, default 32
        The number of levels for the prediction, for the target, and for the mean.
    n_cosines : int, default 64
        The size of the cosine embedding of τ.
    kappa : float, default 0
        The Huber threshold of the loss, in units of reward. 0 gives unbiased quantiles.
    *args, **kwargs
        `objective`, `horizon`, `double_q`, `compile`, and the arguments of `sb3_contrib.QRDQN`.
        `DistributionalDQN` describes them.

    Raises
    ------
    ValueError
        If `gamma` or an option is out of range, or the action space does not start at 0.

    References
    ----------
    Dabney et al., 2018.

    Examples
    --------
    >>> from drl_agents.deep import return_distribution
    >>> model = IQN("MlpPolicy", "CartPole-v1", n_quantiles=8, seed=0).learn(120)
    >>> returns = return_distribution(model, [0, 0, 0, 0])
    >>> returns.cvar(0.1) < returns.mean()
    True
    """

    head_class = ImplicitHead


class FQF(DistributionalDQN):
    """Fully parameterised quantile function: a step function with learnt levels.

    Parameters
    ----------
    policy : {"MlpPolicy", "CnnPolicy", "MultiInputPolicy"} or type
        The policy class.
    env : gymnasium.Env, VecEnv or str
        The env or its id. The action space must be `Discrete` and start at 0.
    n_quantiles : int, default 32
        The number of steps, and of target samples.
    n_cosines : int, default 64
        The size of the cosine embedding of τ.
    kappa : float, default 0
        The Huber threshold of the loss, in units of reward. 0 gives unbiased quantiles.
    fraction_rate : float, default 0.01
        The learning rate of the levels, as a positive multiple of `learning_rate`.
    *args, **kwargs
        `objective`, `horizon`, `double_q`, `compile`, and the arguments of `sb3_contrib.QRDQN`.
        `DistributionalDQN` describes them.

    Raises
    ------
    ValueError
        If `gamma` or an option is out of range, or the action space does not start at 0.

    References
    ----------
    Yang et al., 2019.

    Examples
    --------
    >>> from drl_agents.deep import return_distribution
    >>> model = FQF("MlpPolicy", "CartPole-v1", n_quantiles=8, seed=0).learn(120)
    >>> returns = return_distribution(model, [0, 0, 0, 0])
    >>> returns.cvar(0.1) < returns.mean()
    True
    """

    head_class = FractionHead


class NCQRDQN(DistributionalDQN):
    """Non-crossing QR-DQN: non-decreasing quantiles at fixed levels.

    Parameters
    ----------
    policy : {"MlpPolicy", "CnnPolicy", "MultiInputPolicy"} or type
        The policy class.
    env : gymnasium.Env, VecEnv or str
        The env or its id. The action space must be `Discrete` and start at 0.
    n_quantiles : int, default 200
        The number of quantiles.
    kappa : float, default 0
        The Huber threshold of the loss, in units of reward. 0 gives unbiased quantiles.
    *args, **kwargs
        `objective`, `horizon`, `double_q`, `compile`, and the arguments of `sb3_contrib.QRDQN`.
        `DistributionalDQN` describes them.

    Raises
    ------
    ValueError
        If `gamma` or an option is out of range, or the action space does not start at 0.

    References
    ----------
    Zhou, Wang and Feng, 2020.

    Examples
    --------
    >>> from drl_agents.deep import return_distribution
    >>> model = NCQRDQN("MlpPolicy", "CartPole-v1", n_quantiles=8, seed=0).learn(120)
    >>> returns = return_distribution(model, [0, 0, 0, 0])
    >>> returns.atoms.shape
    (8,)
    """

    head_class = NonCrossingHead


class NDQFN(DistributionalDQN):
    """Non-decreasing quantile function network: a piecewise linear quantile function.

    The paper's exploration bonus is not implemented.

    Parameters
    ----------
    policy : {"MlpPolicy", "CnnPolicy", "MultiInputPolicy"} or type
        The policy class.
    env : gymnasium.Env, VecEnv or str
        The env or its id. The action space must be `Discrete` and start at 0.
    n_quantiles : int, default 32
        The number of linear segments, and of levels for the prediction, target and mean.
    n_cosines : int, default 64
        The size of the cosine embedding of τ.
    kappa : float, default 0
        The Huber threshold of the loss, in units of reward. 0 gives unbiased quantiles.
    *args, **kwargs
        `objective`, `horizon`, `double_q`, `compile`, and the arguments of `sb3_contrib.QRDQN`.
        `DistributionalDQN` describes them.

    Raises
    ------
    ValueError
        If `gamma` or an option is out of range, or the action space does not start at 0.

    References
    ----------
    Zhou et al., 2021.

    Examples
    --------
    >>> from drl_agents.deep import return_distribution
    >>> model = NDQFN("MlpPolicy", "CartPole-v1", n_quantiles=8, seed=0).learn(120)
    >>> returns = return_distribution(model, [0, 0, 0, 0])
    >>> returns.cvar(0.1) < returns.mean()
    True
    """

    head_class = PiecewiseLinearHead


class SPLDQN(DistributionalDQN):
    """Spline DQN: the quantile function is a monotone rational-quadratic spline.

    Parameters
    ----------
    policy : {"MlpPolicy", "CnnPolicy", "MultiInputPolicy"} or type
        The policy class.
    env : gymnasium.Env, VecEnv or str
        The env or its id. The action space must be `Discrete` and start at 0.
    n_quantiles : int, default 32
        The number of levels for the prediction, for the target, and for the mean.
    n_bins : int, default 16
        The number of spline segments.
    kappa : float, default 0
        The Huber threshold of the loss, in units of reward. 0 gives unbiased quantiles.
    *args, **kwargs
        `objective`, `horizon`, `double_q`, `compile`, and the arguments of `sb3_contrib.QRDQN`.
        `DistributionalDQN` describes them.

    Raises
    ------
    ValueError
        If `gamma` or an option is out of range, or the action space does not start at 0.

    References
    ----------
    Luo et al., 2022.

    Examples
    --------
    >>> from drl_agents.deep import return_distribution
    >>> model = SPLDQN("MlpPolicy", "CartPole-v1", n_bins=4, seed=0).learn(120)
    >>> returns = return_distribution(model, [0, 0, 0, 0])
    >>> returns.cvar(0.1) < returns.mean()
    True
    """

    head_class = SplineHead
