"""Saved states: whole, safe to open, and safe to write."""

import datetime as dt
import errno
import json
import os
import pickle
import random
import re
import signal
import stat
import subprocess
import sys
import time
import tracemalloc
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from reference import B_X, B_Y, learned

from streamols import (
    OLS,
    DecayingOLS,
    Grouped,
    Moments,
    RollingOLS,
    StateError,
    StreamolsError,
    from_bytes,
    load,
)
from streamols.store import storage

HOUR = dt.timedelta(hours=1)
# Each has a file under tests/states for every format version. Never change one that has.
MODELS = {
    "moments": Moments(missing="drop", weighting="frequency"),
    "ols": OLS(missing="drop", target="sales"),
    "ridge": OLS(["z", "x"], False, 0.5, "drop"),
    "fourth-moments": OLS(missing="drop", fourth_moments=True),
    "formula": OLS(missing="drop", terms="x * C(city) + I(z**2)"),
    "rolling-rows": RollingOLS(25, missing="drop"),
    "rolling-time": RollingOLS(4 * HOUR, missing="drop"),
    "decaying-rows": DecayingOLS(12.5, missing="drop"),
    "decaying-time": DecayingOLS(HOUR, missing="drop"),
    "grouped": Grouped(OLS(missing="drop"), ["city", "day"]),
    "grouped-rolling": Grouped(RollingOLS(9 * HOUR, missing="drop"), "city"),
}
SINCE_VERSION_2 = {
    "effects": OLS(missing="drop", terms="x + z | city + day"),
    "lags": OLS(missing="drop", fourth_moments=True, lags=3),
    "fading-window": RollingOLS(4 * HOUR, missing="drop", half_life=HOUR),
    "grouped-decaying": Grouped(DecayingOLS(HOUR, missing="drop"), "city"),
    "prior": OLS(missing="drop", l2=2.0, prior={"z": 1.0}, min_periods=5),
}
MODELS |= SINCE_VERSION_2


def teach(model, rows):
    """Rows with weights, gaps and late times, made without a random generator that might change."""
    template = getattr(model, "model", model)
    for i in rows:
        x = {"x": 1.7e9 + i, "z": None if i % 19 == 5 else i * i % 11 / 4}
        if isinstance(model, Grouped) or getattr(model, "terms", None):
            x["city"] = ("Oslo", "Łódź", "Lima")[i % 3]
        if re.search(r"\bday\b", repr(model)):
            x["day"] = dt.date(2026, 1, 1 + i % 2)
        y, w = i / 8 + i * 7 % 13, 1 + i % 4
        when = dt.datetime(2026, 1, 1, tzinfo=dt.UTC) + HOUR * (i / 6 - i % 7)
        if isinstance(model, Moments):
            model.update(x, w)
        else:
            model.learn_one(x, y, w, **({"t": when} if template.timed else {}))
    return model


def figures(model):
    if isinstance(model, Moments):
        return [
            model.nobs,
            model.n_dropped,
            *model.mean.values(),
            *(v for row in model.cov().values() for v in row.values()),
        ]
    if isinstance(model, Grouped):
        return [model.n_dropped, *(figure for key in model for figure in figures(model[key]))]
    result = model.result("HAC" if model.spec.lags else "HC1" if model.spec.fourth_moments else None)
    return [result.nobs, result.n_dropped, result.llf, *result.params.values(), *result.bse.values()]


def assert_goes_on_as_if_never_stopped(model, name):
    unbroken = teach(MODELS[name].clone(), range(60))
    assert repr(model) == repr(unbroken)
    np.testing.assert_allclose(figures(model), figures(unbroken), rtol=1e-13)
    unbroken = teach(MODELS[name].clone(), range(75))
    np.testing.assert_allclose(figures(teach(model, range(60, 75))), figures(unbroken), rtol=1e-13)


@pytest.mark.parametrize("name", MODELS)
def test_saving_and_going_on(name, tmp_path):
    model = teach(MODELS[name].clone(), range(60))
    model.notes["source"] = {"$tuple": [1, "two"]}
    model.save(tmp_path / "state.ols")
    for opened in (
        load(tmp_path / "state.ols"),
        from_bytes(model.to_bytes()),
        pickle.loads(pickle.dumps(model)),
    ):
        assert opened.to_bytes() == model.to_bytes()
        assert opened.notes == model.notes
        assert_goes_on_as_if_never_stopped(opened, name)
    assert model.to_bytes() in pickle.dumps(model)
    assert from_bytes(MODELS[name].to_bytes()).to_bytes() == MODELS[name].to_bytes()


