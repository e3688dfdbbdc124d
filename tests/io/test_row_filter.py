"""`where`, against pandas' own choice of rows."""

import datetime as dt
import json
import os

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from engine_cases import assert_same_fit, readings, require_engine

from streamols import OLS, DataError, Grouped, KafkaTopic, StreamolsError, fit
from streamols.io.files import streams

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


def damage_first_row_group(path):
    chunk = pq.read_metadata(path).row_group(0).column(1 + list(DATA).index("y"))
    with open(path, "r+b") as file:
        file.seek(chunk.dictionary_page_offset or chunk.data_page_offset, os.SEEK_SET)
        file.write(b"\xff" * chunk.total_compressed_size)


def test_parquet_passes_over_row_groups(tmp_path):
    pl.from_pandas(DATA).with_row_index("n").write_parquet(path := tmp_path / "a.parquet", row_group_size=100)
    damage_first_row_group(path)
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


TOKYO = pl.datetime_range(
    dt.datetime(2024, 1, 1, 3), dt.datetime(2024, 1, 5, 3), "1d", time_zone="Asia/Tokyo", eager=True
)
FIVE = pl.DataFrame(
    {
        "x": [0, 1, 2, 3, 4],
        "y": [1, 3, 2, 5, 4],
        "a": [1, 1, 0, 0, 1],
        "b": [1, 0, 1, 0, 1],
        "d": TOKYO.dt.date(),
        "t": TOKYO,
        "r": ["NA", "EU", "NA", "AS", "NA"],
        "c": pl.Series(["NA", "EU", "NA", "AS", "NA"], dtype=pl.Categorical),
        "f": pl.Series([0.1, 0.2, 0.3, 0.4, 0.5], dtype=pl.Float32),
        "z": ["01234", "10001", "01234", "10001", "01234"],
        "h": [0.5, 0.5, 1.5, 2.25, 10.0],
    }
)


@pytest.fixture(
    scope="module",
    params=["frame", "pandas", "csv", "ndjson", "parquet", "z", "r", "h by pandas", "z by pandas"],
)
def five(request, tmp_path_factory):
    path, form = tmp_path_factory.mktemp("five") / "rows", request.param
    if form in ("frame", "pandas"):
        return FIVE if form == "frame" else FIVE.to_pandas()
    if form in FIVE:
        FIVE.write_parquet(path, partition_by=form)
    elif "pandas" in form:
        FIVE.to_pandas().to_parquet(path, partition_cols=form[0])
    else:
        getattr(FIVE, f"write_{form}")(path)
    return path


