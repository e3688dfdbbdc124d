"""Rows in doubt, strays, gates and alarms: interrupted, killed, and opened from damaged bytes."""

import os
import random
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from interrupts import assert_whole_after_any_interrupt

from streamols import (
    DecayingOLS,
    Grouped,
    ResidualDrift,
    RollingOLS,
    StateError,
    StreamolsError,
    from_bytes,
    load,
)
from streamols.store import storage

WATCHED = {"outliers": "drop", "drift": ResidualDrift()}
MODELS = {
    "decay": DecayingOLS("10m", ["x"], time="ts"),
    "windows": Grouped(RollingOLS("10m", ["x"], time="ts"), "key"),
    "watched decays": Grouped(DecayingOLS("10m", ["x"], time="ts", **WATCHED), "key"),
    "watched window": RollingOLS("10m", ["x"], time="ts", **WATCHED),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
STEP = 41 if "CI" in os.environ else 151  # calls or lines between interrupts
ROW = np.arange(140)
# Two keys, with an early stray; a gap after row 80, and stragglers at 86 and 87; and a stray at row 83.
TIMES = 1.7e9 + 5 * ROW + 86_400 * (ROW > 80) * ~np.isin(ROW, [86, 87]) + 3e7 * np.isin(ROW, [30, 83])
ROWS = pd.DataFrame({"key": ROW % 2, "x": np.sin(ROW), "ts": TIMES, "y": np.sin(ROW) + np.cos(ROW**2) / 9})


def taught(model, rows):
    model.learn_many(rows, rows.y)
    return model


# From a generator as it closes.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@every_model
@pytest.mark.parametrize("verb", ["learn_many", "learn_path"])
def test_an_interrupted_batch_leaves_the_rows_in_doubt_as_they_were(model, verb):
    saved, rest = taught(model.clone(), ROWS[:84]).to_bytes(), ROWS[84:110]
    assert_whole_after_any_interrupt(
        lambda: from_bytes(saved), lambda m: getattr(m, verb)(rest, rest.y), STEP
    )


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@every_model
@pytest.mark.parametrize("at", [81, 83, 85, 86], ids=["gap", "stray", "after it", "straggler"])
def test_an_interrupted_row_is_learned_or_not_and_costs_no_other(model, at):
    saved, row = taught(model.clone(), ROWS[:at]).to_bytes(), ROWS.iloc[at].to_dict() | {"key": at % 2}

    def outcome(model):
        taught(model, ROWS[at + 1 :])
        return model.n_dropped, *model.predict_many(ROWS[:2]).round(9)

    assert_whole_after_any_interrupt(
        lambda: from_bytes(saved),
        lambda model: model.learn_one(row, row["y"]),
        STEP // 5 + 2,
        "line",
        outcome,
    )


def arrays_in(tree):
    for part in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from [part] if isinstance(part, np.ndarray) else arrays_in(part)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@every_model
def test_a_mutated_number_is_refused_or_the_model_goes_on(model):
    rng, data, refused = random.Random(0), taught(model.clone(), ROWS[:84]).to_bytes(), 0
    trials = int(os.environ.get("FUZZ_TRIALS", "150"))
    for _ in range(trials):
        content = storage.decode(*storage.unpack(data))[1]
        array = rng.choice([array for array in arrays_in(content["learned"]) if array.size])
        array.flags.writeable, place = True, rng.randrange(array.size)
        old = array.flat[place]
        array.flat[place] = rng.choice([0, -1, 1, 3, 9, old + 1, -old, 2**40, 2**62, -(2**62)])
        try:
            opened = from_bytes(storage.encode(content))
        except StateError:
            refused += 1
            continue
        with suppress(StreamolsError):
            taught(opened, ROWS[84:]).predict_many(ROWS)
            opened.to_bytes()
    assert 0 < refused < trials


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_job_that_is_killed_again_and_again_ends_as_one_that_was_not(tmp_path):
    code = """
import sys, pandas, streamols
model, rows = streamols.load(sys.argv[1]), pandas.read_pickle(sys.argv[2])
for start in range(model.notes["next"], 100, 2):
    model.learn_many(tick := rows[start : start + 2], tick.y)
    model.notes["next"] = start + 2
    model.save(sys.argv[1])
    print(flush=True)
"""
    model, state, rows = (
        taught(MODELS["watched decays"].clone(), ROWS[:80]),
        tmp_path / "s.ols",
        tmp_path / "rows",
    )
    model.notes["next"] = 80
    model.save(state)
    ROWS.to_pickle(rows)
    for _ in range(2):
        with subprocess.Popen([sys.executable, "-c", code, state, rows], stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            child.kill()
    resumed = load(state)
    assert resumed.notes["next"] > 80
    taught(resumed, ROWS[resumed.notes["next"] :]), taught(model, ROWS[80:])
    assert resumed.dropped == model.dropped == {"t": 2}
    np.testing.assert_allclose(resumed.predict_many(ROWS), model.predict_many(ROWS), 1e-10)
