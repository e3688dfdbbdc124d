"""The job behind `fit`, `regress` and the command: its routes, its folds, and what it remembers."""

import numpy as np
import pandas as pd
import pytest
from engine_cases import require_engine
from panels import panel

from streamols import MergeError, StreamolsError, fit, from_bytes, regress
from streamols.io.opening import Frames

ROWS = panel()
GAPPED = ROWS.assign(v=ROWS.v.mask(ROWS.t < 50), y=ROWS.y.mask(ROWS.t > 589))


def assert_same(ours, theirs):
    assert (ours.nobs, ours.cov_type) == (theirs.nobs, theirs.cov_type)
    assert ours.params == pytest.approx(theirs.params, rel=1e-9)
    assert ours.bse == pytest.approx(theirs.bse, rel=1e-9)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "b.csv").write_text("x,y\n0,1\n1,3\n2,2\n3,5\n4,4\n")
    return path


@pytest.fixture
def reads(monkeypatch):
    made, batches = [], Frames.batches
    monkeypatch.setattr(Frames, "batches", lambda *arguments: made.append(1) or batches(*arguments))
    return made


@pytest.mark.parametrize("formula", ["y ~ x + C(city)", "y ~ x | d ~ z1"])
@pytest.mark.parametrize(
    "errors",
    [
        {"cov_type": "HC1"},
        {"lags": 3},
        {"lags": 3, "time": "t"},
        {"cluster": "firm"},
        {"cluster": ["firm", "region^year"]},
    ],
    ids=str,
)
def test_a_stream_gets_the_same_errors_from_one_pass(formula, errors):
    assert_same(regress(iter([ROWS[:99], ROWS[99:]]), formula, **errors), regress(ROWS, formula, **errors))


@pytest.mark.parametrize("cluster", [None, "firm"])
@pytest.mark.parametrize("form", ["frame", "stream", "dask"])
def test_each_target_keeps_its_own_rows(form, cluster):
    source = iter([GAPPED[:99], GAPPED[99:]]) if form == "stream" else GAPPED
    if form == "dask":
        require_engine("dask")
        source = pytest.importorskip("dask.dataframe").from_pandas(GAPPED, npartitions=3)
    results = regress(source, "y + v + w ~ x | d ~ z1", missing="drop", cluster=cluster)
    assert {target: result.nobs for target, result in results.items()} == {"y": 590, "v": 550, "w": 600}
    for target, result in results.items():
        assert_same(result, regress(GAPPED.dropna(subset=target), f"{target} ~ x | d ~ z1", cluster=cluster))


def test_targets_share_their_reads(reads):
    regress(ROWS, "y + v + w ~ x")
    assert len(reads) == 1
    regress(GAPPED, "y + v + w ~ x", missing="drop")
    assert len(reads) == 2


@pytest.mark.parametrize("batches", [[ROWS[::-1]], [ROWS[99:], ROWS[:99]], [ROWS[:99], ROWS[98:]]])
def test_lags_in_one_pass_refuse_rows_out_of_order(batches):
    with pytest.raises(StreamolsError, match="later than the last"):
        regress(iter(batches), "y ~ x", lags=2, time="t")


def binary_rows():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (5000, 3))
    return pd.DataFrame(X, columns=["a", "b", "c"]).assign(
        y=1 * (rng.random(5000) < 0.2 + X @ [0.3, 0.2, 0.1])
    )


@pytest.mark.parametrize("form", ["frame", "calls", "dask"])
def test_folds_of_repeated_rows_are_as_good_as_random(form):
    rows = binary_rows()
    if form == "calls":
        folds = fit(rows[:4900], "y", folds=10)
        before = folds.results().sort("fold")["nobs"]
        for row in range(4900, 5000):
            fit(rows[row : row + 1], model=folds, folds=10)
        assert (folds.results().sort("fold")["nobs"] - before).max() < 25
    elif form == "dask":
        require_engine("dask")
        frame = pytest.importorskip("dask.dataframe").from_pandas(rows, npartitions=25)
        folds = fit(frame.reset_index(drop=True), "y", folds=10)
    else:
        folds = fit(rows, "y", folds=10)
    assert folds.cross_validate().best.params == pytest.approx(fit(rows, "y").result().params, abs=0.02)
    assert 420 < folds.results()["nobs"].min() < folds.results()["nobs"].max() < 580


