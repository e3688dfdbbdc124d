"""A path never predicts from a label that was not yet known."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
from river import stream as river_stream
from streams import KINDS, expected_fit, inputs, model_of, stream

from streamols import OLS, DataError, Grouped, RollingOLS, StreamolsError, from_bytes


def in_parts(model, rows, cuts, **options):
    """The predictions and coefficients of several calls, with a save between each two."""
    paths = []
    for part in np.split(np.arange(len(rows)), cuts):
        paths.append(model.learn_path(*inputs(model, rows.iloc[part]), **options))
        model = from_bytes(model.to_bytes())
    return np.concatenate([path.prediction for path in paths]), np.concatenate(
        [path.params for path in paths]
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("delay", [1, 7, "0s", "25s"])
@pytest.mark.sampled(4)
def test_each_row_uses_the_labels_known_by_then(kind, keyed, delay):
    model, rows = model_of(kind, keyed=keyed, time="ts"), stream(140, keys=2)
    predictions, params = in_parts(model, rows, [50, 52, 53, 100], delay=delay)
    for _, own in rows.groupby("key") if keyed else [(None, rows)]:
        for place in range(25, len(own), 2):
            row = own[place : place + 1]
            if isinstance(delay, int):
                known = own[: place - delay + 1]
            else:
                known = own[(own.ts < row.ts.item()) & (own.ts + int(delay[:-1]) <= row.ts.item())]
            truth = expected_fit(model, known)
            np.testing.assert_allclose(predictions[row.index], truth.predict(row), 1e-8)
            np.testing.assert_allclose(params[row.index[0]], truth.params, 1e-8)


@pytest.mark.parametrize(("delay", "moment"), [(5, None), (dt.timedelta(seconds=9), "ts")])
def test_it_is_rivers_delay(delay, moment):
    rows = stream(80, gaps=0)
    rows["ts"] = np.datetime64("2026-01-01") + (rows.ts - 1.7e9).astype("m8[s]")
    model, expected = OLS(time="ts"), []
    pairs = zip(rows[["a", "b", "ts"]].to_dict("records"), rows.y, strict=True)
    for _, x, y in river_stream.simulate_qa(pairs, moment, delay):
        expected.append(model.predict_one(x)) if y is None else model.learn_one(x, y)
    ours = OLS(time="ts")
    np.testing.assert_allclose(
        ours.learn_path(rows[["a", "b", "ts"]], rows.y, delay=delay).prediction, expected, 1e-10
    )
    assert ours.weights == pytest.approx(model.weights, 1e-13)


@pytest.mark.parametrize("model", [OLS(), RollingOLS("20s")], ids=["plain", "window"])
def test_a_delay_in_time_refuses_rows_out_of_order(model):
    """A far time would hold back every later label, and a late row would be given later ones."""
    model, x = model.clone(), {"x": [0, 1, 2, 3]}
    with pytest.raises(DataError, match=r"row 3.*needs the rows in order"):
        model.learn_path(x, x["x"], t=[0, 1, 10**8, 3], delay="1s")
    model.learn_path(x, x["x"], t=[0, 1, 2, 3], delay="1s")
    with pytest.raises(DataError, match=r"row 0.*needs the rows in order"):
        model.learn_path(x, x["x"], t=[2, 4, 5, 6], delay="1s")
    assert model.nobs == 4


@pytest.mark.parametrize("delay", [3, "3s"])
def test_rows_without_a_key_pass_no_time(delay):
    rows = pd.DataFrame({"g": [1, 1, None, None, 1, 1, 1], "x": range(7), "ts": [0, 1, 9, 0, 2, 3, 4]})
    fleet, keyed = Grouped(OLS(missing="drop", time="ts"), "g"), rows.dropna()
    expected = fleet.clone().learn_path(keyed, keyed.x**2 + 1, delay=delay).prediction
    np.testing.assert_array_equal(expected, [np.nan, np.nan, np.nan, 1, 7])
    np.testing.assert_array_equal(
        fleet.learn_path(rows, rows.x**2 + 1, delay=delay).prediction[keyed.index], expected
    )
    assert np.isnan(fleet.learn_path(rows[2:4], [1, 1], delay=delay).prediction).all()


def test_the_last_rows_need_no_label_but_do_need_their_features():
    model = OLS()
    path = model.learn_path({"x": [0, 1, 2, 3, 4]}, [1, 3, 5, None, None], delay=2)
    assert path.prediction.tolist() == [0, 0, 1, 7, 9]
    assert (model.nobs, model.dropped) == (3, {"y": 2})
    with pytest.raises(DataError, match="row 1, column 'x'"):
        model.learn_path({"x": [0, None]}, [1, 1], delay=2)
    with pytest.raises(DataError, match="missing='drop'"):
        model.learn_path({"x": [0]}, [None])


@pytest.mark.parametrize("model", [OLS(terms="C(g)"), RollingOLS(9, terms="C(g)")], ids=["plain", "window"])
def test_a_level_is_unseen_until_its_label_is_known(model):
    model, g, y = model.clone(), list("bbbaaacb"), [1, 1, 1, 5, 5, 5, None, None]
    paths = [model.learn_path({"g": g[rows]}, y[rows], delay=2) for rows in (slice(4), slice(4, 8))]
    np.testing.assert_allclose(
        np.concatenate([p.prediction for p in paths]), [0, 0, 1, np.nan, np.nan, 5, np.nan, 1]
    )


def test_labels_learned_live_count_as_known():
    model = Grouped(OLS(), "g")
    model.learn_path({"g": [1, 1, 2, 2], "x": [0, 1, 0, 1]}, [1, 3, 1, 3], delay=9)
    model.learn_one({"g": 1, "x": 2}, 8)
    path = model.learn_path({"g": [1, 2], "x": [3, 3]}, [0, 0], delay=9)
    np.testing.assert_array_equal(path.prediction, [11, np.nan])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"delay": -1}, "whole number of rows"),
        ({"delay": 1.5}, "whole number of rows"),
        ({"delay": "soon"}, "not a time such as"),
        ({"delay": "1h"}, "time is missing"),
        ({"delay": 2, "residuals": True}, "take no delay"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(StreamolsError, match=cause):
        OLS().learn_path({"x": [1]}, [1], **options)
