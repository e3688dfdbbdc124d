"""Every target by every key, against a loop over the keys and the targets."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.multitest import multipletests

from streamols import OLS, Grouped, StreamolsError, fit, regress
from streamols.covariance import second_pass
from streamols.data.formulas.batches import Columns
from streamols.io.opening import Frames
from streamols.models.targets import BLOCK_TARGETS


def experiment(n=900):
    """Three targets. `a` is whole, `b` has gaps throughout, and `c` only in the last third."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(n, 5)), columns=["x", "z", "a", "b", "c"])
    rows = rows.assign(
        seg=rng.choice(["n", "s", "e"], n),
        paid=rng.integers(0, 2, n),
        arm=rng.choice(["A", "B", "C"], n),
        user=rng.integers(0, 40, n).astype(float),
        shop=rng.integers(0, 12, n),
        t=rng.permutation(n),
        w=rng.uniform(0.5, 2, n),
        d=rows.z + rows.a / 2 + rng.normal(size=n),
    )
    rows["c"] += 0.3 * (rows.arm == "B")
    rows.loc[rng.random(n) < 0.1, "b"] = np.nan
    rows.loc[(rng.random(n) < 0.2) & (rows.index > 2 * n // 3), "c"] = np.nan
    for name in "x", "user", "seg":
        rows.loc[rng.random(n) < 0.02, name] = None
    return rows


ROWS = experiment()


def in_batches(rows):
    return [rows[start : start + 300] for start in range(0, len(rows), 300)]


def same(ours, theirs):
    assert (ours.target, ours.nobs, ours.n_dropped) == (theirs.target, theirs.nobs, theirs.n_dropped)
    for name in "params", "bse", "pvalues":
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name), rel=1e-8, nan_ok=True)


@pytest.fixture
def reads(monkeypatch):
    made, batches = [], Frames.batches
    monkeypatch.setattr(Frames, "batches", lambda *arguments: made.append(1) or batches(*arguments))
    return made


@pytest.mark.parametrize(
    "errors", [{}, {"cov_type": "HC1"}, {"cov_type": "HC3"}, {"cluster": "user"}, {"lags": 2}], ids=str
)
def test_agrees_with_a_loop_of_statsmodels(errors, reads):
    options = {"by": "seg", "weights": "w", "missing": "drop", "where": "z > -1.5"}
    results = regress(in_batches(ROWS), "a + b + c ~ C(arm) + x", **options, **errors)
    assert len(reads) == 1 + bool(errors)
    assert list(results) == [
        (key, target) for key in ROWS.seg[ROWS.z > -1.5].dropna().unique() for target in "abc"
    ]
    for (key, target), result in results.items():
        chosen = ROWS[(ROWS.seg == key) & (ROWS.z > -1.5)]
        rows = chosen.dropna(subset=[target, "x", *["user"] * ("cluster" in errors)])
        kind, keywords = errors.get("cov_type", "nonrobust"), None
        if "cluster" in errors:
            kind, keywords = "cluster", {"groups": rows.user.astype(int)}
        if "lags" in errors:
            kind, keywords = "HAC", {"maxlags": 2}
        theirs = smf.wls(f"{target} ~ C(arm) + x", rows, weights=rows.w).fit("qr", kind, keywords, use_t=True)
        assert (result.nobs, result.n_dropped) == (len(rows), len(chosen) - len(rows))
        assert result.params == pytest.approx(dict(theirs.params), rel=1e-10)
        assert result.bse == pytest.approx(dict(theirs.bse), rel=1e-10)


