"""`read_mdp`, and the labels and costs that logs share with models."""

import numpy as np
import pandas as pd
import pytest

from drl_agents import estimate_mdp, evaluate, load_policy, read_mdp, simulate_log, solve
from drl_envs import FiniteMDP
from tests.labelled_models import MACHINE_CSV, build_labelled_machine, list_outcomes

TEXT = MACHINE_CSV.read_text()
TABLE = pd.read_csv(MACHINE_CSV)


def read_text(text, tmp_path, **keywords):
    (path := tmp_path / "model.csv").write_text(text, encoding="utf-8")
    return read_mdp(path, **keywords)


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "Machine 7\n\n" + TABLE.to_csv(sep=";", decimal=",", index=False),
        TEXT.replace("state,action,next_state,probability", "From,Action,To,Prob"),
        TEXT.replace(",0.8,", ",80%,"),
        TABLE.assign(cost=TABLE["cost"].map("${:,.2f}".format)).to_csv(index=False),
        TABLE.sample(frac=1, random_state=0).to_csv(),
    ],
    ids=["plain", "semicolons", "aliases", "percentages", "currency", "shuffled"],
)
def test_file_is_the_labelled_model(text, tmp_path):
    mdp = read_text(text, tmp_path, initial_state="good", gamma=0.9)
    assert list_outcomes(mdp) == list_outcomes(build_labelled_machine())
    assert (mdp.has_costs, mdp.gamma) == (True, 0.9)
    assert mdp.initial_distribution[mdp.state_labels.index("good")] == 1


def test_machine_has_its_known_cost_from_the_first_row():
    assert solve(read_mdp(TABLE), horizon=24).value == pytest.approx(-1908.59, abs=0.005)


def test_states_numbered_from_one_keep_their_numbers(tmp_path):
    """State 1 solves v = 1 + (v + 6)/4, and state 2 has only action 1."""
    rows = "2,1,2,1.0,3.0", "1,2,1,0.5,1.0", "1,2,2,5e-1,1.0", "1,1,1,1.0,0.0"
    text = "\n".join(["idstatefrom,idaction,idstateto,probability,reward", *rows])
    mdp = read_text(text, tmp_path, initial_state=1, gamma=0.5)
    assert (mdp.state_labels, mdp.action_mask.tolist()) == ([1, 2], [[1, 1], [1, 0]])
    assert (solve(mdp).get_action(1), solve(mdp).value) == (2, pytest.approx(10 / 3))


def test_long_sorted_file_equals_its_dataframe(tmp_path):
    states, actions, _ = np.indices((150, 2, 4)).reshape(3, -1)
    next_states = np.random.default_rng(0).integers(150, size=states.size)
    frame = pd.DataFrame({"s": states, "a": actions, "sp": next_states, "p": 0.25, "r": states})
    mdp = read_text(frame.to_csv(index=False), tmp_path)
    assert (mdp.next_states.tolist(), mdp.rewards.tolist()) == (frame.sp.tolist(), frame.r.tolist())


def test_flags_and_terminal_states_end_episodes():
    frame = pd.DataFrame({"s": 0.5, "a": 0, "sp": [0.5, 9], "p": 0.5, "r": 1})
    for mdp in (
        read_mdp(frame, terminal_states=[9]),
        read_mdp(frame.assign(terminated=["no", "yes"])),
        read_mdp(frame.assign(sp=[0.5, None], done=[0, 1])),
    ):
        assert solve(mdp, gamma=1).value == pytest.approx(2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "good,0.8,250",
            "good,0.7,250",
            "rows 17, 18: .* state 'worn', action 'repair' sum to 0.9",
        ),
        ("good,0.8,250", "good,80,250", "row 17.* from 0 to 1, in state 'worn', action 'repair'"),
        ("good,0.8,250", "good,0.8,", "row 17.*cost is missing, in state 'worn', action 'repair'"),
        ("good,0.8,250", "god,0.8,250", "row 17.*'god' has no rows.*terminal_states=.*'worn'"),
        ("good,0.8,250", ",0.8,250", "row 17.*next state is missing.*'worn', action 'repair'"),
        ("probability", "weight", "no probability column .* estimate_mdp"),
        ("cost", "cost,reward", "reward= or cost="),
    ],
)
def test_error_names_the_row_and_its_labels(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_text(TEXT.replace(old, new), tmp_path)


def test_probability_column_is_not_dropped_from_a_log():
    log = pd.DataFrame({"s": 0, "a": [0, 1] * 10, "r": 1, "done": True, "Probability": 0.5})
    with pytest.raises(ValueError, match=r"'Probability' .* read_mdp.*probability=False"):
        estimate_mdp(log)
    assert estimate_mdp(log, probability=False).coverage.unused_columns == ["Probability"]


def test_estimated_model_has_the_logs_labels(tmp_path):
    doses = np.tile([0.5, 1.5, 2.5, 3.5], 10)
    log = pd.DataFrame({"ward": "a", "dose": doses, "action": "wait", "reward": doses, "done": 1})
    fit = estimate_mdp(log, state=["ward", "dose"], bins={"dose": [2]})
    fit.mdp.save(tmp_path / "model.npz")
    solve(fit.mdp).save(tmp_path / "policy.npz")
    evaluation = evaluate(FiniteMDP.load(tmp_path / "model.npz"), fit.policy_frame())
    assert evaluation.distribution(("a", 2.2), "wait").mean() == pytest.approx(3)
    assert load_policy(tmp_path / "policy.npz").get_action(fit.states[0]) == "wait"


def test_state_index_is_not_taken_for_a_numeric_label():
    fit = estimate_mdp(pd.DataFrame({"s": [1, 2], "a": 0, "r": [10, 20], "done": True}))
    evaluation = evaluate(fit.mdp, fit.logged_policy)
    assert [evaluation.distribution(each).mean() for each in (1, fit.state_index(2))] == [10, 20]


def test_report_of_costs_mirrors_that_of_rewards():
    table = {"open": {"cheap": [(0.5, "shut", c, True) for c in (1, 3)], "dear": [(1, 0, 9, True)]}}
    mdp = FiniteMDP.from_outcomes(table, costs=True)
    log = simulate_log(mdp, {"open": {"cheap": 0.5, "dear": 0.5}}, 200, seed=0)
    costs, returns = (
        estimate_mdp(each).report(0.25, replicates=39)
        for each in (log, log.assign(reward=-log["cost"]))
    )
    assert costs.table["estimate"]["logged"].tolist() == pytest.approx([log["cost"].mean(), 9, 9])
    np.testing.assert_allclose(
        costs.table.loc["improved", ["estimate", "high", "low"]],
        -returns.table.loc["improved", ["estimate", "low", "high"]],
    )
    pd.testing.assert_frame_equal(costs.table.loc["gain"], returns.table.loc["gain"])
    assert costs.distributions["logged"].atoms.tolist() == [1, 3, 9]
    for text in "Cost from", "saving", "worst 25%, the highest costs", "its mean cost is lower":
        assert text in str(costs)
