import pytest

from examples.inventory_risk import main


def test_frontier_runs_from_the_best_mean_to_the_best_cvar(tmp_path):
    frontier = main(tmp_path / "tradeoff.png")
    assert frontier["mean"].iloc[0] == pytest.approx(22.416667)
    assert frontier["risk"].iloc[-1] == pytest.approx(11.509650)
    assert frontier["mean"].is_monotonic_decreasing
    assert (tmp_path / "tradeoff.png").read_bytes().startswith(b"\x89PNG")
