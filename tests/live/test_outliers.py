"""The gate: what it sets aside, that the fit is that of the rest, and that no route or batching changes either."""

import pickle

import numpy as np
import pandas as pd
import pytest
from dirty_streams import FILL, dirty
from interrupts import assert_whole_after_any_interrupt
from river import datasets
from streams import DESIGNS, KINDS, by_row, expected_fit, inputs, model_of, stream

from streamols import (
    OLS,
    DecayingOLS,
    Grouped,
    MergeError,
    ResidualDrift,
    RollingOLS,
    StateError,
    StreamolsError,
    fit,
    from_bytes,
)
from streamols.live import gate
from streamols.store import storage
from streamols.store.arrays import ArrayTable

DROP = {"outliers": "drop"}
every_model = pytest.mark.parametrize(
    "model", [OLS(**DROP), RollingOLS(200, **DROP), DecayingOLS(100, **DROP)], ids=lambda m: type(m).__name__
)


def figures(model):
    result = model.result()
    return [result.nobs, result.sigma2, *result.params.values(), *result.bse.values()]


def set_aside(model, X, y, w=None, t=None):
    return np.flatnonzero(model.clone().learn_path(X, y, w, t, scores=True).outlier).tolist()


@every_model
@pytest.mark.parametrize(
    "kind",
    ["spike", "first row", "first six", "spikes", "burst", "fill in x", "fill in all", "glitches in x"],
)
def test_dirt_costs_only_itself(kind, model):
    data, model, told = dirty(kind), model.clone(), model.clone({"outliers": "keep"})
    path = model.learn_path(data.X, data.y, scores=True)
    truth = told.learn_path(data.X[~data.is_dirty], data.y[~data.is_dirty])
    assert path.outlier[20:].tolist() == data.is_dirty[20:].tolist()
    assert model.result().n_outliers == model.n_dropped == data.is_dirty.sum()
    np.testing.assert_allclose(path.prediction[~data.is_dirty][20:], truth.prediction[20:], 1e-13)
    np.testing.assert_allclose(figures(model), figures(told), 1e-13)
    assert f"outliers: {data.is_dirty.sum()}." in str(model.result().summary())


@pytest.mark.parametrize(
    ("kind", "most"), [("small shift", 8), ("large shift", 42), ("flip", 15), ("louder", 30), ("stuck", 0)]
)
def test_a_real_change_is_believed_after_a_few_rows(kind, most):
    data, model = dirty(kind), DecayingOLS(100, **DROP)
    ours, plain = (each.learn_path(data.X, data.y) for each in (model, DecayingOLS(100)))
    assert model.n_dropped <= most
    assert data.rows_off(ours.prediction) <= data.rows_off(plain.prediction) + most


def test_clean_rows_are_lost_about_once_in_a_million():
    rng, fleet = np.random.default_rng(0), Grouped(DecayingOLS(100, **DROP), "key")
    a, b, noise = rng.normal(size=(3, 1_000_000))
    fleet.learn_many({"key": np.arange(len(a)) % 64, "a": a, "b": b}, a - b + noise)
    assert fleet.n_dropped <= 4


@every_model
def test_rare_dummies_new_levels_and_features_that_wake_are_news(model):
    rng, row = np.random.default_rng(1), np.arange(6000)
    x, noise = rng.normal(size=(2, 6000))
    holiday, woken = 1.0 * (row % 1900 == 50), np.where(row < 3000, 7.0, 7 + x**2)
    X = pd.DataFrame({"x": x, "holiday": holiday, "woken": woken, "late": (row > 4000) * 1e6 * x**3})
    lost = set_aside(model, X, x + 40 * holiday + 2 * woken + noise)
    assert set(lost) <= {
        *range(3001, 3006),
        *range(4002, 4006),
    }  # while a first small step is all that is known
    X = pd.DataFrame({"x": x, "g": np.where(row % 1900 == 50, "a", np.where(row > 5000, "b", "c"))})
    assert (
        set_aside(model.clone({"terms": "x + C(g)"}), X, x + 40 * (X.g == "a") - 90 * (X.g == "b") + noise)
        == []
    )


