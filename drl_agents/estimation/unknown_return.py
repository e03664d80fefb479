"""The return that is assumed for a continuation which the samples do not contain."""

import numpy as np

from drl_agents.numerics.linear import LinearSystem
from drl_agents.numerics.sparse import Sparse
from drl_envs.arrays import Floats


def estimate_unknown_return(
    transitions: Sparse, rewards: Floats, exits: Floats, state_counts: Floats
) -> tuple[float, Floats]:
    """Return min(0, the lowest value of a visited state), and its coefficient in each value (S,).

    The values of a policy are V = rewards + exits · u + transitions @ V, where u is the unknown
    return. To rank the states, u is the one that equals the mean of V over the samples. The result
    is at most that mean, so leaving the visited states never avoids their costs.

    Parameters
    ----------
    transitions : sparse array, shape (S, S)
        The discount times the probability of each observed, non-terminal transition.
    rewards : ndarray, shape (S,)
        The expected reward of a step.
    exits : ndarray, shape (S,)
        The discounted probability that a step's continuation is unknown; 1 for an unvisited state.
    state_counts : ndarray, shape (S,)
        The number of samples from each state.

    Examples
    --------
    One step costs 1 and leads to an unvisited state, at a discount of 0.9:

    >>> from scipy.sparse import csr_array
    >>> chain = csr_array([[0, 0.9], [0, 0]]), np.array([-1.0, 0]), np.array([0, 1.0])
    >>> unknown_return, weights = estimate_unknown_return(*chain, np.array([5.0, 0]))
    >>> round(unknown_return, 9), weights.tolist()
    (-10.0, [0.9, 1.0])
    """
    system = LinearSystem(transitions)
    known_values, weights = system.solve(rewards), system.solve(exits)
    mean_value = state_counts @ known_values / (state_counts @ (1 - weights))
    values = known_values + weights * mean_value
    return float(np.min(values[state_counts > 0], initial=0)), weights
