"""Every target by every key on the command line, and the penalties of a saved fit whose errors took two passes."""

import io
import json
import shlex

import polars as pl
import pytest
from panels import panel
from polars.testing import assert_frame_equal

from streamols import regress
from streamols.io.files.file_source import Files

ROWS = panel()
ROWS.loc[::7, "v"] = None


@pytest.fixture
def command(run):
    ROWS.to_csv("rows.csv", index=False)
    return lambda text, **status: run(*shlex.split(text), **status)


@pytest.mark.parametrize(
    ("options", "terms", "errors"),
    [
        ("--cov HC3", "x", {"cov_type": "HC3"}),
        ("--cluster firm", "x", {"cluster": "firm"}),
        ("--cov HC1 --fixed-effects year", "x | year", {"cov_type": "HC1"}),
    ],
)
def test_the_table_is_that_of_regress(command, options, terms, errors, monkeypatch):
    theirs = regress(ROWS, f"y + v ~ {terms}", by="region", missing="drop", **errors).to_frame(adjust="holm")
    reads, batches = [], Files.batches
    monkeypatch.setattr(Files, "batches", lambda *arguments: reads.append(1) or batches(*arguments))
    text = f"fit rows.csv --formula 'y + v ~ x' --by region --adjust holm {options}"
    assert_frame_equal(pl.read_csv(io.StringIO(command(f"{text} --csv").out)), theirs)
    assert len(reads) <= 2
    groups = json.loads(command(f"{text} --json").out)["groups"]
    adjusted = [pvalue for group in groups for pvalue in group["pvalues_adjusted"].values()]
    assert adjusted == pytest.approx(theirs["pvalues_adjusted"].to_list())
    header, *lines = command(text).out.splitlines()
    assert (header.split(), len(lines)) == (theirs.columns, len(theirs))


def test_a_saved_second_pass_is_shown_with_the_penalties_that_it_serves(command):
    fit = "fit rows.csv --formula 'y ~ x + d' --cov HC3 --save m.ols"
    assert command(fit).out == command("show m.ols --standardize").out  # with no penalty to rescale
    command("show m.ols --l1 3")
    assert command(f"{fit} --l2 50 --standardize").out == command("show m.ols").out
    command(f"{fit} --l2 50")
    error = command("show m.ols --standardize", status=1).err
    assert "a second pass for another penalty; fit the rows again with that, or use --cov nonrobust" in error
    command("show m.ols --standardize --cov nonrobust")


def test_a_row_that_is_invalid_for_one_target_counts_for_another(command):
    text = "fit rows.csv --formula 'y + log(x) ~ d' --invalid drop --by region --cluster firm --csv"
    table = pl.read_csv(io.StringIO(command(text).out)).filter(term="d")
    counts = dict(table.group_by("target").agg(pl.sum("nobs")).rows())
    assert counts == {"y": len(ROWS), "log(x)": (ROWS.x > 0).sum()}