@every_model
def test_a_fill_value_in_a_stuck_feature_is_no_news(model):
    x, noise = np.random.default_rng(2).normal(size=(2, 100))
    stuck = np.full(100, 20.0)
    stuck[[5, 60]] = FILL
    model = model.clone()
    model.learn_many({"x": x, "stuck": stuck}, x + noise)
    assert (model.n_dropped, np.isnan(model.result().params["stuck"])) == (2, True)


@every_model
def test_a_fit_with_no_noise_keeps_its_rows_and_follows_a_change(model):
    x = np.arange(1000) / 7 % 13
    y = 0.3 + 0.7 * x
    y[200] = 1e6
    assert set_aside(model, x, y) == [200]
    lost = set_aside(model, x, y + (np.arange(1000) >= 500))
    assert lost[:2] == [200, 500]
    assert lost[-1] < 640
    assert set_aside(model, x, x * (np.arange(1000) >= 500))[:1] != [500]


def test_a_light_row_may_be_further_off_but_a_count_of_rows_is_no_closer():
    x, noise = np.random.default_rng(3).normal(size=(2, 400))
    w = np.where(np.arange(400) % 50 == 49, 1e-4, 1.0)
    assert set_aside(OLS(**DROP), x, x + noise / w**0.5, w) == []
    assert set_aside(OLS(**DROP), x, x + noise / w**0.5, w * 1e-12) == []
    assert len(set_aside(OLS(**DROP), x, x + noise / w**0.5)) >= 6
    assert set_aside(OLS(weighting="frequency", **DROP), x, x + noise, np.where(w < 1, 50, 1)) == []


@every_model
@pytest.mark.parametrize("terms", ["x + d", "x + C(d)", "x + C(1 - d)"])
@pytest.mark.parametrize("every", [3, 20])
def test_a_shift_in_a_rare_effect_is_believed_while_spikes_are_not(model, terms, every):
    (x, noise), row = np.random.default_rng(6).normal(size=(2, 1500)), np.arange(1500)
    d, is_spike = 1 * (row % every == 2), row % 60 == 40
    X, y = pd.DataFrame({"x": x, "d": d}), x + np.where(row < 500, 3, 13) * d + noise
    if "1 - d" in terms:  # the rare level is the baseline
        X, terms = X.assign(d=1 - d), "x + C(d)"
    model, plain = model.clone({"terms": terms}), model.clone({"terms": terms, "outliers": "keep"})
    flags = model.learn_path(X, y + 100 * is_spike, scores=True).outlier
    plain.learn_many(X[~is_spike], y[~is_spike])
    assert flags[is_spike].all()
    assert flags[~is_spike].sum() <= 8
    assert model.weights == pytest.approx(plain.weights, abs=0.5)


@every_model
@pytest.mark.parametrize("spike", [-999, 50])
@pytest.mark.parametrize("at", [5, 35])
def test_a_dummys_first_row_does_not_shut_out_the_rest(model, spike, at):
    (x, noise), d = np.random.default_rng(7).normal(size=(2, 2000)), 1.0 * (np.arange(2000) % 70 == at)
    X, y = pd.DataFrame({"x": x, "d": d}), x + 3 * d + noise
    y[at], y[at + 70] = spike, FILL
    model, plain = model.clone(), model.clone({"outliers": "keep"})
    model.learn_many(X, y)
    is_kept = ~np.isin(
        np.arange(2000), [at + 70, at + 140]
    )  # the first row to disagree is not believed alone
    plain.learn_many(X[is_kept], y[is_kept])
    assert model.n_dropped == 2
    assert model.weights["d"] == pytest.approx(plain.weights["d"])


@every_model
@pytest.mark.parametrize("spike", [-999, 50])
def test_a_spike_on_a_dummys_second_row_is_set_aside_and_opens_no_gate(model, spike):
    (x, noise), d = np.random.default_rng(7).normal(size=(2, 600)), 1.0 * (np.arange(600) % 70 == 35)
    y, spikes = x + 3 * d + noise, [105, 107, 245]
    y[spikes] = spike
    assert set_aside(model, pd.DataFrame({"x": x, "d": d}), y) == spikes