def test_folds_are_the_same_for_any_cuts_of_the_same_order(tmp_path):
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    tables = [
        fit(source, formula="y ~ x + C(city) + C(region)", folds=5).results().sort("fold")
        for source in (ROWS, [ROWS[:77], ROWS[77:]], tmp_path / "rows.csv")
    ]
    assert tables[0]["fold"].to_list() == [0, 1, 2, 3, 4]
    for table in tables[1:]:
        np.testing.assert_allclose(table, tables[0], rtol=1e-13)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"folds": 1}, "two folds"), ({"folds": 3, "features": ["fold"]}, "under the name 'fold'")],
)
def test_folds_that_cannot_be_had(settings, words):
    with pytest.raises(StreamolsError, match=words):
        fit(ROWS.assign(fold=1), "y", **settings)


@pytest.mark.parametrize(
    "part", [{}, {"where": "x < 3"}, {"skip_rows": [2]}, {"where": "x > 1", "skip_rows": [6]}]
)
def test_a_file_counts_once(file, part):
    whole, some = fit(file, "y"), from_bytes(fit(file.parent, "y", **part).to_bytes())
    for left, right in (whole, some), (some, whole), (some, some), (whole.clone() + some, whole):
        with pytest.raises(MergeError, match="would count twice"):
            left + right
    for model, options in (whole, part), (some, {}):
        before = model.to_bytes()
        with pytest.raises(MergeError, match=r"cannot fit.*would count twice"):
            fit(file, model=model, **options)
        assert model.to_bytes() == before


def test_disjoint_parts_of_a_file_add_up(file):
    low, high = (fit(file, "y", where=where) for where in ("x < 3", "x >= 3"))
    assert (low + high).weights == fit(file, model=low, where="x >= 3").weights == {"x": 0.8}
    with pytest.raises(MergeError, match="would count twice"):
        low + high


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_parts_of_a_large_file_that_overlap_are_refused(tmp_path, name):
    rows, path = pd.DataFrame({"x": range(100_000)}).eval("y = x % 7"), tmp_path / name
    rows.to_csv(path, index=False) if name.endswith("csv") else rows.to_parquet(path, row_group_size=10_000)
    early, late = (fit(path, formula="y ~ x", where=where) for where in ("x < 52000", "x >= 50000"))
    with pytest.raises(MergeError, match="would count twice"):
        early + late
    with pytest.raises(MergeError, match="would count twice"):
        fit(path, model=early, where="y = 3")
    assert early.nobs == 52_000
    assert (early + late.clone() + fit(path, formula="y ~ x", where="x >= 52000")).nobs == 100_000
    assert sum(fit(path, formula="y ~ x", where=f"y = {y}") for y in range(7)).nobs == 100_000


def test_the_summary_shows_each_condition(file):
    total = fit(file, "y", where="x < 3") + fit(pd.read_csv(file), "y", where="x >= 3")
    assert "Rows where: x < 3; x >= 3." in total.result().summary()
    assert "Rows where: x < 4." in regress(file, "y ~ x", where="x < 4", cov_type="HC1").summary()


def test_a_part_that_was_taken_back_may_come_again(file):
    whole, part = fit(file, "y"), fit(file, "y", where="x = 4")
    assert (whole - part + part).weights == {"x": 0.8}


def test_a_model_remembers_every_file_and_takes_a_rewritten_one(file):
    (other := file.with_name("other.csv")).write_text(file.read_text())
    model = fit(other, model=fit(file, "y"))
    for path in file, other:
        with pytest.raises(MergeError, match="would count twice"):
            fit(path, model=model)
    file.write_text("x,y\n5,5\n")
    assert fit(file, model=model).nobs == 11
