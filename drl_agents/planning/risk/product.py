"""The product of a model and a policy's memory, in which the policy is Markov."""

import numpy as np

from drl_agents.numerics.sparse import gather_row_entries
from drl_agents.planning.risk.forward import check_pairs
from drl_agents.planning.risk.rules import DecisionRules, encode_keys
from drl_agents.planning.risk.utilities import update_budgets
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats, Ints

MAX_OUTCOMES, STEP_OVERHEAD = 2**21, 100
# Where the budgets are too many, they are rounded to one of about this many values, or fewer.
BUDGET_COUNTS = 2**12, 2**9, 2**6, 2**3


def build_product(
    mdp: FiniteMDP, rules: DecisionRules, origins: Ints, gamma: float
) -> tuple[FiniteMDP, Ints, Ints]:
    """Return the model of the reachable memories, their actions, and each state's entry."""
    thresholds = np.concatenate([table.segments.thresholds for table in rules.tables] + [[0]])
    low, high = thresholds.min(), thresholds.max()
    # Budgets are clipped well outside the thresholds, from where they are unlikely to return.
    margin = high - low + 32 * np.abs(mdp.rewards).max() or 1.0
    for spacing in (
        rules.slack / 16 or 1,
        *((high - low or margin) / each for each in BUDGET_COUNTS),
    ):
        if product := _explore(mdp, rules, origins, gamma, spacing, (low - margin, high + margin)):
            return product
    raise ValueError(
        f"the product of the model and the policy's memory exceeds {MAX_OUTCOMES:,} outcomes; "
        "use the policy's own gamma with evaluate, or use monte_carlo"
    )


def _explore(
    mdp: FiniteMDP,
    rules: DecisionRules,
    origins: Ints,
    gamma: float,
    spacing: float,
    limits: tuple[float, float],
) -> tuple[FiniteMDP, Ints, Ints] | None:
    """Search breadth first. The first S memories are the entries, which have all their actions."""
    state_count, layer_count = mdp.n_states, rules.layer_count
    states: Ints = np.arange(state_count)
    tables = rules.table_indices[origins]
    steps, budgets = np.zeros_like(states), np.nan_to_num(rules.initial_budgets[origins])
    indices: dict[complex, int] = {}
    actions, parts, first, size = list[Ints](), list[tuple[Ints | Floats, ...]](), 0, 0
    while states.size:
        actions.append(rules.look_up(tables, steps, states, budgets - rules.slack))
        check_pairs(mdp, states, actions[-1])
        owners, taken = (
            (np.arange(states.size), actions[-1]) if first else mdp.policy_mask.nonzero()
        )
        outcomes, counts = gather_row_entries(mdp.offsets, states[owners] * mdp.n_actions + taken)
        if (size := size + outcomes.size + STEP_OVERHEAD) > MAX_OUTCOMES:
            return None
        pairs, owners = (
            ((first + owners) * mdp.n_actions + taken).repeat(counts),
            owners.repeat(counts),
        )
        first, is_live = first + states.size, ~mdp.terminated[outcomes]
        live, owners = outcomes[is_live], owners[is_live]
        tables, states = tables[owners], mdp.next_states[live]
        steps = np.minimum(steps[owners] + 1, layer_count - 1)
        budgets = update_budgets(budgets[owners], mdp.rewards[live], rules.gamma or 1).clip(*limits)
        keys = encode_keys(
            (tables * layer_count + steps) * state_count + states,
            np.rint(budgets / spacing) * rules.has_budget,
        )
        keys, examples, inverse = np.unique(keys, return_index=True, return_inverse=True)
        memories = np.array(
            [indices.setdefault(key, state_count + len(indices)) for key in keys.tolist()], np.intp
        )
        next_memories = np.zeros(outcomes.size, np.intp)
        next_memories[is_live] = memories[inverse]
        parts.append((pairs, outcomes, next_memories))
        new = examples[memories >= first]
        tables, steps, states, budgets = tables[new], steps[new], states[new], budgets[new]
        budgets = budgets if spacing <= rules.slack else np.rint(budgets / spacing) * spacing
    pairs, outcomes, next_memories = map(np.concatenate, zip(*parts, strict=True))
    model = FiniteMDP(
        first,
        mdp.n_actions,
        pairs,
        mdp.probabilities[outcomes],
        next_memories,
        mdp.rewards[outcomes],
        mdp.terminated[outcomes],
        initial_distribution=np.pad(mdp.initial_distribution, (0, first - state_count)),
        action_mask=np.bincount(pairs, minlength=first * mdp.n_actions).reshape(first, -1) > 0,
        gamma=gamma,
    )
    return model, np.concatenate(actions), np.arange(state_count)