@every_model
@pytest.mark.parametrize("dummies", [1, 3])
def test_a_shift_in_a_rare_case_that_is_coded_by_zeros_is_believed(model, dummies):
    (x, noise), row = np.random.default_rng(10).normal(size=(2, 1500)), np.arange(1500)
    is_rare, is_spike = row % 20 == 2, row % 60 == 40
    X = pd.DataFrame({f"d{j}": 1.0 * (~is_rare & (row % dummies == j)) for j in range(dummies)}).assign(x=x)
    y = x + np.where(row < 500, 3, 13) * is_rare + noise
    model, plain = model.clone(), model.clone({"outliers": "keep"})
    flags = model.learn_path(X, y + 100 * is_spike, scores=True).outlier
    plain.learn_many(X[~is_spike], y[~is_spike])
    assert flags[is_spike].all()
    assert flags[~is_spike].sum() <= 8
    assert model.intercept == pytest.approx(plain.intercept, abs=0.5)


def test_the_review_keeps_light_rows_and_a_rare_dummys_row():
    (x, noise), row = np.random.default_rng(8).normal(size=(2, 40)), np.arange(40)
    w, d = np.where(row % 10 == 3, 1e-4, 1.0), 1.0 * (row == 5)

    def lost(y, w=None, **settings):
        model = OLS(**DROP, **settings)
        model.learn_many({"x": x[:20], "d": d[:20]}, y[:20], None if w is None else w[:20])
        return model.n_dropped

    assert lost(x + noise / w**0.5, w) == lost(x + noise, 1 / w) == lost(x + 50 * d + noise) == 0
    assert lost(x + 50 * (d + (row == 9)) + noise) == lost(x + FILL * d + noise) == 1
    assert lost(x + 100 * (w < 1) + noise, w * 1e4, weighting="frequency") == 2


@pytest.mark.parametrize("after", range(6))
def test_a_spike_after_a_long_gap_under_decay_is_taken_out(after):
    (x, noise), row = np.random.default_rng(9).normal(size=(2, 200)), np.arange(200)
    t, y, is_clean = row + 1000 * (row >= 150), x + noise, row != 150 + after
    y[~is_clean] = 500
    batched, single, truth = DecayingOLS("35s", **DROP), DecayingOLS("35s", **DROP), DecayingOLS("35s")
    batched.learn_path({"x": x}, y, t=t)
    for value, target, time in zip(x, y, t.tolist(), strict=True):
        single.learn_one({"x": value}, target, t=time)
        single = from_bytes(single.to_bytes()) if time == 1160 else single
    truth.learn_many({"x": x[is_clean]}, y[is_clean], t=t[is_clean])
    for model in (batched, single):
        assert model.n_dropped == 1
        np.testing.assert_allclose(figures(model), figures(truth), 1e-6)


def test_min_periods_does_not_leave_the_gate_open():
    data = dirty("spike", length=100, at=30)
    assert set_aside(OLS(min_periods=60, **DROP), data.X, data.y) == [30]


def test_a_window_that_has_emptied_starts_afresh():
    x, noise = np.random.default_rng(4).normal(size=(2, 200))
    later = np.arange(200) >= 100
    t, y = np.arange(200) + 5000 * later, x + noise + 1000 * later
    y[103] = FILL
    batched, single, truth = RollingOLS("500s", **DROP), RollingOLS("500s", **DROP), OLS()
    batched.learn_many({"x": x}, y, t=t)
    for value, target, time in zip(x, y, t.tolist(), strict=True):
        single.learn_one({"x": value}, target, t=time)
    truth.learn_many({"x": x[later & (y < FILL)]}, y[later & (y < FILL)])
    for model in (batched, single):
        assert model.n_dropped == 1
        np.testing.assert_allclose(figures(model), figures(truth), 1e-13)


@pytest.mark.parametrize(
    ("data", "features"),
    [
        (
            datasets.TrumpApproval(),
            ["ordinal_date", "gallup", "ipsos", "morning_consult", "rasmussen", "you_gov"],
        ),
        (datasets.ChickWeights(), ["time", "chick", "diet"]),
    ],
    ids=["polls", "chicks"],
)
def test_real_series_lose_few_rows_and_predict_as_well(data, features):
    X, y = pd.DataFrame([x for x, _ in data])[features], np.array([y for _, y in data], float)
    screened = DecayingOLS(50, **DROP)
    ours, plain = (
        abs(model.learn_path(X, y).prediction - y)[30:].mean() for model in (screened, DecayingOLS(50))
    )
    assert screened.n_dropped < 0.01 * len(y)
    assert ours < 1.02 * plain


