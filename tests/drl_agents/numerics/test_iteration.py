import operator

import pytest

from drl_agents.numerics.iteration import iterate_until_converged


@pytest.mark.parametrize(
    ("max_iterations", "expected"),
    [(0, (4, 4, False)), (2, (1, 2, False)), (3, (0, 1, False)), (4, (0, 0, True))],
)
def test_result_has_last_two_iterates_and_convergence_flag(max_iterations, expected):
    result = iterate_until_converged(lambda x: x // 2, 4, max_iterations, operator.eq)
    assert (result.value, result.previous, result.converged) == expected


def test_iteration_stops_at_first_passed_convergence_test():
    result = iterate_until_converged(lambda x: x * 2, 1, 100, lambda old, new: new - old >= 4)
    assert result == (8, 4, True)
