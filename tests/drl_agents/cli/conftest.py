import shlex

import pytest

from drl_agents.cli import main


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Run the CLI in an empty directory; return its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        try:
            status = main(shlex.split(command))
        except SystemExit as exit_request:
            status = exit_request.code
        return status, *capsys.readouterr()

    return run_command