# Every combination, with dirt in the first rows and later.


def dirty_rows(length=260, jitter=0):
    rows = stream(length, keys=2, jitter=jitter)
    counts = rows.index[rows[["a", "y"]].notna().all(axis=1) & (rows.w > 0)]
    rows.loc[counts[[3, 70, 71, 150]], "y"], rows.loc[counts[[12, 100, 190]], "a"] = 1e9, FILL
    return rows, counts[[3, 12, 70, 71, 100, 150, 190]]


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize(("kind", "design"), [(k, d) for k in KINDS for d in DESIGNS][::3])
def test_any_mix_of_routes_keeps_the_same_rows_and_fits_them_exactly(kind, design, keyed):
    (rows, dirt), settings = dirty_rows(jitter=5), DROP | {"drift": ResidualDrift(), "outlier_limit": 9}
    whole, mixed = (model_of(kind, design, keyed, **settings) for _ in range(2))
    path = whole.learn_path(*inputs(whole, rows), scores=True)
    for step, part in enumerate(np.split(np.arange(len(rows)), [2, 9, 16, 75, 95, 96, 130, 200, 230])):
        if step % 3 == 0:
            by_row(mixed, rows.iloc[part])
        elif step % 3 == 1:
            mixed.learn_many(*inputs(mixed, rows.iloc[part]))
        else:
            own = mixed.learn_path(*inputs(mixed, rows.iloc[part]), scores=True).to_frame("pandas")
            pd.testing.assert_frame_equal(own, path.to_frame("pandas").iloc[part], rtol=1e-9)
        mixed = pickle.loads(pickle.dumps(mixed)) if step % 2 else mixed
    assert set(np.flatnonzero(path.outlier)) == set(dirt[2:])
    clean = rows.drop(dirt)
    for model in (whole, mixed):
        assert model.n_dropped == len(dirt) + rows[["a", "y"]].isna().any(axis=1).sum()
        for key, own in clean.groupby("key") if keyed else [(None, clean)]:
            truth = expected_fit(model, own)
            expected = [truth.nobs, truth.sigma2, *truth.params, *truth.bse]
            np.testing.assert_allclose(figures(model[key] if keyed else model), expected, 1e-9)


@pytest.mark.parametrize("delay", [None, 3])
@pytest.mark.parametrize("kind", ["plain", "window", "timed-decay"])
def test_no_output_looks_ahead_with_categories(kind, delay):
    rows = dirty_rows()[0][:120].assign(
        g=lambda rows: np.where(rows.index > 85, "a", np.where(rows.b > 0, "b", "c"))
    )
    model = model_of(kind, "open", True, terms="a + C(g)", **DROP)

    def path(rows):
        X = rows.drop(columns=["y", "w"])
        return (
            model.clone()
            .learn_path(X, rows.y, rows.w, delay=delay, scores=not delay, statistics=True)
            .to_frame("pandas")
        )

    whole = path(rows)
    for stop in (15, 40, 50, 87):
        early = path(rows[:stop])
        shared = early.columns.intersection(whole.columns)
        pd.testing.assert_frame_equal(early[shared], whole[:stop][shared], rtol=1e-9)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("kind", ["timed-window", "timed-decay"])
@pytest.mark.parametrize("at", [0, 14, 36, 82])
def test_wrong_clocks_and_wild_values_each_cost_only_themselves(kind, keyed, at):
    rows = dirty_rows()[0].dropna().query("w > 0")
    strays = rows[at : at + (2 if at else 1)].assign(ts=1.8e9, key=0, y=[1.0, 1e9][: 2 if at else 1])
    truth = model_of(kind, keyed=keyed, drift=ResidualDrift(), **DROP)
    models, wrong = (
        [truth.clone() for _ in range(3)],
        pd.concat([rows[:at], strays, rows[at:]], ignore_index=True),
    )
    truth.learn_many(*inputs(truth, rows))
    models[0].learn_path(*inputs(truth, wrong))
    by_row(models[1], wrong)
    models[2].learn_many(*inputs(truth, wrong[: at + 1]))
    models[2] = from_bytes(models[2].to_bytes())
    models[2].learn_many(*inputs(truth, wrong[at + 1 :]))
    for model in models:
        assert model.n_dropped == truth.n_dropped + len(strays)
        np.testing.assert_allclose(*(figures(each[0] if keyed else each) for each in (model, truth)), 1e-12)


