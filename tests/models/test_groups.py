"""A model for each key, and the pooled and fixed effects fits."""

import datetime as dt
import math
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from reference import B_X, B_Y, digits, exact_fit, fit_digits, hard_case, learned
from river import checks, datasets

from streamols import OLS, DataError, DecayingOLS, Grouped, MergeError, RollingOLS, StreamolsError, from_bytes

SECOND = dt.timedelta(seconds=1)
TEMPLATES = [
    OLS(),
    OLS(fourth_moments=True),
    OLS(l2=0.5, fit_intercept=False),
    RollingOLS(20),
    DecayingOLS(9),
    RollingOLS(99 * SECOND),
    DecayingOLS(40 * SECOND),
]


def panel(length=600, firms=12, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"firm": rng.integers(firms, size=length), "year": rng.integers(9, size=length)})
    frame["a"], frame["b"] = rng.normal(size=length) + frame.firm, rng.normal(size=length) + frame.year
    y = (
        frame.a
        - frame.b
        + rng.normal(size=firms)[frame.firm] * (1 + frame.b)
        + np.sin(frame.year)
        + rng.normal(size=length)
    )
    return frame, np.array(y), rng.uniform(0.5, 2, length)


def by_row(groups, frame, y, w=None, t=None):
    for i, x in enumerate(frame.to_dict("records")):
        groups.learn_one(x, y[i], 1.0 if w is None else w[i], None if t is None else t[i])
    return groups


@pytest.mark.parametrize("learn", [learned, by_row])
@pytest.mark.parametrize("template", TEMPLATES, ids=str)
def test_each_group_is_the_model_of_its_rows(template, learn):
    frame, y, w = panel()
    frame, y[::17], w[::13] = frame.drop(columns="year"), np.nan, 0
    template, t = template.clone({"missing": "drop"}), np.arange(600.0) if template.timed else None
    groups = Grouped(template, "firm")
    for rows in np.array_split(np.arange(600), [0, 5, 300]):
        learn(groups, frame.iloc[rows], y[rows], w[rows], t=None if t is None else t[rows])
    table, predictions = groups.results("pandas").set_index("firm"), groups.predict_many(frame)
    assert (list(groups), groups.n_dropped) == (list(frame.firm.unique()), 36)
    for firm, rows in frame.groupby("firm").indices.items():
        alone = learned(
            template.clone(),
            frame.iloc[rows][["a", "b"]],
            y[rows],
            w[rows],
            **({} if t is None else {"t": t[rows]}),
        )
        expected, ours = alone.result(), groups[firm].result()
        assert (ours.params, ours.llf) == (
            pytest.approx(expected.params, rel=1e-13),
            pytest.approx(expected.llf, nan_ok=True),
        )
        assert ours.n_dropped == expected.n_dropped
        figures = [expected.nobs, expected.sigma2, *expected.params.values(), *expected.bse.values()]
        np.testing.assert_allclose(table.loc[firm].iloc[: len(figures)], figures, rtol=1e-13)
        np.testing.assert_allclose(predictions.iloc[rows], alone.predict_many(frame.iloc[rows]), rtol=1e-13)
        assert groups.predict_one(frame.iloc[rows[0]].to_dict()) == pytest.approx(
            predictions.iloc[rows[0]], rel=1e-13
        )


@pytest.mark.parametrize("case", ["epoch-ns", "tight-fit", "near-collinear"])
@pytest.mark.parametrize("count", [1, 3, 150])
def test_groups_are_exact(case, count):
    X, y = hard_case(case)
    keys = np.random.default_rng(0).integers(count, size=len(y))
    columns = {"key": keys, **dict(enumerate(X.T))}
    shards = [
        learned(Grouped(OLS(), "key"), {n: c[s] for n, c in columns.items()}, y[s])
        for s in np.array_split(np.arange(len(y)), 3)
    ]
    groups = sum(shards)
    for key, nobs, sigma2, *figures in groups.results().rows():
        truth = exact_fit(X[keys == key], y[keys == key])
        assert nobs == (keys == key).sum()
        assert digits([*figures, sigma2], [*truth.params, *truth.bse, truth.sigma2]) >= 14
    assert fit_digits(groups.pooled(), exact_fit(X, y)) >= 14


