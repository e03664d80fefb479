"""Reachability and strongly connected components of CSR graphs.

A graph is a square CSR array in which every stored entry is an edge. Node sets are boolean masks.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse.csgraph import connected_components, dijkstra

from drl_agents.numerics.sparse import Sparse, expand_row_indices, gather_row_entries, group_by_key
from drl_envs.arrays import Bools, Floats, Ints


def compute_distances(graph: Sparse, sources: Bools) -> Floats:
    """Return the shortest-path distance from any source to each node; ∞ if it is unreachable."""
    if not sources.any():
        return np.full(sources.size, np.inf)
    distances: Floats = dijkstra(graph, indices=np.flatnonzero(sources), min_only=True)
    return distances


def find_reachable(graph: Sparse, sources: Bools) -> Bools:
    """Return the nodes that are reachable from a source, including the sources."""
    return np.isfinite(compute_distances(graph, sources))


def find_ancestors(graph: Sparse, targets: Bools) -> Bools:
    """Return the nodes from which a target is reachable, including the targets."""
    return find_reachable(graph.T.tocsr(), targets) if targets.any() else targets


def label_components(graph: Sparse) -> tuple[int, Ints]:
    """Return the number of strongly connected components, and each node's component."""
    if not graph.has_canonical_format:
        # SciPy's search may not terminate on a graph with duplicate edges.
        graph = graph.copy()
        graph.sum_duplicates()
    return connected_components(graph, connection="strong")


def find_closed_components(graph: Sparse, exits: Bools) -> tuple[Ints, Bools]:
    """Return each node's strongly connected component, and whether that component is closed.

    A closed component has no outgoing edge and contains none of the `exits`.
    """
    component_count, labels = label_components(graph)
    tails = labels[expand_row_indices(graph.indptr)]
    is_open = np.zeros(component_count, dtype=bool)
    is_open[tails[tails != labels[graph.indices]]] = True
    is_open[labels[exits]] = True
    return labels, ~is_open[labels]


def iterate_stages(graph: Sparse) -> Iterator[tuple[Ints, bool]]:
    """Yield sets of nodes in reverse topological order, and whether each set has cycles.

    A set without cycles has no internal edge, so one backup computes its values.
    """
    component_count, labels = label_components(graph)
    tails, heads = labels[expand_row_indices(graph.indptr)], labels[graph.indices]
    is_crossing = tails != heads
    is_cyclic = np.zeros(component_count, dtype=bool)
    is_cyclic[tails[~is_crossing]] = True
    tails, heads = tails[is_crossing], heads[is_crossing]
    members, member_offsets = group_by_key(labels, component_count)
    incoming_edges, incoming_offsets = group_by_key(heads, component_count)
    out_degrees = np.bincount(tails, minlength=component_count)
    sinks = np.flatnonzero(out_degrees == 0)
    while sinks.size:
        for has_cycles in (False, True):
            if (stage := sinks[is_cyclic[sinks] == has_cycles]).size:
                yield np.sort(members[gather_row_entries(member_offsets, stage)[0]]), has_cycles
        predecessors = tails[incoming_edges[gather_row_entries(incoming_offsets, sinks)[0]]]
        np.subtract.at(out_degrees, predecessors, 1)
        sinks = np.unique(predecessors[out_degrees[predecessors] == 0])