def test_a_review_puts_the_fit_right_from_its_row_on():
    data = dirty("first row", length=40)
    for model in (OLS(**DROP), OLS(terms="a + b + C(g)", **DROP)):
        X = {"a": data.X[:, 0], "b": data.X[:, 1]} | ({"g": np.arange(40) % 2} if model.terms else {})
        X, plain = pd.DataFrame(X), model.clone({"outliers": "keep"})
        path = model.learn_path(X, data.y)
        np.testing.assert_allclose(
            path.params[:19], plain.clone().learn_path(X[:19], data.y[:19]).params, 1e-12
        )
        np.testing.assert_allclose(path.params[19:], plain.learn_path(X[1:], data.y[1:]).params[18:], 1e-12)


@every_model
def test_single_rows_take_the_quick_way(model, monkeypatch):
    data, model = dirty("spikes", length=300), model.clone()
    rows = [
        (dict(zip("ab", x, strict=True)), y) for x, y in zip(data.X.tolist(), data.y.tolist(), strict=True)
    ]
    for row in rows[:21]:
        model.learn_one(*row)
    monkeypatch.setattr(gate, "walk", None)
    monkeypatch.setattr(gate, "foresee", None)
    for row in rows[21:]:
        model.score_one(*row)
        model.learn_one(*row)
    assert model.n_dropped == data.is_dirty.sum()


def test_a_merge_is_the_fit_of_the_rows_that_each_side_kept():
    data, truth = dirty("spikes", length=210), OLS()
    shards = [OLS(**DROP) for _ in range(3)]
    for shard, part in zip(shards, (slice(5), slice(5, 10), slice(10, 110)), strict=True):
        shard.learn_many(
            data.X[part][~data.is_dirty[part]] if part.stop < 20 else data.X[part],
            data.y[part][~data.is_dirty[part]] if part.stop < 20 else data.y[part],
        )
    total = shards[0] + shards[1] + shards[2]
    total.learn_many(data.X[110:], data.y[110:])
    truth.learn_many(data.X[~data.is_dirty], data.y[~data.is_dirty])
    assert total.n_dropped == data.is_dirty[10:].sum()
    np.testing.assert_allclose(figures(total), figures(truth), 1e-13)


def test_a_model_that_has_rows_can_take_up_the_gate():
    data, plain, truth = dirty("spike", length=60, at=18), OLS(), OLS()
    plain.learn_many(data.X[:15], data.y[:15])
    model = plain.clone(DROP, include_attributes=True)
    model.learn_many(data.X[15:], data.y[15:])
    truth.learn_many(data.X[~data.is_dirty], data.y[~data.is_dirty])
    np.testing.assert_allclose(figures(model), figures(truth), 1e-13)


def test_an_error_leaves_the_gate_as_it_was():
    data, model = dirty("first row", length=60), Grouped(RollingOLS(30, **DROP), "key")
    X = pd.DataFrame(data.X).assign(key=1)
    model.learn_many(X[:10], data.y[:10])
    before = model.to_bytes()
    with pytest.raises(StreamolsError):
        model.learn_path(X[10:], data.y[10:], t=np.arange(50)[::-1], delay="1s")
    assert model.to_bytes() == before == from_bytes(before).to_bytes()


def watched_fleet(model):
    """A fleet with one key still among its first rows, of which one is wild; and rows to go on with."""
    data, fleet = dirty("spikes", length=120), Grouped(model.clone({"drift": ResidualDrift()}), "key")
    X, y = pd.DataFrame(data.X).assign(key=1 * (np.arange(120) % 4 == 0)), data.y.copy()
    y[[4, 101]] = FILL
    fleet.learn_many(X[:60], y[:60])
    return fleet, X[60:], y[60:]


