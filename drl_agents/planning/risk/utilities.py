"""Risk objectives as expected utilities of the return Z and a budget b.

| objective | utility | factor in the backup | score of the initial budget b |
|---|---|---|---|
| CVaR(α) | -(b - Z)⁺ | γ | b + E u / α |
| VaR(α) | -1 if Z < b | 1 | b, if -E u < α |
| P(Z > z) | -1 if Z < b | 1 | 1 + E u, with b just above z |
| E Z - λ Var Z | -(Z - b)² | γ² | b - 1/(4λ) + λ E u |

The functions call nothing from NumPy, so that the deep agents can apply them to tensors.
"""

from drl_envs.arrays import Floats


def update_budgets(budgets: Floats, rewards: Floats, gamma: float) -> Floats:
    """Return (b - r)/γ: the return that remains to be reached after the reward r."""
    return (budgets - rewards) / gamma


def compute_shortfall_utility(returns: Floats, budgets: Floats) -> Floats:
    """Return -(b - Z)⁺."""
    return (returns - budgets).clip(max=0)


def compute_threshold_utility(returns: Floats, budgets: Floats) -> Floats:
    """Return -1 where Z < b, and 0 elsewhere."""
    return -1.0 * (returns < budgets)


def compute_quadratic_utility(returns: Floats, budgets: Floats) -> Floats:
    """Return -(Z - b)²."""
    return -((returns - budgets) ** 2)
