"""The tabular agents: a base class, its learners, rollouts, exploration and serialization."""

# `TabularAgent.load` looks a saved agent up among the subclasses, so these must be imported.
from drl_agents.tabular import agents, model_based  # noqa: F401
