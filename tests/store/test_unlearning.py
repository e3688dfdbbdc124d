"""Taking rows back gives the exact fit of the others to 13 digits, or is refused and changes nothing."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import HARD_CASES, digits, exact_fit, hard_case, learned
from streams import DESIGNS, KINDS, expected_fit, inputs, model_of, stream

from streamols import OLS, DataError, Grouped, MergeError, Moments, from_bytes


def assert_exact(model, X, y, w=None):
    truth = exact_fit(X, y, w)
    assert digits(list(model.result().params.values()), truth.params) >= 13
    assert digits([model.sigma2], [truth.sigma2]) >= 13


def taken_back(model, X, y, w=None):
    """Whether the rows were taken back. If not, nothing has changed."""
    before = model.to_bytes()
    try:
        model.unlearn_many(X, y, w)
    except MergeError as error:
        refusal = str(error)
    else:
        return True
    assert "13 digits" in refusal
    assert model.to_bytes() == before
    return False


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("route", ["one", "many", "minus"])
def test_the_fit_is_that_of_the_rows_that_are_left(design, keyed, route):
    rows, model = stream(), model_of("plain", design, keyed)
    gone, left = rows.iloc[::3], rows.drop(rows.index[::3])
    model.learn_many(*inputs(model, rows))
    X, y, w = inputs(model, gone)
    if route == "one":
        for row in zip(X.to_dict("records"), y, w, strict=True):
            model.unlearn_one(*row)
    elif route == "many":
        model.unlearn_many(X, y, w)
    else:
        model = from_bytes(model.to_bytes()) - learned(model.clone(), X, y, w)
    fresh = learned(model.clone(), *inputs(model, left))
    assert (model.n_dropped, model.dropped) == (fresh.n_dropped, fresh.dropped)
    for key, own in left.groupby("key") if keyed else [(None, left)]:
        result, expected = (model[key] if keyed else model).result(), expected_fit(model, own)
        assert result.nobs == expected.nobs
        assert list(result.params.values()) == pytest.approx(expected.params, rel=1e-11)
    if keyed and design != "ridge":
        assert model.within("cluster").bse == pytest.approx(fresh.within("cluster").bse, rel=1e-12)


@pytest.mark.parametrize("name", [case for case in HARD_CASES if case not in ("Wampler1", "Wampler2")])
def test_hard_problems_keep_their_digits_or_are_refused(name):
    X, y = hard_case(name)
    model = learned(OLS(), X, y)
    if taken_back(model, X[::5], y[::5]):
        assert_exact(model, np.delete(X, np.s_[::5], 0), np.delete(y, np.s_[::5]))
    else:
        assert name in ("Filip", "near-collinear", "tight-fit")


@given(st.integers(0, 2**32), st.integers(0, 14), st.integers(0, 2), st.sampled_from([0.0, 1e6, 1.7e9]))
def test_an_outlier_is_taken_back_exactly_or_not_at_all(seed, power, column, offset):
    rng = np.random.default_rng(seed)
    rows, w = rng.normal(size=(20, 3)) + offset, rng.uniform(0.5, 2, 20)
    rows[0, column] += 10.0**power
    model = learned(OLS(), rows[:, :2], rows[:, 2], w)
    if taken_back(model, rows[:1, :2], rows[:1, 2], w[:1]):
        assert_exact(model, rows[1:, :2], rows[1:, 2], w[1:])
    else:
        assert power > 5


def glitch_cases():
    rng = np.random.default_rng(5)
    x, noise = rng.normal(size=(2, 300))
    yield "five rows", np.c_[range(5), [1, 3, 2, 5, 4.0]]
    yield "two rows", np.c_[[1, 2], [1, 3.0]]
    yield "centred", np.c_[range(-2, 3), [-2, 0, -1, 2, 1.0]]
    yield "timestamps", np.c_[1.7e9 + 0.01 * x[:9], 1.7e9 + 0.01 * (x + noise)[:9]]
    yield "tight", np.c_[x[:9], (2 * x + 1e-7 * noise)[:9]]
    yield "close columns", np.c_[x[:9], (x + 1e-3 * noise)[:9], noise[9:18]]
    yield "tiny", 1e-30 * np.c_[x[:9], (x + noise)[:9]]
    yield "rare dummy", np.c_[x, np.arange(300) % 100 == 7, x + noise]


@pytest.mark.parametrize("rows", [pytest.param(rows, id=name) for name, rows in glitch_cases()])
@pytest.mark.parametrize("columns", [[-2], [-1], [-2, -1]], ids=["x", "y", "both"])
def test_a_glitch_of_any_size_is_taken_back_exactly_or_not_at_all(rows, columns):
    X, y = rows[:, :-1], rows[:, -1]
    clean, truth, outcomes = learned(OLS(), X, y), learned(OLS(), X, y).result(), set()
    if len(y) > 2:
        assert_exact(clean, X, y)
    for size in 3.4 * 10.0 ** np.r_[-40:40, 40:90:7]:
        glitch = rows[len(rows) // 2].copy()
        glitch[columns] = size
        if len(columns) > 1 and size > 2.0**64:  # a code for missing, which is never learned
            with pytest.raises(DataError, match="cannot be learned"):
                learned(OLS(), glitch[None, :-1], glitch[-1:])
            glitch[-1] /= 2
        model = clean + learned(OLS(), glitch[None, :-1], glitch[-1:])
        outcomes.add(done := taken_back(model, glitch[None, :-1], glitch[-1:]))
        if done:
            result = model.result()
            assert result.aliased == []
            for name, value in truth.params.items():
                assert result.params[name] == pytest.approx(value, rel=1e-13, abs=1e-25 * abs(y).max()), size
            assert result.sigma2 == pytest.approx(truth.sigma2, rel=1e-13, abs=0, nan_ok=True), size
    assert False in outcomes


@pytest.mark.parametrize("weighting", ["precision", "frequency"])
@pytest.mark.parametrize("weight", [1e6, 1e20, 1e38, 1e80])
def test_a_huge_weight_is_taken_back_exactly_or_not_at_all(weighting, weight):
    model = learned(OLS(weighting=weighting), np.arange(5.0)[:, None], [1, 3, 2, 5, 4])
    model.learn_one({0: 2.0}, 7.0, weight)
    if taken_back(model, np.array([[2.0]]), [7.0], [weight]):
        assert (model.intercept, model.weights[0], model.sigma2) == pytest.approx((1.4, 0.8, 1.2), rel=1e-13)
    else:
        assert weight > 1e6


@pytest.mark.parametrize("glitch", [1e16, 3.4e38])
def test_a_difference_of_models_refuses_what_a_glitch_has_erased(glitch):
    part = learned(OLS(), {"x": [2]}, [glitch])
    with pytest.raises(MergeError, match="13 digits"):
        learned(OLS(), {"x": range(5)}, [1, 3, 2, 5, 4]) + part - part


@pytest.mark.parametrize("carry", [lambda m: m, lambda m: from_bytes(m.to_bytes()), lambda m: m.clone() + m])
def test_the_cost_of_earlier_subtractions_is_carried(carry):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 1)), rng.normal(size=30)
    X[:2, 0] = 1e14, 1e7
    model, unworn = learned(OLS(), X, y), learned(OLS(), X[1:], y[1:])
    assert taken_back(unworn, X[1:2], y[1:2])
    model.learn_one({0: 1e7}, 0.0)
    assert taken_back(model, X[:1], y[:1])
    assert taken_back(model, X[1:2], y[1:2])
    assert not taken_back(carry(model), np.array([[1e7]]), [0.0])


def test_a_long_run_of_corrections_keeps_its_digits():
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(3000, 2)) + np.array([1.7e9, 0]), rng.normal(size=3000)
    model = learned(OLS(), X[:50], y[:50])
    for row in range(50, 3000):
        model.learn_one(dict(enumerate(X[row])), y[row])
        model.unlearn_one(dict(enumerate(X[row - 50])), y[row - 50])
    assert_exact(model, X[-50:], y[-50:])


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_taking_everything_back_leaves_a_blank_model(design, keyed, seed):
    rows, model = stream(40, seed=seed), model_of("plain", design, keyed)
    model.learn_many(*inputs(model, rows))
    assert (model - model).to_bytes() == model.clone().to_bytes()
    X, y, w = inputs(model, rows.sample(frac=1, random_state=seed))
    for row in zip(X.to_dict("records"), y, w, strict=True):
        model.unlearn_one(*row)
    assert model.is_blank
    assert model.to_bytes() == model.clone().to_bytes()


@pytest.mark.parametrize("keyed", [False, True])
def test_a_feature_or_level_whose_rows_have_gone_is_gone(keyed):
    rows = stream(30, gaps=0).assign(city=list("abc") * 10)
    sparse, levels = (
        Grouped(model, "key") if keyed else model for model in (OLS(), OLS(terms="a + C(city)"))
    )
    key = {"key": 0} if keyed else {}
    for a, y in zip(rows.a, rows.y, strict=True):
        sparse.learn_one(key | {"a": a}, y)
    sparse.learn_one(key | {"a": 0.3, "rare": 0.7}, 2.0)
    sparse.unlearn_one(key | {"a": 0.3, "rare": 0.7}, 2.0)
    assert sparse.feature_names == ["a"]
    levels.learn_many(rows, rows.y)
    levels.unlearn_many(rows[::3], rows.y[::3])  # the baseline
    fresh = learned(levels.clone(), rows[rows.city != "a"], rows.y[rows.city != "a"])
    ours, theirs = ((model.pooled() if keyed else model.result()).params for model in (levels, fresh))
    assert ours == pytest.approx(theirs, rel=1e-13)
    assert len(ours) == 3


def test_a_column_left_constant_is_aliased_and_an_exact_fit_has_no_residual():
    X = np.array([[0.1, 0.3], [0.1, 0.7], [0.1, 1.9], [0.1, 2.5], [5.3, 1.1]])
    y = np.array([*(4 * X[:4, 1]), -1.0])
    model = learned(OLS(), X, y)
    model.unlearn_many(X[4:], y[4:])
    assert (model.result().aliased, model.weights[1], model.sigma2) == ([0], 4.0, 0.0)


def test_a_group_whose_rows_have_gone_is_gone():
    rows, groups = stream(), model_of("plain", keyed=True)
    groups.learn_many(*inputs(groups, rows))
    groups.unlearn_many(*inputs(groups, rows[rows.key == 1]))
    assert sorted(groups) == [0, 2]
    assert len(groups.results()) == 2
    with pytest.raises(MergeError, match="no group 1"):
        groups.unlearn_one({"key": 1, "a": 0.0, "b": 0.0}, 0.0)


def test_moments_take_rows_back():
    rows, moments = stream(gaps=0)[["a", "ts"]], Moments()
    moments.update_many(rows)
    moments.unlearn_many(rows[:50])
    moments.unlearn_one(rows.iloc[50].to_dict())
    part = Moments()
    part.update_many(rows[51:60])
    left, centred = moments - part, rows[60:] - [0, 1.7e9]
    assert left.nobs == 90
    assert left.mean == pytest.approx(rows[60:].mean().to_dict(), rel=1e-14)
    assert pd.DataFrame(left.cov()).to_numpy() == pytest.approx(centred.cov().to_numpy(), rel=1e-13)


@pytest.mark.parametrize(
    ("take", "words"),
    [
        (lambda m: m.unlearn_one({"a": 100.0}, 1.0), "'a'.*negative sum of squares"),
        (lambda m: m.unlearn_one({"a": 1.0}, 100.0), "negative sum of squares"),
        (lambda m: m.unlearn_one({"a": 1.0, "new": 1.0}, 1.0), "'new'.*negative sum of squares"),
        (lambda m: m.unlearn_one({"a": 1.0}, 1.0, w=9.0), "negative count or weight"),
        (lambda m: m.unlearn_many({"a": [1.0] * 5}, [1.0] * 5), "negative count"),
        (lambda m: m.unlearn_many({"a": [0, 1, 2, 4]}, [0, 1, 3, 3]), "did not learn these very rows"),
        (lambda m: m.__isub__(OLS(l2=1.0)), "cannot subtract models that differ in l2"),
    ],
)
def test_rows_that_cannot_have_been_learned_are_refused(take, words):
    model = OLS()
    for a, y in enumerate([0, 1, 3, 3]):
        model.learn_one({"a": a}, y)
    before = model.to_bytes()
    with pytest.raises(MergeError, match=words):
        take(model)
    assert model.to_bytes() == before


def test_a_table_that_lacks_a_column_is_refused():
    rows = stream(gaps=0)
    model = learned(OLS(), rows[["a", "b"]], rows.y)
    with pytest.raises(MergeError, match=r"'b'.*lack it"):
        model.unlearn_many(rows[["a"]][:3], rows.y[:3])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "plain"])
@pytest.mark.parametrize("keyed", [False, True])
def test_other_models_say_why_they_never_subtract(kind, keyed):
    model = model_of(kind, keyed=keyed)
    for take in (lambda: model - model, lambda: model.unlearn_many(*inputs(model, stream()))):
        with pytest.raises(MergeError, match="fourth_moments" if kind == "fourth" else "never subtracts"):
            take()


@pytest.mark.parametrize("by", [None, "key"])
def test_invalid_rows_are_taken_back_from_their_count(by):
    rows = pd.DataFrame({"key": 0, "x": [0, 1, np.inf, 3, 4, np.inf, 6, 7], "y": [1, 3, 2, 5, 4, 6, 9, 7]})
    model = OLS(["x"], invalid="drop")
    (model := Grouped(model, by) if by else model).learn_many(rows, rows.y)
    model.unlearn_many(rows[:3], rows.y[:3])
    assert (model.nobs, model.dropped) == (4, {"x": 1})
    with pytest.raises(MergeError, match="dropped"):
        model.unlearn_one({"key": 0, "x": 1.0}, np.inf)
    model.unlearn_many(rows[3:5], rows.y[3:5])
    model.unlearn_many(rows[6:], rows.y[6:])
    assert (model.nobs, model.dropped) == (0, {"x": 1})
