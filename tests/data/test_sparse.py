"""Categories, sparse matrices and sparse rows, which cost only their entries and give the dense results."""

import datetime as dt
import pickle
import threading
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from reference import as_rows, digits, exact_fit, exact_gram, fit_digits, learned, rational
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import streamols
from streamols import OLS, DataError, DecayingOLS, Grouped, Moments, RollingOLS, StreamolsError
from streamols.core.scatter import gram_of_entries
from streamols.data.batch import Batch, Split, array_source
from streamols.data.sparse import compressed_source
from streamols.sklearn import OLSRegressor

ROWS = 1500


@pytest.fixture(autouse=True)
def by_entries(monkeypatch):
    """Small inputs take the routes of large ones."""
    monkeypatch.setattr(streamols.core.state, "_ENTRIES_OVERHEAD", -1e9)
    monkeypatch.setattr(streamols.core.solve, "_FEW_CELLS", 0)
    monkeypatch.setattr(streamols.data.formulas.batches, "_SURVEY_ROWS", 400)
    monkeypatch.setattr(streamols.data.formulas.batches, "_REMEMBERED_ROWS", 1000)
    monkeypatch.setattr(streamols.threads, "_WORTH_A_THREAD", 1000)
    monkeypatch.setattr(streamols.threads, "_limit", 3)


def sample(width=12, seed=0):
    """Timestamps in the first column, and a fifth of the other cells filled at very different scales."""
    rng = np.random.default_rng(seed)
    X = (
        rng.normal(size=(ROWS, width))
        * (rng.random((ROWS, width)) < 0.15)
        * 10.0 ** rng.integers(-5, 5, width)
    )
    y = X @ (1 / X.std(axis=0)) + np.arange(ROWS) + 1e-3 * rng.normal(size=ROWS)
    X[:, 0] = 1.7e18 + 1e9 * np.arange(ROWS)
    return X, y, rng.lognormal(sigma=3, size=ROWS)


def by_sparse_row(model, X, y, w=None, kind=dict):
    for i, x in enumerate(as_rows(X.toarray() if sp.issparse(X) else X)):
        model.learn_one(
            kind({name: value for name, value in x.items() if value}), y[i], 1.0 if w is None else w[i]
        )
    return model


def figures(model):
    result = model.result()
    return {
        **result.params,
        **{("bse", n): v for n, v in result.bse.items()},
        "s": result.sigma2,
        "l": result.llf,
    }


def same(expected):
    return pytest.approx(expected, rel=1e-14, abs=0, nan_ok=True)


@pytest.mark.parametrize("learn", [learned, by_sparse_row])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
def test_sparse_features_are_exact(intercept, weighted, learn):
    X, y, w = sample()
    w = w if weighted else None
    model, truth = learn(OLS(fit_intercept=intercept), sp.csr_array(X), y, w), exact_fit(X, y, w, intercept)
    assert fit_digits(model.result(), truth) >= 14
    expected = rational(np.c_[np.ones((ROWS, int(intercept))), X]) @ truth.exact_params
    assert digits(model.predict_many(sp.csr_array(X)), map(float, expected)) >= 14


@pytest.mark.parametrize("weighted", [False, True])
def test_categories_and_their_slopes_are_exact(weighted):
    rng = np.random.default_rng(0)
    g, h, t = rng.integers(4, size=ROWS), rng.integers(3, size=ROWS), 1.7e9 + np.arange(ROWS)
    x, w = rng.normal(size=ROWS) + 1e4, rng.lognormal(size=ROWS) if weighted else None
    y = g * x + h + t + rng.normal(size=ROWS)
    G, H = g[:, None] == np.arange(4), h[:, None] == np.arange(3)
    X, frame = np.c_[G[:, 1:], H[:, 1:], t, x[:, None] * G], {"g": g, "h": h, "t": t, "x": x}
    model, truth = learned(OLS(terms="C(g) + C(h) + t + x:C(g)"), frame, y, w), exact_fit(X, y, w)
    assert fit_digits(model.result(), truth) >= 14
    expected = rational(np.c_[np.ones(ROWS), X]) @ truth.exact_params
    assert digits(model.predict_many(frame), map(float, expected)) >= 14


def test_a_column_that_is_sparse_only_where_it_hardly_counts():
    """Its few rows have nearly all the weight, so it is nearly constant, and cannot be summed about 0."""
    X, y, _ = sample(4)
    heavy = np.arange(ROWS) % 10 == 0
    X[:, 1], w = heavy * (1e12 + np.random.default_rng(0).normal(size=ROWS)), np.where(heavy, 1.0, 1e-40)
    assert fit_digits(learned(OLS(), sp.csr_array(X), y, w).result(), exact_fit(X, y, w)) >= 14


def test_many_like_rows_keep_an_exact_dependence():
    rng, length = np.random.default_rng(0), 1_000_000
    frame = {"g": rng.integers(3, size=length), "x": rng.choice([0.1, 0.7, -0.8], length)}
    model = learned(OLS(terms="C(g) + x:C(g) + I(2*x)"), frame, rng.normal(size=length), 0.1)
    assert len(model.result().aliased) == 1