def test_the_rows_are_those_that_were_meant(five):
    counts = [
        ("(a==1) & (b==0)", 1),
        ("d - date '2024-01-01' > interval '2 days'", 2),
        ("ln(x - 2) > 0", 1),
        ("f between 0.1 and 0.3", 3),
        ("f in (0.1, 0.3)", 2),
        ("x / 2 = 0.5", 1),
        ("r = 'NA'", 3),
        ("z in ('01234', '10001')", 5),
        ("z = '01234'", 3),
        ("h > 1.5", 2),
        ("t < date '2024-01-03'", 2),
        ("t <= timestamp '2024-01-02 18:00:00+00:00'", 3),
        ("d >= '2024-01-03'", 3),
        ("t::date = d", 5),
        ("c like 'E%'", 1),
        ("extract(day from d::date) = 2", 1),
        ((pl.col("x") - 2).sqrt().is_in([0, None], nulls_equal=True), 3),
        ((pl.col("d") >= dt.date(2024, 1, 3)) & pl.col("r").is_in(["NA"]), 2),
        (pl.col("f").is_between(0.1, 0.3) & ((pl.col("x") - 2).log() < 1).is_null(), 2),
    ]
    assert [fit(five, formula="y ~ x", where=where).nobs for where, _ in counts] == [n for _, n in counts]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("d >= 2025", r"different types, a date or time \('d'\) and a number"),
        ("d > 2024-01-03", "different types.*'2025-01-31'"),
        ("d - date '2024-01-01' > 2", "a length of time.*interval '2 days'"),
        ("d + 1 > d", "interval '2 days'"),
        ("d >= '2024-01'", "'2024-01' is no time"),
        ("date_trunc('month', t) = '2024-01-01'", "date_trunc is not supported.*extract"),
        ("strptime(r, '%d/%m/%Y') < d", "would guess at times"),
        ("a = 'yes'", "different types"),
        ("a = any(b)", "depends on other rows"),
        ("0 < x + 1 < 3", "one comparison follows another"),
        ("a = 0 || b = 0", "for either: a = 0 or b = 0"),
        ('r = "EU"', "no column 'EU'; in a condition, text goes in single quotes"),
        (pl.col("x") < float("inf"), "use is_finite"),
        (pl.col("x") > pl.Series([0, 9, 9, 9, 9]), "it has a series"),
        (pl.col("d") >= 2025, "different types"),
        (pl.col("x") > pl.col("x").mean(), "depends on other rows"),
        (pl.col("x").shift() > 0, "depends on other rows"),
        (pl.col("x").cum_sum() > 0, "depends on other rows"),
        (pl.col("x").is_duplicated(), "depends on other rows"),
        (pl.col("x").map_batches(lambda x: x > x.mean(), pl.Boolean), "depends on other rows"),
    ],
    ids=str,
)
def test_what_has_no_clear_meaning_is_refused(five, where, message):
    with pytest.raises(StreamolsError, match=message):
        fit(five, formula="y ~ x", where=where)


@pytest.mark.parametrize(
    ("habit", "sql", "count"),
    [
        ("a==1 & b==0", "a=1 and b=0", 1),
        ("a==0 | b==0", "a=0 or b=0", 3),
        ("a == 1 && r != 'a&b'", "a = 1 and r != 'a&b'", 3),
        ("0 < x < 3", "0 < x and x < 3", 2),
        ("~(x > 0)", "not (x > 0)", 1),
        ("!is.na(x)", "not (x is null)", 5),
        ("x.notna()", "x is not null", 5),
        ("x != .", "x is not null", 5),
        ("x == None", "x is null", 0),
        ("r %in% c('EU', 'AS')", "r in ('EU', 'AS')", 2),
        ("x.isin([1, 2])", "x in (1, 2)", 2),
        ("inlist(x, 1, 2)", "x in (1, 2)", 2),
        ("inrange(x, 1, 3)", "x between 1 and 3", 3),
        ("r.str.contains('E|S')", "r ~ 'E|S'", 2),
        ("x^2 > 4", "power(x, 2) > 4", 2),
        ("log(x) > 1", "ln(x) > 1", 2),
        ("`x` ~= 1", '"x" <> 1', 4),
    ],
)
def test_a_habit_from_another_language_is_shown_its_sql(habit, sql, count):
    with pytest.raises(StreamolsError) as error:
        fit(FIVE, formula="y ~ x", where=habit)
    assert str(error.value).endswith(f"in SQL that is: {sql}")
    assert fit(FIVE, formula="y ~ x", where=sql).nobs == count


def test_every_source_takes_an_expression_and_shows_the_condition(source):
    model = fit(source, formula="y ~ x", where=pl.col("store").is_in([0, 3]))
    assert_same_fit(model, fit(DATA[DATA.store.isin([0, 3])], formula="y ~ x"))
    assert 'col("store").is_in' in str(model.result().summary())


def test_text_may_first_come_late(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 5000)
    (path := tmp_path / "a.csv").write_text("s,y\n" + ",1\n" * 5000 + "late,2\nNA,3\n")
    for where, count in (
        ("s is null", 5001),
        ("length(s) in (4, 5)", 1),
        ("s = 'late'", 1),
        ("upper(s) like 'L%'", 1),
    ):
        assert fit(path, formula="y ~ 1", where=where).nobs == count


