"""Small models with labels, for the tests of both packages."""

from pathlib import Path

import pandas as pd

from drl_envs import FiniteMDP

MACHINE_CSV = Path(__file__).parents[1] / "examples" / "machine.csv"
# One policy of the machine, by label and by index.
CHOICES = {"new": "run", "good": "repair", "worn": "repair", "bad": "replace"}
ACTION_INDICES = [0, 1, 1, 2]


def build_machine_table():
    """Return the machine as ``P[state][action]``, with costs."""
    table = {}
    for state, action, next_state, probability, cost in pd.read_csv(MACHINE_CSV).to_numpy():
        outcome = probability, next_state, cost, False
        table.setdefault(state, {}).setdefault(action, []).append(outcome)
    return table


def build_labelled_machine(is_reversed=False, **keywords):
    """Return the machine; reversed, its states and actions have other indices."""
    table = build_machine_table()
    if is_reversed:
        table = {state: dict(reversed(table[state].items())) for state in reversed(table)}
    return FiniteMDP.from_outcomes(table, initial_state="new", costs=True, **keywords)


def list_outcomes(mdp):
    """Return the sorted outcomes of each allowed pair, all by label."""
    columns = mdp.probabilities, mdp.next_states, mdp.rewards, mdp.terminated
    rows = [(p, mdp.state_labels[s], r, t) for p, s, r, t in zip(*columns, strict=True)]
    return {
        (mdp.state_labels[pair // mdp.n_actions], mdp.action_labels[pair % mdp.n_actions]): sorted(
            rows[mdp.offsets[pair] : mdp.offsets[pair + 1]], key=repr
        )
        for pair in mdp.action_mask.ravel().nonzero()[0]
    }