@pytest.mark.parametrize("form", ["batches", "csv", "polars", "dask"])
@pytest.mark.parametrize(
    ("terms", "errors"),
    [
        ("x + C(arm) | shop + paid | d ~ z", {"cluster": ["user", "shop"]}),
        ("x | shop", {"cov_type": "HC1"}),
        ("x | d ~ z", {"lags": 2, "time": "t"}),
    ],
)
def test_effects_and_instruments_are_those_of_each_fit_alone(terms, errors, form, tmp_path):
    source = in_batches(ROWS)
    if form == "csv":
        for number, rows in enumerate(source):
            rows.to_csv(tmp_path / f"{number}.csv", index=False)
        source = tmp_path
    elif form == "polars":
        source = pl.from_pandas(ROWS)
    elif form == "dask":
        source = pytest.importorskip("dask.dataframe").from_pandas(ROWS, npartitions=3)
    options = {"weights": "w", "missing": "drop", "where": "z > -1.5", **errors}
    results = regress(source, f"c + a ~ {terms}", by="seg", **options)
    assert len(results) == 6
    for (key, target), result in results.items():
        same(result, regress(ROWS[ROWS.seg == key], f"{target} ~ {terms}", **options))


@pytest.mark.parametrize("errors", [{}, {"cov_type": "HC1"}, {"cluster": "shop"}], ids=str)
def test_a_stream_gives_what_one_pass_can(errors):
    formula, options = "a + c ~ x + C(arm)", {"by": ["seg", "paid"], "missing": "drop", **errors}
    ours, theirs = regress(iter(in_batches(ROWS)), formula, **options), regress(ROWS, formula, **options)
    assert ours.keys() == theirs.keys()
    assert (("n", 1), "c") in ours
    for name, result in ours.items():
        same(result, theirs[name])


@pytest.mark.parametrize(
    "errors",
    [
        {"cov_type": "CR3", "cluster": "user"},
        {"lags": "auto", "time": "t", "unit": "shop"},
        {"cov_type": "DK", "lags": 1, "time": "user"},
    ],
    ids=str,
)
def test_any_other_kind_of_error(errors, reads):
    results = regress(in_batches(ROWS), "a + c ~ x | paid", by="seg", missing="drop", **errors)
    assert len(reads) == 2
    for (key, target), result in results.items():
        same(
            result, alone := regress(ROWS[ROWS.seg == key], f"{target} ~ x | paid", missing="drop", **errors)
        )
    if "cluster" in errors:
        assert result.wild_bootstrap("x", 99).pvalue == alone.wild_bootstrap("x", 99).pvalue


def test_a_keys_result_reads_its_own_rows_again():
    results = regress(in_batches(ROWS), "a ~ d", by="paid", cov_type="HC1")
    assert sorted(results) == [0, 1]
    theirs = smf.ols("a ~ d", ROWS[ROWS.paid == 1]).fit()
    assert results[1].resid == pytest.approx(theirs.resid.to_numpy())
    assert results[1].refit(cov_type="HC3").bse == pytest.approx(dict(theirs.HC3_se))
    cooks = pd.Series(theirs.get_influence().cooks_distance[0], theirs.resid.index)
    assert results[1].influential(3)["row"].to_list() == list(cooks.nlargest(3).index)
    assert pickle.loads(pickle.dumps(results)).to_frame().equals(results.to_frame())


@pytest.mark.parametrize("method", ["holm", "fdr_bh"])
def test_the_table_and_its_adjusted_pvalues(method):
    rows = ROWS.assign(x=ROWS.x.where(ROWS.seg != "e", 1.0))  # which has no coefficient there, and so no test
    results = regress(rows, "a + b + c ~ C(arm) + x", by="seg", cluster="user", missing="drop")
    table = results.to_frame("pandas", 0.1, adjust=method)
    for (key, target), part in table.groupby(["seg", "target"]):
        alone = results[key, target].to_frame("pandas", 0.1)
        pd.testing.assert_frame_equal(part.set_index("term")[alone.columns], alone)
        assert set(part.nobs) == {results[key, target].nobs}
    assert table.pvalues.isna().sum() == table.pvalues_adjusted.isna().sum() == 3
    for term, count in ("Intercept", 9), ("C(arm)", 18), ("x", 6):
        family = table[table.term.str.startswith(term)].dropna()
        assert len(family) == count
        assert list(family.pvalues_adjusted) == pytest.approx(multipletests(family.pvalues, method=method)[1])
    assert results.to_frame().columns[:3] == ["seg", "target", "term"]
    with pytest.raises(StreamolsError, match="adjust must be"):
        results.to_frame(adjust="sidak")
    del results["n", "a"]
    assert len(results.to_frame("pyarrow")) == len(table) - 4
    assert regress(rows, "a ~ d", by="paid", where="z > 9").to_frame(adjust=method).is_empty()


