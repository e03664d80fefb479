import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from drl_agents import estimate_mdp, solve
from tests.drl_agents.logs.helpers import build_log, get_outcomes, summarise_fit

PLAIN_CSV = """\
episode,state,action,reward,next_state,terminated
1,mild,None,-1.5,sévère,false
1,sévère,01,-1250.25,mild,false
1,mild,1,2.75,NA,true
2,mild,None,-1.5,mild,false
2,mild,1,3,NA,true
"""
EXPECTED_SUMMARY = (
    {
        ("mild", "None"): {("sévère", -1.5): 0.5, ("mild", -1.5): 0.5},
        ("sévère", "01"): {("mild", -1250.25): 1},
        ("mild", "1"): {(None, 2.75): 0.5, (None, 3): 0.5},
    },
    {"mild": 1},
    5,
    2,
)
SEMICOLON_CSV = PLAIN_CSV.replace(",", ";").replace(".", ",")
CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "semicolons and decimal commas": SEMICOLON_CSV,
    "semicolons and decimal points": PLAIN_CSV.replace(",", ";"),
    "thousands points": SEMICOLON_CSV.replace("1250", "1.250"),
    "thousands spaces": SEMICOLON_CSV.replace("1250", "1\u202f250"),
    "thousands commas": PLAIN_CSV.replace("-1250.25", '"-1,250.25"'),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "tabs and decimal commas": SEMICOLON_CSV.replace(";", "\t"),
    "byte-order mark and CRLF": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "CR": PLAIN_CSV.replace("\n", "\r"),
    "blank rows": "\n,,,,,\n" + PLAIN_CSV.replace("\n2", "\n\n  \n,,,,,\n2") + "\n, ,,,,\n",
    "spaces": PLAIN_CSV.replace(",", " , ").replace("\n1", "\n 1", 1),
    "quotes after spaces": PLAIN_CSV.replace(",mild", ', "mild"'),
    "empty last column": PLAIN_CSV.replace("\n", ",\n"),
    "TRUE and no": PLAIN_CSV.replace("true", "TRUE").replace("false", "no"),
    "only true marked": PLAIN_CSV.replace("false", ""),
    "upper case": PLAIN_CSV.replace("state,action", "STATE,Action").replace(
        "next_state", "Next State"
    ),
    "column aliases": PLAIN_CSV.replace("state", "obs").replace("terminated", "done"),
    "quote in an unused column": PLAIN_CSV.replace("\n", ',"5"" wide,\nor so"\n').replace(
        '"5"" wide,\nor so"', "note", 1
    ),
    "title": "Ward 3, March\n\n" + SEMICOLON_CSV,
    "title padded with separators": "Ward 3,,,,,\n,,,,,\n" + PLAIN_CSV,
    "title with a line break": '"Ward 3\nMarch"\n' + PLAIN_CSV,
    "separator hint": "sep=,\n" + PLAIN_CSV,
    "comments": "# Exported 2024-03-13, by state, action\n# Version 2\n" + PLAIN_CSV,
    "short rows": PLAIN_CSV.replace(",false", ""),
    "accounting signs": PLAIN_CSV.replace("-1.5", "(1.5)").replace("-1250.25", "1250.25-"),
    "Unicode minus signs": PLAIN_CSV.replace("-", "\u2212"),
    "combining accent": PLAIN_CSV.replace("é", "e\u0301", 1),
}


@pytest.fixture
def fit_file(tmp_path):
    """Fit a file with this content."""

    def fit_file(text, name="log.csv", **options):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return estimate_mdp(path, **options)

    return fit_file


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_spreadsheet_csv_variants_give_the_same_model(fit_file, text):
    assert summarise_fit(fit_file(text)) == EXPECTED_SUMMARY


