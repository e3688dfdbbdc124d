"""Each combination of model, design and keys, by every route, equals a plain computation or is refused."""

import pickle

import numpy as np
import pytest
from streams import DESIGNS, KINDS, by_row, expected_fit, inputs, model_of, stream

from streamols import Grouped, MergeError, from_bytes

every_model = pytest.mark.parametrize(
    ("kind", "design", "keyed"), [(k, d, keyed) for k in KINDS for d in DESIGNS for keyed in (False, True)]
)


def parts_of(model, rows):
    return rows.groupby("key") if isinstance(model, Grouped) else [(None, rows)]


def assert_is_the_fit_of(model, rows):
    table = model.results("pandas").set_index("key") if isinstance(model, Grouped) else None
    X = inputs(model, rows)[0]
    predictions = model.predict_many(X)
    for key, own in parts_of(model, rows):
        truth, single = expected_fit(model, own), model if key is None else model[key]
        expected = [truth.nobs, truth.sigma2, *truth.params, *truth.bse]
        result = single.result()
        np.testing.assert_allclose(
            [result.nobs, result.sigma2, *result.params.values(), *result.bse.values()], expected, 1e-9
        )
        np.testing.assert_allclose(predictions[own.index], truth.predict(own), 1e-9, 1e-12)
        x = X.loc[own.dropna().index[:1]].to_dict("records")[0]
        assert model.predict_one(x) == pytest.approx(truth.predict(own.dropna())[0], 1e-9)
        ours, theirs = model.predict_dist_one(x), result.predict_dist_one(x)
        assert (ours.mu, ours.sigma, ours.df) == pytest.approx((theirs.mu, theirs.sigma, theirs.df), 1e-12)
        if table is not None:
            np.testing.assert_allclose(table.loc[key].iloc[: len(expected)], expected, 1e-9)
    assert model.n_dropped >= rows[["a", "y"]].isna().any(axis=1).sum()


@every_model
@pytest.mark.sampled(3)
def test_rows_batches_paths_and_saves_in_any_mix(kind, design, keyed):
    model, rows = model_of(kind, design, keyed), stream(400, jitter=20)
    for step, part in enumerate(
        np.split(np.arange(len(rows)), [0, 1, 30, 31, 90, 95, 200, 210, 330, 360, 363])
    ):
        if step % 3 == 0:
            by_row(model, rows.iloc[part])
        else:
            (model.learn_many if step % 3 == 1 else model.learn_path)(*inputs(model, rows.iloc[part]))
        if step % 4 == 2:
            model = pickle.loads(pickle.dumps(model))
        if step > 3:
            assert_is_the_fit_of(model, rows.iloc[: part[-1] + 1])
    assert from_bytes(model.to_bytes()).to_bytes() == model.to_bytes()


@every_model
def test_shards_add_up_or_say_why_not(kind, design, keyed):
    rows, shards = stream(240, keys=2), [model_of(kind, design, keyed) for _ in range(3)]
    for place, shard in enumerate(shards):
        shard.learn_many(*inputs(shard, rows.iloc[place::3]))
    assert_is_the_fit_of(shards[0].clone() + shards[0] + shards[0].clone(), rows.iloc[::3])
    if kind in ("window", "decay", "fading-window"):
        with pytest.raises(MergeError, match="no common order"):
            sum(shards)
        return
    a, b, c = shards
    for total in ((a + b) + c, a + (b + c), sum([c, a, b])):
        assert_is_the_fit_of(total, rows)


@every_model
@pytest.mark.parametrize("jitter", [0, 8])
@pytest.mark.sampled(6)
def test_a_path_has_each_rows_fit_and_the_prediction_before_it(kind, design, keyed, jitter):
    model, rows = model_of(kind, design, keyed), stream(130, keys=2, jitter=jitter).set_axis(range(500, 630))
    paths = [model.learn_path(*inputs(model, part), bse=True) for part in (rows[:60], rows[60:62], rows[62:])]
    ours = np.concatenate([np.column_stack([p.params, p.bse, p.sigma2, p.prediction]) for p in paths])
    assert paths[2].to_frame("pandas").index.equals(rows.index[62:])
    for _, own in parts_of(model, rows):
        before = None
        for count in range(8, len(own) + 1, 1):
            truth, row = expected_fit(model, own[:count]), own[count - 1 : count]
            figures = ours[row.index[0] - 500]
            np.testing.assert_allclose(figures[:-1], [*truth.params, *truth.bse, truth.sigma2], 1e-8)
            if before and np.isfinite(before.params).all():
                skipped = row.w.item() == 0 and row.y.notna().item()
                np.testing.assert_allclose(figures[-1], np.nan if skipped else before.predict(row), 1e-8)
            before = truth
    assert_is_the_fit_of(model, rows)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.sampled(3)
def test_reading_after_every_row_equals_a_result(kind, design):
    model, rows = model_of(kind, design), stream(120, jitter=5)
    for count in range(1, len(rows)):
        by_row(model, rows[count - 1 : count])
        live = [model.intercept, *model.weights.values(), model.sigma2]
        law = model.predict_dist_one({"a": 0.5, "b": -1.0})
        twin = from_bytes(model.to_bytes()) if count % 10 == 0 else None
        if twin:
            result = twin.result()
            expected = result.predict_dist_one({"a": 0.5, "b": -1.0})
            np.testing.assert_allclose(live, [twin.intercept, *twin.weights.values(), result.sigma2], 1e-13)
            np.testing.assert_allclose(
                [law.mu, law.sigma, law.df], [expected.mu, expected.sigma, expected.df], 1e-12
            )