def test_a_large_skewed_batch():
    rng = np.random.default_rng(1)
    keys, (x, y) = rng.zipf(1.3, 400_000) * 7919, rng.normal(size=(2, 400_000))
    table = learned(Grouped(OLS(), "key"), {"key": keys, "x": x}, y).results()
    slope = (pl.cov("x", "y") / pl.var("x")).alias("slope")
    both = table.join(
        pl.DataFrame({"key": keys, "x": x, "y": y}).group_by("key").agg(slope, pl.len()), on="key"
    )
    assert len(both) == len(table) == len(np.unique(keys))
    assert (both["nobs"] == both["len"]).all()
    np.testing.assert_allclose(both["params.x"], both["slope"].fill_null(np.nan), rtol=1e-7)


@pytest.mark.parametrize("learn", [learned, by_row])
def test_no_group_stops_another(learn):
    frame = pd.DataFrame(
        {"g": [*"BBBBB", "one", "none", "two", "two", None, None], "x": [*B_X, 1, np.nan, 0, 1, 1, np.nan]}
    )
    groups = learn(Grouped(OLS(missing="drop"), "g"), frame, [*B_Y, 7, 1, 1, 3, 9, 9])
    rows = (
        groups.results().select("g", "nobs", "params.Intercept", "params.x", "sigma2").fill_nan(None).rows()
    )
    assert rows == [
        ("B", 5, 1.4, 0.8, 1.2),
        ("one", 1, 7, None, None),
        ("none", 0, None, None, None),
        ("two", 2, 1, 2, None),
    ]
    assert (groups.n_dropped, groups.dropped, groups["none"].result().n_dropped) == (3, {"x": 2, "g": 2}, 1)
    pooled = groups.pooled().predict_one({"x": 3})
    predictions = groups.predict_many({"g": ["B", "unseen", "none", None], "x": [5, 3, 3, 3]})
    np.testing.assert_array_equal(predictions, [5.4, pooled, pooled, np.nan])
    assert groups.predict_one({"g": "unseen", "x": 3}) == pooled
    assert math.isnan(groups.predict_one({"x": 3}))


def test_an_unseen_key_is_predicted_from_the_other_windows():
    groups = learned(Grouped(RollingOLS(5), "g"), {"g": [1] * 5, "x": B_X}, B_Y)
    assert groups.predict_many({"g": [1, 2], "x": [5, 5]}).tolist() == [5.4, 5.4]
    with pytest.raises(StreamolsError, match="no pooled fit"):
        groups.pooled()


@pytest.mark.parametrize("template", [OLS(), RollingOLS(9), DecayingOLS(9)], ids=str)
def test_errors_change_nothing(template):
    groups = learned(Grouped(template, "g"), {"g": [1] * 5, "x": B_X}, B_Y)
    before = groups.to_bytes()
    for act, message in [
        (lambda: groups.learn_many({"g": [1, 2, None], "x": [1, 2, 3]}, [1, 2, 3]), "row 2, column 'g'"),
        (lambda: groups.learn_many({"g": [1, 2], "z": [1, math.inf]}, [1, 2]), "row 1, column 'z'"),
        (lambda: groups.learn_many({"x": [1]}, [1]), "no such column"),
        (lambda: groups.learn_one({"x": 1}, 1), "column 'g'"),
        (lambda: groups.learn_one({"g": 3, "z": "a"}, 1), "column 'z'"),
        (lambda: groups.learn_one({"g": [3]}, 1), "cannot be a key"),
    ]:
        with pytest.raises(DataError, match=message):
            act()
    assert (groups.to_bytes(), len(groups), 3 in groups) == (before, 1, False)