def test_skip_rows_encoding_and_decimal_options_are_applied(fit_file):
    assert summarise_fit(fit_file("Ward 3\n\n" + PLAIN_CSV, skip_rows=2)) == EXPECTED_SUMMARY
    assert (
        summarise_fit(fit_file(PLAIN_CSV.encode("cp1252"), encoding="cp1252")) == EXPECTED_SUMMARY
    )
    assert (
        summarise_fit(fit_file(PLAIN_CSV.encode("utf-16"), encoding="utf-16")) == EXPECTED_SUMMARY
    )
    for decimal, reward in ((",", 1234), (".", 1.234)):
        fit = fit_file(
            "episode;state;action;reward\n1;s;a;1.234\n", decimal=decimal, last_row="ending"
        )
        assert get_outcomes(fit, "s", "a") == {(None, reward): 1}


def test_parquet_and_compressed_files_are_read(fit_file, tmp_path):
    assert (
        summarise_fit(fit_file(gzip.compress(PLAIN_CSV.encode()), "log.csv.gz")) == EXPECTED_SUMMARY
    )
    (tmp_path / "log.csv").write_text(PLAIN_CSV, encoding="utf-8")
    frame = pd.read_csv(tmp_path / "log.csv", dtype={"action": str}, keep_default_na=False)
    assert summarise_fit(fit_file(frame.to_parquet(), "log.parquet")) == EXPECTED_SUMMARY


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ward 3\n\n" + PLAIN_CSV.replace("2.75", "x"), "row 6, column 'reward'"),
        (PLAIN_CSV.replace("2.75", ""), "row 4, column 'reward': the reward is missing"),
        (
            "\n" + PLAIN_CSV.replace("\n1,mild,1,2.75", "\n\n1,mild,1,n/a"),
            "row 6.*'n/a' is not a num",
        ),
        (PLAIN_CSV.replace("2.75", "inf"), "row 4.*inf"),
        (PLAIN_CSV.replace("2.75", "nan"), "row 4.*reward"),
        (PLAIN_CSV.replace("2.75", "1e200"), "row 4.*must be finite"),
        (PLAIN_CSV.replace("2.75", '"2,75"'), "row 4.*'2,75' is not a number"),
        (PLAIN_CSV.replace("2.75", "2,75"), "line 4.*longer than the header"),
        (PLAIN_CSV + "3,mild", "row 7.*reward is missing"),
        (PLAIN_CSV.replace("terminated", "terminated,note") + ",,,,,,lost?", "row 7.*is missing"),
        (PLAIN_CSV.replace("1,sévère", "1, "), "row 3, column 'state': the state is missing"),
        (PLAIN_CSV.replace("1,sévère", ",sévère"), "row 3, column 'episode'"),
        (PLAIN_CSV.replace("mild,false", ",false", 1), "row 3.*next state is missing"),
        (PLAIN_CSV.replace("true", "maybe"), "row 4.*'maybe' is not a boolean.*1 more"),
        (PLAIN_CSV.replace("true", "", 1), "row 4.*flag is missing"),
        (PLAIN_CSV.replace("reward", "profit"), "no reward column among .*'profit'"),
        (PLAIN_CSV.replace("episode", "Reward"), "reward is ambiguous.*column 1.*column 4"),
        ("state;action;reward\ns;a;1.234\ns;a;7\n", "row 2.*'1.234' is ambiguous.*decimal="),
        ("state\taction\treward\ns\ta\t7\ns\ta\t1,234\n", "row 3.*'1,234' is ambiguous"),
        ("state,action,reward\ns,a,true\n", "'true' is not a number"),
        (PLAIN_CSV.replace("NA", '"NA', 1), "cannot be read as CSV"),
        (PLAIN_CSV.replace("\n", ",x\n").replace("true,x", 'true,"x', 1), "cannot be read as CSV"),
        (PLAIN_CSV + ",,,nan,,\n", "row 7.*reward"),
        (PLAIN_CSV.encode("cp1252"), "encoding="),
        (PLAIN_CSV.encode("utf-16"), "utf-16"),
        (PLAIN_CSV.splitlines()[0], "no rows"),
        ("", "empty"),
    ],
)
def test_invalid_file_raises_with_the_cause_and_location(fit_file, text, message):
    with pytest.raises(ValueError, match=message):
        fit_file(text)