@pytest.mark.parametrize(
    ("name", "version"),
    [
        (name, version)
        for name in MODELS
        for version in range(1 + (name in SINCE_VERSION_2), storage.VERSION + 1)
    ],
)
def test_every_released_format_opens(name, version):
    assert_goes_on_as_if_never_stopped(
        load(Path(__file__).parents[1] / "states" / f"v{version}" / f"{name}.ols"), name
    )


def test_b_with_a_feature_that_comes_and_goes():
    model = OLS()
    for i, z in enumerate([1, 0, 0, 0, 1]):
        model.learn_one({"x": B_X[i], "z": z}, B_Y[i])
        model = from_bytes(model.to_bytes()) if i == 1 else model
    assert (model.intercept, model.weights) == (26 / 15, {"x": 0.8, "z": -5 / 6})
    assert model.sigma2 == pytest.approx(83 / 60, rel=1e-15)


def test_names_keep_their_types():
    names = [
        1,
        "1",
        1.5,
        ("a", (2, None)),
        b"\xff",
        dt.date(2026, 1, 1),
        dt.datetime(2026, 1, 1),
        Decimal("0.1"),
        "\ud800",
    ]
    model = OLS()
    model.learn_one(dict.fromkeys(names, 1.0), 1.0)
    assert sorted(map(repr, from_bytes(model.to_bytes()).weights)) == sorted(map(repr, names))
    model.learn_one({object(): 1.0}, 1.0)
    with pytest.raises(StateError, match="cannot be saved"):
        model.to_bytes()


@pytest.fixture
def data():
    return learned(OLS(), B_X, B_Y).to_bytes()


def test_no_truncation_or_changed_byte_goes_unnoticed(data):
    for position in range(len(data)):
        for damaged in (
            data[:position],
            data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :],
        ):
            with pytest.raises(StateError):
                from_bytes(damaged)
    with pytest.raises(StateError):
        from_bytes(data + b"\0")


class Payload:
    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


def test_foreign_files(tmp_path):
    for content in (
        b"",
        b"x,y\n1,2\n",
        pickle.dumps(Payload()),
        safetensors.numpy.save({"weights": np.ones(3)}),
    ):
        (tmp_path / "other").write_bytes(content)
        with pytest.raises(StateError, match=r"other: this is not a streamols state"):
            load(tmp_path / "other")


def test_a_newer_file(data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", storage.VERSION + 1)
        newer = from_bytes(data).to_bytes()
    with pytest.raises(StateError, match="upgrade streamols"):
        from_bytes(newer)


def test_a_lying_header_allocates_nothing(data):
    header = json.dumps({"0": {"dtype": "F64", "shape": [2**37], "data_offsets": [0, 2**40]}}).encode()
    content = storage.decode(*storage.unpack(data))[1]
    content["learned"]["names"] = content["learned"]["statistics"][0]["names"] = list(range(100_000))
    content["settings"]["max_features"] = 10**9
    lies = [
        (2**60).to_bytes(8, "little") + b"{}",
        len(header).to_bytes(8, "little") + header,
        storage.encode(content),
    ]
    tracemalloc.start()
    for lie in lies:
        with pytest.raises(StateError):
            from_bytes(lie)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def places_in(tree):
    for key, value in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places_in(value)


def mutated(data, rng):
    """A state with a valid checksum and one part of it changed."""
    content = storage.decode(*storage.unpack(data))[1]
    parent, key = rng.choice(list(places_in(content)))
    old = parent[key]
    choices = [
        None,
        -1,
        0,
        2**70,
        1e308,
        float("nan"),
        "os.system",
        "",
        [],
        {},
        [[]],
        (),
        True,
        np.zeros((0, 3)),
        HOUR,
        list(range(30)),
    ]
    if isinstance(old, np.ndarray):
        choices = [
            old[1:],
            old.T,
            old.ravel(),
            old[::-1],
            -old,
            old * 0,
            old.astype(np.float32),
            old.astype(np.uint8),
            old + (2**30 if old.dtype == np.int32 else 2**62),
            None,
        ]
    parent[key] = rng.choice(choices)
    if rng.random() < 0.1:
        del parent[key]
    return storage.encode(content)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_mutated_state_is_refused_or_works(name):
    rng, data, refused = random.Random(name), teach(MODELS[name].clone(), range(30)).to_bytes(), 0
    trials = int(os.environ.get("FUZZ_TRIALS", "150"))
    for _ in range(trials):
        try:
            model = from_bytes(mutated(data, rng))
        except StateError:
            refused += 1
            continue
        try:
            model.to_bytes()
            figures(teach(model, range(30, 34)))
        except StreamolsError:
            pass
    assert 0 < refused < trials


def test_a_full_disk_leaves_the_last_good_file(tmp_path, data, monkeypatch):
    path = tmp_path / "state.ols"
    path.write_bytes(data)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"space.*state\.ols"):
        OLS().save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (data, [path])