@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_array, sp.coo_array, sp.lil_matrix, sp.dok_array])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, bool])
def test_formats_and_types(form, dtype):
    X, y, _ = sample()
    X = np.clip(X[:, 1:] * 1e5, -99, 99).astype(dtype)
    assert figures(learned(OLS(), form(X), y)) == same(figures(learned(OLS(), X, y)))


def test_repeated_entries_add_up_and_the_matrix_is_left_alone():
    X = sp.csr_array(([1.0, 2, 3, 4, 5, 6], [2, 0, 2, 1, 1, 0], [0, 3, 3, 5, 6, 6]), (5, 3))
    assert figures(learned(OLS(), X, [1, 3, 2, 5, 4])) == same(
        figures(learned(OLS(), X.toarray(), [1, 3, 2, 5, 4]))
    )
    assert X.nnz == 6


MODELS = [
    OLS(l2=0.5),
    OLS(weighting="frequency"),
    OLS(fourth_moments=True),
    OLS(features=[3, 1]),
    OLS(terms="Q(1) + I(Q(2)**2)"),
    RollingOLS(700),
    DecayingOLS(400),
    DecayingOLS(dt.timedelta(seconds=400)),
]


@pytest.mark.parametrize("template", MODELS, ids=str)
def test_every_model_learns_a_sparse_matrix_as_the_dense_one(template):
    X, y, w = sample(6)
    X[::50, 3], y[::70], w[::9] = np.nan, np.nan, 0.0
    template, outcomes = template.clone({"missing": "drop"}), []
    for form in (np.array, sp.csr_array):
        t = [
            {"t": np.arange(ROWS)[rows]} if template.timed else {} for rows in (slice(900), slice(900, None))
        ]
        model = learned(template.clone(), form(X[:900]), y[:900], w[:900], **t[0])
        path = model.learn_path(form(X[900:]), y[900:], w[900:], **t[1])
        model = model if model.spec.order_matters else model + model
        outcomes.append([figures(model), model.dropped, path.params, model.predict_many(form(X))])
    dense, sparse = outcomes
    assert sparse == [*map(same, dense)]


def test_groups_and_moments_of_a_sparse_matrix():
    X, y, w = sample(5)
    X[:, 2] = np.arange(ROWS) % 3
    dense, sparse = (learned(Grouped(OLS(), 2), form(X), y, w) for form in (np.array, sp.csr_array))
    assert sparse.results().to_numpy() == same(dense.results().to_numpy())
    assert sparse.predict_many(sp.csr_array(X)) == same(dense.predict_many(X))
    moments = Moments()
    moments.update_many(sp.csr_array(X))
    assert list(moments.mean.values()) == pytest.approx(X.mean(axis=0), rel=1e-12)


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "missing"), (np.inf, "not finite"), (1e99, "beyond")]
)
def test_a_bad_entry_is_named(value, message):
    X, y, _ = sample()
    model = learned(OLS(), X, y)
    before, X[1200, 7] = model.to_bytes(), value
    with pytest.raises(DataError, match=f"row 1200, column 7.*{message}"):
        model.learn_many(sp.csr_array(X), y)
    assert model.to_bytes() == before
    if value != 1e99:
        with pytest.raises(DataError, match="row 1200, column 7"):
            model.predict_many(sp.csr_array(X))


def test_matrices_that_are_refused():
    for X, message in [
        (sp.coo_array(np.ones(3)), "rows and columns"),
        (sp.csr_array(np.ones((3, 2), complex)), "real numbers"),
        (sp.csr_array((3, 2**20)), "more than the limit"),
    ]:
        with pytest.raises(StreamolsError, match=message):
            OLS().learn_many(X, [1, 2, 3])


@pytest.mark.parametrize("learn", [learned, by_sparse_row])
def test_extreme_entries_are_refused(learn):
    X, y, _ = sample()
    X[777, [3, 5]] = 1e30
    with pytest.raises(DataError, match="extreme values in 3 and 5"):
        learn(OLS(), sp.csr_array(X), y).result()


def test_gaps_and_unseen_levels_under_a_formula():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": rng.choice([*"abcdefghijklmnopqrst"], ROWS), "x": rng.normal(size=ROWS)})
    frame.loc[[5, 450, 1400], "g"], frame.loc[[450, 700], "x"], y = None, np.nan, rng.normal(size=ROWS)
    frame.loc[700, "g"] = "only in a dropped row"
    model, by_row = (
        learned(OLS(terms="x*C(g)", missing="drop"), frame, y),
        OLS(terms="x*C(g)", missing="drop"),
    )
    for x, target in zip(frame.to_dict("records"), y, strict=True):
        by_row.learn_one(x, target)
    whole = frame.dropna()
    dummies = pd.get_dummies(whole.g, drop_first=True).to_numpy()
    dense = learned(OLS(), np.c_[dummies, whole.x, dummies * whole[["x"]].to_numpy()], y[whole.index])
    for ours in (model, by_row):
        assert list(figures(ours).values()) == same(list(figures(dense).values()))
        assert (ours.n_dropped, ours.dropped) == (4, {"g": 3, "x": 2})
    predictions = model.predict_many(frame.assign(x=frame.x.fillna(1.0)))
    assert np.flatnonzero(predictions.isna()).tolist() == [5, 450, 700, 1400]
    with pytest.raises(DataError, match="row 5, column 'g'"):
        OLS(terms="x*C(g)").learn_many(frame, y)