@pytest.mark.parametrize("name", ["log.parquet", "log.csv.gz", "log.zip", "log.xlsx"])
def test_content_that_mismatches_the_extension_raises(fit_file, name):
    with pytest.raises(ValueError, match=name):
        fit_file(PLAIN_CSV, name)


def test_missing_file_and_unsupported_type_raise(tmp_path):
    with pytest.raises(FileNotFoundError):
        estimate_mdp(tmp_path / "absent.csv")
    with pytest.raises(TypeError, match="DataFrame or the path"):
        estimate_mdp(np.zeros((3, 3)))


@pytest.mark.parametrize(
    ("label_texts", "labels"),
    [
        ("10 -1 2", [-1, 2, 10]),
        ("0.5 2.0", [0.5, 2.0]),
        ("01 1", ["01", "1"]),
        ("1 1.0", ["1", "1.0"]),
        ("1.1 1.10", ["1.1", "1.10"]),
        ("nan 1.0 inf", ["1.0", "inf", "nan"]),
        ("True true", ["True", "true"]),
        ("9007199254740993 9007199254740992", [2**53, 2**53 + 1]),
    ],
)
def test_labels_are_parsed_as_numbers_only_if_they_round_trip(fit_file, label_texts, labels):
    rows = "".join(f"{label},{label},a,0\n" for label in label_texts.split())
    fit = fit_file("episode,state,action,reward\n" + rows, last_row="ending")
    assert repr(fit.states) == repr(labels)
    assert fit.coverage.episodes == len(labels)


def test_state_and_next_state_share_one_encoding(fit_file):
    header = "state,action,reward,next_state,done\n"
    # pandas writes a column of integers with blanks as floats.
    fit = fit_file(header + "1,a,0,2.0,0\n2,a,5,,1\n")
    assert repr(fit.states) == "[1, 2]"
    assert get_outcomes(fit, 1, "a") == {(2, 0): 1}
    assert get_outcomes(fit_file(header + "1,a,0,2,0\n2,a,5,END,1\n"), "1", "a") == {("2", 0): 1}
    with pytest.raises(
        ValueError, match=r"row 0.*'2' differs from the state 2 only in type or format"
    ):
        estimate_mdp(build_log("s a r next_state", (1, 0, 0, "2"), (2, 0, 5, "END")))


def test_similar_labels_are_noted(fit_file):
    fit = fit_file(PLAIN_CSV.replace("2,mild,1", "2,Mild,1"))
    assert "'Mild' and 'mild' are similar" in str(fit.coverage)


LOG = build_log(
    "episode x y action reward next_x y_next terminated",
    (7, "a", 1, 0, 1, "a", 2, False),
    (7, "a", 2, 1, 2, "b", 1, False),
    (7, "b", 1, 0, 3, None, None, True),
)


@pytest.mark.parametrize(
    "convert",
    [
        lambda log: log,
        lambda log: log.convert_dtypes(),
        lambda log: log.convert_dtypes(dtype_backend="pyarrow"),
        lambda log: log.astype("category"),
        lambda log: log.astype(object),
        lambda log: log.assign(x=pd.Categorical(log.x, ["unused", "b", "a"])),
        lambda log: log.set_index("episode"),
        lambda log: log.set_axis([5, 5, 0]),
        lambda log: log.drop(columns=["next_x", "y_next"]),
    ],
)
def test_state_may_span_columns_of_any_dtype(convert):
    log = convert(LOG)
    original = log.copy()
    fit = estimate_mdp(log, state=["X", "y"])
    assert fit.states == [("a", 1), ("a", 2), ("b", 1)]
    assert get_outcomes(fit, ("a", 2), 1) == {(("b", 1), 2): 1}
    assert get_outcomes(fit, ("b", 1), 0) == {(None, 3): 1}
    assert fit.coverage.unused_columns == []
    pd.testing.assert_frame_equal(log, original)