DAYS = [dt.datetime(2024, 1, day) for day in (3, 1, 2)]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table, dict])
@pytest.mark.parametrize(
    "keys",
    [
        [7, -(2**62), 2**62],
        ["b", "a", "a long key, " * 9],
        [0.5, 2.0, -1.0],
        DAYS,
        [d.date() for d in DAYS],
        [True, False],
    ],
    ids=str,
)
def test_kinds_of_key(frame, keys):
    for extra in ([], [None]):
        groups = Grouped(OLS(missing="drop"), "k")
        groups.learn_many(frame({"k": [*keys, *extra, *keys]}), np.ones(2 * len(keys) + len(extra)))
        if not (frame is pd.DataFrame and extra and type(keys[0]) is int):  # pandas makes those floats
            assert groups.keys() == keys
        groups.learn_one({"k": keys[0]}, 1.0)
        assert groups.results()["nobs"].to_list() == [3] + [2] * (len(keys) - 1)
        assert groups.n_dropped == len(extra)


def test_category_keys_and_several_columns():
    for frame in (
        pd.DataFrame({"a": pd.Categorical(["y", "x", "y", None], ["x", "y", "z"]), "b": [1, 1, 2, 2]}),
        pl.DataFrame({"a": ["y", "x", "y", None], "b": [1, 1, 2, 2]}).cast({"a": pl.Categorical}),
        pa.table({"a": pa.array(["y", "x", "y", None]).dictionary_encode(), "b": [1, 1, 2, 2]}),
    ):
        groups = learned(Grouped(OLS(missing="drop"), ["a", "b"]), frame, [1, 2, 3, 4])
        assert groups.results().select("a", "b", "params.Intercept").rows() == [
            ("y", 1, 1),
            ("x", 1, 2),
            ("y", 2, 3),
        ]
        assert groups["y", 2].intercept == groups.predict_one({"b": 2, "a": "y"}) == 3


@pytest.mark.parametrize("template", [OLS(), OLS(fourth_moments=True)], ids=["arrays", "models"])
def test_merging_by_key_with_other_features_and_going_on(template):
    monday = learned(Grouped(template, "g"), {"g": ["q", "p", "p"], "x": [0, 1, 2]}, [9, 3, 2])
    tuesday = learned(
        Grouped(template, "g"), {"z": [1, 1, 5], "x": [0, 4, 0], "g": ["p", "p", "r"]}, [1, 4, 8]
    )
    total = monday + tuesday
    total.learn_one({"g": "p", "x": 3}, 5)
    assert (total["p"].intercept, total["p"].weights) == (26 / 15, {"x": 0.8, "z": -5 / 6})
    assert (total.keys(), total.pooled().filled, monday["p"].result().nobs) == (["q", "p", "r"], ["z"], 2)


def test_merges_that_are_refused():
    with pytest.raises(MergeError, match="by"):
        Grouped(OLS(), "a") + Grouped(OLS(), "b")
    with pytest.raises(MergeError, match="l2"):
        Grouped(OLS(), "a") + Grouped(OLS(l2=1), "a")
    windows = learned(Grouped(RollingOLS(3), "g"), {"g": [1]}, [1])
    with pytest.raises(MergeError, match="no common order"):
        windows += learned(Grouped(RollingOLS(3), "g"), {"g": [2, 1]}, [1, 1])
    assert windows.keys() == [1]


def test_b_in_clusters_across_shards():
    keys = np.array([*"aabbc"])
    shards = [
        learned(Grouped(OLS(), "g"), {"g": keys[s], "x": B_X[s]}, B_Y[s]) for s in (slice(3), slice(3, 5))
    ]
    assert sum(shards).pooled(cluster="g").bse == sum(shards).pooled("cluster").bse
    assert sum(shards).pooled("cluster").bse["x"] ** 2 == pytest.approx(36 / 625, rel=1e-15)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("cluster", [None, "firm", "year", ["firm", "year"]], ids=str)
