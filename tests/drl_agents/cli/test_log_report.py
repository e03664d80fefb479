from pathlib import Path

import numpy as np
import pandas as pd
import pytest

LOG = pd.DataFrame({"state": "a", "action": ["cheap", "dear"] * 100, "terminated": True}).assign(
    reward=np.tile([3, 0, 5, 2], 50)
)


def test_policy_file_is_evaluated_and_the_page_is_saved(run_cli):
    Path("parts").mkdir()
    LOG.to_parquet("parts/0.parquet")
    Path("mine.csv").write_text("State;Action\na;dear\n")
    status, stdout, stderr = run_cli("risk parts --policy mine.csv --html out/report.html")
    assert (status, stderr) == (0, "")
    assert stdout.split("candidate gain")[1].split()[:2] == ["mean", "1"]
    assert "mean is lower" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--policy optimal", "--policy must be the path"),
        ("--policy mine.csv --policy-out mine.csv", "would be overwritten"),
        ("--html log.csv", "would be overwritten"),
        ("--log-args terminated=False", "last_row="),
    ],
)
def test_invalid_arguments_fail_with_the_cause(run_cli, arguments, message):
    LOG.assign(episode=LOG.index).to_csv("log.csv", index=False)
    Path("mine.csv").write_text("state,action\na,dear\n")
    status, _, stderr = run_cli(f"risk log.csv {arguments}")
    assert status != 0
    assert message in stderr
