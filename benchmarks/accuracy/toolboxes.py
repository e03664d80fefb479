"""The optimal values of other toolboxes' example models, passed as those libraries hold them.

Run it as `python -m benchmarks.accuracy.toolboxes`, with pymdptoolbox and QuantEcon installed.
"""

import warnings
from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_matrix
lazy from mdptoolbox import example
lazy from mdptoolbox import mdp as toolbox
lazy from quantecon.markov import DiscreteDP, random_discrete_dp

from drl_agents import solve
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats

GAMMA = 0.9


def generate_pymdptoolbox_cases() -> Iterator[tuple[str, FiniteMDP, Floats]]:
    """Yield (name, our model, the peer's values) for each of its example functions."""
    np.random.seed(0)  # noqa: NPY002 (its examples draw from the global generator)
    for name, (transitions, rewards) in {
        "small()": example.small(),
        "forest()": example.forest(),
        "forest(200, is_sparse=True)": example.forest(200, is_sparse=True),
        "rand(30, 4)": example.rand(30, 4),
        "rand(5, 5)": example.rand(5, 5),
        "rand(30, 4, is_sparse=True)": example.rand(30, 4, is_sparse=True),
    }.items():
        # Its check and its linear solver fail on sparse matrices with today's SciPy.
        dense = [
            np.array([each.toarray() for each in array]) if isinstance(array, list) else array
            for array in (transitions, rewards)
        ]
        solver = toolbox.PolicyIteration(*dense, GAMMA)
        solver.run()
        mdp = FiniteMDP.from_arrays(transitions, rewards, layout="action-state")
        yield f"pymdptoolbox {name}", mdp, np.array(solver.V)


def generate_quantecon_cases() -> Iterator[tuple[str, FiniteMDP, Floats]]:
    """Yield (name, our model, the peer's values) for both of `DiscreteDP`'s formulations."""
    transitions = [(0.5, 0.5), (0, 1), (0, 1)]
    for name, problem in {
        "two states, with -inf": DiscreteDP(
            [[5, 10], [-1, -np.inf]], [transitions[:2], [(0, 1), (0.5, 0.5)]], GAMMA
        ),
        "two states, by pair": DiscreteDP(
            [5, 10, -1], csr_matrix(transitions), GAMMA, [0, 0, 1], [0, 1, 0]
        ),
        "random_discrete_dp(50, 4)": random_discrete_dp(50, 4, GAMMA, random_state=0),
        "the same, sparse": random_discrete_dp(50, 4, GAMMA, k=3, sparse=True, random_state=0),
    }.items():
        indices = {"state_indices": problem.s_indices, "action_indices": problem.a_indices}
        mdp = FiniteMDP.from_arrays(problem.Q, problem.R, **indices)
        yield f"QuantEcon {name}", mdp, problem.solve("pi").v


def main() -> None:
    """Print the largest difference between our values and each peer's."""
    print("| model | largest difference in value |\n|---|---|")
    with warnings.catch_warnings(action="ignore"):
        for name, mdp, expected in *generate_pymdptoolbox_cases(), *generate_quantecon_cases():
            values = solve(mdp, GAMMA).q_values.max(axis=1)
            print(f"| {name} | {np.abs(values - expected).max():.1g} |")


if __name__ == "__main__":
    main()
