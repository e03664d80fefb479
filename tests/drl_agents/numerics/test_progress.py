import pytest

from drl_agents import evaluate, monte_carlo
from drl_agents.numerics import progress
from tests.models import build_random_mdp


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_appears_only_on_a_terminal(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    assert evaluate(build_random_mdp(0), [0] * 4, horizon=3).start.error == 0
    monte_carlo(build_random_mdp(0), [0] * 4, 5)
    stderr = capsys.readouterr().err
    assert [name in stderr for name in ("moments", "evaluate", "monte_carlo")] == [is_terminal] * 3
