"""CR3 and the wild cluster bootstrap, against refits of the rows."""

import itertools
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from panels import panel, source_of
from reference import learned

from streamols import OLS, Grouped, StreamolsError, fit, regress

ROWS, FEATURES = panel(), ["x", "z1", "z2", "d"]
EFFECTS = [[], ["firm"], ["year"], ["firm", "year"], ["firm", "region", "year", "city"]]


def formula(effects, features=FEATURES):
    return " | ".join([f"y ~ {' + '.join(features)}", *[" + ".join(effects)] * bool(effects)])


def design(rows, effects, features=FEATURES):
    dummies = [pd.get_dummies(rows[effect]) for effect in effects]
    return pd.concat([rows[features], *dummies], axis=1).assign(ones=1).to_numpy(float)


def jackknife(rows, effects, cluster, features=FEATURES):
    root = np.sqrt(rows.w.to_numpy())
    X, y = design(rows, effects, features) * root[:, None], rows.y.to_numpy() * root
    masks = [rows[cluster] != key for key in [None, *rows[cluster].unique()]]
    whole, *others = (np.linalg.lstsq(X[mask], y[mask], rcond=1e-10)[0][: len(features)] for mask in masks)
    changes = np.array(others) - whole
    return changes.T @ changes * (len(others) - 1) / len(others)


def merged(rows, effects, cluster, **options):
    """From two shards' states, with no rows."""
    keys = list(dict.fromkeys([cluster, *effects]))
    a, b = (learned(Grouped(OLS(FEATURES), keys), part, part.y, part.w) for part in (rows[:250], rows[250:]))
    groups = b + a
    return groups.within(effects=effects, cluster=cluster, **options) if effects else groups.pooled(**options)


@pytest.mark.parametrize("effects", EFFECTS)
@pytest.mark.parametrize("cluster", ["firm", "region"])
@pytest.mark.sampled(3)
def test_cr3_is_the_jackknife(effects, cluster):
    far = ROWS.assign(x=ROWS.x + 2.0**30)
    expected = jackknife(far.assign(x=far.x - 2.0**30), effects, cluster)
    for result in (
        regress(far, formula(effects), cluster=cluster, cov_type="CR3", weights="w"),
        regress(far, formula(effects), cluster=cluster, cov_type="CR3", weights="w", weighting="frequency"),
        merged(far, effects, cluster, cov_type="CR3"),
    ):
        covariance = pd.DataFrame(result.cov_params()).loc[FEATURES, FEATURES]
        assert covariance.to_numpy() == pytest.approx(expected, rel=1e-8)
        assert (result.cov_type, result.df_inference) == ("CR3", ROWS[cluster].nunique() - 1)


def test_cr3_with_gaps_singletons_keys_and_targets():
    rows = ROWS.assign(
        x=ROWS.x.mask(ROWS.t % 9 == 0), firm=ROWS.firm.mask(ROWS.t == 5, 99), half=ROWS.t // 300
    )
    rows["region"] = rows.region.mask(rows.t % 50 == 1)
    options = {"cluster": "region", "cov_type": "CR3", "weights": "w", "missing": "drop"}
    results = regress(rows, "y + v ~ x + d | firm + year", by="half", **options)
    for (half, target), result in results.items():
        part = rows[rows.half == half].dropna().assign(y=rows[target])
        expected = jackknife(part, ["firm", "year"], "region", ["x", "d"]).diagonal() ** 0.5
        assert list(result.bse.values()) == pytest.approx(expected, rel=1e-8)
    alone = regress(part, "y ~ x + d | firm + year", **options)
    assert result.wild_bootstrap("x = 1", alpha=0.2) == pytest.approx(
        alone.wild_bootstrap("x = 1", alpha=0.2)
    )


def test_cr3_has_no_error_for_what_one_cluster_alone_identifies():
    rows = ROWS.assign(own=ROWS.d * (ROWS.firm == 3), few=ROWS.z1 * (ROWS.firm < 3))
    result = regress(rows, "y ~ x + few + own | year", cluster="firm", cov_type="CR3", weights="w")
    expected = jackknife(rows, ["year"], "firm", ["x", "few", "own"]).diagonal() ** 0.5
    assert list(result.bse.values()) == pytest.approx([*expected[:2], math.nan], nan_ok=True)
    assert "own: it cannot be estimated" in " ".join(result.notes)
    few = result.refit(cov_type="cluster").effective_clusters["few"]
    assert result.effective_clusters == pytest.approx({"few": few})
    assert math.isnan(result.wild_bootstrap("own").pvalue)


def bootstrap_by_refits(rows, effects, cluster, value):
    """The p-value that x has this value, over every pattern of signs."""
    root, codes = np.sqrt(rows.w.to_numpy()), pd.factorize(rows[cluster])[0]
    X, y = design(rows, effects) * root[:, None], (rows.y - value * rows.x).to_numpy() * root
    fitted, solver = X[:, 1:] @ np.linalg.pinv(X[:, 1:], 1e-10) @ y, np.linalg.pinv(X, 1e-10)
    signs = np.array(list(itertools.product([1, -1], repeat=codes.max() + 1)))
    ys = fitted + signs[:, codes] * (y - fitted)
    scores = ((ys - ys @ solver.T @ X.T) * solver[0]) @ np.eye(codes.max() + 1)[codes]
    t = np.abs(ys @ solver[0]) / np.linalg.norm(scores, axis=1)
    return np.mean(t >= t[0] * (1 - 1e-10))


