"""A saved model shows the errors that were printed, or says why it cannot."""

import json
import os
import shlex
from pathlib import Path

import pytest
from panels import panel

import streamols
from streamols import regress
from streamols.io.files.file_source import Files

ROWS = panel()


@pytest.fixture
def printed(run):
    ROWS.to_csv("rows.csv", index=False)
    return lambda command: json.loads(run(*shlex.split(command), "--json").out)


@pytest.mark.parametrize("saving", ["--save", "--checkpoint"])
@pytest.mark.parametrize(
    ("formula", "options", "settings"),
    [
        ("y ~ x | firm", "--cluster firm", {"cluster": "firm"}),
        ("y ~ x | firm", "--cluster city --df clusters", {"cluster": "city", "df": "clusters"}),
        ("y ~ x | year | d ~ z1 + z2", "--cluster firm,year", {"cluster": ["firm", "year"]}),
        ("y ~ x + C(city)", "--cov HC3", {"cov_type": "HC3"}),
        ("y ~ x", "--cov DK --lags 2 --time year", {"cov_type": "DK", "lags": 2, "time": "year"}),
        ("y ~ x", "--cov HC1", {"cov_type": "HC1"}),
        ("y ~ x", "--cov CR3 --cluster firm", {"cov_type": "CR3", "cluster": "firm"}),
        ("y ~ x | year", "--cov CR3 --cluster firm", {"cov_type": "CR3", "cluster": "firm"}),
        ("y ~ x", "--lags auto --time t --unit firm", {"lags": "auto", "time": "t", "unit": "firm"}),
        ("y ~ x", "--lags 3", {"lags": 3}),
        ("y ~ x", "--cluster city --df clusters", {"cluster": "city", "df": "clusters"}),
    ],
)
def test_show_prints_what_fit_did_with_no_rows(printed, run, formula, options, settings, saving):
    command = f"fit rows.csv --formula '{formula}' {options} {saving} m.ols"
    content, text = printed(command), run(*shlex.split(command)).out
    Path("rows.csv").unlink()
    assert printed("show m.ols") == printed("merge m.ols") == content
    assert run("show", "m.ols").out == text
    expected = regress(ROWS, formula, **settings)
    for figure in "bse", "pvalues":
        assert content[figure] == pytest.approx(getattr(expected, figure), rel=1e-8)
    assert printed("show m.ols --cov nonrobust")["bse"] == pytest.approx(regress(ROWS, formula).bse)


@pytest.mark.parametrize("change", ["merge", "more rows", "another row"])
def test_errors_of_other_rows_are_refused(printed, run, change):
    ROWS[:300].to_csv("a.csv", index=False)
    ROWS[300:].to_csv("b.csv", index=False)
    formula = "y ~ x" if change == "another row" else "y ~ x | firm"
    for name in "ab":
        printed(
            f"fit {name}.csv --formula '{formula}' --cov HC{3 if '|' not in formula else 1} --save {name}.ols"
        )
    model, command = streamols.load("a.ols"), "show a.ols"
    if change == "merge":
        command = "merge a.ols b.ols"
    elif change == "more rows":
        streamols.fit("b.csv", model=model).save("a.ols")
    else:
        model.unlearn_many(ROWS[:1], ROWS.y[:1])
        model.learn_many(ROWS[-1:], ROWS.y[-1:])
        model.save("a.ols")
    assert "fit all the rows together, or use --cov nonrobust" in run(*command.split(), status=1).err
    assert printed(f"{command} --cov nonrobust")["cov_type"] == "nonrobust"


def test_the_same_option_again_keeps_the_saved_errors(printed, run):
    content = printed("fit rows.csv --formula 'y ~ x | firm' --cluster firm --save m.ols")
    assert printed("show m.ols --cluster firm") == printed("show m.ols --cov cluster") == content
    assert "no groups" in run("show", "m.ols", "--cluster", "year", status=1).err


@pytest.mark.parametrize("options", ["--cov HC3", "--cov HC1", "--lags 2", "--lags 2 --by region"])
def test_predictions_use_the_saved_errors(printed, run, options):
    content = printed(f"fit rows.csv --formula 'y ~ x' {options} --save m.ols")
    [fit, *_] = content.get("groups", [content])
    Path("new.csv").write_text(f"x,region\n0,{ROWS.region[0]}\n0,unseen\n")
    first, second = map(json.loads, run("predict", "m.ols", "new.csv", "--json").out.splitlines())
    assert first["mean_se"] == pytest.approx(fit["bse"]["Intercept"])
    assert second["mean"] == pytest.approx(regress(ROWS, "y ~ x").params["Intercept"])