def test_labels_may_have_mixed_and_nested_types():
    log = build_log("episode state action reward", (0, [1, 2], "x", 1), (0, np.array([1, 3]), 2, 1))
    fit = estimate_mdp(log, last_row="ending")
    assert (fit.states, fit.actions) == ([(1, 2), (1, 3)], [2, "x"])


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (LOG.drop(columns="y_next"), {"state": ["x", "y"]}, "a column for each of"),
        (LOG, {"state": "z"}, "state='z' is not among"),
        (LOG, {"state": "x", "reward": ["x", "y"]}, "reward must name one column"),
        (LOG, {"state": "next_x"}, "row 2.*state is missing.*keep_default_na"),
        (LOG, {"state": "x", "reward": "y_next"}, "row 2, column 'y_next'.*missing"),
        (LOG, {"state": "y", "reward": "x"}, "row 0.*'a' is not a number.*2 more"),
        (LOG.rename(columns={"x": "obs", "y": "s"}), {}, "state is ambiguous"),
        (LOG, {"state": "x", "last_row": "end"}, "last_row must be"),
        (LOG, {"state": "x", "gamma": 1.5}, "gamma must be"),
    ],
)
def test_invalid_frame_or_option_raises_with_the_cause(log, options, message):
    with pytest.raises(ValueError, match=message):
        estimate_mdp(log, **options)


inserted_bytes = st.binary(max_size=3) | st.sampled_from(
    [b",", b";", b'"', b"\n", b"\r", b"\t", b"\0", b"\x1f", b"-", b"e9", b".", b" ", b"step"]
)


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([PLAIN_CSV, SEMICOLON_CSV]),
    st.lists(
        st.tuples(st.integers(0, len(PLAIN_CSV)), st.integers(0, 8), inserted_bytes), max_size=3
    ),
)
def test_corrupted_file_gives_a_model_or_a_descriptive_error(fit_file, text, edits):
    data = text.encode()
    for offset, removed_count, inserted in edits:
        data = data[:offset] + inserted + data[offset + removed_count :]
    try:
        fit = fit_file(data)
    except ValueError as error:
        prefixes = ("row ", "log.csv ", "found no ", "the log ", "the rows ", "no column ")
        if not (str(error).startswith(prefixes) or " is ambiguous between " in str(error)):
            raise
    else:
        assert fit.coverage.visits.sum() == pytest.approx(fit.coverage.rows)
        assert np.isfinite(solve(fit.mdp).value)


def test_column_may_be_both_the_step_and_a_state_component(fit_file):
    text = "episode,day,stock,action,reward\n1,10,3,b,5\n1,9,2,a,0\n"
    fit = fit_file(text, state=["day", "stock"], step="day", last_row="ending")
    assert get_outcomes(fit, (9, 2), "a") == {((10, 3), 0): 1}
    dated = text.replace(",10,", ",2024-01-10,").replace(",9,", ", 2024-01-09,")
    assert get_outcomes(fit_file(dated, state="stock", step="day", last_row="ending"), 2, "a") == {
        (3, 0): 1
    }


def test_json_lines_are_read(fit_file):
    frame = pd.read_csv(io.StringIO(PLAIN_CSV), dtype={"action": str}, keep_default_na=False)
    text = frame.to_json(orient="records", lines=True)
    assert summarise_fit(fit_file(text, "log.jsonl")) == EXPECTED_SUMMARY
    with pytest.raises(ValueError, match="row 3, column 'reward'"):
        fit_file(text.replace("2.75", "null"), "log.jsonl")