@pytest.mark.parametrize("effects", EFFECTS)
@pytest.mark.sampled(2)
def test_the_bootstrap_and_its_interval_are_those_of_refits(effects):
    rows = ROWS.assign(group=ROWS.firm % 8)
    result = regress(rows, formula(effects), cluster="group", weights="w")
    test = result.wild_bootstrap("x = 1.1", alpha=0.1)
    assert (test.effect, test.reps) == (result.params["x"], 256)
    assert test.pvalue == bootstrap_by_refits(rows, effects, "group", 1.1)
    for end, outwards in (test.ci_lower, -1e-6), (test.ci_upper, 1e-6):
        inside, outside = (bootstrap_by_refits(rows, effects, "group", end + s * outwards) for s in (-1, 1))
        assert outside <= 0.1 < inside
    assert merged(rows, effects, "group", cov_type="cluster").wild_bootstrap("x", 1.1, 0.1) == pytest.approx(
        test
    )


@pytest.mark.parametrize("kind", ["files", "batches", "dask", "states"])
def test_random_signs_are_the_same_for_any_split(kind, tmp_path):
    shuffled, effects = ROWS.sample(frac=1, random_state=0), ["city"] if kind == "dask" else ["firm", "year"]
    options = {"cluster": "firm", "cov_type": "CR3", "weights": "w"}
    whole = regress(ROWS, formula(effects), **options)
    if kind == "states":
        split = merged(shuffled, effects, "firm", cov_type="CR3")
    else:
        split = regress(source_of(kind, shuffled, tmp_path), formula(effects), **options)
    test = whole.wild_bootstrap("z1", reps=999)
    assert split.bse == pytest.approx(whole.bse, rel=1e-9)
    assert split.wild_bootstrap("z1", reps=999) == pytest.approx(test, rel=1e-8)
    assert whole.wild_bootstrap("z1", reps=999, seed=1).ci_lower != test.ci_lower
    assert test.pvalue == pytest.approx(whole.pvalues["z1"], abs=0.06)


# From the wildboottest package, with the effects as dummies: its "13" errors, and of its 4,096 "11" replicates those
# whose |t| is above the sample's. Two more are the sample itself, which that package counts or not as rounding falls.
@pytest.mark.parametrize(
    ("effects", "errors", "above"),
    [
        ([], [0.0812432802487386, 0.08347179319175906, 0.10133033697950382, 0.10600079052851105], [2, 418]),
        (
            ["year", "city"],
            [0.06703428312875065, 0.0880725128312834, 0.11384149894433034, 0.07368008172034787],
            [0, 358],
        ),
    ],
)
def test_both_agree_with_wildboottest(effects, errors, above):
    result = regress(ROWS, formula(effects), cluster="year", cov_type="CR3")
    assert [result.bse[name] for name in FEATURES] == pytest.approx(errors, rel=1e-9)
    assert [4096 * result.wild_bootstrap(text).pvalue - 2 for text in ("z1", "x = 1.2")] == above


def test_five_clusters_can_reject_nothing():
    test = regress(ROWS, formula(["firm", "year"]), cluster="region").wild_bootstrap("d")
    assert test[1:] == (2 / 32, -math.inf, math.inf, 32)


def test_both_hold_their_size_with_eight_unequal_clusters():
    rng, cluster = np.random.default_rng(0), np.repeat(np.arange(8), np.arange(1, 9) ** 2)
    rejected = []
    for _ in range(15):
        columns = rng.normal(size=(8, 21))[cluster] + rng.normal(size=(len(cluster), 21))
        rows = pd.DataFrame(columns).add_prefix("v").assign(g=cluster)
        results = regress(rows, " + ".join(rows.columns[1:-1]) + " ~ v0", cluster="g", cov_type="CR3")
        rejected += [(r.pvalues["v0"] < 0.05, r.wild_bootstrap("v0").pvalue < 0.05) for r in results.values()]
    assert (np.mean(rejected, axis=0) <= 0.09).all()
    assert np.mean(rejected, axis=0)[1] >= 0.02


def clustered(text="y ~ x + d", **options):
    return regress(ROWS, text, **{"cluster": "firm"} | options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: clustered(cluster=["firm", "year"], cov_type="CR3"), "2 ways of clustering"),
        (lambda: clustered(cluster=["firm", "year"]).refit(cov_type="CR3"), "2 ways of clustering"),
        (lambda: clustered(cluster=None, cov_type="CR3"), "needs the column of clusters"),
        (lambda: clustered("y ~ x | d ~ z1", cov_type="CR3"), "two-stage"),
        (lambda: clustered(cov_type="CR3").refit(l2=1.0), "with a penalty"),
        (
            lambda: regress(panel(1800).eval("k = t % 600"), "y ~ x | k", cluster="firm", cov_type="CR3"),
            "600 dummies",
        ),
        (lambda: clustered("y ~ x | d ~ z1").wild_bootstrap("x"), "two-stage"),
        (lambda: clustered().refit(l2=1.0).wild_bootstrap("x"), "l2 > 0"),
        (lambda: clustered(cluster=["firm", "year"]).wild_bootstrap("x"), "in one way"),
        (lambda: clustered(cluster=None).wild_bootstrap("x"), "in one way"),
        (lambda: clustered().wild_bootstrap("x = d = 0"), "one restriction"),
        (lambda: clustered().wild_bootstrap("x", reps=0), "reps"),
        (lambda: pickle.loads(pickle.dumps(clustered())).wild_bootstrap("x"), "second pass"),
        (lambda: fit(ROWS, formula="y ~ x").result("CR3"), "needs clusters"),
    ],
)
def test_the_rest_is_refused(call, words):
    with pytest.raises(StreamolsError, match=words):
        call()