def test_no_key_stops_another(caplog):
    rows = ROWS.assign(z=ROWS.z.where(ROWS.seg != "e", 1.0), b=ROWS.b.where(ROWS.seg != "s"))
    results = regress(rows, "a + b ~ x | d ~ z", by="seg", cov_type="HC1", missing="drop")
    assert set(results) == {("n", "a"), ("n", "b"), ("s", "a")}
    assert "no fit for {'seg': 'e'}: the instruments add too little" in caplog.text
    with pytest.raises(StreamolsError, match="instruments add too little"):
        regress(rows.assign(z=1.0), "a ~ x | d ~ z", by="seg", missing="drop")


@pytest.mark.parametrize("options", [{}, {"time": "t"}, {"time": "t", "cov_type": "DK"}], ids=str)
def test_too_few_rows_for_the_lags_cost_only_their_key_or_target(options, caplog, reads):
    rows = ROWS.assign(t=range(len(ROWS)), is_early=np.arange(len(ROWS)) < 5)
    options = options | {"lags": 8, "missing": "drop"}
    results = regress(rows, "a ~ d", by="is_early", **options)
    assert (list(results), len(reads)) == ([False], 2)
    assert "no fit for {'is_early': True}: `lags=8` must be fewer than the" in caplog.text
    assert results[False].bse == pytest.approx(regress(rows[5:], "a ~ d", **options).bse)
    assert list(regress(rows.assign(few=rows.z.where(rows.is_early)), "a + few ~ d", **options)) == ["a"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cluster": "paid"}, "'paid' is one value within each key"),
        ({"cov_type": "cluster"}, "needs the column of clusters"),
        ({"lags": 600}, "for {'paid': .}, nor any other key: `lags=600` must be fewer"),
        ({"by": "seg"}, "missing"),
        ({"by": "a"}, "is the target"),
        ({"by": []}, "at least one key"),
    ],
)
def test_what_is_refused(options, words):
    with pytest.raises(StreamolsError, match=words):
        regress(ROWS, "a ~ d", **{"by": "paid", **options})


def test_many_targets_go_in_blocks_that_share_two_reads(reads):
    """The formula is longer than one model's may be, and `max_features` would refuse one state of them all."""
    rng, count = np.random.default_rng(1), 2 * BLOCK_TARGETS + 1
    names, x, Y = [f"{'y' * 800}{j}" for j in range(count)], rng.normal(size=50), rng.normal(size=(50, count))
    Y[40, 3] = np.nan
    rows = pl.DataFrame(Y, schema=names).with_columns(x=x)
    options = {"cov_type": "HC0", "missing": "drop", "max_features": BLOCK_TARGETS + 1}
    results = regress([rows[:25], rows[25:]], f"{' + '.join(names)} ~ x", **options)
    assert (list(results), len(reads)) == (names, 2)
    for y, result in zip(Y.T, results.values(), strict=True):
        X, y = np.column_stack([np.ones(50), x])[y == y], y[y == y]
        params = (solver := np.linalg.pinv(X)) @ y
        assert list(result.params.values()) == pytest.approx(params)
        assert list(result.bse.values()) == pytest.approx(np.linalg.norm(solver * (y - X @ params), axis=1))
    with pytest.raises(StreamolsError, match="in two roles"):
        regress(rows, f"{' + '.join(names)} + {names[0]} ~ x")


def test_a_blocks_targets_are_read_in_place_and_each_scored_from_its_own_columns(monkeypatch):
    widths, combine = [], second_pass.combine_columns
    monkeypatch.setattr(
        second_pass, "combine_columns", lambda *given: widths.append(len(given[2])) or combine(*given)
    )
    monkeypatch.setattr(Columns, "source", lambda *_: pytest.fail("the columns were copied"))
    rows = ROWS.assign(won=ROWS.a > 0)
    results = regress(rows, "a + z + won + w ~ d", cov_type="HC1")
    assert widths == [5, 2, 2, 2]
    same(results["won"], regress(rows, "won ~ d", cov_type="HC1"))


