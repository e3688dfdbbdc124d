import os
import signal
from functools import partial

import numpy as np
import pytest
from engine_cases import (
    CASES,
    FEATURES,
    KEYED_CASES,
    PLAIN,
    assert_same_fit,
    assert_same_groups,
    readings,
    require_engine,
    skewed,
    with_days,
)
from reference import exact_fit, fit_digits, hard_case

import streamols
from streamols import OLS, DataError, MergeError, StreamolsError, fit, fit_groups, predict, threads

require_engine("distributed")

import dask  # noqa: E402
import dask.array as da  # noqa: E402
import dask.dataframe as dd  # noqa: E402
from dask.callbacks import Callback  # noqa: E402
from distributed import Client, LocalCluster  # noqa: E402

DATA = readings()


def cut(frame, *edges):
    edges = [0, *edges, len(frame)]
    parts = [frame.iloc[start:stop] for start, stop in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    return dd.from_map(lambda part: part, parts, meta=frame.iloc[:0])


def never(frame):
    raise AssertionError("no work should have started")


def unreadable():
    frame = cut(DATA)
    return frame.map_partitions(never, meta=frame)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Worker processes that share one kernel cache, which is cold at the start."""
    cache = tmp_path_factory.mktemp("kernels")
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
        "env": {"NUMBA_CACHE_DIR": str(cache)},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        client.wait_for_workers(2)
        yield client, cache


def test_workers_compile_at_once_into_one_cold_cache(cluster):
    client, cache = cluster
    assert not list(cache.rglob("*.nbc"))
    with dask.config.set(scheduler=client):
        assert_same_fit(fit(dd.from_pandas(DATA, npartitions=12), **PLAIN), fit(DATA, **PLAIN))
    assert list(cache.rglob("*.nbc"))


def die_once(marker, frame):
    if 400 in frame.index and not marker.exists():
        marker.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    return frame


def test_each_row_counts_once_when_a_worker_is_killed(cluster, tmp_path):
    frame = dd.from_pandas(DATA, npartitions=40)
    with dask.config.set(scheduler=cluster[0]):
        model = fit(frame.map_partitions(partial(die_once, tmp_path / "killed"), meta=frame), **PLAIN)
    assert int((tmp_path / "killed").read_text()) != os.getpid()
    assert model.result().nobs == len(DATA)
    assert_same_fit(model, fit(DATA, **PLAIN))


def test_a_bad_value_on_a_worker_is_named_and_the_model_is_kept(cluster):
    bad, model = DATA.copy(), fit(DATA, **PLAIN)
    bad.loc[432, "x"] = np.inf
    before = model.to_bytes()
    with dask.config.set(scheduler=cluster[0]), pytest.raises(DataError) as caught:
        fit(dd.from_pandas(bad, npartitions=5), model=model)
    assert str(caught.value) == "the Dask frame, index 432, column 'x': inf is not finite"
    assert model.to_bytes() == before


def test_prediction_on_workers(cluster):
    model = fit(DATA, **PLAIN)
    predictions = predict(model, dd.from_pandas(DATA, npartitions=3)).compute(scheduler=cluster[0])
    assert predictions.equals(model.predict_many(DATA))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "edges", [(), (0, 1, 1, 300, 301, 600), range(7, 600, 31)], ids=["one", "ragged", "many"]
)
def test_any_partitioning_gives_the_single_process_fit(case, edges):
    assert_same_fit(fit(cut(DATA, *edges), **CASES[case]()), fit(DATA, **CASES[case]()))


@pytest.mark.parametrize("case", ["epoch-ns", "tight-fit", "near-collinear"])
def test_arrays_agree_with_rational_arithmetic(case):
    X, y = hard_case(case)
    w = 1.0 + np.arange(len(y)) % 3
    model = fit(da.from_array(X, chunks=(170, 1)), da.from_array(y, chunks=999), weights=w)
    assert fit_digits(model.result(), exact_fit(X, y, w)) >= 14


def test_arrays_of_unknown_length_take_names_from_features():
    frame = cut(DATA, 100, 100, 450)
    X = frame[FEATURES].to_dask_array()
    model = fit(X, frame["y"].to_dask_array(), features=np.array(FEATURES))
    assert_same_fit(model, fit(DATA, **PLAIN))
    assert np.array_equal(predict(model, X).compute(), model.predict_many(DATA))


def test_mistakes_with_arrays_are_named():
    X, y = da.from_array(np.c_[np.arange(10.0), [1] * 7 + [np.nan, 2, 2]], chunks=4), da.arange(10)
    for arguments, keywords, message in [
        ((X, y), {}, "the Dask array, row 7, column 1: the value is missing"),
        ((X, y[:9]), {}, "X has 10 rows, but the target has 9"),
        ((X, X), {}, "the target must be one column"),
        ((X, "y"), {}, "the target is an array too"),
        ((X, y), {"features": ["a"]}, "X has 2 columns for 1 features"),
        ((X, y), {"features": ["a", "y"]}, "'y' is the name of the target"),
    ]:
        with pytest.raises(StreamolsError, match=message):
            fit(*arguments, **keywords)
    assert fit(X, y, missing="drop").result().n_dropped == 1


def test_each_partition_may_have_its_own_categories():
    frame = cut(DATA, 100, 290, 310)
    model = fit(frame.assign(city=frame.city.astype("category")), **CASES["formula"]())
    assert_same_fit(model, fit(DATA, **CASES["formula"]()))


def test_rows_already_learned_count_once():
    model = fit(DATA[:100], **PLAIN)
    assert fit(dd.from_pandas(DATA[100:], npartitions=20), model=model) is model
    assert_same_fit(model, fit(DATA, **PLAIN))


def test_mistakes_are_refused_before_any_work():
    for model in (
        streamols.RollingOLS(50),
        streamols.DecayingOLS(50),
        streamols.Grouped(streamols.RollingOLS(50), by="store"),
    ):
        with pytest.raises(MergeError):
            fit(unreadable(), model=model, **PLAIN)
    with pytest.raises(StreamolsError, match="no column 'cuont'; did you mean 'count'"):
        fit(unreadable(), "y", features=["cuont"])
    with pytest.raises(StreamolsError, match="'city' holds text"):
        fit(unreadable(), "y", features=["city"])
    with pytest.raises(StreamolsError, match="more than one column called 'x'"):
        fit(dd.from_pandas(DATA[["x", "x", "y"]]), "y")
    with pytest.raises(StreamolsError, match="the target and the weights are named"):
        fit(unreadable(), unreadable()["y"])
    with pytest.raises(StreamolsError, match="not a dask Series"):
        fit(unreadable()["x"], "y")


def test_only_the_needed_columns_are_read():
    asked = []

    def read(start, columns=None):
        asked.append(sorted(columns))
        return DATA[start : start + 200][columns]

    fit(dd.from_map(read, [0, 200, 400], meta=DATA[:0]), "y", features=["x"], weights="w")
    assert asked == [["w", "x", "y"]] * 3


def test_states_merge_as_a_tree_of_tasks_that_keep_to_one_thread(monkeypatch):
    inputs, allowed, learn_many = [], [], OLS.learn_many

    def watched(*arguments):
        allowed.append(threads.thread_count())
        learn_many(*arguments)

    monkeypatch.setattr(OLS, "learn_many", watched)
    streamols.set_threads(4)
    try:
        with Callback(pretask=lambda key, _, state: inputs.append(len(state["dependencies"][key]))):
            model = fit(dd.from_pandas(DATA, npartitions=300), **PLAIN)
    finally:
        streamols.set_threads(None)
    assert max(inputs) == 16
    assert allowed == [1] * 300
    assert_same_fit(model, fit(DATA, **PLAIN))


def test_groups_that_found_their_own_features_keep_them():
    groups = streamols.Grouped(OLS(), by="store")
    groups.learn_many(DATA[["x", "store"]][:100], DATA.y[:100])
    assert predict(groups, cut(DATA, 9)).compute().equals(predict(groups, DATA))
    fit(cut(DATA[100:], 9), "y", model=groups)
    assert_same_fit(groups, fit(DATA, "y", features=["x"], model=groups.clone()))


@pytest.mark.parametrize("case", ["weights", "formula", "groups", "time window"])
def test_prediction_is_lazy_and_from_the_model_as_it_was(case):
    model = fit(DATA, **CASES[case]())
    predict(model, unreadable())
    expected, lazy = model.predict_many(DATA), predict(model, cut(DATA.drop(columns="y"), 0, 250), "guess")
    fit(DATA.assign(y=0.0), **CASES[case]() | {"model": model})
    assert lazy.name == "guess"
    assert lazy.compute().equals(expected)


@pytest.mark.parametrize("case", KEYED_CASES)
def test_fits_by_key_are_those_of_a_single_process(case):
    frame = cut(skewed().astype({"city": "category"}), 0, 1, 1, 300, 301)
    assert_same_groups(fit_groups(frame, **KEYED_CASES[case]()).compute(), case)


def test_fits_by_key_survive_a_killed_worker(cluster, tmp_path):
    frame = dd.from_pandas(skewed(), npartitions=10)
    with dask.config.set(scheduler=cluster[0]), cluster[0].as_current():
        dying = frame.map_partitions(partial(die_once, tmp_path / "killed"), meta=frame)
        assert_same_groups(fit_groups(dying, **KEYED_CASES["skewed"]()).compute(), "skewed")
    assert int((tmp_path / "killed").read_text()) != os.getpid()


def test_fits_by_key_are_lazy_and_refuse_early():
    by_store = streamols.Grouped(OLS(), "store")
    assert list(fit_groups(unreadable(), "y", features=["x"], model=by_store).columns) == [
        *("store", "nobs", "sigma2", "params.Intercept", "params.x", "bse.Intercept", "bse.x", "state")
    ]
    for frame, model, words in [
        (DATA, by_store, "takes a Dask or Spark frame"),
        (unreadable(), OLS(), "must be a Grouped"),
        (unreadable(), streamols.Grouped(streamols.RollingOLS(5), "store"), "no common order"),
    ]:
        with pytest.raises(StreamolsError, match=words):
            fit_groups(frame, "y", model=model)
    with pytest.raises(StreamolsError, match="flag turns out to be a category"):
        fit_groups(cut(DATA.assign(flag=DATA.x > 1)), formula="y ~ flag", model=by_store).compute()


def test_the_time_format_holds_in_every_partition():
    dated, spelt = with_days(DATA)
    for name, time_format in ("text", "%d/%m/%Y"), ("digits", "%Y%m%d"):
        options = {"formula": f"y ~ x + {name}", "where": f"{name} >= '2024-02-01'"}
        assert_same_fit(fit(cut(spelt, 0, 40), time_format=time_format, **options), fit(dated, **options))
        lagged = partial(streamols.regress, formula="y ~ x", lags=3, time=name)
        assert lagged(cut(spelt, 0, 40), time_format=time_format).bse == pytest.approx(lagged(dated).bse)