def test_a_files_own_column_is_not_ruled_out_by_its_folder(tmp_path):
    (tmp_path / "x=9").mkdir()
    FIVE.write_parquet(tmp_path / "x=9" / "a.parquet")
    assert fit(tmp_path, formula="y ~ 1", where="x < 2").nobs == 2
    FIVE.drop("x").write_parquet(tmp_path / "x=9" / "0.parquet")  # now the first file has no such column
    assert fit(tmp_path, formula="y ~ 1", where="x < 2").nobs == 2


@pytest.mark.parametrize(
    "where", ["day >= '2025-05-31'", "day >= date '2025-05-31' and x > -9", pl.col("n") >= 150], ids=str
)
def test_dates_and_expressions_pass_over_row_groups_too(tmp_path, where):
    pl.from_pandas(DATA).with_row_index("n").write_parquet(path := tmp_path / "a.parquet", row_group_size=100)
    damage_first_row_group(path)
    assert_same_fit(fit(path, formula="y ~ x", where=where), fit(DATA[150:], formula="y ~ x"))


def count_of(source, where, **options):
    return fit(source, formula="y ~ 1", where=where, **options).nobs


def test_an_ordered_category_keeps_its_order(tmp_path):
    levels = pd.Categorical(["lo", "mid", "hi", "lo"] * 2, ["lo", "mid", "hi"], ordered=True)
    rows = pd.DataFrame({"o": levels, "y": range(8)})
    enums = pl.from_pandas(rows).cast({"o": pl.String}).cast({"o": pl.Enum(levels.categories)})
    enums.write_parquet(tmp_path / "1"), rows.to_parquet(tmp_path / "2"), rows.to_feather(tmp_path / "3")
    rows.to_stata(tmp_path / "4")
    for source in rows, enums, pa.table(rows), *tmp_path.iterdir():
        conditions = "o >= 'mid'", pl.col("o") >= "mid", "coalesce(o, 'lo') between 'mid' and 'hi'"
        assert [count_of(source, where) for where in conditions] == [4, 4, 4]
        assert count_of(source, "o = 'top' or o::text >= 'mid'") == 2
        with pytest.raises(StreamolsError, match="'top' has no place in the order"):
            count_of(source, "o < 'top'")
    assert count_of(pa.table(rows).to_reader(3), "o >= 'mid'") == 4
    rows.to_csv(tmp_path / "5")
    with pytest.raises(StreamolsError, match="an order in only some parts"):
        count_of(tmp_path, "o >= 'mid'")


def test_stored_text_that_holds_times_is_not_ordered_by_its_spelling(tmp_path):
    hours = pd.date_range("2024-01-31", periods=48, freq="h")
    rows = pd.DataFrame(
        {"y": range(48), "iso": hours.strftime("%Y-%m-%dT%H:%M"), "dmy": hours.strftime("%d/%m/%Y")}
    )
    rows = rows.assign(words=hours.strftime("%b %d, %Y"), digits=hours.strftime("%Y%m%d"))
    rows.to_parquet(tmp_path / "a"), rows.to_csv(tmp_path / "b")
    for source in rows, rows.astype({"iso": "category"}), tmp_path / "a", tmp_path / "b":
        assert count_of(source, "iso >= '2024-02-01 12:00'") == 12
        assert count_of(source, "iso = '2024-02-01 12:00'") == 1
        assert count_of(source, "dmy = '01/02/2024'") == 24
        for name in "dmy", "words", "digits":
            for day in "2024-02-01", "01/02/2024":
                with pytest.raises(StreamolsError, match=r"time|different types"):
                    count_of(source, f"{name} >= '{day}'")
        assert count_of(source, "dmy >= '01/02/2024'", time_format="%d/%m/%Y") == 24


@pytest.mark.parametrize("where", ["m > '09'", "m <= '06'", "m in ('01', '02')"])
def test_a_leading_zero_makes_text_only_of_a_column_that_has_one(tmp_path, monkeypatch, where):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 10)
    (path := tmp_path / "a.csv").write_text("m,y\n" + "".join(f"{m},1\n" for m in range(12, 0, -1)))
    with pytest.raises(StreamolsError, match="leading zero, but 'm' holds plain numbers"):
        count_of(path, where)
    path.write_text("m,y\n" + "".join(f"{m:02},1\n" for m in range(12, 0, -1)))
    assert count_of(path, where) == count_of(path, where.replace("'", "")) > 0