@every_model
@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning"
)  # from a generator as it closes
@pytest.mark.parametrize("verb", ["learn_many", "learn_path"])
def test_an_interrupt_leaves_the_gates_and_the_alarms_whole(model, verb):
    fleet, X, y = watched_fleet(model)
    saved = fleet.to_bytes()
    assert_whole_after_any_interrupt(
        lambda: from_bytes(saved), lambda each: getattr(each, verb)(X, y), step=7
    )


@every_model
def test_a_damaged_gate_or_alarm_is_refused(model):
    saved, rng = watched_fleet(model)[0].to_bytes(), np.random.default_rng(0)
    for column, impossible in (("gate", -1), ("first_rows", np.nan), ("alarm", -1.0), ("alarm", np.inf)):
        content = storage.decode(*storage.unpack(saved))[1]
        table = next(
            part for part in (content, *content.values()) if isinstance(part, dict) and column in part
        )
        values, flipped = table[column], bytearray(saved)
        flipped[saved.index(values.tobytes()) + rng.integers(values.nbytes)] ^= 1
        with pytest.raises(StateError):
            from_bytes(bytes(flipped))
        for table[column] in (values[1:], values[:, 1:], np.full_like(values, impossible)):
            with pytest.raises(StateError, match=column):
                from_bytes(storage.encode(content))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: OLS(outliers="clip"), "outliers"),
        (lambda: OLS(outlier_limit=0), "from 2 to 20"),
        (lambda: OLS(drift=True), "ResidualDrift"),
        (lambda: OLS(terms="x | firm", **DROP), "fixed effects"),
        (lambda: OLS(**DROP).unlearn_one({"x": 1}, 1), "taken back"),
        (lambda: OLS(**DROP).check_mergeable(), "shards"),
        (lambda: OLS(terms="C(g)", l2=1, **DROP).learn_one({"g": "a"}, 1), "both l2 and categories"),
        (lambda: OLS().learn_path([1, 2], [1, 2], scores=True, delay=1), "no delay"),
        (lambda: OLS(**DROP).result("HC3", data=pd.DataFrame({"x": [1.0], "y": [1.0]})), "no second pass"),
        (lambda: OLS(**DROP) + OLS(), "outliers"),
    ],
)
def test_what_cannot_be_right_is_refused(call, reason):
    with pytest.raises((StreamolsError, MergeError), match=reason):
        call()


def test_fit_goes_on_through_the_same_gate():
    data, whole, model = dirty("spikes", length=200), OLS(**DROP), OLS(**DROP)
    frame = pd.DataFrame(data.X, columns=["a", "b"]).assign(y=data.y)
    whole.learn_many(frame[["a", "b"]], frame.y)
    for start in range(0, 200, 10):
        fit(frame[start : start + 10], "y", model=model)
    assert model.n_dropped == whole.n_dropped > 0
    np.testing.assert_allclose(figures(model), figures(whole), 1e-13)


def test_rows_that_do_not_count_have_no_score_and_no_flag():
    data, fleet = (
        dirty("spike", length=50, at=40),
        Grouped(DecayingOLS(20, missing="drop", invalid="drop", **DROP), "key"),
    )
    X = pd.DataFrame({"a": data.X[:, 0], "key": ["k"] * 50})
    X.loc[[41, 42], "a"], X.loc[43, "key"] = [np.nan, np.inf], None
    for idle in (X[:0], X[41:42], X[43:44]):
        assert (
            not fleet.clone().learn_path(idle, data.y[idle.index], scores=True, statistics=True).outlier.any()
        )
    path = fleet.learn_path(X, data.y, scores=True, statistics=True)
    assert np.flatnonzero(path.outlier | path.drift).tolist() == [40]
    assert np.flatnonzero(np.isnan(path.score[10:])).tolist() == [31, 32, 33]
    assert fleet.n_dropped == 4


@pytest.mark.parametrize("more", [{}, {"lags": 2}, {"l2": 0.1}])
def test_a_feature_that_arrives_among_the_first_rows_survives_their_review(more):
    data, model, truth = dirty("first row", length=60), OLS(**DROP, **more), OLS(**more)
    for row, ((a, b), y) in enumerate(zip(data.X.tolist(), data.y.tolist(), strict=True)):
        for each in (model, truth)[: 1 + bool(row)]:
            each.learn_one({"b": b} | {"a": a} if row >= 7 else {"b": b}, y)
    assert model.n_dropped == 1
    np.testing.assert_allclose(figures(model), figures(truth), 1e-13)