@pytest.mark.parametrize("template", [OLS(), OLS(fourth_moments=True)], ids=["arrays", "models"])
def test_clustered_errors_agree_with_statsmodels(template, cluster, weighted):
    frame, y, w = panel()
    w = w if weighted else np.ones(len(y))
    frame["a"] = frame.a.round(3).mul(1024).round()
    labels = (frame.firm * 100 + frame.year) if cluster is None else frame[cluster]
    theirs = sm.WLS(y, sm.add_constant(frame[["a", "b"]]), w).fit(
        cov_type="cluster", cov_kwds={"groups": labels.to_numpy(), "use_correction": False}
    )
    fewest = np.min(labels.nunique())  # statsmodels' own correction would give each of two ways its own count
    errors = theirs.bse * math.sqrt(fewest / (fewest - 1) * (len(y) - 1) / theirs.df_resid)
    pvalues = 2 * scipy.stats.t.sf(abs(theirs.params / errors), fewest - 1)
    ours = learned(Grouped(template, ["firm", "year"]), frame, y, w).pooled("cluster", cluster)
    np.testing.assert_allclose([*ours.bse.values(), *ours.pvalues.values()], [*errors, *pvalues], rtol=1e-9)
    stamped = learned(Grouped(template, ["firm", "year"]), frame.assign(a=frame.a + 1.7e15), y, w).pooled(
        "cluster", cluster
    )
    assert (stamped.bse["a"], stamped.bse["b"]) == pytest.approx((ours.bse["a"], ours.bse["b"]), rel=1e-13)


@pytest.mark.parametrize("effects", [None, "firm"])
def test_fixed_effects_agree_with_a_dummy_for_each(effects):
    frame, y, w = panel()
    groups = learned(Grouped(OLS(), ["firm", "year"]), frame, y, w)
    frame["effect"] = frame.firm if effects else frame.firm * 100 + frame.year
    kept = frame.effect.duplicated(keep=False).to_numpy()
    frame, y, w = frame[kept], y[kept], w[kept]
    assert groups.within(effects=effects).n_singletons == 600 - len(y) == (0 if effects else 2)
    dummies, count = smf.wls("y ~ a + b + C(effect)", frame.assign(y=y), weights=w), frame.effect.nunique()
    ours, theirs = groups.within(effects=effects), dummies.fit()
    assert ours.params == pytest.approx(theirs.params[["a", "b"]].to_dict(), rel=1e-10)
    assert ours.bse == pytest.approx(theirs.bse[["a", "b"]].to_dict(), rel=1e-10)
    assert (ours.df_resid, ours.sigma2, ours.llf) == pytest.approx(
        (theirs.df_resid, theirs.scale, theirs.llf), rel=1e-10
    )
    for cluster in ("firm", "year"):
        theirs = dummies.fit(cov_type="cluster", cov_kwds={"groups": frame[cluster].to_numpy()})
        # statsmodels counts every dummy; Stata's xtreg does not count those that lie within clusters.
        nested = cluster == "firm" or not effects
        expected = theirs.bse[["a", "b"]] * ((len(y) - 2 - count) / (len(y) - 3)) ** (nested / 2)
        assert groups.within("cluster", cluster, effects).bse == pytest.approx(expected.to_dict(), rel=1e-9)


def test_fixed_effects_alias_what_does_not_vary_within():
    frame, y, _ = panel()
    frame = (
        frame.assign(a=frame.a + 1e4, size=frame.firm * 0.1)
        .assign(f=lambda f: f.a * 1.8 + 32)
        .drop(columns="year")
    )
    assert learned(Grouped(OLS(), "firm"), frame, y).within().aliased == ["size", "f"]


def test_too_few_clusters_and_bad_arguments():
    groups = learned(Grouped(OLS(), "g"), {"g": [1] * 5, "x": B_X}, B_Y)
    assert math.isnan(groups.pooled("cluster").bse["x"])
    assert "nobs" in Grouped(OLS(), "g").results().columns
    assert Grouped(OLS(), "g").within("cluster").nobs == 0
    for act in (
        lambda: groups.pooled("cluster", "x"),
        lambda: groups.pooled("nonrobust", cluster="g"),
        lambda: groups.within("HC1"),
        lambda: Grouped(groups[1], "g"),
    ):
        with pytest.raises(StreamolsError):
            act()