@pytest.mark.parametrize(
    ("terms", "left"),
    [
        ("C(arm) + C(paid) + d", ["C(paid)[T.1]", "d"]),
        ("C(arm) * C(paid) + d", ["d"]),
        ("C(arm) * d + z", ["z"]),
        ("0 + C(arm) + d", ["C(arm)[B]", "C(arm)[C]", "d"]),
    ],
)
def test_the_table_compares_every_key_with_one_baseline(terms, left):
    rows = ROWS[(ROWS.seg != "e") | (ROWS.arm != "A")]
    table = regress(rows, f"a + c ~ {terms}", by="seg", missing="drop").to_frame("pandas").dropna()
    assert sorted(table.query("seg == 'e' and target == 'c'").term) == left
    assert len(table.query("seg == 'n' and target == 'a'")) == smf.ols(f"a ~ {terms}", ROWS).exog.shape[1]


@pytest.mark.parametrize("stream", [list, iter])
def test_a_target_that_lacks_the_reference_period_stops_no_other(stream, caplog):
    rows, terms = ROWS.assign(c=ROWS.c.mask(ROWS.shop == 3)), "i(shop, d, ref=3) + z"
    results = regress(stream(in_batches(rows)), f"a + c + b ~ {terms}", missing="drop")
    assert list(results) == ["a", "b"]
    same(results["b"], regress(rows, f"b ~ {terms}", missing="drop"))
    assert "no fit for 'c'" in caplog.text
    with pytest.raises(StreamolsError, match="no fitted row has 3"):
        regress(rows, f"c ~ {terms}", missing="drop")


def test_targets_part_where_a_key_or_a_batch_has_had_no_whole_row():
    first = ROWS[:300].assign(x=ROWS.x.where(ROWS.seg != "e"))
    batches = [ROWS[:9].assign(x=np.nan), first, ROWS[600:]]
    options = {"missing": "drop", "cov_type": "HC1"}
    for some in batches, batches[::2]:
        for (key, target), result in regress(some, "a + c ~ x | shop", by="seg", **options).items():
            rows = pd.concat(some)
            same(result, regress(rows[rows.seg == key], f"{target} ~ x | shop", **options))


@pytest.mark.parametrize(("kind", "lags"), [("HC0", 0), ("HC1", 0), ("HAC", 2)])
def test_the_groups_table_has_robust_errors_from_one_pass(kind, lags):
    rows = ROWS.assign(b=ROWS.a.where(ROWS.seg != "s"))[(ROWS.seg != "e") | (ROWS.arm != "C")]
    groups = Grouped(OLS(fourth_moments=True, lags=lags, missing="drop"), "seg")
    fit(in_batches(rows), formula="b ~ d + C(arm)", model=groups, weights="w")
    table = groups.results("pandas", cov_type=kind, statistics=True).set_index("seg")
    for key in "ne":
        own = rows[rows.seg == key]
        theirs = smf.wls("b ~ d + C(arm)", own, weights=own.w).fit(
            "qr", kind, {"maxlags": 2} if lags else None, True
        )
        for figure in "bse", "pvalues":
            ours = [table.loc[key, f"{figure}.{name}"] for name in theirs.params.index]
            assert ours == pytest.approx(list(getattr(theirs, figure)), rel=1e-9)
    assert np.isnan([table.loc["e", "bse.C(arm)[T.C]"], table.loc["s", "bse.d"]]).all()


@pytest.mark.parametrize(
    ("kind", "words"), [("HC1", "fourth_moments"), ("HC3", "regress"), ("HC9", "must be")]
)
def test_the_groups_table_refuses_errors_that_the_states_lack(kind, words):
    with pytest.raises(StreamolsError, match=words):
        fit(ROWS, formula="a ~ d", model=Grouped(OLS(), "paid")).results(cov_type=kind)