def test_bits_can_be_tested():
    rows = {"m": np.arange(1, 13), "y": np.arange(12.0)}
    for where in (
        "(m & 4) <> 0",
        "m & 4 = 4",
        "y >= 0 and (m | 4) = m",
        "bit_and(m, 4) > 0",
        pl.col("m") & 4 != 0,
    ):
        assert count_of(rows, where) == 5
    with pytest.raises(StreamolsError, match=r"in SQL that is: \(m & 4\) > 0 and y>1"):
        count_of(rows, "(m & 4) > 0 & y>1")


def test_a_word_such_as_na_is_text_unless_the_condition_asks_what_is_missing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 5)
    (path := tmp_path / "a.csv").write_text("r,y\n" + "NA,1\n" * 3 + "EU,2\nAS,3\n" * 3 + ",4\n")
    conditions = "r <> 'EU'", "r like 'N%'", "r > 'B'", "r is null", "r is not null and r <> 'EU'"
    assert [count_of(path, where) for where in conditions] == [6, 3, 6, 4, 3]
    assert "takes 'NA' as text; if it means missing, use `na_values=['NA']`" in caplog.text
    assert count_of(path, "r <> 'EU'", na_values=["NA"]) == 3
    groups = fit(path, formula="y ~ 1", model=Grouped(OLS(), "r"), where="r = 'NA'")
    assert {key: groups[key].nobs for key in groups} == {"NA": 3}


@pytest.mark.parametrize(
    ("last", "cause"), [("Total,10,15", "labelled as a total"), ("```", "markdown fence")]
)
def test_a_row_that_is_no_data_is_not_blamed_on_its_date(tmp_path, last, cause):
    (path := tmp_path / "a.csv").write_text(FIVE["d", "x", "y"].write_csv() + last + "\n")
    with pytest.raises(StreamolsError, match=rf"row 7.*{cause}.*skip_rows=\[7\]"):
        fit(path, formula="y ~ x", where="d > '2024-01-01'")


@pytest.mark.parametrize(
    "value",
    ["round(x)", "round(x, 2)", "round(n)", "cast(x as int)", "try_cast(x as bigint)", "x::decimal(9, 2)"],
)
def test_halves_are_rounded_as_duckdb_rounds_them(tmp_path, value):
    n = np.arange(-100, 100)
    rows = pl.DataFrame({"n": n, "x": n / 16, "y": 1.0})
    rows = duckdb.sql(f"select *, ({value})::double as theirs from rows").pl()
    rows.write_csv(tmp_path / "a"), rows.write_parquet(tmp_path / "b")
    for source in rows, *tmp_path.iterdir():
        assert count_of(source, f"{value} = theirs") == len(n)


def test_an_expression_rounds_as_polars_does():
    rows = pl.DataFrame({"x": [0.5, 1.5, 1.7, 2.5], "y": 1.0})
    for where in pl.col("x").round() == 2, pl.col("x").cast(int) == 1:
        assert count_of(rows, where) == rows.filter(where).height


def test_two_columns_of_stored_text_are_equal_as_times(tmp_path):
    rows = pl.DataFrame(
        {"ts": ["2025-02-10", "2025-02-10T00:00:00", "2025-02-10T09:00"], "day": "2025-02-10"}
    )
    rows = rows.with_columns(y=1.0, a=pl.Series(["7", "07", "7.0"]), b=pl.lit("7"))
    rows.write_csv(tmp_path / "a"), rows.write_parquet(tmp_path / "b")
    for source in rows, rows.to_pandas(), *tmp_path.iterdir():
        assert [count_of(source, w) for w in ("ts = day", "ts <> day", "ts::text = day::text")] == [2, 1, 1]
    assert count_of(rows, "a = b") == 1
