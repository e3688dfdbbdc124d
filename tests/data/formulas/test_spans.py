"""Formulas that span the same columns give the same fit, with instruments and effects too.

The reference codes nothing: a term is the product of its numbers and a dummy for every cell of its categories.
"""

import itertools
import os
import pickle

import numpy as np
import pandas as pd
import pytest

from streamols import OLS, Grouped, StreamolsError, fit, regress

TRIALS = int(os.environ.get("FUZZ_TRIALS", "60"))
ROWS = 400
SPELLINGS = {
    "g": ["C(g)", "C(g, Treatment(1))"],
    "h": ["C(h)", "I(h > 0)"],
    "j": ["C(j)", "C(j, Treatment(2))"],
    "e": ["C(e)", "I(e == 1)"],
}


def random_rows(rng):
    rows = {
        name: rng.integers(0, count, ROWS) for name, count in {"g": 3, "h": 2, "j": 3, "f": 7, "t": 5}.items()
    }
    rows |= {name: rng.normal(size=ROWS) for name in "xuz"}
    rows["d"] = rows["z"] + rows["j"] + rows["x"] + rng.normal(size=ROWS)
    rows["e"] = (rows["z"] + rows["j"] + rng.normal(size=ROWS) > 1).astype(int)
    return pd.DataFrame(rows | {"y": rows["d"] + rows["g"] * rows["x"] + rng.normal(size=ROWS)})


def basis(rows, terms):
    """Orthonormal columns that span the terms. The empty term is the constant."""
    columns = [np.zeros(ROWS)]
    for term in terms:
        choices = [
            [rows[name].to_numpy()]
            if name in "xuzd"
            else list(np.eye(7)[rows[name]].T[: rows[name].max() + 1])
            for name in term
        ]
        columns += [np.prod([np.ones(ROWS), *parts], axis=0) for parts in itertools.product(*choices)]
    left, values, _ = np.linalg.svd(np.array(columns).T, full_matrices=False)
    return left[:, values > 1e-9]


def random_terms(rng, count, heads=("",), names="ghxu"):
    terms = (
        rng.choice(heads) + "".join(rng.permutation(list(names))[: rng.integers(heads == ("",), 3)])
        for _ in range(count)
    )
    return list({frozenset(term): "".join(rng.permutation(list(term))) for term in terms}.values())


def test_any_formula_gives_the_fit_of_the_columns_that_it_spans():
    with_instruments = 0
    for seed in range(TRIALS):
        rng = np.random.default_rng(seed)
        rows, spelt = random_rows(rng), {name: rng.choice(choices) for name, choices in SPELLINGS.items()}
        controls, effects = (
            random_terms(rng, rng.integers(1, 4)),
            [[], [], ["f"], ["f", "t"], ["fh"]][seed % 5],
        )
        endogenous = random_terms(rng, rng.integers(0, 3), ("d", "e"), "hx")
        instruments = random_terms(rng, rng.integers(2, 5), ("z", "j"), "ghx") if endogenous else []
        if endogenous and rng.random() < 0.3:  # one that the controls may span already
            instruments += [term for term in random_terms(rng, 1) if set(term) not in map(set, controls)]
        has_intercept = rng.random() < 0.5
        given, inside, outside = (
            " + ".join(":".join(spelt.get(name, name) for name in term) for term in terms)
            for terms in (controls, endogenous, instruments)
        )
        parts = [given if has_intercept else f"0 + {given}", " + ".join(map("^".join, effects))]
        formula = "y ~ " + " | ".join(filter(None, [*parts, inside and f"{inside} ~ {outside}"]))

        exogenous, y = controls + effects + [""] * has_intercept, rows.y.to_numpy()
        X = basis(rows, exogenous + endogenous)
        Z = basis(rows, exogenous + instruments) if endogenous else X
        is_identified = np.linalg.matrix_rank(Z.T @ X, 1e-9) == X.shape[1]
        try:
            result = regress(rows, formula)
        except StreamolsError as error:
            assert not is_identified or "name it among the controls" in str(error), (seed, formula)  # noqa: PT017
            continue
        assert is_identified, (seed, formula)
        fitted = X @ np.linalg.lstsq(Z.T @ X, Z.T @ y, rcond=None)[0]
        assert result.ssr == pytest.approx(((y - fitted) ** 2).sum(), rel=1e-7), (seed, formula)
        assert result.df_resid == ROWS - X.shape[1], (seed, formula)
        predicted = np.asarray(result.predict_many(rows if not endogenous else rows.drop(columns=["z", "j"])))
        assert np.abs(predicted - fitted).max() < 1e-7 * np.abs(fitted).max(), (seed, formula)
        with_instruments += bool(endogenous)
    assert with_instruments > TRIALS / 3


