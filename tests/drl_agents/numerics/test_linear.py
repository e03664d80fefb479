import numpy as np
import pytest
from scipy.sparse import coo_array

from drl_agents.numerics.graphs import iterate_stages
from drl_agents.numerics.linear import LinearSystem, build_sparse_solver

SUCCESSOR_GENERATORS = {
    "one successor": lambda rng, n: rng.integers(n, size=(n, 1)),
    "random": lambda rng, n: rng.integers(n, size=(n, 3)),
    "dense": lambda rng, n: rng.integers(n, size=(n, n // 2)),
    "acyclic": lambda rng, n: rng.integers(np.arange(n)[:, None], n, size=(n, 3)),
    "ring": lambda rng, n: (np.arange(n)[:, None] + [-1, 1]) % n,
    "resets": lambda rng, n: (np.arange(n)[:, None] + [1, 1]) % n * [1, 0],
}


def build_permuted_matrix(structure, n, rng):
    successors, permutation = SUCCESSOR_GENERATORS[structure](rng, n), rng.permutation(n)
    weights = rng.dirichlet(np.ones(successors.shape[1]), n)
    coordinates = permutation.repeat(successors.shape[1]), permutation[successors.ravel()]
    return coo_array((weights.ravel(), coordinates), shape=(n, n)).tocsr()


@pytest.mark.parametrize("structure", SUCCESSOR_GENERATORS)
@pytest.mark.parametrize("n", [20, 900])
def test_solution_matches_dense_solver(structure, n):
    rng = np.random.default_rng(0)
    matrix, b = 0.999 * build_permuted_matrix(structure, n, rng), rng.normal(size=n)
    expected = np.linalg.solve(np.eye(n) - matrix.toarray(), b)
    assert LinearSystem(matrix).solve(b) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("structure", ["one successor", "random", "acyclic", "ring", "resets"])
def test_direct_solver_is_used_unless_fill_in_is_large(structure):
    matrix = 0.9 * build_permuted_matrix(structure, 5000, np.random.default_rng(0))
    assert (build_sparse_solver(matrix) is None) == (structure == "random")


@pytest.mark.parametrize("structure", SUCCESSOR_GENERATORS)
def test_stages_are_in_reverse_topological_order(structure):
    graph = build_permuted_matrix(structure, 60, np.random.default_rng(1))
    edges, visited = graph.toarray() > 0, np.zeros(60, dtype=bool)
    for nodes, has_cycles in iterate_stages(graph):
        assert not visited[nodes].any()
        assert edges[np.ix_(nodes, nodes)].any() == has_cycles
        visited[nodes] = True
        assert not edges[np.ix_(nodes, ~visited)].any()
    assert visited.all()