@pytest.mark.parametrize("template", [OLS, RollingOLS])
def test_formulas(template):
    frame = pd.DataFrame({"g": [1] * 4 + [2] * 4, "level": [*"aabbbbcc"]})
    groups = learned(Grouped(template(terms="C(level)"), "g"), frame, [1, 3, 4, 6, 4, 6, 9, 11])
    assert groups[2].result().params == {"Intercept": 5, "C(level)[T.c]": 5}
    new = {"g": [1, 2, 2], "level": [*"bca"]}
    np.testing.assert_array_equal(groups.predict_many(new), [5, 10, np.nan])
    assert math.isnan(groups.predict_one({"g": 2, "level": "a"}))


@pytest.mark.parametrize("template", [OLS, RollingOLS, DecayingOLS])
def test_rivers_checks(template):
    """They drop keys at random, which is a missing key; and it predicts NaN, which their comparisons refuse."""
    groups = Grouped(template(missing="drop"), "ordinal_date")
    for check in checks.yield_checks(groups):
        if check.__name__ != "check_learn_many_matches_learn_one":
            check(groups.clone())
    x, y = next(iter(datasets.TrumpApproval()))
    groups.learn_one(x, y)
    assert groups.predict_one(x) == y


def test_a_group_costs_at_most_twice_its_moments():
    keys, x = np.arange(200_000) % 100_000, np.arange(200_000.0)
    # Loads the kernels.
    learned(Grouped(OLS(), "g"), {"g": keys, "x": x}, x).learn_one({"g": 1, "x": 0.0}, 0.0)
    tracemalloc.start()
    groups = learned(Grouped(OLS(), "g"), {"g": keys, "x": x}, x)
    groups.learn_one({"g": 1, "x": 0.0}, 0.0)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    moments, key = 16 * (1 + 1 + 2 + 3 + 2), 32 + 8  # with two columns' magnitudes
    assert held / 100_000 <= 2 * moments + key


@pytest.mark.parametrize("template", [OLS, RollingOLS])
def test_a_group_without_the_baseline_has_no_contrasts(template):
    frame = pd.DataFrame({"g": [1] * 4 + [2] * 4, "level": [*"aabbbbcc"], "x": [0, 1] * 4})
    table = learned(Grouped(template(terms="x + C(level)"), "g"), frame, [1, 3, 4, 6, 4, 6, 9, 11]).results()
    params = table.select(pl.selectors.starts_with("params")).fill_nan(None)
    assert params.rows() == [(1, 3, None, 2), (None, None, None, 2)]


def test_a_key_is_the_same_from_any_library_and_can_be_saved():
    groups, month = Grouped(OLS(), "k"), pd.Period("2026-01", "M")
    for column in (np.array([10**9], "m8[ns]"), pd.Series([SECOND]), pl.Series([SECOND]), pd.Series([month])):
        groups.learn_many({"k": column}, [1.0])
    groups = from_bytes(groups.to_bytes())
    assert (len(groups), groups[SECOND].nobs, groups[month].nobs, groups.nobs) == (2, 3, 1, 4)


def test_a_group_that_underflows_gets_no_numbers():
    columns = {"g": [0] * 5 + [1] * 5, "x": np.r_[B_X, B_X * 1e-150]}
    table = learned(Grouped(OLS(), "g"), columns, np.tile(B_Y, 2)).results()
    assert table.select("sigma2", "params.Intercept").fill_nan(None).rows() == [(1.2, 1.4), (None, None)]
    assert math.isnan(RollingOLS(5).learn_path(np.tile(B_X, 2), np.r_[B_Y * 1e-170, B_Y]).sigma2[4])