@pytest.mark.parametrize("options", ["", "--cluster firm", "--cov HC3", "--every 1h"])
def test_each_target_keeps_its_own_rows(printed, run, options):
    gapped = ROWS.assign(v=ROWS.v.mask(ROWS.t < 50), y=ROWS.y.mask(ROWS.t > 589))
    gapped.to_csv("gapped.csv", index=False)
    settings = (
        {"cluster": "firm"} if "cluster" in options else {"cov_type": "HC3" if "HC3" in options else None}
    )
    contents = printed(f"fit gapped.csv --formula 'y + v ~ x' {options}")["targets"]
    for target, content in zip("yv", contents, strict=True):
        expected = regress(gapped.dropna(subset=target), f"{target} ~ x", **settings)
        assert (content["nobs"], content["bse"]) == (expected.nobs, pytest.approx(expected.bse))
    command = "fit", "gapped.csv", "--formula", "y + v ~ x", "--save", "m.ols"
    assert "fit a target at a time" in run(*command, status=1).err


def test_a_plot_of_folds_searches_once(printed, monkeypatch):
    searches, search = [], streamols.Grouped.cross_validate
    monkeypatch.setattr(
        streamols.Grouped, "cross_validate", lambda *a, **k: searches.append(1) or search(*a, **k)
    )
    printed("fit rows.csv --formula 'y ~ x + d' --folds 3 --plot search.svg")
    assert searches == [1]


@pytest.mark.parametrize(
    ("formula", "options", "passes"),
    [
        ("y ~ x", "--cov HC1", 1),
        ("y ~ C(city)", "--cov HC1", 2),
        ("y ~ C(city)", "--cov HC1 --save m.ols", 1),
    ],
)
def test_files_are_read_again_only_where_that_is_cheaper(printed, monkeypatch, formula, options, passes):
    reads, batches = [], Files.batches
    monkeypatch.setattr(Files, "batches", lambda *arguments: reads.append(1) or batches(*arguments))
    printed(f"fit rows.csv --formula '{formula}' {options}")
    assert len(reads) == passes


def test_a_summary_fits_a_windows_console(printed, run):
    run("fit", "rows.csv", "--formula", "y ~ x | d ~ z1 + z2").out.encode("cp1252")
    assert "Over-identification" in run("fit", "rows.csv", "--formula", "y ~ x | d ~ z1 + z2").out


def test_a_file_does_not_merge_with_part_of_itself(printed, run):
    for name, where in (
        ("all", "t >= 0"),
        ("early", "year < 2005"),
        ("late", "year >= 2005"),
        ("more", "year <= 2005"),
    ):
        options = f"--where '{where}'" * (name != "all")
        printed(f"fit rows.csv --formula 'y ~ x' {options} --save {name}.ols")
    assert printed("merge early.ols late.ols")["params"] == pytest.approx(printed("show all.ols")["params"])
    for pair in ("all.ols", "early.ols"), ("late.ols", "all.ols"), ("late.ols", "more.ols"):
        assert "would count twice" in run("merge", *pair, status=1).err


@pytest.mark.parametrize(
    "options",
    [
        "--formula 'y ~ x + C(city)'",
        "--formula 'y ~ x | firm'",
        "--formula 'y ~ x' --cov HC1",
        "--formula 'y ~ x' --cluster city",
        "--formula 'y ~ x' --fixed-effects firm",
        "--target y --features x --by city",
    ],
)
def test_a_shard_whose_rows_are_all_missing_is_saved_and_merges(printed, run, options):
    ROWS[:7].assign(x=None).to_csv("gaps.csv", index=False)
    assert "rows dropped: 7" in run(*shlex.split(f"fit gaps.csv {options} --save gaps.ols")).err
    run("merge", "gaps.ols", "--save", "part.ols")
    expected = printed(f"fit rows.csv {options} --save rows.ols")
    for command in "merge part.ols rows.ols", "merge rows.ols gaps.ols":
        total = printed(command)
        assert total["n_dropped"] == expected["n_dropped"] + 7
        for ours, theirs in zip(*(fits.get("groups", [fits]) for fits in (total, expected)), strict=True):
            assert ours["bse"] == pytest.approx(theirs["bse"])
    assert "there are no rows to fit" in run("show", "gaps.ols", status=1).err


@pytest.mark.parametrize(
    ("errors", "remedy"), [("--cluster=city", "--fixed-effects"), ("--cov=HC1", "twice")]
)
def test_errors_that_a_pipe_cannot_give_are_refused_in_the_commands_words(run, errors, remedy):
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        ROWS[:20].to_csv(pipe, index=False)
    with open(reading):
        message = run("fit", f"/dev/fd/{reading}", "--formula", "y ~ x | firm", errors, status=1).err
    assert remedy in message
    assert "regress" not in message
