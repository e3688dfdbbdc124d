"""The fit with effects, against rational arithmetic on dummies."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from effect_cases import (
    assert_exact,
    chain,
    exact_fit,
    levels_of,
    model_of,
    panel,
    with_numbers,
    without_singletons,
)
from inference_data import close, values
from reference import digits

from streamols import OLS, DataError, Grouped, StreamolsError, from_bytes
from streamols.data.tables import Table
from streamols.effects import equations
from streamols.effects.absorbed import absorbed_in
from streamols.inference.result import regression_in

FEATURES = ["stamp", "x"]


def _islands():
    rows = panel(300, 40, 6)
    island = rows.unit % 3
    return rows.assign(firm=rows.firm + 6 * island, region=island)


def _cohorts():
    rows = panel(300, 9, 4, 7)
    return with_numbers({"cohort": rows.unit, "year": rows.year, "age": rows.year - rows.unit + 9})


def _trade():
    source, rest = np.divmod(np.arange(6 * 5 * 4), 20)
    return with_numbers({"source": source, "sink": rest // 4, "year": rest % 4})


CASES = {
    "one": (panel(), "unit"),
    "two": (panel(), "year + unit"),
    "three": (panel(), "unit + firm + year"),
    "pairs": (panel(), "unit + firm^year"),
    "nested": (panel(), "firm + unit + firm^year + year"),
    "chain": (chain(), "unit + firm"),
    "chain and years": (chain(60), "unit + firm + year"),
    "chain behind a larger effect": (
        chain(12, 12).assign(visit=lambda r: np.arange(len(r)) // 8),
        "visit + unit + firm",
    ),
    "islands": (_islands(), "unit + firm + year + region"),
    "age, period and cohort": (_cohorts(), "age + year + cohort"),
    "trade": (_trade(), "source^year + sink^year + source^sink"),
    "singletons": (panel(300, 130, 60), "unit + firm + year"),
}


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(3)
def test_every_route_has_13_digits_and_the_true_rank(case, weights):
    (rows, effects), rng = CASES[case], np.random.default_rng(1)
    terms, listed = f"stamp + x | {effects}", effects.split(" + ")
    truth, whole = exact_fit(rows, FEATURES, listed, weights), model_of(rows, terms, weights)
    shards = [
        model_of(part, terms, weights) for _, part in rows.groupby(rng.integers(7, size=len(rows)) ** 2 // 9)
    ]
    singly = OLS(terms=terms)
    for row in rows.to_dict("records"):
        singly.learn_one(row, row["y"], row.get(weights, 1.0))
    groups = Grouped(OLS(FEATURES), sorted({name for effect in listed for name in effect.split("^")}))
    groups.learn_many(rows, rows.y, weights and rows[weights])
    within = groups.within(effects=listed)
    for result in (
        whole.result(),
        singly.result(),
        sum(from_bytes(s.to_bytes()) for s in shards).result(),
        within,
    ):
        assert_exact(result, truth)
        assert result.n_singletons == len(rows) - truth.nobs
    assert (whole.nobs, whole.sigma2) == (len(rows), whole.result().sigma2)
    np.testing.assert_allclose(within.predict_many(rows), whole.predict_many(rows), 0, 1e-8)


@pytest.mark.parametrize("seed", range(40))
def test_sparse_panels_have_the_rank_of_their_dummies(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 35, rng.integers(1, 5))
    rows = with_numbers({f"e{n}": rng.integers(size, size=50) for n, size in enumerate(sizes)}, seed)
    effects = list(rows.columns[: len(sizes)])
    result, kept = model_of(rows, f"1 | {'+'.join(effects)}", "w").result(), without_singletons(rows, effects)
    assert (result.nobs, result.n_singletons) == (len(kept), 50 - len(kept))
    if len(kept):
        dummies = pd.get_dummies(kept[effects].astype(str), dtype=float).to_numpy() * np.sqrt(
            kept[["w"]].to_numpy()
        )
        target = kept.y * np.sqrt(kept.w)
        solved, _, rank, _ = np.linalg.lstsq(dummies, target)
        assert (result.absorbed, result.df_resid) == (rank, len(kept) - rank)
        assert result.ssr == pytest.approx(((target - dummies @ solved) ** 2).sum(), 1e-9, 1e-18)


def _stamped(rows):
    return rows.assign(stamp=np.round(rows.stamp * 1e9))


def _sessions(rows):
    return rows.assign(stamp=1.7e9 + 5e5 * rows.unit + rows.x**2)


def _bridged(rows):
    bridges = rows.firm % 20 == 0
    return rows.assign(w=np.where(bridges, 2.0**-34, rows.w), y=rows.y + 1e3 * (rows.firm // 20))


HARD = {
    "nanoseconds": _stamped,
    "levels far apart": _sessions,
    "tight fit": lambda r: r.assign(y=3 * r.x + 100 * np.cos(r.firm) + 1e-6 * np.sin(r.y)),
    "near collinear": lambda r: r.assign(stamp=r.x + r.firm + r.unit + 1e-6 * np.sin(r.y)),
    "mixed scales": lambda r: r.assign(stamp=r.stamp * 1e60, x=r.x * 1e-70, w=r.w * 2.0**-80),
    "wild weights": lambda r: r.assign(w=2.0 ** (r.w * 8 - 16).round()),
    "light bridges": _bridged,
    "a light level": lambda r: r.assign(w=np.where(r.firm == 3, 2.0**-100, 1.0)),
}


@pytest.mark.parametrize("case", HARD)
@pytest.mark.parametrize("rows", [chain(60), panel(400, 50, 8)], ids=["chain", "mixed"])
def test_hard_numbers(rows, case):
    rows = HARD[case](rows)
    halves = [model_of(rows[half::2], "stamp + x | unit + firm", "w") for half in (0, 1)]
    assert_exact(sum(halves).result(), exact_fit(rows, FEATURES, ["unit", "firm"], "w"))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.slow
def test_rounding_on_a_long_chain_does_not_pass_for_a_redundancy(threads, monkeypatch):
    monkeypatch.setattr("streamols.threads._limit", threads)
    rows = chain(60_000)
    assert model_of(rows, "x | unit + firm + year").result().absorbed == 120_000 + 60_001 + 4 - 2
    # An age of five levels has the constant and one more in common with the others: it is a year less a cohort.
    rows["age"] = rows.year - rows.unit % 2
    assert model_of(rows, "x | unit + firm + year + age").result().absorbed == 120_000 + 60_001 + 4 + 5 - 4


def test_a_long_chain_in_large_batches():
    """Whatever adds to the effects leaves the fit alone."""
    rows, rng = chain(20_000), np.random.default_rng(0)
    rows[["x", "y"]] = rng.integers(-99, 99, (len(rows), 2))
    moved = rows.assign(x=rows.x + 1000 * rows.firm + rows.unit**2, y=rows.y + rows.firm**2 + 1.7e9)
    ours, theirs = (model_of(own, "x | unit + firm + year").result() for own in (moved, rows))
    assert ours.absorbed == 40_000 + 20_001 + 4 - 2
    assert digits([ours.params["x"], ours.sigma2], [theirs.params["x"], theirs.sigma2]) >= 13


@pytest.mark.parametrize("rows", [chain(), panel()], ids=["chain", "mixed"])
def test_what_the_effects_explain_is_aliased(rows):
    rows = rows.assign(size=np.exp(rows.firm / 50), both=rows.unit * 0.1 + rows.firm / 7 + 1e4, one=3.3)
    rows["later"] = rows.stamp + 86400 * rows.firm
    result = model_of(rows, "size + both + stamp + one + x + later + C(firm) | unit + firm", "w").result()
    assert [name for name in result.names if name not in result.aliased] == FEATURES
    assert_exact(result.refit(FEATURES), exact_fit(rows, FEATURES, ["unit", "firm"], "w"))
    assert "explained by the effects" in result.summary()
    perfect = model_of(rows.assign(y=rows.both), "x | unit + firm").result()
    assert abs(perfect.params["x"]) < 1e-11 > perfect.sigma2


def test_lost_digits_are_refused():
    rows = panel()
    faint = rows.assign(x=1e12 * rows.unit + rows.x * 10)
    with pytest.raises(DataError, match=r"'x'.*more between the effects' levels.*Grouped.within"):
        model_of(faint, "x | unit").result()
    groups = Grouped(OLS(["x"]), ["unit", "firm"])
    groups.learn_many(faint, faint.y)
    assert_exact(groups.within(effects=["unit", "firm"]), exact_fit(faint, ["x"], ["unit", "firm"]))
    with pytest.raises(DataError, match=r"'x'.*code for missing"):
        model_of(rows.assign(x=np.where(rows.unit == 3, 1e20, rows.x)), "x | unit").result()
    with pytest.raises(DataError, match="underflow"):
        model_of(rows.assign(x=rows.x * 1e-140), "x | unit").result()


def test_a_solve_that_does_not_converge_is_an_error(monkeypatch):
    rows = chain(60)
    with pytest.raises(StreamolsError, match="does not converge"):
        model_of(rows.assign(w=2.0 ** (rows.w * 24 - 48).round()), "x | unit + firm", "w").result()
    monkeypatch.setattr(equations, "MOST_STEPS", 2)
    with pytest.raises(StreamolsError, match="does not converge"):
        model_of(panel(), "x | unit + firm").result()


def test_past_the_limit_of_probes_the_degrees_of_freedom_are_too_few_and_say_so(monkeypatch):
    rows, effects = CASES["trade"]
    exact = model_of(rows, f"x | {effects}").result()
    monkeypatch.setattr(equations, "MOST_PROBES", 2)
    bounded = model_of(rows, f"x | {effects}").result()
    assert (bounded.df_resid, bounded.params) == (exact.df_resid - 1, pytest.approx(exact.params))
    assert ["More may be" in result.summary() for result in (exact, bounded)] == [False, True]


def test_the_search_for_redundancies_shares_the_solve_for_the_columns(monkeypatch):
    solved, solve = [], equations.Equations.solve

    def counting(self, right):
        solved.append(right.any(axis=0).sum())
        return solve(self, right)

    monkeypatch.setattr(equations.Equations, "solve", counting)
    rows, effects = CASES["three"]
    assert_exact(model_of(rows, f"x | {effects}").result(), exact_fit(rows, ["x"], effects.split(" + ")))
    assert solved[0] == 4  # x, y and the two probes


def test_singletons_go_one_after_another():
    path = np.arange(40)  # each row leaves the next one alone
    tail = with_numbers(
        {"unit": 100 + (path + 1) // 2, "firm": np.where(path < 2, 0, 100 + path // 2), "year": path % 5}
    )
    core, rows = panel(), pd.concat([panel(), tail.assign(g="only here")]).fillna({"g": "a"})
    rows.loc[rows.year == 1, "g"] += "b"
    ours, theirs = (
        model_of(own, "x + C(g) | unit + firm", "w").result() for own in (rows, rows[: len(core)])
    )
    assert ours.n_singletons - theirs.n_singletons == 40
    assert ours.names == ["C(g)[T.ab]", "x"]
    for name in ("nobs", "llf", "rsquared_overall", "sigma2", "df_resid"):
        assert getattr(ours, name) == close(getattr(theirs, name), 1e-13)
    assert ours.effects("firm") == pytest.approx(theirs.effects("firm"))
    assert ours.predict_many(tail.assign(g="a")).isna().all()
    nothing = model_of(tail, "x | unit + firm + year").result()
    assert (nothing.nobs, nothing.n_singletons, nothing.absorbed, nothing.effects("unit")) == (0, 40, 0, {})
    assert "Singletons left out" in nothing.summary()


def test_frequency_weights_are_copies_of_rows():
    rows = panel(300, 130, 60).assign(w=lambda r: np.ceil(r.w / 2))
    result = model_of(rows, "stamp + x | unit + firm + year", "w", weighting="frequency").result()
    assert result.n_singletons
    assert_exact(result, exact_fit(rows.loc[rows.index.repeat(rows.w)], FEATURES, ["unit", "firm", "year"]))


def test_effects_are_the_coefficients_of_dummies():
    rows = panel(400, 30).assign(stamp=lambda r: r.stamp - 1.7e9, firm=lambda r: "f" + r.firm.astype(str))
    ours = model_of(rows, "stamp + x | unit + firm + year", "w").result()
    theirs = smf.wls("y ~ 0 + C(unit) + C(firm) + C(year) + stamp + x", rows, weights=rows.w).fit()
    for name in ("unit", "firm", "year"):
        expected = theirs.params.filter(like=f"C({name})").tolist()
        assert list(ours.effects(name)) == sorted(set(rows[name]))
        np.testing.assert_allclose(values(ours.effects(name)), [0.0] * (name != "unit") + expected, 0, 1e-8)
    with pytest.raises(StreamolsError, match="no effect 'x'; it has 'unit', 'firm', 'year'"):
        ours.effects("x")
    with pytest.raises(StreamolsError, match="needs fixed effects"):
        OLS().result().effects("firm")


@pytest.mark.parametrize("case", ["pairs", "islands", "trade", "singletons"])
def test_effects_add_up_to_predictions_whose_residuals_are_the_fits(case):
    rows, effects = CASES[case]
    model = model_of(rows, f"stamp + x | {effects}")
    result, kept = model.result(), without_singletons(rows, effects.split(" + "))
    predictions = model.predict_many(rows)
    assert predictions.dropna().index.equals(kept.index)
    assert ((kept.y - predictions) ** 2).sum() == close(result.ssr, 1e-13)
    total = kept[FEATURES] @ values(result.params)
    for effect in effects.split(" + "):
        constants = result.effects(effect)
        total += [constants[key if len(key) > 1 else key[0]] for key in levels_of(kept, effect)]
    np.testing.assert_allclose(total, predictions[kept.index], 0, 1e-7)
    for label, row in zip(rows.index[:20], rows.to_dict("records"), strict=False):
        assert [model.predict_one(row), result.predict_one(row)] == close([predictions[label]] * 2, 1e-13)


def test_what_the_data_do_not_fix_is_not_predicted():
    islands = model_of(_islands(), "1 | unit + firm")
    asked = {"unit": [0, 0, 0, 999, 1], "firm": [1, 7, 999, 1, 7]}
    assert np.isnan(islands.predict_many(asked)).tolist() == [False, True, True, True, False]
    cohorts = model_of(_cohorts(), "1 | age + year + cohort")
    assert not math.isnan(cohorts.predict_one({"age": 9, "year": 3, "cohort": 3}))
    assert math.isnan(cohorts.predict_one({"age": 10, "year": 3, "cohort": 3}))
    assert math.isnan(OLS(terms="x | g").predict_one({"x": 1, "g": 1}))


@pytest.mark.parametrize("case", ["chain and years", "singletons"])
def test_the_levels_coefficients_take_the_effects_out_of_each_row(case):
    rows, effects = CASES[case]
    absorbed = absorbed_in(regression_in(model_of(rows, f"stamp + x | {effects}")).solution.state)
    lines = absorbed.locate(Table(rows))
    kept = without_singletons(rows, effects.split(" + "))
    assert rows.index[(lines >= 0).all(axis=0)].equals(kept.index)
    assert lines.min() == (-2 if case == "singletons" else 0)
    cells, columns = (
        absorbed.coefficients.cells[lines[:, kept.index]],
        np.c_[np.ones(len(kept)), kept[[*FEATURES, "y"]]],
    )
    left = np.apply_along_axis(
        math.fsum, 0, np.concatenate([columns[None], -cells[:, :, 0], -cells[:, :, 1]])
    )
    dummies, near = (
        pd.get_dummies(kept[effects.split(" + ")].astype(str), dtype=float),
        columns - [0, 1.7e9, 0, 0],
    )
    expected = near - dummies.to_numpy() @ np.linalg.lstsq(dummies, near)[0]
    assert (np.abs(left - expected).max(axis=0) <= 1e-10 * np.maximum(expected.std(axis=0), 1)).all()
    assert absorbed.locate(Table({"unit": [None, -5], "firm": ["a", "b"], "year": [1.5, np.nan]})).max() == -1
