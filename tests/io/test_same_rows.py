"""The same rows through every source give the model that they give one by one, as dicts."""

import csv
import json
import math
import os
import random
import threading
from datetime import UTC, datetime, timedelta

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from engine_cases import figures, require_engine

from streamols import OLS, DecayingOLS, Grouped, KafkaTopic, RollingOLS, fit
from streamols.io.files import streams

KEYS = [
    "7",
    "007",
    "3.1",
    "3.10",
    "100",
    "1E2",
    "1.0",
    "NA",
    "null",
    "true",
    "a,b",
    'a "b"',
    "a\nb",
    "Zürich",
]
HOUR = timedelta(hours=1)


def make_rows():
    rng, start = random.Random(5), datetime(2025, 10, 26, tzinfo=UTC)
    rows = []
    for i in range(420):
        x, key = rng.lognormvariate(0, 1), KEYS[i // 30]  # at first, the keys look like numbers
        row = {"x": x, "n": rng.randrange(-5, 5), "flag": rng.random() < 0.5, "w": rng.uniform(0.5, 2)}
        row |= {
            "at": start + timedelta(seconds=20.5 * i),
            "key": key,
            "store": rng.choice([2, 10, 2**60 + 1]),
        }
        row |= {"dose": rng.choice([0.5, 2.5, 10.0]), "y": 1e6 + x * len(key) + rng.gauss(0, 1)}
        rows.append(row | ({rng.choice(["x", "n", "w", "key", "y"]): None} if i % 17 == 3 else {}))
    return rows


ROWS = make_rows()
PLAIN = {"features": ["x", "n", "flag"], "target": "y", "missing": "drop"}
# Each model, with the columns that go beside X and y.
MODELS = {
    "plain": (OLS(**PLAIN), {}),
    "weights": (OLS(**PLAIN, fourth_moments=True), {"weights": "w"}),
    "a time as a feature": (OLS(["at", "x"], target="y", missing="drop"), {}),
    "categories": (OLS(terms="log(x) + C(key) + C(store) + C(dose) + flag", target="y", missing="drop"), {}),
    "keys": (Grouped(OLS(**PLAIN), by="key"), {"weights": "w"}),
    "keys that are no text": (
        Grouped(OLS(["x"], target="y", missing="drop"), by=["store", "dose", "flag"]),
        {},
    ),
    "a half-life": (DecayingOLS(HOUR, **PLAIN), {"time": "at"}),
    "a window": (RollingOLS(HOUR, **PLAIN), {"time": "at"}),
}


def as_json(row):
    return json.dumps(row, default=datetime.isoformat)


def write_csv(path):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(ROWS[0])
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(row.values() for row in ROWS)
    return path


def write_lines(path):
    path.write_text("\n".join(map(as_json, ROWS)))
    return path


def saved(save):
    return lambda path: (save(pl.DataFrame(ROWS), path), path)[1]


def piped(write):
    def source(path):
        if not hasattr(os, "mkfifo"):
            pytest.skip("this system has no named pipes")
        content, pipe = write(path).read_bytes(), path.with_name("pipe")
        os.mkfifo(pipe)
        threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
        return pipe

    return source


def dask(_):
    require_engine("dask")
    import dask.dataframe as dd

    return dd.from_pandas(pd.DataFrame(ROWS), npartitions=5)


SOURCES = {
    "a dict of lists": lambda _: {name: [row[name] for row in ROWS] for name in ROWS[0]},
    "pandas": lambda _: pd.DataFrame(ROWS),
    "polars": lambda _: pl.DataFrame(ROWS),
    "an Arrow stream": lambda _: pa.Table.from_pylist(ROWS).to_reader(50),
    "CSV": write_csv,
    "JSON Lines": write_lines,
    "Parquet": saved(pl.DataFrame.write_parquet),
    "a pipe of CSV": piped(write_csv),
    "a pipe of JSON Lines": piped(write_lines),
    "Dask": dask,
}


def check(source, case):
    blank, beside = MODELS[case]
    expected = blank.clone()
    for row in ROWS:
        extras = {{"weights": "w", "time": "t"}[keyword]: row[name] for keyword, name in beside.items()}
        expected.learn_one(row, row["y"], **{k: math.nan if v is None else v for k, v in extras.items()})
    model = fit(source, model=blank.clone(), **beside)
    assert figures(model) == pytest.approx(figures(expected), rel=1e-12)
    if isinstance(model, Grouped):
        assert set(map(repr, model)) == set(map(repr, expected))
    if case != "a window":  # which counts its late rows too
        assert (model.n_dropped, model.dropped) == (expected.n_dropped, expected.dropped)


@pytest.mark.parametrize("case", MODELS)
@pytest.mark.parametrize("source", SOURCES)
def test_every_source(tmp_path, monkeypatch, source, case):
    if "pipe" not in source:
        monkeypatch.setattr(streams, "CHUNK_BYTES", 2000)
    check(SOURCES[source](tmp_path / "rows"), case)


@pytest.mark.parametrize("case", MODELS)
@pytest.mark.parametrize("company", [[], [b"junk"]], ids=["clean", "among malformed messages"])
def test_kafka(case, company):
    require_engine("confluent_kafka")
    from mock_kafka import MockCluster

    with MockCluster() as kafka:
        kafka.send([message for row in ROWS for message in (as_json(row), *company)], partition=0)
        check(KafkaTopic("readings", kafka.settings), case)
