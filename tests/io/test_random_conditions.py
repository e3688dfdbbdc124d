"""Random conditions over columns of every type, with nulls: `where` keeps DuckDB's rows, or is refused.

The deliberate differences:

- NaN is missing, wherever it is made, while to DuckDB it is the largest number. DuckDB is given null in its place.
- Integers do not overflow, while DuckDB raises an error. It is given 128 bits.
- A truth is 0 or 1 to any number, and a decimal is a 64-bit float, also beside a 32-bit one.
- A number in a list meets a 32-bit float as it would alone, while one `1e0` makes DuckDB widen them all.
- Text keeps its time of day beside a date, while DuckDB cuts it to a date.
- A list that has both dates and text is all text, until it meets a column of times.
- Other values of different types are not compared, while DuckDB casts text to a number, and adds days to a date.
- An enum is ordered by its levels also beside text, while DuckDB must be told that the text is a level.
- Text that holds times is compared as times, but as text with words. DuckDB is given the times.
- A CSV file or a folder's name has no types. Its floats have 64 bits, and 01234 compares with text and numbers alike.
  One condition cannot compare a column of its times both with an offset and without.

About one condition in a thousand meets a difference that is not allowed for below, so a long run lists a few.
"""

import datetime as dt
import os
import random
import re
from decimal import Decimal
from zoneinfo import ZoneInfo

import duckdb
import polars as pl
import pytest

from streamols import StreamolsError
from streamols.io.opening import open_source
from streamols.io.source import ReadOptions

TRIALS, ROWS = int(os.environ.get("FUZZ_TRIALS", 100)), 60
ZONE = "America/New_York"
HOURS = [dt.datetime(2024, 11, 2, 22) + dt.timedelta(hours=hours) for hours in (0, 2, 7.5, 26, 50, 2000)]
WORDS = ["NA", "EU", "eu", "a b", "it's", "Zürich", "x|y"]
LEVELS = ["lo", "mid", "hi"]
COLUMNS = {
    "a": (pl.Int8, [-128, -1, 0, 1, 2, 127]),
    "u": (pl.UInt8, [0, 1, 3, 255]),
    "big": (pl.Int64, [-5, 1, 2**60, 2**60 + 1]),
    "x": (pl.Float64, [-2.5, 0.0, 0.1, 0.3, 1.0, 2.0, float("nan")]),
    "f": (pl.Float32, [0.1, 0.2, 0.3, 1.0, 2.0]),
    "p": (pl.Decimal(6, 2), [Decimal("0.10"), Decimal("1.00"), Decimal("2.50")]),
    "flag": (pl.Boolean, [True, False]),
    "s": (pl.String, WORDS),
    "c": (pl.Categorical, WORDS),
    "o": (pl.Enum(LEVELS), LEVELS),
    "iso": (pl.String, [time.isoformat() for time in HOURS]),
    "z": (pl.String, ["01234", "1234", "10001"]),
    "d": (pl.Date, [time.date() for time in HOURS]),
    "t": (pl.Datetime("ms"), HOURS),
    "fine": (pl.Datetime("ns"), HOURS),
    "at": (pl.Datetime("us", ZONE), [time.replace(tzinfo=ZoneInfo(ZONE)) for time in HOURS]),
}
# Where DuckDB may refuse what we answer: in stored types, and in text that has none.
LENIENT = r'"flag"|"iso"|in \(.*date ', r'"flag"|"iso"|in \(.*date |"z"'
ORDERS = ["=", "<>", "<", "<=", ">", ">=", "!=", "=="]


