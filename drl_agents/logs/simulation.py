"""Simulating logs from a known model, to try the estimator or to choose a sample size."""

from typing import Any

import numpy as np
import pandas as pd

from drl_agents.planning.models import Model, resolve_mdp
from drl_agents.planning.policies import tabulate_model_policy
from drl_agents.planning.policy_labels import encode_policy
from drl_envs.arrays import Seed
from drl_envs.checks import check_count
from drl_envs.sampling import AliasTable


def simulate_log(
    mdp: Model, policy: Any, episodes: int, *, max_steps: int = 100, seed: Seed = None
) -> pd.DataFrame:
    """Simulate episodes of a policy, as a table that `estimate_mdp` reads.

    Parameters
    ----------
    mdp : FiniteMDP, gymnasium.Env or str
        The model, an env that has one, or the id of such an env.
    policy : dict, callable, DataFrame, array_like or object
        The behaviour policy, in any form that `evaluate` takes, if it depends only on the state.
    episodes : int
        The number of episodes.
    max_steps : int, default 100
        The number of steps after which an episode is truncated.
    seed : int or numpy.random.Generator, optional
        The seed of the simulation.

    Returns
    -------
    DataFrame
        One row per transition, ordered by episode and step, with the columns `episode`, `step`,
        `state`, `action`, `reward`, `next_state`, `terminated` and `truncated`. States and actions
        are labels. A model of costs has `cost` in place of `reward`.

    Raises
    ------
    ValueError
        If `episodes` or `max_steps` is below 1, or `policy` is invalid for the model.

    Examples
    --------
    >>> from drl_envs import FiniteMDP
    >>> loop = FiniteMDP.from_outcomes([[[(1.0, 0, 2.0, False)]]])
    >>> simulate_log(loop, [0], episodes=1, max_steps=2, seed=0)
       episode  step  state  action  reward  next_state  terminated  truncated
    0        0     0      0       0     2.0           0       False      False
    1        0     1      0       0     2.0           0       False       True
    """
    model, rng = resolve_mdp(mdp), np.random.default_rng(seed)
    episodes, max_steps = check_count("episodes", episodes), check_count("max_steps", max_steps)
    table = tabulate_model_policy(encode_policy(policy, model), model)
    pair_sampler = AliasTable(np.arange(0, table.size + 1, model.n_actions), table.ravel())
    active_ids, states = np.arange(episodes), model.sample_starts(rng, episodes)
    batches = []
    for step in range(max_steps):
        pairs = pair_sampler.draw(rng, states)
        outcomes = model.sample_outcomes(rng, pairs)[0]
        batches.append(np.stack((active_ids, np.full_like(active_ids, step), pairs, outcomes)))
        continues = ~model.terminated[outcomes]
        active_ids, states = active_ids[continues], model.next_states[outcomes[continues]]
        if not active_ids.size:
            break
    columns = np.hstack(batches)
    episode_ids, steps, pairs, outcomes = columns[:, np.argsort(columns[0], kind="stable")]
    rewards, (state_labels, action_labels, has_costs) = model.rewards[outcomes], model.labels
    return pd.DataFrame(
        {
            "episode": episode_ids,
            "step": steps,
            "state": state_labels.decode(pairs // model.n_actions),
            "action": action_labels.decode(pairs % model.n_actions),
            **({"cost": 0 - rewards} if has_costs else {"reward": rewards}),
            "next_state": state_labels.decode(model.next_states[outcomes]),
            "terminated": model.terminated[outcomes],
            "truncated": ~model.terminated[outcomes] & (steps == max_steps - 1),
        }
    )
