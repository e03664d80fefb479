"""Peer planners: three toolboxes, and fixed-point iteration.

Each receives the model in its own format, and the conversion is not timed.
"""

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy.sparse import csr_array, vstack
lazy from bettermdptools.algorithms.planner import Planner
lazy from mdptoolbox import mdp as toolbox
lazy from quantecon.markov import DiscreteDP

from drl_agents.core.backup import PreparedBackup
from drl_agents.planning.chain import Chain
from drl_envs import FiniteMDP
from drl_envs.arrays import Floats

# Maps a convergence threshold to the optimal values, (S,).
type Solver = Callable[[float], Floats]


def build_bettermdptools_solvers(mdp: FiniteMDP, gamma: float) -> Iterator[tuple[str, Solver]]:
    """Yield its vectorised value iteration; its other solvers loop over outcomes in Python."""
    columns = mdp.probabilities, mdp.next_states, mdp.rewards, mdp.terminated
    outcomes = list(zip(*(column.tolist() for column in columns), strict=True))
    pairs = [outcomes[start:end] for start, end in zip(mdp.offsets, mdp.offsets[1:], strict=False)]
    table = [pairs[first : first + mdp.n_actions] for first in range(0, len(pairs), mdp.n_actions)]

    def iterate_values(threshold: float) -> Floats:
        return Planner(table).value_iteration_vectorized(gamma, 5000, threshold, np.float64)[0]

    yield "bettermdptools", iterate_values


def build_pymdptoolbox_solvers(mdp: FiniteMDP, gamma: float) -> Iterator[tuple[str, Solver]]:
    """Yield its value and policy iteration on dense arrays, with an absorbing terminal state."""
    n_states = mdp.n_states
    states, actions = np.divmod(Chain.from_pairs(mdp, gamma).sources, mdp.n_actions)
    transitions = np.zeros((mdp.n_actions, n_states + 1, n_states + 1))
    next_states = np.where(mdp.terminated, n_states, mdp.next_states)
    np.add.at(transitions, (actions, states, next_states), mdp.probabilities)
    transitions[:, n_states, n_states] = 1
    rewards = np.vstack([mdp.expected_rewards(), np.zeros(mdp.n_actions)])

    def run_solver(method: type, **options: float) -> Floats:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            solver = method(transitions, rewards, gamma, **options)
            solver.run()
        return np.array(solver.V[:n_states])

    yield (
        "pymdptoolbox VI",
        lambda threshold: run_solver(toolbox.ValueIteration, epsilon=threshold, max_iter=10**4),
    )
    if gamma < 1:
        yield "pymdptoolbox PI", lambda _: run_solver(toolbox.PolicyIteration, max_iter=60)
        modified = toolbox.PolicyIterationModified
        yield "pymdptoolbox MPI", lambda threshold: run_solver(modified, epsilon=threshold)


def build_quantecon_solvers(mdp: FiniteMDP, gamma: float) -> Iterator[tuple[str, Solver]]:
    """Yield `DiscreteDP`'s methods on the allowed pairs, with sparse and with dense transitions."""
    if gamma == 1:
        return
    n_states = mdp.n_states + mdp.terminated.any()
    next_states = np.where(mdp.terminated, mdp.n_states, mdp.next_states)
    transitions = csr_array(
        (mdp.probabilities, next_states, mdp.offsets), (mdp.action_mask.size, n_states), copy=True
    )[np.flatnonzero(mdp.action_mask)]
    transitions.sum_duplicates()
    rewards, (states, actions) = mdp.expected_rewards()[mdp.action_mask], mdp.action_mask.nonzero()
    if n_states > mdp.n_states:
        transitions = vstack([transitions, np.eye(1, n_states, mdp.n_states)], format="csr")
        rewards, actions = np.append(rewards, 0), np.append(actions, 0)
        states = np.append(states, mdp.n_states)

    def run_solver(problem: DiscreteDP, method: str, threshold: float) -> Floats:
        return problem.solve(method, epsilon=threshold, max_iter=10**4).v[: mdp.n_states]

    formats = {"sparse": transitions}
    if math.prod(transitions.shape) <= 2**22:
        formats["dense"] = transitions.toarray()
    for name, matrix in formats.items():
        problem = DiscreteDP(rewards, matrix, gamma, states, actions)
        # Its direct solver takes minutes on large random graphs, and ties can make PI cycle.
        has_low_fill = n_states <= 2000 or transitions.nnz == rewards.size
        if has_low_fill and problem.solve("pi", max_iter=600).num_iter < 600:
            yield f"QuantEcon PI, {name}", partial(run_solver, problem, "pi")
        yield f"QuantEcon MPI, {name}", partial(run_solver, problem, "mpi")
        if transitions.nnz <= 2**16:
            yield f"QuantEcon VI, {name}", partial(run_solver, problem, "vi")


def iterate_fixed_point(chain: Chain, atoms: Floats, tolerance: float, fixed_point: Floats) -> int:
    """Apply Π_C T to an (S, atoms) table until it is within `tolerance` of `fixed_point`.

    Return the iteration count. An iteration is one prepared backup of the distinct outcomes and
    one dense product, the fastest form that we know.
    """
    outcomes = np.column_stack([chain.next_states, chain.rewards, chain.terminated])
    distinct, index = np.unique(outcomes, axis=0, return_inverse=True)
    sources, rewards, terminated = distinct.T
    backup = PreparedBackup(atoms, chain.gamma, sources.astype(np.intp), rewards, terminated > 0)
    mixing_matrix = csr_array((chain.probabilities, index.ravel(), chain.offsets)).toarray()
    table, iteration_count = np.full_like(fixed_point, 1 / atoms.size), 0
    while iteration_count % 50 or np.abs(table - fixed_point).max() > tolerance:
        table, iteration_count = mixing_matrix @ backup(table), iteration_count + 1
    return iteration_count