class Conditions:
    """Each method gives some SQL, in which <<...>> marks a number that may be NaN, and /level an enum's text."""

    def __init__(self, seed, columns):
        self.rng, self.columns, self.is_ordinary = random.Random(seed), columns, True
        self.pick = lambda *choices: self.rng.choice(choices)

    def column(self, *names):
        return '"' + self.pick(*(name for name in names if name in self.columns)) + '"'

    def number(self, depth=2):
        if not depth or self.rng.random() < 0.5:
            return self.column("a", "u", "x", "f", "p")
        first, second = (
            self.number(depth - 1).replace('"f"', '"x"').replace('"p"', '"x"'),
            self.pick("2", "0.5", '"a"', '"u"', '"x"'),
        )
        return self.pick(
            f"({first} {self.pick('+', '-', '*')} {second})",
            f"<<{first} / {second}>>",
            f"abs({first})",
            f"(- {first})",
            f"coalesce({first}, 1)",
            f"<<{first} % 2>>",
            f"floor({first})",
            f'(case when "flag" then {first} else 0 end)',
            f"length({self.column('s', 'c')})",
            f"extract({self.pick('day', 'month', 'hour')} from {self.column('t', 'at', 'fine')})",
        )

    def time(self):
        time = self.pick(*HOURS)
        return self.pick(
            f"'{time.date()}'", f"date '{time.date()}'", f"timestamp '{time}'", f"'{time.isoformat()}'"
        )

    def sides(self):
        """Something with a column in it, and a function that gives what it may be compared with."""
        pick, times = self.pick, self.column("t", "at", "fine")
        return pick(
            (self.number(), lambda: pick("0", "1", "-1", "0.1", "0.3", "2.5", "1e0", "300")),
            (self.number(), lambda: self.number().replace('"f"', '"a"')),
            ('"big"', lambda: pick("1", str(2**60), str(2**60 + 1))),
            ('"flag"', lambda: pick("true", "false")),
            (self.column("s", "c"), lambda: "'" + pick(*WORDS).replace("'", "''") + "'"),
            (pick('lower("s")', '("s" || "c")'), lambda: pick("'eu'", "'EUEU'", '"c"')),
            *[('"o"', lambda: f"'{pick(*LEVELS)}'/level")] * ("o" in self.columns),
            ('"iso"', lambda: f"'{pick(*HOURS)}'"),
            ('"z"', lambda: pick("'01234'", "'00001'")),
            ('"d"', lambda: pick("", "date ") + f"'{pick(*HOURS).date()}'"),
            (times, self.time),
            (
                pick('"t"', '"d"', """("d" + interval '2 hours')""", '"t"::date'),
                lambda: pick('"t"', '"d"', '"fine"'),
            ),
            ('"at"', lambda: pick("'2024-11-03 05:00:00+01:00'", "'2024-11-03T02:00:00Z'")),
            ('("t" - "fine")', lambda: pick("interval '2 hours'", "interval '1 day'")),
        )

    def condition(self, depth=2):
        if depth and self.rng.random() < 0.6:
            first, second = self.condition(depth - 1), self.condition(depth - 1)
            return self.pick(f"{first} and {second}", f"({first} or {second})", f"not ({first})")
        left, right = self.sides()
        if self.rng.random() < 0.06:
            self.is_ordinary, right = False, self.sides()[1]
        negation = self.pick("", "not ")
        return self.pick(
            *[f"{left} {self.pick(*ORDERS)} {right()}"] * 4,
            f"{left} {negation}between {right()} and {right()}",
            f"{left} {negation}in ({right()}, {right()}{self.pick('', '', ', null')})",
            f"{left} is {negation}null",
            f"{left} is {negation}distinct from {right()}",
            f"{self.column('s', 'c', 'z')} {negation}{self.pick('like', 'ilike')} '{self.pick('E%', '%1%', '_u')}'",
            self.pick('"flag"', 'not "flag"', '"flag" = 1', '"flag" is true'),
        )


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rng, folder = random.Random(0), tmp_path_factory.mktemp("rows")
    frame = (
        pl.DataFrame(
            [
                pl.Series(name, [rng.choice([*cells, None]) for _ in range(ROWS)], dtype)
                for name, (dtype, cells) in COLUMNS.items()
            ]
        )
        .sort("d", "a")
        .with_row_index("n")
    )
    frame.write_parquet(folder / "Parquet", row_group_size=7)
    frame.drop("f").write_csv(folder / "CSV", quote_style="non_numeric")
    for (z,), rows in frame.group_by("z"):
        (part := folder / "Hive" / f"z={z or '__HIVE_DEFAULT_PARTITION__'}").mkdir(parents=True)
        rows.drop("z").write_parquet(part / "0.parquet")
    database = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
    database.execute(f"set TimeZone = '{ZONE}'")
    wide = (
        frame.fill_nan(None)
        .cast({"c": pl.String, "fine": pl.Datetime("us"), "t": pl.Datetime("us"), "o": pl.String})
        .with_columns(pl.col("iso").str.to_datetime())
        .to_arrow()
    )
    database.execute(f"create type level as enum {tuple(LEVELS)}")
    database.from_arrow(wide).select("* replace (a::hugeint as a, u::hugeint as u, o::level as o)").create(
        "rows"
    )
    return database, {"frame": frame} | {path.name: path for path in folder.iterdir()}


def kept(source, where):
    batches = open_source(source, ReadOptions(where=where)).batches({"n": "number"}, {})
    return sorted(int(n) for batch in batches if len(batch.rows) for n in batch.frame["n"])


@pytest.mark.parametrize("form", ["frame", "Parquet", "CSV", "Hive"])
def test_the_rows_are_duckdbs(table, form):
    database, sources = table
    wrong, counts = [], set()
    for seed in range(TRIALS if form == "frame" else TRIALS // 4):
        conditions = Conditions(f"{form}{seed}", COLUMNS.keys() - ({"f", "o"} if form == "CSV" else set()))
        sql = conditions.condition()
        where = sql.replace("<<", "(").replace(">>", ")").replace("/level", "")
        try:
            theirs = (
                sql.replace("<<", "nullif(").replace(">>", ", 'nan'::double)").replace("/level", "::level")
            )
            expected = [
                n for (n,) in database.sql(f"select n from rows where {theirs} order by n").fetchall()
            ]
        except duckdb.Error as error:
            expected = str(error)
        try:
            found = kept(sources[form], where)
        except StreamolsError as error:
            if conditions.is_ordinary:
                wrong.append(str(error))
            continue
        counts.add(len(found))
        is_lenient = isinstance(expected, str) and re.search(LENIENT[form in ("CSV", "Hive")], where)
        if found != expected and not is_lenient and not ('"f"' in where and '"p"' in where):
            wrong.append(f"{where}: {found} for {expected}")
    assert not wrong, "\n".join(sorted(wrong, key=len)[:12]) + f"\n{len(wrong)} in all"
    assert len(counts) > 10
