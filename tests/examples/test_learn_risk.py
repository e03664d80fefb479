from examples.learn_risk import main


def test_learning_for_the_objective_beats_the_other_policies(tmp_path):
    table = main(tmp_path / "risk.png", sweeps=1500, seeds=1)
    scores = table[table["sweeps"] == 1500].set_index("policy")["CVaR 25%"]
    assert scores.idxmax() == "learned for the objective"
    assert scores["learned for the mean, with a budget"] > scores["learned for the mean"]
    assert (tmp_path / "risk.png").read_bytes().startswith(b"\x89PNG")
