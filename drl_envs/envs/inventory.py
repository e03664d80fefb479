"""Finite-horizon inventory control, with a trade-off between mean profit and risk."""

import numpy as np

from drl_envs.arrays import concatenate_ranges
from drl_envs.checks import check_count, check_gamma, check_model_size
from drl_envs.env import FiniteMDPEnv, ModelSpec
from drl_envs.mdp import FiniteMDP
from drl_envs.rendering import CellLayout

PRICE, ORDER_COST, HOLDING_COST = 4, 2, 1


class InventoryEnv(FiniteMDPEnv):
    """Inventory control: order stock at the start of each period, then serve a random demand.

    Create it with ``gym.make("drl_envs:Inventory-v0")``. Demand is uniform on 0 to `capacity`, and
    unmet demand is lost.

    Observation space
        ``Discrete((periods + 1) * (capacity + 1))``: ``period * (capacity + 1) + stock``.
    Action space
        ``Discrete(capacity + 1)``: the number of units to order. An order above the free capacity
        is masked. `step` accepts it, and clips both the order and its cost.
    Rewards
        +4 per unit sold, -2 per unit ordered, and -1 per unit in stock at the end of the period.
    Initial state
        0: period 0, with no stock.
    Episode end
        Termination after `periods` steps. There is no truncation.
    Info
        ``info["action_mask"]`` allows the orders with ``stock + order <= capacity``.

    Parameters
    ----------
    periods : int, default 8
        The number of steps in an episode.
    capacity : int, default 5
        The maximum stock, which is also the maximum demand.
    gamma : float, default 1.0
        The discount, stored as ``mdp.gamma``. It does not affect `step`.
    render_mode : {None, "ansi", "rgb_array"}, default None
        The format that `render` returns.

    Attributes
    ----------
    periods, capacity : int
        The arguments of the same names.

    Raises
    ------
    TypeError, ValueError
        If an argument has the wrong type or is out of range, or the model exceeds 2**27 outcomes.

    Examples
    --------
    >>> import gymnasium as gym
    >>> env = gym.make("drl_envs:Inventory-v0", periods=1, capacity=1)
    >>> env.unwrapped.action_names
    ('order 0', 'order 1')
    >>> env.unwrapped.P[0][1]
    [(0.5, 3, -3.0, True), (0.5, 2, 2.0, True)]
    """

    def __init__(
        self,
        periods: int = 8,
        capacity: int = 5,
        *,
        gamma: float = 1.0,
        render_mode: str | None = None,
    ) -> None:
        self.periods = check_count("periods", periods)
        self.capacity = check_count("capacity", capacity)
        model_spec = ModelSpec(build_inventory, (self.periods, self.capacity, check_gamma(gamma)))
        super().__init__(model_spec, render_mode=render_mode)

    @property
    def action_names(self) -> tuple[str, ...]:
        """The name of each action."""
        return tuple(f"order {units}" for units in range(self.capacity + 1))

    def describe_state(self, state: int) -> str:
        """Return the period and stock of a state.

        Parameters
        ----------
        state : int
            The state index.
        """
        period, stock = divmod(state, self.capacity + 1)
        return f"period {period} of {self.periods}, stock {stock} of {self.capacity}"

    def build_layout(self) -> CellLayout:
        """Return one row per period, with darker cells for more stock."""
        n_states, n_levels = self.mdp.n_states, self.capacity + 1
        stocks = np.arange(n_states) % n_levels
        return CellLayout(n_states, n_levels, n_terminal=n_levels, shades=stocks / self.capacity)


def build_inventory(periods: int, capacity: int, gamma: float) -> FiniteMDP:
    """Return the model of `InventoryEnv`."""
    n_levels = capacity + 1
    n_states, n_nonterminal = (periods + 1) * n_levels, periods * n_levels
    outcomes_per_period = n_levels**3 - capacity * n_levels * (capacity + 2) // 6
    check_model_size(
        f"an inventory of {periods:,} periods and capacity {capacity:,}",
        periods * outcomes_per_period + n_levels**2,
    )
    # Within one period, a (stock, order) pair has one outcome per possible number of units sold.
    stock, order = np.divmod(np.arange(n_levels**2), n_levels)
    available = np.minimum(stock + order, capacity)
    pairs = np.repeat(np.arange(n_levels**2), available + 1)
    sold = concatenate_ranges(np.zeros_like(available), available + 1)
    next_stock = available[pairs] - sold
    probabilities = np.where(next_stock > 0, 1, n_levels - sold) / n_levels
    rewards = PRICE * sold - ORDER_COST * (available - stock)[pairs] - HOLDING_COST * next_stock

    period = np.arange(periods)[:, None]
    terminal_pairs = np.arange(n_nonterminal * n_levels, n_states * n_levels)
    next_states = np.append((period + 1) * n_levels + next_stock, terminal_pairs // n_levels)
    return FiniteMDP(
        n_states,
        n_levels,
        np.append(period * n_levels**2 + pairs, terminal_pairs),
        np.append(np.tile(probabilities, periods), np.ones(len(terminal_pairs))),
        next_states,
        np.append(np.tile(rewards, periods), np.zeros(len(terminal_pairs))),
        next_states >= n_nonterminal,
        action_mask=np.tile(
            (stock + order <= capacity).reshape(n_levels, n_levels), (periods + 1, 1)
        ),
        gamma=gamma,
    )
