"""The commands, against statsmodels and published tables."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from reference import shared_file

import streamols
from streamols.io.files import streams

SALES = Path(__file__).parents[2] / "examples" / "sales.csv"
DEFAULT = "revenue ~ price + ads + temperature"


@pytest.fixture(scope="module")
def sales():
    return pd.read_csv(SALES, parse_dates=["date"])


@pytest.fixture
def as_json(run):
    return lambda *arguments: json.loads(run(*arguments, "--json").out, parse_constant=pytest.fail)


def assert_agrees(printed, reference):
    assert printed["nobs"] == reference.nobs
    for name in ("params", "bse"):
        assert printed[name] == pytest.approx(getattr(reference, name).to_dict(), rel=1e-9)


def test_the_default_fit_says_what_it_left_out(run, as_json, sales):
    output = run("fit", SALES, "--target", "revenue")
    assert "left out of the fit: 'date' (dates or times); 'store' (text)" in output.err
    assert "missing values: 3 (temperature: 3)" in output.out
    printed = as_json("fit", SALES, "--target", "revenue")
    assert_agrees(printed, smf.ols(DEFAULT, sales).fit())
    assert printed == streamols.fit(SALES, "revenue", missing="drop").result().to_dict()


@pytest.mark.parametrize(
    ("file", "options", "term", "estimate", "error", "sigma", "df"),
    [
        ("Advertising.csv", "--target Sales", "TV", "0.045765", "0.001395", 1.686, 196),
        ("Auto.csv", "--target mpg --features horsepower", "horsepower", "-0.157845", "0.006446", 4.906, 390),
        ("winequality-red.csv", "--target quality", "alcohol", "0.2762", "0.02648", 0.648, 1587),
    ],
)
def test_published_tables(as_json, file, options, term, estimate, error, sigma, df):
    printed = as_json("fit", shared_file("files", file), *options.split())
    for figure, published in ((printed["params"][term], estimate), (printed["bse"][term], error)):
        assert round(figure, len(published.partition(".")[2])) == float(published)
    assert (round(printed["sigma2"] ** 0.5, 3), printed["df_resid"]) == (sigma, df)


def test_weights_and_no_intercept(as_json, sales):
    options = "--target revenue --features price --weights ads --no-intercept"
    assert_agrees(
        as_json("fit", SALES, *options.split()),
        smf.wls("revenue ~ price - 1", sales, weights=sales.ads).fit(),
    )
    repeated = sales.loc[sales.index.repeat(sales.ads)]
    printed = as_json("fit", SALES, *options.split(), "--weighting", "frequency")
    assert_agrees(printed, smf.ols("revenue ~ price - 1", repeated).fit())


def test_undefined_figures_are_null(as_json):
    Path("one.csv").write_text("x,y\n1,2\n")
    printed = as_json("fit", "one.csv", "--target", "y")
    assert (printed["params"], printed["sigma2"]) == ({"Intercept": 2, "x": None}, None)


def test_daily_states_merge_show_and_predict(run, as_json, sales):
    sales[:100].to_csv("day1.csv")
    sales[100:][sales.columns[::-1]].to_parquet("day2.parquet")
    run("fit", "day1.csv", "--target", "revenue", "--save", "day1.ols")
    run("fit", "day2.parquet", "--target", "revenue", "--save", "day2.ols")
    reference = smf.ols(DEFAULT, sales).fit()
    assert_agrees(as_json("merge", "day*.ols", "--save", "total.ols"), reference)
    assert_agrees(as_json("show", "total.ols"), reference)

    new = sales[15:20].drop(columns="revenue").assign(store=["=1+1", "a", "b", "c", "d"])
    new.to_csv("new.csv", index=False)
    table = pd.read_csv(
        io.StringIO(run("predict", "total.ols", "new.csv", "--alpha", 0.1, "--keep", "store").out)
    )
    expected = reference.get_prediction(new.fillna(0)).summary_frame(alpha=0.1)
    expected.iloc[2] = np.nan  # its temperature is missing
    np.testing.assert_allclose(table[expected.columns], expected, rtol=1e-9)
    assert list(table.store) == ["'=1+1", "a", "b", "c", "d"]
    lines = run("predict", "total.ols", "new.csv", "--json").out.splitlines()
    assert [json.loads(line)["mean"] for line in lines][1:3] == [pytest.approx(table["mean"][1]), None]


@pytest.mark.parametrize(
    "model", [streamols.OLS(), streamols.Grouped(streamols.OLS(), by="g")], ids=["OLS", "Grouped"]
)
def test_a_state_saved_from_python_leaves_a_row_with_a_missing_cell_empty(run, model):
    streamols.fit({"g": ["a"] * 3, "x": [0, 1, 2], "y": [1, 3, 5]}, "y", model=model).save("a.ols")
    Path("new.csv").write_text("g,x\na,NA\na,3\n")
    output = run("predict", "a.ols", "new.csv", "--json")
    assert [json.loads(line)["mean"] for line in output.out.splitlines()] == [None, 7]
    assert "rows left empty" in output.err


@pytest.mark.parametrize("options", [[], ["--by", "g"], ["--by", "g", "--cov", "HC1"]], ids=str)
def test_a_model_that_skips_invalid_rows_leaves_their_predictions_empty(run, options):
    Path("a.csv").write_text("g,x,y\na,0,1\na,1,3\na,2,5\n")
    run("fit", "a.csv", "--formula", "y ~ log(x + 1) + x", "--invalid", "drop", "--save", "a.ols", *options)
    Path("new.csv").write_text("g,x\na,inf\nb,3\na,-5\na,-6\na,4\n")
    output = run("predict", "a.ols", "new.csv", "--json")
    means = [json.loads(line)["mean"] for line in output.out.splitlines()]
    assert means == [None, pytest.approx(7), None, None, pytest.approx(9)]
    assert bool(re.search(r"not seen, predicted .*: 1\n", output.err)) == bool(options)


@pytest.mark.parametrize("options", [[], ["--cov", "HC1"], ["--window", 50], ["--half-life", 50]], ids=str)
def test_an_unseen_key_gets_the_pooled_fit_as_in_python(run, sales, options):
    hollow = sales[:1].assign(store="hollow", revenue=np.nan)  # a key whose only row is dropped
    pd.concat([sales, hollow]).to_csv("a.csv", index=False)
    run("fit", "a.csv", "--target", "revenue", "--by", "store", "--save", "a.ols", *options)
    new = sales[:4].assign(store=[sales.store[0], "new", "hollow", None])
    new.to_csv("new.csv", index=False)
    is_robust = "--cov" in options
    output = run("predict", "a.ols", "new.csv", *options * is_robust)
    table = pd.read_csv(io.StringIO(output.out))
    expected = streamols.load("a.ols").predict_many(new)
    assert table["mean"][0] == pytest.approx(expected[0], rel=1e-12)
    np.testing.assert_allclose(table["mean"], expected, rtol=1e-12)
    assert table["mean"].isna().tolist() == [False, False, False, True]
    assert re.search(r"a key that the model has not seen, predicted .*: 2\n", output.err)
    assert re.search(r"rows left empty.*: 1\n", output.err)
    if is_robust or not options:
        pooled = smf.ols(DEFAULT, sales).fit(cov_type="HC1" if is_robust else "nonrobust")
        np.testing.assert_allclose(table.mean_se[1:3], pooled.get_prediction(new[1:3]).se_mean, rtol=1e-9)


def test_plain_groups_are_predicted_with_no_fit_for_each_key(run, monkeypatch):
    run("fit", SALES, "--target", "revenue", "--by", "store", "--save", "a.ols")
    monkeypatch.setattr("streamols.fitting.readout.Readout.fits_of", pytest.fail)
    table = pd.read_csv(io.StringIO(run("predict", "a.ols", SALES).out))
    assert len(table.dropna()) == len(pd.read_csv(SALES).dropna())


def test_a_formula_with_robust_errors(run, as_json, sales):
    formula = "log(revenue) ~ price + C(store)"
    reference = smf.ols("np." + formula, sales).fit(cov_type="HC1")
    assert_agrees(as_json("fit", SALES, "--formula", formula, "--cov", "HC1", "--save", "a.ols"), reference)
    assert_agrees(as_json("show", "a.ols", "--cov", "HC1"), reference)
    table = pd.read_csv(io.StringIO(run("show", "a.ols", "--cov", "HC1", "--csv").out), index_col=0)
    assert table.bse.to_dict() == pytest.approx(reference.bse.to_dict(), rel=1e-9)


def test_alpha_on_every_report(run, as_json, sales):
    bounds = smf.ols(DEFAULT, sales).fit().conf_int(0.2).loc["price"].tolist()
    fitting = "fit", SALES, "--target", "revenue"
    for command in (*fitting, "--save", "a.ols"), ("show", "a.ols"), ("merge", "a.ols"):
        assert as_json(*command, "--alpha", 0.2)["conf_int"]["price"] == pytest.approx(bounds)
        table = pd.read_csv(io.StringIO(run(*command, "--alpha", 0.2, "--csv").out), index_col=0)
        assert table.loc["price", ["ci_lower", "ci_upper"]].tolist() == pytest.approx(bounds)
        assert f"{bounds[0]:.6g}" in run(*command, "--alpha", 0.2, "--plot", "a.svg").out
        assert "80%" in Path("a.svg").read_text()
    east = smf.ols(DEFAULT, sales[sales.store == "east"]).fit().conf_int(0.2).loc["price", 0]
    assert f"{east:.6g}" in run(*fitting, "--by", "store", "--alpha", 0.2).out


def test_where_chooses_the_rows_of_a_fit_and_of_predictions(run, as_json, sales):
    where = "--where", "store <> 'east' and price > 5"
    chosen = sales[(sales.store != "east") & (sales.price > 5)]
    printed = as_json("fit", SALES, "--target", "revenue", *where, "--checkpoint", "a.ols")
    assert_agrees(printed, smf.ols(DEFAULT, chosen).fit())
    assert len(run("predict", "a.ols", SALES, *where, "--json").out.splitlines()) == len(chosen) < len(sales)
    assert (
        "made with --where" in run("fit", SALES, "--target", "revenue", "--checkpoint", "a.ols", status=1).err
    )


def test_assumptions(run, as_json):
    expected = streamols.fit(SALES, "revenue", model=streamols.OLS(missing="drop", fourth_moments=True))
    report = expected.result().assumptions()
    assert str(report) in run("fit", SALES, "--target", "revenue", "--assumptions").out
    assert as_json("fit", SALES, "--target", "revenue", "--assumptions")["assumptions"] == report.to_dict()


def test_windows_and_decay(as_json, sales):
    def fitted(*options):
        return as_json("fit", SALES, "--target", "revenue", "--features", "price", *options)

    assert_agrees(fitted("--window", 50), smf.ols("revenue ~ price", sales[-50:]).fit())
    assert_agrees(fitted("--window", "1w", "--time", "date"), smf.ols("revenue ~ price", sales[-28:]).fit())
    for options, ages in [
        (["--half-life", 30], sales.index[::-1] / 30),
        (["--half-life", "10d", "--time", "date"], (sales.date.max() - sales.date).dt.days / 10),
    ]:
        reference = smf.wls("revenue ~ price", sales, weights=0.5 ** np.asarray(ages)).fit()
        assert fitted(*options)["params"] == pytest.approx(reference.params.to_dict(), rel=1e-9)


def test_one_regression_for_each_key(run, as_json, sales):
    command = "fit", SALES, "--target", "revenue", "--by", "store"
    printed = as_json(*command, "--save", "stores.ols")
    table = pd.read_csv(io.StringIO(run(*command, "--csv").out), index_col="store")
    references = {store: smf.ols(DEFAULT, rows).fit() for store, rows in sales.groupby("store")}
    assert [group["key"]["store"] for group in printed["groups"]] == list(references)
    assert printed["dropped"] == {"temperature": 3}
    text = run(*command).out
    for group, (store, reference) in zip(printed["groups"], references.items(), strict=True):
        assert_agrees(group, reference)
        assert table.loc[store, "bse.price"] == pytest.approx(reference.bse["price"], rel=1e-9)
        assert f"{reference.params['price']:.6g}" in text
    robust = smf.ols(DEFAULT, sales[sales.store == "east"]).fit(cov_type="HC1")
    assert_agrees(as_json(*command, "--cov", "HC1")["groups"][0], robust)
    assert "store = west\nLeast squares" in run(*command, "--cov", "HC1").out

    new = sales[:4].assign(store=["west", "moon", "east", "west"])
    new.to_csv("new.csv")
    output = run("predict", "stores.ols", "new.csv")
    expected = references["west"].get_prediction(new).summary_frame()
    predicted = pd.read_csv(io.StringIO(output.out))[expected.columns]
    np.testing.assert_allclose(predicted.iloc[[0, 3]], expected.iloc[[0, 3]], rtol=1e-9)
    pooled = smf.ols(DEFAULT, sales).fit().get_prediction(new).summary_frame()
    np.testing.assert_allclose(predicted.iloc[1], pooled.iloc[1], rtol=1e-9)
    assert "has not seen, predicted from the pooled fit: 1" in output.err


def test_clusters_and_fixed_effects(as_json, sales):
    whole = sales.dropna()
    command = "fit", SALES, "--target", "revenue"
    clustered = smf.ols(DEFAULT, whole).fit(
        cov_type="cluster", cov_kwds={"groups": whole.date.dt.day_of_year}
    )
    assert_agrees(as_json(*command, "--cluster", "date"), clustered)
    as_json(*command, "--by", "store,date", "--pooled", "--save", "panel.ols")
    assert_agrees(as_json("show", "panel.ols", "--cluster", "date"), clustered)
    assert_agrees(as_json("show", "panel.ols", "--pooled"), smf.ols(DEFAULT, whole).fit())
    dummies = smf.ols(DEFAULT + " + C(store)", whole).fit()
    for printed in (
        as_json(*command, "--fixed-effects", "store"),
        as_json("show", "panel.ols", "--fixed-effects", "store"),
    ):
        assert printed["bse"] == pytest.approx(
            dummies.bse[["price", "ads", "temperature"]].to_dict(), rel=1e-9
        )


@pytest.mark.parametrize("model", ["--formula y~x+C(k)", "--target y --by k"])
def test_a_key_that_was_text_stays_text(run, as_json, model):
    Path("old.csv").write_text("k,x,y\nA1,0,0\nA1,1,1\n7,0,5\n7,1,6\n")
    Path("new.csv").write_text("k,x\n7,2\n")
    run("fit", "old.csv", *model.split(), "--save", "a.ols")
    assert as_json("predict", "a.ols", "new.csv")["mean"] == 7


@pytest.mark.parametrize(
    ("kind", "text"),
    [([], "Coefficients, with"), (["line"], "prediction"), (["paths"], "bands"), (["cusum"], "CUSUM")],
)
def test_plots(as_json, sales, kind, text):
    options = ["--features", "temperature", "--plot", "a.svg", *["--plot-kind"][: len(kind)], *kind]
    printed = as_json("fit", SALES, "--target", "revenue", *options)
    assert_agrees(printed, smf.ols("revenue ~ temperature", sales).fit())
    assert text in Path("a.svg").read_text()


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("fit a.csv --target yy", 1, "a.csv has no column 'yy'; did you mean 'y'?"),
        ("fit a.csv", 2, "--target --formula is required"),
        ("fit a.csv --target y --feat x", 2, "did you mean --features?"),
        ("fit a.csv --targt y", 2, "did you mean --target?"),
        ("fit a.csv --target y --target x", 2, "--target is given twice"),
        ("fit a.csv --formula y~x --formula x~y", 2, "--formula is given twice"),
        ("fit a.csv --target y --l2 0 --l2 1", 2, "--l2 is given twice"),
        ("fit a.csv --target y --skip-rows 5-2", 1, "written as 2, '5-9' or '14-'"),
        ("fit a.csv --target y --time-format weeks", 1, "none of s, ms, us, ns, days"),
        ("fit a.csv --target y --window 0", 1, "--window must be a positive whole number of rows or a time"),
        ("fit a.csv --target y --half-life 0", 1, "--half-life must be"),
        ("fit a.csv --target y --max-features 0", 1, "--max-features must be"),
        ("fit a.csv --formula y~C(x) --max-features 1", 1, "raise --max-features"),
        ("fit a.csv --target y --where x", 1, "cannot use --where x: it is no condition"),
        ("fit b.csv --target y", 1, "no file matches 'b.csv'"),
        ("fit a.csv --target y --every 5", 2, "'5' is not a time such as"),
        ("fit a.csv --target y --l2 -1", 1, "error: --l2 must be"),
        ("fit a.csv --target y --encoding rot13", 1, "not a text encoding"),
        ("fit a.csv --target y --save a.csv", 1, "is an input, and will not be overwritten"),
        ("fit a.csv --target y --save no/a.ols", 1, "its folder is missing"),
        ("fit a.csv --target y --checkpoint x.ols", 1, "a saved model, but not a checkpoint"),
        ("fit dirty.csv --target y", 1, "dirty.csv, row 3, column 'x': '-' is not a number"),
        ("fit dirty.csv --target y", 1, "use --na-values=-"),
        ("fit holes.csv --target y", 1, "all have missing cells (x: 1, y: 1)"),
        ("fit a.csv --formula y~x+", 1, "in the formula"),
        ("fit a.csv --formula y~xx", 1, "did you mean 'x'?"),
        ("fit a.csv --target y --window 1h", 1, "as in --time when"),
        ("fit a.csv --target y --window 9 --cov HC1", 1, "not available with --window"),
        ("fit a.csv --target y --cov cluster", 1, "the model has no groups"),
        ("fit a.csv --target y --plot a.doc", 1, "must end in"),
        ("show x.ols --cov HC1", 1, "--fourth-moments"),
        ("show a.csv", 1, "a.csv: this is not a streamols state"),
        ("show b.ols", 1, "b.ols: No such file"),
        ("show moments.ols", 1, "not a regression"),
        ("merge x.ols z.ols", 1, "x.ols and z.ols: cannot merge models that differ in features"),
        ("predict z.ols a.csv", 1, "a.csv has no column 'z'"),
    ],
)
def test_a_mistake_gets_one_line(run, command, status, message):
    Path("a.csv").write_text("x,y\n1,2\n2,5\n")
    Path("dirty.csv").write_text("x,y\n1,2\n-,5\n")
    Path("holes.csv").write_text("x,y\n1,\n,5\n")
    streamols.OLS(["x"]).save("x.ols")
    streamols.OLS(["z"]).save("z.ols")
    streamols.Moments().save("moments.ols")
    output = run(*command.split(), *["--quiet"], status=status)
    assert not output.out
    (line,) = output.err.splitlines()
    assert line.startswith("streamols: error: ")
    assert message in line


def test_a_run_without_rows_keeps_the_saved_model(run):
    run("fit", SALES, "--target", "revenue", "--save", "a.ols")
    Path("empty.csv").write_text("price,revenue\n")
    run("fit", "empty.csv", "--target", "revenue", "--features", "price", "--save", "a.ols", status=1)
    assert streamols.load("a.ols").result().nobs == 237


def test_keys_of_two_types_are_not_merged(run, as_json):
    Path("a.csv").write_text("k,x,y\nA1,0,0\n7,0,5\n")
    Path("b.csv").write_text("k,x,y\n7,1,6\n")
    for day in "ab":
        run("fit", f"{day}.csv", "--target", "y", "--by", "k", "--save", f"{day}.ols")
    assert "--text k" in run("merge", "a.ols", "b.ols", status=1).err
    run("fit", "b.csv", "--target", "y", "--by", "k", "--text", "k", "--save", "b.ols")
    assert as_json("merge", "a.ols", "b.ols")["groups"][1]["params"] == {"Intercept": 5, "x": 1}


@pytest.mark.parametrize("saver", ["command", "Python"])
def test_a_merge_counts_no_row_twice(run, as_json, sales, saver):
    for day in range(3):
        sales[30 * day : 30 * day + 30].to_csv(f"{day}.csv", index=False)
        if saver == "command":
            run("fit", f"{day}.csv", "--formula", "revenue ~ price", "--save", f"{day}.ols")
        else:
            streamols.fit(f"{day}.csv", formula="revenue ~ price").save(f"{day}.ols")
    assert as_json("merge", "[01].ols", "--save", "total.ols")["nobs"] == 60
    shutil.copy("2.ols", "copy")
    for states in ["*.ols"], ["2.ols", "copy"], ["total.ols", "2.ols", "1.ols"]:
        assert "would count twice" in run("merge", *states, "--save", "total.ols", status=1).err
    assert as_json("merge", "total.ols", "2.ols", "--save", "total.ols")["nobs"] == 90


def test_two_fits_of_one_file_merge_only_if_their_rows_differ(run, as_json):
    for name, skip in ("a", "101-"), ("b", "2-100"), ("c", "101-"):
        run("fit", SALES, "--formula", "revenue ~ price", "--skip-rows", skip, "--save", name)
    assert as_json("merge", "a", "b")["nobs"] == 240
    assert "would count twice" in run("merge", "a", "c", status=1).err


def test_predict_gives_a_row_for_each_row_and_keeps_numbers_as_numbers(run):
    streamols.fit({"x": [0, 1, 2], "y": [1, 3, 5]}, "y").save("a.ols")
    Path("new.csv").write_text("x,y,zip,note\n-1,-1.5,007,-a\n,,,\n2,NA,7,+1\n\n")
    command = "predict", "a.ols", "new.csv", "--keep", "x,y,zip,note"
    lines = [line.split(",")[:5] for line in run(*command).out.splitlines()[1:]]
    assert lines == [["-1.0", "-1.5", "007", "'-a", "-1.0"], [""] * 5, ["2.0", "NA", "7", "+1", "5.0"]]
    rows = [list(json.loads(line).values())[:5] for line in run(*command, "--json").out.splitlines()]
    assert rows == [[-1, -1.5, "007", "-a", -1], [None] * 5, [2, None, "7", "+1", 5]]
    Path("one.csv").write_text("x\n1\n\n2\n")
    assert len(run("predict", "a.ols", "one.csv").out.splitlines()) == 4


@pytest.mark.parametrize("saver", ["command", "Python"])
@pytest.mark.parametrize("keys", [(7, 8), ("7", "A1"), ("NA", "EU"), (2.5, 3), (True, False)], ids=str)
def test_new_rows_find_the_keys_that_a_model_has(run, as_json, saver, keys):
    old = pd.DataFrame({"k": np.repeat(keys, 2), "x": [0, 1, 0, 1], "y": [0, 1, 5, 6]})
    old.to_parquet("old")
    streamols.fit(old, "y", model=streamols.Grouped(streamols.OLS(), by="k")).save("a.ols")
    if saver == "command":
        run("fit", "old", "--target", "y", "--by", "k", "--save", "a.ols", *["--text", "k"] * ("NA" in keys))
    Path("new.csv").write_text(f"k,x\n{keys[0]},2\nZ9,2\n")
    assert [
        json.loads(line)["mean"] for line in run("predict", "a.ols", "new.csv", "--json").out.splitlines()
    ] == [2, 4.5]


def test_na_as_a_key_gives_the_within_slope(as_json):
    Path("g.csv").write_text("g,x,y\nNA,0,1\nNA,1,3\nNA,2,2\nEU,0,5\nEU,1,4\nEU,2,9\n")
    printed = as_json("fit", "g.csv", "--target", "y", "--fixed-effects", "g", "--text", "g")
    assert (printed["nobs"], printed["params"]) == (6, {"x": 1.25})


@pytest.mark.parametrize("more", [[], ["--checkpoint", "run.ols", "--checkpoint-every", "1ms"]], ids=str)
def test_a_level_that_comes_late_makes_the_category_text(as_json, monkeypatch, more):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 500)
    Path("a.csv").write_text("k,y\n" + "7,1\n7,3\n" * 1000 + "007,5\n")
    printed = as_json("fit", "a.csv", "--formula", "y ~ C(k)", *more)
    assert (printed["nobs"], printed["params"]) == (2001, {"Intercept": 5, "C(k)[T.7]": -3})
    assert streamols.fit("a.csv", formula="y ~ C(k)").result().params == printed["params"]


def test_warm_up(run, monkeypatch):
    calls = []
    monkeypatch.setattr("streamols.warm_up", lambda progress, all_cpus: calls.append(progress))
    run("warm-up"), run("warm-up", "--quiet")
    assert calls == [True, False]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "streamols", "fit", "--help"]
    environment = os.environ | {"PYTHONPATH": str(Path(streamols.__file__).parents[1])}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--checkpoint" in done.stdout
    assert "argparse" in imported
    assert not imported & {"numpy", "numba", "polars", "river", "scipy"}


def test_the_manual_s_commands_run(run):
    Path("examples").mkdir()
    shutil.copy(SALES, "examples")
    manual = (SALES.parents[1] / "docs" / "command-line.md").read_text("utf-8")
    commands = manual.split("```sh\n")[1].split("```")[0].splitlines()
    assert len(commands) > 3
    for command in commands:
        assert run(*shlex.split(command)[1:]).out

    [piped] = re.findall(r"^tail -f readings.jsonl \| (.*)", manual, re.MULTILINE)
    readings = "".join(json.dumps({"ts": 1.7e9 + 1000 * i, "x": i, "y": 2 * i}) + "\n" for i in range(9))
    command = [sys.executable, "-m", *shlex.split(piped)]
    subprocess.run(command, input=readings.encode(), capture_output=True, check=True)
    assert (streamols.load("live.ols").nobs, streamols.load("live.ols").weights) == (4, {"x": 2})
