"""C51: the shared training step with a categorical head and an adaptive support."""

from typing import cast

from torch import Tensor

from drl_agents.deep.algorithm import DistributionalDQN
from drl_agents.deep.buffers import Batch
from drl_agents.deep.heads.categorical import CategoricalHead
from drl_agents.deep.support import AdaptiveSupport


class C51(AdaptiveSupport, DistributionalDQN):
    """Categorical DQN: a softmax over uniformly spaced atoms.

    A bound of the support that is None adapts to the returns. It starts at the observed returns,
    widens when a Bellman target falls outside, and narrows when the targets leave much of the
    support unused. A given bound is fixed, and `learn` warns if it clips the returns.

    Parameters
    ----------
    policy : {"MlpPolicy", "CnnPolicy", "MultiInputPolicy"} or type
        The policy class.
    env : gymnasium.Env, VecEnv or str
        The env or its id. The action space must be `Discrete` and start at 0.
    n_atoms : int, default 51
        The number N ≥ 2 of atoms.
    v_min, v_max : float or None, default None
        The lowest and the highest atom.
    *args, **kwargs
        `objective`, `horizon`, `double_q`, `compile`, and the arguments of `sb3_contrib.QRDQN`.
        `DistributionalDQN` describes them.

    Attributes
    ----------
    atoms : ndarray, shape (N,)
        The current support.

    Raises
    ------
    ValueError
        If `gamma` or an option is out of range, or the action space does not start at 0.

    References
    ----------
    Bellemare, Dabney and Munos, 2017.

    Examples
    --------
    >>> from drl_agents.deep import return_distribution
    >>> model = C51("MlpPolicy", "CartPole-v1", n_atoms=11, seed=0).learn(120)
    >>> returns = return_distribution(model, [0, 0, 0, 0])
    >>> returns.atoms.shape
    (11,)
    """

    head_class = CategoricalHead

    def _get_heads(self) -> tuple[CategoricalHead, CategoricalHead]:
        heads = self.policy.quantile_net.head, self.policy.quantile_net_target.head
        return cast(tuple[CategoricalHead, CategoricalHead], heads)

    def _compute_head_inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = batch.observations, batch.context
        return self.policy.quantile_net(*inputs), self.policy.quantile_net_target(*inputs)