def small_iv():
    n = np.arange(24)
    rows = {"g": n % 2, "h": n // 2 % 2, "j": n // 8, "d": n // 8 + (n % 3 == 0)}
    return rows | {"y": 10 + 2 * rows["d"], "x": np.sin(n), "z": n // 8 + np.cos(n)}


def test_the_controls_are_coded_alone_and_the_instruments_after_them():
    rows = small_iv()
    result = regress(rows, "y ~ 0 + C(g):C(h) | d ~ C(j)")
    assert list(result.params.values()) == pytest.approx([10, 10, 10, 10, 2])
    assert list(regress(rows, "y ~ x:C(g) | d ~ z + x").params) == [
        "Intercept",
        "x:C(g)[0]",
        "x:C(g)[1]",
        "d",
    ]
    whole = regress(rows, "y ~ 0 + C(g):C(h) + d + C(j)")
    assert whole.two_stage("d", "C(j)").params == pytest.approx(result.params)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + d:x | d ~ z", "as in d + d:x ~ z + z:x"),
        ("y ~ x + I(d**2) | g | d ~ z", "as in d + I(d**2) ~ z + I(z**2)"),
        ("y ~ d | log1p(d) ~ z", "d is made from the endogenous log1p(d)"),
        ("y ~ x | d ~ z + d:z", "cannot be an instrument"),
        ("y ~ 0 + x | d ~ 1 + z", "share the intercept"),
        ("y ~ x | d ~ 0 + z", "share the intercept"),
    ],
)
def test_nothing_made_from_an_endogenous_variable_passes_for_exogenous(formula, message):
    with pytest.raises(StreamolsError) as caught:
        regress(small_iv(), formula)
    assert message in str(caught.value)


def test_an_endogenous_column_that_the_effects_explain_needs_no_instrument():
    result, expected = (regress(small_iv(), f"y ~ x | g | {inside} ~ z") for inside in ("d + I(2 * g)", "d"))
    assert (result.aliased, result.params["d"]) == (["I(2 * g)"], pytest.approx(expected.params["d"]))


def test_a_baseline_that_no_row_has_is_an_error_once_all_rows_are_in():
    rows = small_iv() | {"arm": ["old", "new"] * 12}
    for formula in "y ~ C(arm, Treatment('Old'))", "y + x ~ C(arm, Treatment('Old')) | h | d ~ z":
        with pytest.raises(StreamolsError, match=r"no fitted row has 'Old'.*the levels are \['new', 'old'\]"):
            regress(rows, formula)
    assert list(fit(rows, formula="y ~ C(arm, Treatment('Old'))").weights) == ["C(arm)[T.old]"]


def test_two_stages_from_a_result_refuse_that_too():
    with pytest.raises(StreamolsError, match="d:x is made from the endogenous d"):
        regress(small_iv(), "y ~ x + d:x + d + z").two_stage("d", "z")
    assert regress(small_iv(), "y ~ x | d + d:x ~ z + z:x").params["d"] == pytest.approx(2)


EVENT = {
    "id": np.repeat([0, 1, 2, 3], 3),
    "period": np.tile([1, 2, 3], 4),
    "treat": np.repeat([0, 0, 1, 1], 3),
    "y": np.array([0, 0, 0, 1, 1, 1, 0, 1, 5, 1, 2, 8.0]),
}


@pytest.mark.parametrize("term", ["C(period, Treatment(2)):treat", "C(treat):C(period, Treatment(2))"])
@pytest.mark.parametrize("rest", ["| id + period", "+ C(id) + C(period)"])
def test_the_named_baseline_is_the_one_that_is_aliased(term, rest):
    params = regress(EVENT, f"y ~ {term} {rest}").params
    by_period = {
        name.split("2))[")[1].removeprefix("T.")[0]: value
        for name, value in params.items()
        if "Treatment" in name and ":" in name and value == value
    }
    assert by_period == pytest.approx({"1": -1, "3": 5})


@pytest.mark.parametrize("lone", [0.3, 7.0, 1e9])
@pytest.mark.parametrize("elsewhere", [0.0, 0.1])
def test_a_feature_that_varies_only_in_a_singleton_is_aliased_within_groups(lone, elsewhere):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"f": [*np.repeat(range(9), 6), 9], "t": [*np.tile(range(3), 18), 0], "s": elsewhere})
    rows = rows.assign(x=rng.normal(size=55), y=rng.normal(size=55))
    rows.loc[54, "s"] = lone
    model = Grouped(OLS(), by=["f", "t"])
    model.learn_many(rows.drop(columns="y"), rows.y)
    for effects in ["f"], ["f", "t"]:
        result, expected = model.within(effects=effects), regress(rows[:54], f"y ~ x | {' + '.join(effects)}")
        assert (result.aliased, result.n_singletons) == (["s"], 1)
        assert (result.params["x"], result.bse["x"]) == pytest.approx(
            (expected.params["x"], expected.bse["x"])
        )


def test_stages_go_with_clusters_a_pandas_index_and_pickle():
    rows = random_rows(np.random.default_rng(0))
    cells = {f"c{n}": 1.0 * (rows.g * 2 + rows.h == n) for n in range(6)}
    spelt_out = rows.assign(**cells, j1=1.0 * (rows.j == 1), j2=1.0 * (rows.j == 2))
    expected = regress(spelt_out, f"y ~ 0 + {' + '.join(cells)} | d ~ j1 + j2", cluster=["f", "t"])
    result = regress(rows.set_index(["f", "t"]), "y ~ 0 + C(g):C(h) | d ~ C(j)", cluster="f+t")
    for ours in result, pickle.loads(pickle.dumps(result)):
        assert (ours.params["d"], ours.bse["d"]) == pytest.approx((expected.params["d"], expected.bse["d"]))
        assert np.asarray(ours.predict_many(rows)) == pytest.approx(
            np.asarray(expected.predict_many(spelt_out))
        )
        assert "\x1f" not in str(ours.summary())
    assert result.first_stage["d"].ssr == pytest.approx(expected.first_stage["d"].ssr)
