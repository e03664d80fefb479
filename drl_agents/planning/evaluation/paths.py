"""Subsets of a policy's episodes, and the transfer of probability along their steps.

The *jump* of an outcome is the change that it makes to the expected return, relative to a typical
outcome of its state. Episodes with a rare, large jump need a wider and coarser support than the
rest, so they form their own subset.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from drl_agents.numerics.graphs import find_reachable
from drl_agents.numerics.linear import SMALL_SYSTEM_SIZE, build_sparse_solver
from drl_agents.planning.chain import Chain
from drl_agents.planning.evaluation.process import Entry, ReturnProcess, Step
from drl_agents.planning.evaluation.transfer import Transfer
from drl_envs.arrays import Floats, Ints

# Nodes with less than this share of the probability are dropped; that is far below rounding error.
NEGLIGIBLE_OCCUPANCY = 2.0**-100
MAX_CACHED_OUTCOMES = 2**22
ZERO_EXPONENT = -2000


class Stage(NamedTuple):
    """A step, its `transfer`, and the probability of each of the transfer's source nodes."""

    step: Step
    transfer: Transfer
    occupancy: Floats


@dataclass
class Paths:
    """The episodes from `entry` that last over `min_length` steps, counting the entry as one.

    If their discounted jumps are about 2^e, the largest e is in (`min_exponent`, `max_exponent`].
    With a finite `min_exponent`, node ``S + s`` is state s before the first such jump.
    """

    process: ReturnProcess
    entry: Entry
    min_length: int = 0
    min_exponent: float = -math.inf
    max_exponent: float = math.inf
    _transfers: dict[Hashable, Transfer] = field(default_factory=dict, init=False)
    _exponents: dict[Hashable, Ints] = field(default_factory=dict, init=False)

    @cached_property
    def reachable_states(self) -> Ints:
        """The states that an episode can visit after the entry."""
        chain, entry = self.process.chain, self.entry.chain
        sources = np.bincount(entry.next_states[~entry.terminated], minlength=chain.n_rows) > 0
        return np.flatnonzero(find_reachable(chain.graph, sources))

    @cached_property
    def mean_length(self) -> float:
        """The largest discounted episode length from a reachable state."""
        return float(self.process.mean_lengths[self.reachable_states].max(initial=1))

    @cached_property
    def outcome_count(self) -> int:
        """The number of outcomes of one step from every reachable state."""
        return int(self.process.chain.counts[self.reachable_states].sum())

    @cached_property
    def has_low_fill(self) -> bool:
        """Whether sparse elimination on the reachable states causes little fill-in."""
        states = self.reachable_states
        graph = self.process.chain.graph[states][:, states]
        return states.size <= SMALL_SYSTEM_SIZE or build_sparse_solver(graph) is not None

    @cached_property
    def full_transfer(self) -> Transfer:
        """Every outcome of every reachable state, whatever the subset."""
        states = self.reachable_states
        return Transfer(self.process.chain, states, np.ones(states.size, dtype=bool), states)

    def iterate_steps(self) -> Iterator[Step]:
        """Yield the steps. One has `moments` only if all continuations of nodes below S belong."""
        threshold = self.min_exponent if self._has_two_layers else self.max_exponent
        restricted_key, restricted_chain, is_free = None, self.entry.chain, threshold == math.inf
        for index, step in enumerate(self.process.iterate_steps(self.entry)):
            if not is_free:
                shift = round(math.log2(max(step.discount, 1e-300)))
                if (step.key, shift) != restricted_key:
                    exponents = self.get_jump_exponents(step) + shift
                    is_last_chain = index > 0 and self.process.is_stationary
                    is_free = is_last_chain and bool(exponents.max() <= threshold)
                    restricted_key = step.key, shift
                    restricted_chain = self._restrict_chain(step.chain, exponents)
            if not is_free:
                step = step._replace(chain=restricted_chain, key=restricted_key)
            if not step.is_last and (not is_free or index + 1 < self.min_length):
                step = step._replace(moments=None)
            yield step

    def iterate_stages(self) -> Iterator[Stage]:
        """Yield each step with a transfer over only the nodes that have probability."""
        nodes: Ints = np.array([int(self._has_two_layers)])
        transfer: Transfer | None = None
        occupancy, key = np.ones(1), None
        for index, step in enumerate(self.iterate_steps()):
            if transfer is None or step.is_checkpoint or step.key != key or not transfer.is_closed:
                previous, key = transfer, step.key
                transfer = self._select_transfer(step, nodes, occupancy)
                if previous is not None and previous is not transfer:
                    previous.release_phases()
            yield Stage(step, transfer, occupancy)
            nodes, occupancy = transfer.targets, transfer.move_masses(occupancy)[:-1]
            if not nodes.size or (index >= self.min_length and not occupancy.any()):
                return

    def get_jump_exponents(self, step: Step) -> Ints:
        """Return about log₂ of each outcome's undiscounted jump."""
        if step.key not in self._exponents:
            if sum(each.size for each in self._exponents.values()) > MAX_CACHED_OUTCOMES:
                self._exponents.clear()
            chain = step.chain
            returns = chain.compute_returns(self.process.get_moments(1).means)
            # A rare loss shifts the mean, so the typical outcome is the one nearest to the mean.
            distances = np.abs(returns - chain.compute_expectations(returns).repeat(chain.counts))
            typical = np.lexsort((distances, chain.sources))[chain.offsets[:-1]]
            jumps = returns - returns[typical].repeat(chain.counts)
            self._exponents[step.key] = np.where(jumps == 0, ZERO_EXPONENT, np.frexp(jumps)[1])
        return self._exponents[step.key]

    @property
    def _has_two_layers(self) -> bool:
        return self.min_exponent > -math.inf

    def _restrict_chain(self, chain: Chain, exponents: Ints) -> Chain:
        """Return the outcomes that episodes of this subset can have, in one or two layers."""
        is_allowed, is_small = exponents <= self.max_exponent, exponents <= self.min_exponent
        after = chain.filter_outcomes(is_allowed)
        if not self._has_two_layers:
            return after
        next_nodes = chain.next_states + is_small * self.process.chain.n_rows
        before = replace(chain, next_states=next_nodes).filter_outcomes(
            is_allowed & ~(is_small & chain.terminated)
        )
        return after.append_rows(before)

    def _select_transfer(self, step: Step, nodes: Ints, occupancy: Floats) -> Transfer:
        chain, states = step.chain, self.reachable_states
        has_row = nodes < chain.n_rows
        is_active = has_row & (occupancy > NEGLIGIBLE_OCCUPANCY * occupancy.sum())
        # Once probability is spread widely, one transfer over all nodes serves every step.
        is_spread = 4 * chain.counts[nodes[is_active]].sum() >= self.outcome_count
        is_active = has_row if is_spread else is_active
        key = step.key, nodes.tobytes(), is_active.tobytes(), is_spread
        if key not in self._transfers:
            if sum(each.size for each in self._transfers.values()) > MAX_CACHED_OUTCOMES:
                self._transfers.clear()
            n_states = self.process.chain.n_rows
            if chain.next_states.max(initial=0) >= n_states:
                states = np.append(states, states + n_states)
            self._transfers[key] = Transfer(chain, nodes, is_active, states if is_spread else None)
        return self._transfers[key]