@pytest.mark.skipif(os.name != "posix", reason="needs signals, links and modes")
def test_saving_keeps_a_files_mode_and_links(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    OLS(l2=3).save(tmp_path / "link")
    assert (load(tmp_path / "real").l2, stat.S_IMODE((tmp_path / "real").stat().st_mode)) == (3, 0o600)


@pytest.mark.skipif(os.name != "posix", reason="needs signals, links and modes")
def test_a_kill_while_saving_leaves_a_whole_file(tmp_path):
    code = """
import sys, streamols
model = streamols.OLS()
model.notes["padding"] = "x" * 5_000_000
while True:
    model.save(sys.argv[1])
    print(flush=True)
"""
    for delay in (0.003, 0.011, 0.023, 0.04):
        with subprocess.Popen(
            [sys.executable, "-c", code, tmp_path / "s.ols"], stdout=subprocess.PIPE
        ) as child:
            child.stdout.readline()
            time.sleep(delay)
            child.send_signal(signal.SIGKILL)
        assert len(load(tmp_path / "s.ols").notes["padding"]) == 5_000_000


def test_a_save_waits_for_a_reader_on_windows(tmp_path, monkeypatch):
    refusals, replace = iter(range(3)), os.replace

    def replace_unless_open(draft, target):
        if next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "the file is in use")
        replace(draft, target)

    monkeypatch.setattr(os, "replace", replace_unless_open)
    with pytest.raises(PermissionError):
        OLS().save(tmp_path / "live.ols")
    monkeypatch.setattr(storage, "_IS_WINDOWS", True)
    learned(OLS(), B_X, B_Y).save(tmp_path / "live.ols")
    assert [load(path).nobs for path in tmp_path.iterdir()] == [5]


def test_a_folder_that_cannot_be_flushed_does_not_fail_a_save(tmp_path, monkeypatch):
    def flush_files_only(descriptor, fsync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", flush_files_only)
    learned(OLS(), B_X, B_Y).save(tmp_path / "live.ols")
    assert load(tmp_path / "live.ols").nobs == 5


def test_shards_that_differ_only_in_their_numbers_open_as_models_of_their_own():
    shards = [learned(OLS(), B_X[:, None], B_Y * scale).to_bytes() for scale in (1, 2, 3)]
    first = from_bytes(shards[0])
    first.learn_one({0: 9.0, "new": 1.0}, 0.0)
    first.notes["mine"] = True
    first.mutate({"l2": 5.0})
    assert [from_bytes(shard).to_bytes() for shard in shards] == shards


def test_the_models_that_the_second_release_pickled_open_and_go_on():
    """Each had learned y = 1, 3, 2, 5, 4 at x = 0 to 4. The windows hold 3 rows, and the half-life is 2."""
    data = (Path(__file__).parents[1] / "states" / "models-v2.pickle").read_bytes()
    rolling, decaying, plain, groups, moments = pickle.loads(data)
    assert [type(model) for model in (rolling, decaying, plain)] == [RollingOLS, DecayingOLS, OLS]
    x, y = np.arange(6), np.array([1, 3, 2, 5, 4, 9])
    for model, weights in (rolling, x > 2), (groups["a"], x > 2), (decaying, 2 ** (x / 2)), (plain, x >= 0):
        model.learn_one({"x": 5}, 9)
        assert model.weights["x"] == pytest.approx(
            np.polyfit(x, y, 1, w=np.sqrt(1.0 * weights))[0], rel=1e-12
        )
    assert moments.mean == {"x": 2.0}