def test_behind_one_hot_encoder():
    rng = np.random.default_rng(0)
    X, y = rng.integers(30, size=(ROWS, 3)), rng.normal(size=ROWS)
    ours = make_pipeline(OneHotEncoder(), OLSRegressor(l2=2.0)).fit(X, y)
    theirs = make_pipeline(OneHotEncoder(sparse_output=False), Ridge(2.0)).fit(X, y)
    assert ours.predict(X) == pytest.approx(theirs.predict(X), abs=1e-12)
    assert len(make_pipeline(OneHotEncoder(), OLSRegressor()).fit(X, y)[-1].result().aliased) == 3


def one_hot_rows(count, levels, seed=0):
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=count), rng.integers(levels, size=(count, 1)) == np.arange(levels)]
    return X, X @ np.arange(levels + 1) + rng.normal(size=count)


@pytest.mark.parametrize("kind", [dict, Counter])
def test_sparse_rows_with_all_else_between_them(kind):
    X, y = one_hot_rows(ROWS, 150)
    model, done = OLS(missing="drop"), 0
    steps = [
        lambda: model.learn_one({0: None, "never": 1}, 1.0),
        lambda: model.learn_one({0: 1.0, "never": 1}, 1.0, 0.0),
        lambda: model.predict_one({0: 1.0}),
        lambda: model.learn_many(X[:0], y[:0]),
        lambda: model + model,
        lambda: pickle.dumps(model),
        lambda: model.mutate({"l2": 0.0}),
        lambda: None,
    ]
    for step, stop in zip(steps, [60, 120, 130, 200, 260, 330, 400, ROWS], strict=True):
        by_sparse_row(model, X[done:stop], y[done:stop], kind=kind)
        step()
        done = stop
    assert figures(model) == same(figures(learned(OLS(), X, y)))
    assert (model.n_dropped, sorted(model.result().filled)) == (1, list(range(1, 151)))


def test_a_new_key_among_sparse_rows_is_checked_at_once():
    X, y = one_hot_rows(200, 30)
    model = by_sparse_row(OLS(max_features=33, target="price"), X, y)
    row = {0: 1.0, "new": 1.0}
    model.learn_one(row, 1.0)
    row["new"] = 5.0  # the model has its own copy
    for x, message in [
        ({0: 1.0, "Intercept": 1.0}, "constant"),
        ({0: 1.0, "price": 1.0}, "target"),
        ({0: 1.0, "other": "a"}, "not a number"),
        ({0: 1.0, "a": 1.0, "b": 1.0}, "limit of 33"),
    ]:
        with pytest.raises(StreamolsError, match=message):
            model.learn_one(x, 1.0)
    assert (model.nobs, len(model.weights)) == (201, 32)
    assert model.predict_one({0: 1.0, "new": 1.0}) == pytest.approx(1.0)


def test_threads_lose_no_sparse_row():
    (X, y), model = one_hot_rows(6000, 200), OLS()
    parts = np.array_split(np.arange(6000), 3)
    threads = [threading.Thread(target=by_sparse_row, args=(model, X[rows], y[rows])) for rows in parts]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        model.feature_names, model.nobs  # noqa: B018
    assert figures(model) == pytest.approx(figures(learned(OLS(), X, y)), rel=1e-13, nan_ok=True)


def test_the_sums_of_levels_and_of_their_pairs():
    rng = np.random.default_rng(0)
    Z, w, (firm, year) = rng.normal(size=(ROWS, 2)) + 1e9, rng.random(ROWS), rng.integers(5, size=(2, ROWS))
    dummies = np.c_[firm[:, None] == range(5), year[:, None] == range(5)]
    rows = sp.csr_matrix(np.c_[dummies, Z[:, 0]])
    source = compressed_source(rows.indptr, rows.indices, rows.data, 11)
    batch = Batch(tuple(range(11)), [source, array_source(Z[:, 1]), array_source(w)], ROWS, weighted=True)
    sums = gram_of_entries(
        Split(batch, source, source.crowded), source, np.array([0, 11, 12]), np.full(2, 1e9)
    )
    errors = rational(sums[:13, :, :13]).sum(axis=1) - exact_gram(np.c_[np.ones(ROWS), dummies, Z - 1e9], w)
    assert max(abs(errors[0, 1:11]).max(), abs(np.triu(errors)[1:11]).max()) < 1e-28
