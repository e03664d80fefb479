import subprocess
import sys
from pathlib import Path

import pytest


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "drl_agents.cli", "compare", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "--seeds" in result.stdout
    assert "argparse" in imported
    assert not imported & {"numpy", "gymnasium", "pandas", "matplotlib", "torch"}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "COMMAND"),
        ("train", "invalid choice"),
        ("compare Nowhere-v0", "Nowhere"),
        ("compare no_module:Env-v0", "no_module"),
        ("compare FrozenLake-v0", "FrozenLake-v1"),
        ("compare FrozenLake-v1 --agents sarsa", "no agent named 'sarsa'"),
        ("compare FrozenLake-v1 --agents q-learning:speed=2", "no keyword 'speed'"),
        ("compare FrozenLake-v1 --env-args size=3", "size"),
        ("compare FrozenLake-v1 --env-args map_name=9x9", "9x9"),
        ("compare FrozenLake-v1 --env-args slippery", "name=value"),
        ("compare FrozenLake-v1 --seeds 0", "--seeds"),
        ("compare FrozenLake-v1 --timesteps many", "--timesteps"),
        ("compare FrozenLake-v1 --gamma nan", "--gamma"),
        ("compare FrozenLake-v1 -j 0", "n_jobs"),
        ("compare FrozenLake-v1 -o log.csv/below", "Not a directory"),
        ("compare CartPole-v1", "finite observation space"),
        ("compare Blackjack-v1 --agents scpe", "requires the env's model"),
        ("compare NoisyGrid-v0 --env-args size=1000000", "limit"),
        ("risk Nowhere-v0", "Nowhere"),
        ("risk CartPole-v1", "no transition table"),
        ("risk FrozenLake-v1 --alpha 2", "--alpha"),
        ("risk FrozenLake-v1 --objective cvar", "cvar:0.25"),
        ("risk FrozenLake-v1 --objective cvar:2", "alpha"),
        ("risk FrozenLake-v1 --policy missing.zip", "no file 'missing.zip'"),
        ("risk FrozenLake-v1 --policy log.csv", "no action for state 1"),
        ("risk FrozenLake-v1 --plot plot.xyz", "--plot"),
        ("risk FrozenLake-v1 --policy-out policy.csv", "--policy-out is for a log"),
        ("risk missing.csv", "missing.csv"),
        ("risk log.csv", "--log-args"),
        ("risk log.csv --horizon 3", "--horizon is for an env"),
        ("risk log.csv --log-args colour=red", "no 'colour'"),
        ("risk log.csv --policy-out log.csv", "overwritten"),
    ],
)
def test_invalid_argument_prints_one_line_and_writes_no_file(run_cli, command, cause):
    Path("log.csv").write_text("state,action,profit\n0,0,1\n")
    status, stdout, stderr = run_cli(command)
    assert (status != 0, stdout) == (True, "")
    (message,) = stderr.splitlines()
    assert message.startswith("drl-agents: error: ")
    assert cause in message
    assert list(Path().iterdir()) == [Path("log.csv")]


def test_traceback_flag_propagates_the_exception(run_cli):
    with pytest.raises(ValueError, match="Nowhere"):
        run_cli("risk Nowhere-v0 --traceback")
