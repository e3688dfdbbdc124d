"""`where`, against pandas' own choice of rows."""

import datetime as dt
import json
import os

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from engine_cases import assert_same_fit, readings, require_engine

from streamols import DataError, KafkaTopic, StreamolsError, fit

DATA = readings(200).assign(
    day=pd.date_range("2025-01-01", periods=200),
    z=lambda data: data.x.where(data["count"] > 1),
    tag=lambda data: 2**60 + data.store,
    flag=lambda data: data.store > 1,
)
MESSAGES = [json.dumps(row, default=str).replace("NaN", "null") for row in DATA.to_dict("records")]
CONDITIONS = {
    "x > 1 and city <> 'Oslo'": (DATA.x > 1) & (DATA.city != "Oslo"),
    "z > 1": DATA.z > 1,
    "z is null or store in (0, 3)": DATA.z.isna() | DATA.store.isin([0, 3]),
    "day >= date '2025-03-01'": DATA.day >= dt.datetime(2025, 3, 1),
    f"tag = {2**60 + 1}": DATA.store == 1,
    "not flag and city like '%i%' and city <> 'select -- it''s'": ~DATA.flag & DATA.city.str.contains("i"),
    'abs("count" - 4) between 1 and 2': (DATA["count"] - 4).abs().between(1, 2),
}


@pytest.fixture(
    scope="module", params=["CSV", "JSON Lines", "Parquet", "pandas", "lazy", "dict", "Dask", "Kafka"]
)
def source(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows"
    match request.param:
        case "CSV":
            DATA.to_csv(path, index=False)
        case "JSON Lines":
            path.write_text("\n".join(MESSAGES))
        case "Parquet":
            pl.from_pandas(DATA, nan_to_null=False).write_parquet(path, row_group_size=30)
        case "Dask":
            require_engine("dask")
            import dask.dataframe as dd

            path = dd.from_pandas(DATA, npartitions=3)
        case "Kafka":
            require_engine("confluent_kafka")
            from mock_kafka import MockCluster

            request.addfinalizer((kafka := MockCluster()).stop)  # noqa: PT021
            kafka.send(MESSAGES)
            path = KafkaTopic("readings", kafka.settings)
    return {"pandas": DATA, "lazy": pl.from_pandas(DATA).lazy(), "dict": DATA.to_dict("list")}.get(
        request.param, path
    )


@pytest.mark.parametrize("where", CONDITIONS)
def test_every_source_keeps_the_same_rows(source, where):
    formula = "y ~ x + w"
    assert_same_fit(fit(source, formula=formula, where=where), fit(DATA[CONDITIONS[where]], formula=formula))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("stor = 1", "no column 'stor'; did you mean 'store'"),
        ("city = 1", "compares values of different types"),
        ("x >", "cannot use `where='x >'`"),
        ("x + 1", "it is no condition"),
        ("1 = 1", "it names no column"),
        ("x > avg(x)", "depends on other rows"),
        ("x < count(*)", "depends on other rows"),
        ("x > lag(x) over (order by y)", "cannot have 'over "),
        ("__import__('os').getcwd()", "cannot use `where"),
    ],
)
def test_a_mistake_is_named(source, where, message):
    with pytest.raises(StreamolsError, match=message):
        fit(source, "y", features=["x"], where=where)


@pytest.mark.parametrize(
    "where",
    [
        "x in (select x from read_csv('{}'))",
        "x in ( FROM read_csv('{}'))",
        "exists (with t as (from read_csv('{}')) from t)",
        "x in (/**/from read_csv('{}'))",
        "city = E'\\'' or x in (from read_csv('{}')) or city = ''",
        "city = $$'$$ or x in (from read_csv('{}')) or city = ''",
    ],
)
def test_a_condition_cannot_read_a_file(tmp_path, monkeypatch, where):
    (tmp_path / "other.csv").write_text("x\n1\n")
    monkeypatch.setattr(pl, "sql_expr", pytest.fail)  # it would open the file as it parses
    with pytest.raises(StreamolsError, match="plain condition on one row"):
        fit(DATA, "y", where=where.format(tmp_path / "other.csv"))


def test_rows_keep_their_numbers_and_those_left_out_may_hold_anything(tmp_path):
    (path := tmp_path / "a.csv").write_text("k,x,y\na,0,1\nTotal,n.a.,1\na,1,3\nb,2,inf\n")
    assert fit(path, "y", features=["x"], where="k = 'a'").weights == {"x": 2}
    with pytest.raises(DataError, match="row 5, column 'y'"):
        fit(path, "y", features=["x"], where="k <> 'Total'")
    with pytest.raises(DataError, match=r"row 3, column 'x': 'n\.a\.'"):
        fit(path, "y", features=["x"], where="x < 2")
    frame = pl.DataFrame({"x": [0, 1, 2, 3], "y": [1.0, 2, 3, np.inf]})
    frame.write_parquet(path)
    for source, row in (frame, 3), (path, 4):
        with pytest.raises(DataError, match=f"row {row}, column 'y'"):
            fit(source, "y", where="x > 1")


def test_parquet_passes_over_row_groups(tmp_path):
    pl.from_pandas(DATA).with_row_index("n").write_parquet(path := tmp_path / "a.parquet", row_group_size=100)
    chunk = pq.read_metadata(path).row_group(0).column(1 + list(DATA).index("y"))
    with open(path, "r+b") as file:
        file.seek(chunk.dictionary_page_offset or chunk.data_page_offset, os.SEEK_SET)
        file.write(b"\xff" * chunk.total_compressed_size)
    assert_same_fit(fit(path, formula="y ~ x", where="n >= 150"), fit(DATA[150:], formula="y ~ x"))
    with pytest.raises(StreamolsError, match="not a readable Parquet file"):
        fit(path, formula="y ~ x")


@pytest.mark.parametrize(
    ("where", "count"),
    [
        ("a * a > 10000", 99),
        ("u - 3 < 0", 3),
        ("big * big > 0", 199),
        ("-u < -9 and a % 2 = 0", 95),
        ("power(a, 2) / 2 > 50", 189),
    ],
)
def test_arithmetic_on_integers_does_not_wrap(where, count, tmp_path):
    n = np.arange(200)
    rows = pl.DataFrame({"a": n.astype(np.int16), "u": n.astype(np.uint8), "big": n * 2**32, "y": n * 1.0})
    rows.write_parquet(tmp_path / "rows.parquet")
    for source in rows, tmp_path / "rows.parquet":
        assert fit(source, formula="y ~ 1", where=where).nobs == count
