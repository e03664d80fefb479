import csv

import pandas as pd

from drl_agents.spreadsheets import write_csv


def test_formulas_are_escaped_and_other_cells_are_unchanged(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1"]
    non_formulas = ["-3", "-1.5e-3", "a=b", "a\r=1", "ω", "01"]
    write_csv(pd.DataFrame({"=name": formulas + non_formulas, "x": -1.5}), tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "x"]
    assert rows == [[cell, "-1.5"] for cell in [f"'{each}" for each in formulas] + non_formulas]
