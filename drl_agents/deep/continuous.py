"""D4PG and SDPG: the shared actor-critic step with a categorical or a generative critic."""

import torch
from torch import Tensor

from drl_agents.core.objectives import ProbabilityAbove, VaR
from drl_agents.deep.actor_critic import DistributionalActorCritic
from drl_agents.deep.actor_critic_policies import Critic
from drl_agents.deep.buffers import Batch, Context
from drl_agents.deep.heads.categorical import CategoricalHead
from drl_agents.deep.heads.generator import GeneratorHead
from drl_agents.deep.losses import Particles
from drl_agents.deep.scaling import PopArtLinear
from drl_agents.deep.support import AdaptiveSupport

# Silverman's factor 1.06, divided by the sd π / √3 of the standard logistic distribution.
LOGISTIC_BANDWIDTH_FACTOR = 0.584
# The minimum bandwidth, relative to the sd of all returns, for returns that are deterministic.
MIN_RELATIVE_BANDWIDTH = 0.05


class FineCategoricalHead(CategoricalHead):
    """C51's head with twice the atoms, because the support also covers the worst actions."""

    def __init__(
        self,
        n_features: int,
        n_actions: int,
        *,
        n_atoms: int = 101,
        v_min: float | None = None,
        v_max: float | None = None,
    ) -> None:
        super().__init__(n_features, n_actions, n_atoms=n_atoms, v_min=v_min, v_max=v_max)


class D4PG(AdaptiveSupport, DistributionalActorCritic):
    """A deterministic actor, and a critic with a softmax over uniformly spaced atoms.

    The critic has the projection, the loss and the adaptive support of `C51`.

    Parameters
    ----------
    policy : {"MlpPolicy", "CnnPolicy", "MultiInputPolicy"} or type
        The policy class.
    env : gymnasium.Env, VecEnv or str
        The env or its id. The action space must be a bounded `Box` of floats.
    n_atoms : int, default 101
        The number N ≥ 2 of atoms.
    v_min, v_max : float or None, default None
        The lowest and the highest atom. A bound of None adapts to the returns.
    *args, **kwargs
        The arguments of `drl_agents.deep.actor_critic.DistributionalActorCritic`, such as
        `objective`, `n_steps` and `exploration_std`.

    Attributes
    ----------
    atoms : ndarray, shape (N,)
        The current support.

    Raises
    ------
    ValueError
        If an argument is out of range, or the action space is not a bounded `Box` of floats.

    References
    ----------
    Barth-Maron et al., 2018.

    Examples
    --------
    >>> model = D4PG("MlpPolicy", "Pendulum-v1", n_atoms=11, learning_starts=20, seed=0).learn(25)
    >>> model.predict(model.get_env().reset())[0].shape, model.atoms.shape
    ((1, 1), (11,))
    """

    head_class = FineCategoricalHead

    def _get_heads(self) -> tuple[CategoricalHead, CategoricalHead]:
        online, target = self.policy.critic.head, self.policy.critic_target.head
        assert isinstance(online, CategoricalHead)
        assert isinstance(target, CategoricalHead)
        return online, target

    def _compute_head_inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = batch.observations, batch.context, batch.actions
        return self.policy.critic(*inputs), self.policy.critic_target(*inputs)


class SDPG(DistributionalActorCritic):
    """A deterministic actor, and a critic that turns Gaussian noise into return samples.

    The critic sorts its samples, and fits them as quantiles. It needs no support, and its output
    layer adapts to the magnitude of the returns.

    Parameters
    ----------
    policy : {"MlpPolicy", "CnnPolicy", "MultiInputPolicy"} or type
        The policy class.
    env : gymnasium.Env, VecEnv or str
        The env or its id. The action space must be a bounded `Box` of floats.
    n_samples : int, default 32
        The number N ≥ 2 of samples for the prediction, for the target, and for the actor's loss.
    kappa : float, default 0
        The Huber threshold κ ≥ 0 of the quantile loss, in units of reward; 0 is unbiased.
    *args, **kwargs
        The arguments of `drl_agents.deep.actor_critic.DistributionalActorCritic`, such as
        `objective`, `n_steps` and `exploration_std`.

    Raises
    ------
    ValueError
        If an argument is out of range, or the action space is not a bounded `Box` of floats.

    References
    ----------
    Singh, Lee and Chen, 2020.

    Examples
    --------
    >>> model = SDPG("MlpPolicy", "Pendulum-v1", n_samples=8, learning_starts=20, seed=0).learn(25)
    >>> model.predict(model.get_env().reset())[0].shape
    (1, 1)
    """

    head_class = GeneratorHead
    adjustable_options = frozenset({"kappa", "n_samples"})

    def _compute_target(self, batch: Batch) -> Particles:
        target = super()._compute_target(batch)
        output = _get_output_layer(self.policy.critic)
        output.update_moments(target.values.reshape(-1, 1))
        # Averaging the two layers' weights needs the same units in both.
        _get_output_layer(self.policy.critic_target).set_moments(output.shift, output.scale)
        return target

    def _compute_actor_scores(self, distributions: Particles, context: Context) -> Tensor:
        scores = super()._compute_actor_scores(distributions, context)
        if not isinstance(self.objective, VaR | ProbabilityAbove):
            return scores
        # The fraction of samples above the budget has no gradient, but its kernel estimate has.
        assert context.budgets is not None
        samples = distributions.values
        bandwidths = torch.maximum(
            LOGISTIC_BANDWIDTH_FACTOR * samples.shape[1] ** -0.2 * samples.std(1, keepdim=True),
            MIN_RELATIVE_BANDWIDTH * _get_output_layer(self.policy.critic).divisor,
        )
        estimates = ((samples - context.budgets) / bandwidths.detach()).sigmoid().mean(dim=1)
        return scores + (estimates - estimates.detach())


def _get_output_layer(critic: Critic) -> PopArtLinear:
    assert isinstance(critic.head, GeneratorHead)
    return critic.head.output