def build_workbook(**sheets):
    """Return a minimal xlsx file. Floats are stored as numbers, and all else as text."""
    main = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    relations = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"

    def format_relations(kind, *targets):
        items = (
            f'<Relationship Id="{each}" Type="{relations}/{kind}" Target="{each}.xml"/>'
            for each in targets
        )
        return f"<Relationships>{''.join(items)}</Relationships>"

    def format_cell(cell):
        return (
            f"<c><v>{cell}</v></c>"
            if isinstance(cell, float)
            else f'<c t="inlineStr"><is><t>{cell}</t></is></c>'
        )

    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        items = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
        archive.writestr("_rels/.rels", format_relations("officeDocument", "xl/workbook"))
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook {main} xmlns:r="{relations}"><sheets>{items}</sheets></workbook>',
        )
        archive.writestr(
            "xl/_rels/workbook.xml.rels",
            format_relations("worksheet", *sheets).replace('Target="', 'Target="worksheets/'),
        )
        for name, rows in sheets.items():
            cells = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            archive.writestr(
                f"xl/worksheets/{name}.xml",
                f"<worksheet {main}><sheetData>{cells}</sheetData></worksheet>",
            )
    return buffer.getvalue()


def test_workbook_is_read_from_the_sheet_that_has_the_columns(fit_file):
    header, *rows = (line.split(",") for line in PLAIN_CSV.splitlines())
    rows = [["Ward 3"], header, *([*row[:3], float(row[3]), *row[4:]] for row in rows)]
    fit = fit_file(build_workbook(notes=[["Exported"]], log=rows), "log.xlsx")
    assert summarise_fit(fit) == EXPECTED_SUMMARY
    with pytest.raises(ValueError, match="sheets 'march' and 'april' both"):
        fit_file(build_workbook(march=rows, april=rows), "log.xlsx")


def test_parquet_parts_are_read_in_numeric_order(tmp_path):
    steps = np.tile(range(10), 13)
    log = pd.DataFrame({"s": steps, "a": 0, "r": np.arange(130), "terminated": steps == 9})
    for part, start in enumerate(range(0, 130, 7)):
        log[start : start + 7].to_parquet(tmp_path / f"part.{part}.parquet", index=False)
    (tmp_path / "_SUCCESS").touch()
    assert summarise_fit(estimate_mdp(tmp_path)) == summarise_fit(estimate_mdp(log))


LACTATES = np.random.default_rng(0).lognormal(size=400)
CONTINUOUS_LOG = pd.DataFrame(
    {"episode": np.arange(400) // 2, "ward": "A", "lactate": LACTATES, "action": 0, "reward": 1.0}
).assign(next_lactate=np.roll(LACTATES, -1), next_ward="A", terminated=np.arange(400) % 2 == 1)


@pytest.mark.parametrize(
    ("bins", "edges"),
    [
        ({"Lactate": 4}, np.quantile(LACTATES, [0.25, 0.5, 0.75])),
        (2, [np.median(LACTATES)]),
        ({"lactate": [1, 2]}, [1, 2]),
        ({"lactate": [0, 1, 2, np.inf]}, [1, 2]),
    ],
)
def test_bins_cut_the_state_and_the_next_state(fit_file, bins, edges):
    text = CONTINUOUS_LOG.to_csv(sep=";", decimal=",", index=False)
    fit = fit_file(text, state=["ward", "lactate"], bins=bins)
    assert fit.coverage.visits[:, 0].tolist() == np.bincount(np.digitize(LACTATES, edges)).tolist()
    assert fit.coverage.episodes == 200
    assert fit.state_index(("A", 1e9)) == len(edges)


@pytest.mark.parametrize(
    ("bins", "message"),
    [
        (None, "column 'lactate' is continuous.*bins="),
        ({"reward": 2}, "'reward', which is not a state"),
        ({"lactate": [2, 1]}, "increasing edges"),
        ({"lactate": 0}, "lactate"),
    ],
)
def test_continuous_state_requires_valid_bins(bins, message):
    with pytest.raises(ValueError, match=message):
        estimate_mdp(CONTINUOUS_LOG, state="lactate", bins=bins)
