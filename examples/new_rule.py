"""Add an update rule: TD with large steps, whose iterates are averaged (Polyak and Ruppert).

The rule only processes sweeps. The agent provides sampling, the support, control and saving, and
works with `compare`.
"""

from functools import partial

import numpy as np

from drl_agents import CategoricalTD, Rule, TabularAgent, compare, summarise


class AveragedTD(Rule):
    """TD with a constant `step_size`, whose estimate is a weighted average of its iterates."""

    def __init__(self, initial, step_size):
        super().__init__(initial)
        self.step_size = step_size
        self.average = initial.copy()

    def update(self, sweep):
        """Apply one TD update to `table`, and add the result to the average."""
        targets = sweep.backup(self.table, sweep.policy(self.table))
        self.table += self.step_size * (targets - self.table)
        # Sweep k has weight proportional to k + 1, so the initial table's weight decays quickly.
        self.average += 2 / (self.sweeps + 2) * (self.table - self.average)

    def estimate(self):
        """Return the table that the agent reports."""
        return self.average


class AveragedCategoricalTD(TabularAgent):
    """A tabular agent that learns with `AveragedTD`."""

    @classmethod
    def make_rule(cls, initial, settings):
        """Return the rule, given the `initial` table and the agent's `settings`."""
        return AveragedTD(initial, settings.learning_rate or 0.5)


def main(sweeps=2000, seeds=3):
    """Return the final Cramér distances of TD and of averaged TD on FrozenLake."""
    agent_kwargs = {"policy": np.full((16, 4), 0.25), "sampling": "generative"}
    agents = {
        "TD": partial(CategoricalTD, learning_rate=0.5, **agent_kwargs),
        "averaged TD": partial(AveragedCategoricalTD, **agent_kwargs),
    }
    errors = summarise(compare(agents, "FrozenLake-v1", 64 * sweeps, seeds))["cramer_distance"]
    print(errors.to_string())
    return errors


if __name__ == "__main__":
    main()