def test_a_wide_model_is_guarded_before_it_has_a_fit():
    rng, model = np.random.default_rng(5), OLS(**DROP)
    X, y = rng.normal(size=(200, 70)), rng.normal(size=200)
    X[30, 4], y[40], y[150] = FILL, 65535, 50
    assert set_aside(model, X, y) == [30, 40, 150]


def test_a_keys_gate_goes_with_it():
    data, fleet = (
        dirty("first row", length=80),
        Grouped(DecayingOLS(30, drift=ResidualDrift(), **DROP), "key"),
    )
    X = pd.DataFrame(data.X, columns=["a", "b"])
    fleet.learn_many(X[:10].assign(key="k"), data.y[:10])
    moved, alone, whole = Grouped.from_table(fleet.to_table()), fleet.pop("k"), fleet.model.clone()
    moved.learn_many(X[10:].assign(key="k"), data.y[10:])
    alone.learn_many(X[10:], data.y[10:])
    whole.learn_many(X, data.y)
    for model in (moved.pop("k"), alone):
        assert model.n_dropped == 1
        np.testing.assert_allclose(figures(model), figures(whole), 1e-13)
    assert moved.n_dropped == 1


def test_a_window_of_months_is_screened():
    data, days = dirty("spikes", length=200), np.datetime64("2024-01-01") + np.arange(200)
    model, truth = RollingOLS("2mo", **DROP), RollingOLS("2mo")
    model.learn_path(data.X[:150], data.y[:150], t=days[:150])
    for (a, b), y, day in zip(data.X[150:].tolist(), data.y[150:].tolist(), days[150:], strict=True):
        model.learn_one({0: a, 1: b}, y, t=day)
    truth.learn_many(data.X[~data.is_dirty], data.y[~data.is_dirty], t=days[~data.is_dirty])
    np.testing.assert_allclose(figures(model), figures(truth), 1e-13)


def test_a_decaying_fleet_does_not_sum_its_rows_twice(monkeypatch):
    data, fleet, truth = (
        dirty("spike", length=90, at=50),
        Grouped(DecayingOLS(30, **DROP), "key"),
        DecayingOLS(30),
    )
    monkeypatch.setattr(ArrayTable, "learn_packed", None)
    fleet.learn_many(pd.DataFrame(data.X).assign(key=1), data.y)
    truth.learn_many(data.X[~data.is_dirty], data.y[~data.is_dirty])
    np.testing.assert_allclose(figures(fleet[1]), figures(truth), 1e-13)


@pytest.mark.parametrize("wild", [-1e4, FILL])
@pytest.mark.parametrize(
    "model",
    [OLS(**DROP), OLS(fourth_moments=True, **DROP), RollingOLS(50, **DROP), DecayingOLS(50, **DROP)],
    ids=["plain", "fourth", "window", "decay"],
)
def test_first_rows_that_await_review_do_not_predict_for_a_new_key(model, wild):
    x, z, noise = np.random.default_rng(0).normal(size=(3, 80))
    rows, y = pd.DataFrame({"key": np.arange(80) % 2, "x": x, "z": z}), 2 * x + noise
    fleet, query = Grouped(model, "key"), rows[:3].assign(key=9)
    fleet.learn_many(rows, y)
    expected = fleet.predict_many(query)
    for count in range(1, 21):
        np.testing.assert_allclose([fleet.predict_one(row) for row in query.to_dict("records")], expected)
        np.testing.assert_allclose(fleet.predict_many(query), expected)
        fleet.learn_one({"key": 2, "x": x[count], "z": z[count]}, wild if count == 3 else y[count] + 1)
        if count == 2 and not fleet.spec.forgets:
            assert fleet.pooled().nobs == 82
    assert fleet.n_dropped == 1
    assert np.all(((change := fleet.predict_many(query) - expected) > 0) & (change < 1))
    assert fleet.predict_one(query.iloc[0].to_dict()) == pytest.approx(expected[0] + change[0])
