"""The file readers, checked against Python's own `csv` and `json` and against values written by hand."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime

import polars as pl
import pytest

from streamols.errors import StreamolsError
from streamols.io.files import formats, streams, text_file
from streamols.io.files.file_source import Files
from streamols.io.key_cells import kind_of_keys
from streamols.io.source import ReadOptions, StartAgain

XY = {"x": "number", "y": "number"}
ROWS = [(0.5, 1.0), (1.0, 3.0), (2.0, 2.5), (3.0, 5.0)]
CLEAN = "x,y\n0.5,1\n1,3\n2,2.5\n3,5\n"
LINES = "".join(json.dumps({"x": x, "y": y}) + "\n" for x, y in ROWS)


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 200)
    monkeypatch.setattr(text_file, "_HEAD_BYTES", 100)


def batches(*paths, columns=XY, start=None, **options):
    files = Files(paths, ReadOptions(**options), bookmarked=True)
    while True:
        with suppress(StartAgain):
            return [batch for batch in files.batches(columns, start or {}) if len(batch.rows)]


def rows_of(batches, columns=XY):
    return [row for batch in batches for row in batch.frame.select(list(columns)).rows()]


def read(*paths, columns=XY, **options):
    return rows_of(batches(*paths, columns=columns, **options), columns)


def zstd(content):
    return streams.zstd.compress(content, options={streams.zstd.CompressionParameter.checksum_flag: 1})


SAME = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": "x,y\r\n0.5,1\r1,3\n2,2.5\r\n3,5",
    "byte order mark": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'x,y\n"0,5",1\n1,3\n2,"2,5"\n3,5\n',
    "spaces": CLEAN.replace(",", " , "),
    "title rows": "Report on y,\n,\n# made today\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\nx,y\n\n0.5,1\n  \n1,3\n,\n2,2.5\n3,5\n\n,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "aligned": CLEAN.replace(",", "   "),
    "a NUL in a note": CLEAN.replace("y\n", "y,note\n").replace("1\n", "1,a\0b\n"),
    "capitals": CLEAN.upper(),
    "joined files": "x,y\n0.5,1\n1,3\nx,y\n2,2.5\n3,5\n",
    "inch marks": 'x,y,item\n0.5,1,5" nail\n1,3,bolt\n2,2.5,7" nail\n3,5,"a,\n""b"""\n',
    "zlib's magic": "item,y,x\nx^2,1,0.5\na,3,1\nb,2.5,2\nc,5,3\n",
    "json": LINES,
    "json with gaps": "\ufeff" + LINES.replace("\n", "\r\n \n"),
    "json with quoted numbers": LINES.replace("2.5", '"2.5"'),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(LINES.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": zstd(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAME)
def test_ordinary_forms_need_no_option(write, form):
    assert read(write(SAME[form])) == ROWS


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8.*encoding='utf-16'", {"encoding": "utf-16"}),
        (("Zürich\n" + CLEAN).encode("cp1252"), "not UTF-8", {"encoding": "cp1252"}),
        (CLEAN[4:].replace(",", "  "), "no column 'x'", {"names": ["x", "y"]}),
        (CLEAN[4:], "no header.*names=", {"names": ["x", "y"]}),
        (CLEAN.replace("y\n", "y\nm,kg\n"), r"row 2, column 'x'.*skip_rows=\[2\]", {"skip_rows": [2]}),
        (CLEAN + "Source: us\n", r"row 6.*skip_rows=\[6\]", {"skip_rows": [6]}),
        ("// notes\n" + LINES, r"row 1: .*JSON object.*skip_rows=\[1\]", {"skip_rows": [1]}),
    ],
)
def test_the_option_that_a_message_names_mends_the_file(write, content, message, options):
    with pytest.raises(StreamolsError, match=message):
        read(write(content))
    assert read(write(content), **options) == ROWS


@pytest.mark.parametrize(
    ("content", "mark"),
    [
        ('x,y\n"1,234",1.5\n7,2\n', ","),
        ("x\ty\n1,234\t1.5\n7\t2\n", ","),
        ("x;y\n1.234;1,5\n7;2\n", "."),
        ("x;y\n1\u00a0234;1,5\n7;2\n", " "),
    ],
)
def test_thousands_are_never_guessed(write, content, mark):
    with pytest.raises(StreamolsError, match=f"row 2, column 'x'.*thousands='{mark}'"):
        read(write(content))
    assert read(write(content), thousands=mark) == [(1234, 1.5), (7, 2)]


def test_a_point_that_could_be_either_mark_is_refused(write):
    path = write("x;y\n1.234;5\n7;2\n")
    with pytest.raises(StreamolsError, match="decimals or thousands"):
        read(path)
    assert read(path, decimal=".")[0] == (1.234, 5)
    assert read(path, thousands=".")[0] == (1234, 5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,yy\n1,2\n", "no column 'y'; did you mean 'yy'"),
        ("x,y,x\n1,2,3\n", "more than one column called 'x'"),
        ("x,y,z\n1,2,a\n3,1,200,b\n", "row 3: it has 4 cells, but there are 3"),
        ('x,y,z\n1,2,a\n3,4,"b\n5,6,c\n', "row 3: a quote opens here and is never closed"),
        ("x,y,z\n1,2.25,a\n3,4.2", "row 3: the input ends in the middle of this row"),
        ("x,y\n1,2\n3,true\n4,5\n", "row 3, column 'y': 'true' is not a number"),
        (LINES + '\n{"x": 1, "y": [2]}\n', "row 6, column 'y'"),
        (LINES + '{"x": 1, "y"', "row 5: .* is not one whole JSON object"),
        ('[{"x": 1, "y": 2}]', "one JSON document"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged or cut short"),
        (zstd(CLEAN.encode())[:-3], "damaged or cut short"),
        (b"PAR1 and no more", "not a readable Parquet file"),
        (b"PK\x03\x04", "damaged or cut short"),
    ],
)
def test_a_bad_file_gets_its_cause(write, content, message):
    with pytest.raises(StreamolsError, match=f"data.csv.*{message}"):
        read(write(content))


def test_missing_cells(write):
    tokens = ["", "NA", "NaN", "null", "?", ".", " NA ", '""', "-999"]
    path = write("x,y\n" + "".join(f"{token},1\n" for token in tokens) + "4,2\n")
    assert read(path, na_values=["-999"]) == [(None, 1)] * len(tokens) + [(4, 2)]
    path = write('{"x": 1, "y": NaN}\n{"y": 2}\n{"x": null, "y": "NA"}\n')
    assert read(path) == [(1, None), (None, 2), (None, None)]


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_dirty_cell_a_million_rows_in_is_named(write, form):
    head, good, bad = {
        "csv": ("x,y\n", "1.25,2.5\n", "1,12o\n"),
        "jsonl": ("\n", '{"x":1,"y":2}\n', '{"x":1,"y":"12o"}\n'),
    }[form]
    with pytest.raises(StreamolsError, match=r"data.csv, row 1000002, column 'y': '12o' is not"):
        read(write(head + good * 1_000_000 + bad + good))


def test_a_dirty_first_cell_does_not_retype_its_column(write):
    path = write(",x,name,day,none,price,flag\n0,oops,a,2024-01-01,,$5,true\n1,2,b,2024-01-02,,$6,FALSE\n")
    assert Files([path], ReadOptions()).schema(["x"], whole=True) == {
        "": "numbers",
        "x": "numbers",
        "name": "text",
        "day": "dates or times",
        "none": "empty at the start",
        "price": "numbers",
        "flag": "numbers",
    }


@pytest.mark.parametrize("last", ["Total,6.5,11.5", "TOTAL,1.625,11.5", "Summe,,11.5", "Total,Total,11.5"])
@pytest.mark.parametrize("after", ["", "\n\n,,\n"])
def test_a_row_of_totals_is_named_and_left_out(write, caplog, last, after):
    assert read(write("k,x,y\na,0.5,1\nb,1,3\nc,2,2.5\nd,3,5\n" + last + after)) == ROWS
    assert "row 6 holds the column totals" in caplog.text


def test_rows_that_only_resemble_totals_are_kept(write, small_blocks):
    assert len(read(write("x,y\n1,2\n2,4\n3,6\n"))) == 3
    assert len(read(write("x,y\n0,0\n1,1\n0,5\n1,6\n"))) == 4
    assert len(read(write("x,y\n1,2\n1,3\n2,5\n4,10\n"))) == 4
    assert len(read(write("k,x,y\na,10,20\nb,10.1,20.1\nc,9.9,19.9\nall,10,20\n"))) == 4
    assert (
        len(read(write("k,x,y\nGood,1,2\nAverage,2,4\nTotal Recall,2,5\npaid in total,3,1\nAverage,9,1\n")))
        == 5
    )
    assert len(read(write(CLEAN + "6.5,11.5\n"), keep_totals=True)) == 5
    steps = [1, -1] * 200 + [1, 1]  # the last row equals the sum above it, as many do
    assert [x for x, _ in read(write("x,y\n" + "".join(f"{v},{v}\n" for v in steps)))] == steps


BODY = "a,0.5,1\nb,1,3\nc,2,2.5\nd,3,5\n"


@pytest.mark.parametrize(
    ("rows", "row", "skip"),
    [
        (BODY + ",6.5,11.5\n", 6, [6]),
        (BODY + "Everything,6.5,11.5\nSource: us\n", 6, ["6-"]),
        (BODY + "Total,6.5,11.5\nAverage,1.625,2.875\n", 7, [7]),
        (BODY + "Mean,1.63,2.88\n", 6, [6]),
        (BODY + "Total,7,12\n", 6, [6]),
        ("Total,6.5,11.5\n" + BODY, 2, [2]),
        (
            "a,0.5,1\nb,1,3\nWest Total,1.5,4\nc,2,2.5\nd,3,5\nEast Total,5,7.5\nGrand Total,6.5,11.5\n",
            7,
            [7],
        ),
    ],
)
def test_what_may_be_totals_is_refused_by_its_row(write, rows, row, skip):
    path = write("k,x,y\n" + rows)
    with pytest.raises(StreamolsError, match=rf"row {row}: .*skip_rows=\[{row}\].*keep_totals"):
        read(path)
    assert read(path, skip_rows=skip) == ROWS
    assert len(read(path, keep_totals=True)) == rows.count("\n")


def test_totals_are_known_across_blocks_and_a_resumption(write, small_blocks):
    path = write("k,x,y\n" + BODY * 50 + ",325,575\n")
    files = Files([path], ReadOptions(), bookmarked=True).batches(XY, {})
    position = json.loads(json.dumps(next(batch for batch in files if len(batch.rows)).position()))
    files.close()
    with pytest.raises(StreamolsError, match="row 202: it holds the sums"):
        batches(path, start=position)


def test_no_row_of_a_typed_file_is_taken_for_totals(write, tmp_path):
    frame = pl.DataFrame({"k": [*"abcd", "Total"], "x": [1, 1, 2, 4, 8], "y": [2, 3, 5, 10, 20]})
    frame.write_parquet(tmp_path / "a.parquet")
    assert len(read(tmp_path / "a.parquet")) == len(read(write(frame.write_ndjson()))) == 5


@pytest.mark.parametrize("end", ["", "\n", "\n0,1\n"])
def test_rows_like_a_header_of_numbers_are_rows(write, end):
    rows = read(write("0,1\n0,1\n0,0\n1,1\n0,1\n1,0\n1,1\n" + end), columns={"0": "number", "1": "number"})
    assert rows[:6] == [(0, 1), (0, 0), (1, 1), (0, 1), (1, 0), (1, 1)]
    assert len(rows) == 6 + bool(end.strip())


def test_a_header_is_known_by_all_its_cells(write):
    years = {"2024": "number", "2025": "number"}
    assert read(write("k,2024,2025\na,2024,2025\nk,2024,2025\nb,1,2\n"), columns=years) == [
        (2024, 2025),
        (1, 2),
    ]
    assert read(write("k,x\nk,1\n\nb,2\n"), columns={"k": "label"}) == [("k",), ("b",)]
    with pytest.raises(StreamolsError, match="no column '1'"):
        read(write("a,b\n5,6\n0,1\n2,3\n"), columns={"1": "number"})


@pytest.mark.parametrize("title", ["South", "South,,", "2025"])
@pytest.mark.parametrize("repeats", [1, 6, 7, 8])
def test_a_second_table_is_refused_by_its_row(write, small_blocks, title, repeats):
    path, row = write(f"k,x,y\n{BODY * repeats}\n{title}\nk,x,y\ne,9,9\n"), 4 * repeats + 3
    with pytest.raises(StreamolsError, match=rf"row {row}: a second table.*skip_rows=\['{row}-'\]"):
        read(path)
    assert read(path, skip_rows=[f"{row}-"]) == ROWS * repeats
    assert read(path, skip_rows=[f"1-{row}"]) == read(path, skip_rows=range(1, row + 1)) == [(9, 9)]
    assert read(path, skip_rows=[row]) == [*ROWS * repeats, (9, 9)]


@pytest.mark.parametrize("row", ["1,234,25,", "1,234,25,,z", '1,234,25,""', "1,234,25,a"])
@pytest.mark.parametrize("company", ["5,6,a", "5,6", '5,6,"a,\nb"', '5,6,7" nail'])
@pytest.mark.parametrize("columns", [XY, XY | {"note": "label"}], ids=["some", "all"])
def test_a_surplus_cell_is_refused_even_if_empty(write, row, company, columns):
    with pytest.raises(StreamolsError, match=r"row 3: it has \d cells, but there are 3"):
        read(write(f"x,y,note\n{company}\n{row}\n{company}\n"), columns=columns)


@pytest.mark.parametrize("closing", ['a 5" nail', 'nail of 5"', '"so so"'])
@pytest.mark.parametrize("line", ["{x}\t{y}\t{note}\n", "{note}\t{x}\t{y}\n"])
def test_a_quote_that_swallows_rows_is_refused_by_the_first(write, line, closing):
    notes = ["note", "fine", '"Great', "plain", "plain", closing, "fine"]
    rows = [line.format(x=i or "x", y=i or "y", note=note) for i, note in enumerate(notes)]
    with pytest.raises(StreamolsError, match="row 3: a quote opens here"):
        read(write("".join(rows)))


def test_missing_codes_are_matched_by_value(write, tmp_path):
    pl.DataFrame({"x": [-999, 4], "y": pl.Series([-9.9, 2], dtype=pl.Float32)}).write_parquet(tmp_path / "p")
    for path in [
        tmp_path / "p",
        write("x,y\n-999.0,-9.90\n4,2\n", "a"),
        write("x;y\n-999,0;-9,9\n4;2\n", "b"),
        write('x,y\n" -9.99e2 ",-9.9\n4,2\n', "c"),
        write('{"x": -999.0, "y": "-9.9"}\n{"x": 4, "y": 2}\n', "d"),
    ]:
        for codes in ["-999", "-9.9"], [-999, -9.9]:
            for columns in XY, XY | {"x": "label"}:
                assert read(path, columns=columns, na_values=codes) == [(None, None), (4, 2)]


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress, gzip.compress, zstd])
def test_a_later_compressed_stream_is_read_or_named_as_damaged(write, compress):
    first, second = compress(CLEAN.encode()), compress(CLEAN[4:].encode() * 9)
    assert read(write(first + second)) == ROWS * 10
    for damaged in b"?" + second[1:], second[:12] + b"????" + second[16:], second[:-5]:
        with pytest.raises(StreamolsError, match="damaged or cut short"):
            read(write(first + damaged))


def test_a_folder_names_what_it_leaves_out_and_refuses_a_table_with_a_log(write, tmp_path, caplog):
    write(CLEAN, "t/a.csv"), write(CLEAN, "t/_b.csv"), write("", "t/_SUCCESS")
    assert read(tmp_path / "t") == ROWS
    assert "_b.csv" in caplog.text
    assert "_SUCCESS" not in caplog.text
    write("{}", "t/_delta_log/0.json")
    for pattern in "t", "t/*.csv", "t/a.csv":
        with pytest.raises(StreamolsError, match="is a Delta table"):
            read(tmp_path / pattern)


@pytest.mark.parametrize(
    "save", [pl.DataFrame.write_parquet, pl.DataFrame.write_csv, pl.DataFrame.write_ndjson]
)
@pytest.mark.parametrize("role", ["number", "time"])
def test_a_column_is_not_times_in_one_file_and_numbers_in_the_next(tmp_path, save, role):
    save(pl.DataFrame({"t": [datetime(2024, 2, 1)]}), tmp_path / "a")
    save(pl.DataFrame({"t": [1706745600]}), tmp_path / "b")
    for first, second in "ab", "ba":
        with pytest.raises(StreamolsError, match=f"{second}, row ., column 't': .*but the column has had"):
            read(tmp_path / first, tmp_path / second, columns={"t": role})


def test_two_of_very_many_columns_cost_little_memory(write):
    path = write("\n".join(",".join(f"{row}{i}" for i in range(50_000)) for row in ["c", *range(1, 30)]))
    code = f"""
import resource, streamols
assert streamols.fit({str(path)!r}, "c1", features=["c49999"]).nobs == 29
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20 * (1024 if {sys.platform == "darwin"} else 1)
"""
    subprocess.run(["sh", "-c", '"$0" -c "$1"; exit $?', sys.executable, code], check=True)


def test_keys_have_one_spelling(write):
    columns = {"k": "label"}
    assert read(write("k\nZürich\n Zu\u0308rich \nNA\n"), columns=columns) == [("Zürich",)] * 2 + [(None,)]
    assert read(write("k\n10\n9\n"), columns=columns) == [(10,), (9,)]
    assert read(write("k\n007\n7\n"), columns=columns) == [("007",), ("7",)]
    assert read(write("k\n1.5\n1\n1.0\n"), columns=columns) == [(1.5,), (1,), (1,)]
    assert read(write("k\n1\n1.0\n2.0\nA\n"), columns=columns) == [("1",), ("1",), ("2.0",), ("A",)]
    resumed = {"streamols.columns": {"k": kind_of_keys(["1.0", "A"])}}
    assert read(write("k\n1\n"), columns=columns, start=resumed) == [("1.0",)]
    assert read(write("k\n1\n1.0\n"), columns=columns, text=["k"]) == [("1",), ("1.0",)]


@pytest.mark.parametrize(
    "pair",
    [("3.1", "3.10"), ("100", "1E2"), ("7", "007"), ("7", "+7"), ("0", "-0"), ("1", "true"), ("1", "A1"),
     ("9007199254740993", "9007199254740992"), ("1" * 25, "1" * 24 + "2")],
)  # fmt: skip
@pytest.mark.parametrize("repeats", [1, 300])
def test_two_spellings_are_two_keys_wherever_they_come(write, small_blocks, pair, repeats):
    for common, rare in pair, pair[::-1]:
        cells = [common] * repeats + [rare, common]
        for content in "k\n" + "\n".join(cells), "\n".join(json.dumps({"k": cell}) for cell in cells):
            assert [str(key) for (key,) in read(write(content), columns={"k": "label"})] == cells


def test_keys_of_different_formats_are_one_or_refused(write, tmp_path):
    columns, digits = {"k": "label"}, write("k\n7\n", "digits.csv")
    pl.DataFrame({"k": ["7", "07"]}).write_parquet(stored := tmp_path / "text.parquet")
    assert read(digits, stored, columns=columns) == [("7",), ("7",), ("07",)]
    assert read(stored, digits, columns=columns) == [("7",), ("07",), ("7",)]
    lines = write('{"k": "7"}\n', "text.jsonl")
    assert read(lines, digits, columns=columns) == read(digits, lines, columns=columns) == [("7",)] * 2
    numbers = write('{"k": 7}\n', "numbers.jsonl")
    with pytest.raises(StreamolsError, match=r"different types in different files.*text=\['k'\]"):
        read(numbers, stored, columns=columns)
    assert read(numbers, stored, columns=columns, text=["k"]) == [("7",), ("7",), ("07",)]


@pytest.mark.parametrize("note", ["a", '5" nail'])
def test_na_is_a_key_in_quotes_or_as_text_and_is_otherwise_named(write, caplog, note):
    columns, content = {"k": "label", "x": "number"}, f'k,x,note\nNA,"NA",{note}\nEU,1,b\n,2,c\n'
    kept = [("NA", None), ("EU", 1), (None, 2)]
    assert read(write(content), columns=columns, text=["k"]) == kept
    assert read(write(content.replace("\nNA", '\n"NA"')), columns=columns) == kept
    assert read(write('{"k": "NA", "x": "NA"}'), columns=columns) == kept[:1]
    assert not caplog.text
    assert read(write(content), columns=columns)[0] == (None, None)
    assert "column 'k': 'NA' is read as missing; if it is a key, use `text=['k']`" in caplog.text


@pytest.mark.parametrize("other", ["North", "north.", "ｎｏｒｔｈ"])
def test_keys_that_look_alike_are_named(write, caplog, other):
    assert len(set(read(write(f"k\nnorth\nsouth\n{other}\n"), columns={"k": "label"}))) == 3
    assert repr(other) in caplog.text
    assert "south" not in caplog.text


def test_times(write):
    def times(*cells, **options):
        return [t for (t,) in read(write("\n".join(["t", *cells])), columns={"t": "time"}, **options)]

    day = datetime(2024, 2, 1)
    assert times("2024-02-01", "2024-02-01 00:00", "2024-02-01T00:00:00.0") == [day] * 3
    assert times("2024-02-01T00:00:00Z", "2024-02-01 02:00:00+02:00") == [day.replace(tzinfo=UTC)] * 2
    assert times("01/02/2024", time_format="%d/%m/%Y") == [day]
    assert times("1700000000500", time_format="ms") == [1700000000.5]
    assert times("45323.5", time_format="days") == [day.replace(hour=12, tzinfo=UTC).timestamp()]
    assert times("20240201", time_format="%Y%m%d") == [day]
    assert times("45000", time_format="s") == [datetime(1970, 1, 1, 12, 30)]
    for cells, message in [
        (["45000", "45001"], "row 2.*give its unit"),
        (["20250101"], "row 2.*give its unit"),
        (["01/02/2024"], "time_format="),
        (["1700000000500"], "time_format='ms'"),
        (["2024-02-01T00:00:00Z"] * 2 + ["2024-02-01T00:00:00"], "row 4.*mixes"),
    ]:
        with pytest.raises(StreamolsError, match=message):
            times(*cells)


def test_files_of_any_format_are_matched_by_name(write, tmp_path):
    write("y,x\n", "set [1]/0.csv")
    write("y,x\n1,0.5\n", "set [1]/a.csv")
    write('{"x": 1, "z": 0, "y": 3}', "set [1]/b.jsonl")
    write("", "set [1]/_SUCCESS")
    pl.DataFrame({"y": [2.5, 5], "x": [2, 3]}).write_parquet(tmp_path / "set [1]/c.parquet")
    assert read(tmp_path / "set [1]") == ROWS
    assert read(tmp_path / "*/*.parquet", tmp_path / "set [1]/c.parquet") == ROWS[2:]
    with pytest.raises(StreamolsError, match=r"d.csv has no column 'y'"):
        read(tmp_path / "set [1]", write("x,z\n1,2\n", "d.csv"))
    with pytest.raises(StreamolsError, match="no file matches"):
        read(tmp_path / "*.tsv")


def test_parquet_keeps_its_text_and_may_be_compressed_whole(write):
    stored = io.BytesIO()
    pl.DataFrame({"k": ["NA", "01"], "x": ["1.5", "2"]}).write_parquet(stored)
    path = write(gzip.compress(stored.getvalue()))
    assert read(path, columns={"k": "label", "x": "number"}) == [("NA", 1.5), ("01", 2)]


def test_an_endless_row_is_refused(write, small_blocks, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_RECORD_BYTES", 2000)
    with pytest.raises(StreamolsError, match="quote left open"):
        read(write('x,y,z\n1,2,a\n1,2,"b\n' + "1,2,c\n" * 2000))


@pytest.mark.parametrize("seed", range(30))
def test_any_cut_into_blocks_and_any_resumption_agree_with_the_csv_module(write, small_blocks, seed):
    rng = random.Random(seed)
    notes = rng.sample(["a", "", '"b,c"', '"d\ne"', '"f ""g"""', '5" nail', "é", '"\n\n"', ' "h,i"'], 3)
    ends = rng.sample(["\n", "\n", "\n", "\r\n", "\r\n", "\n\n", "\r"], 2)
    numbers = rng.sample(["NA", "", "1e3", " 2", "3 ", '"4"'], 2)
    lines = [
        f"{rng.choice(notes)},{i},{rng.choice([*numbers, rng.random(), rng.random()])},{rng.choice(notes)}"
        for i in range(150)
    ]
    content = "a,x,y,b\n" + "".join(line + rng.choice(ends) for line in lines)
    records = enumerate(csv.reader(io.StringIO(content, newline=""), skipinitialspace=True), 1)
    expected = {
        row: (float(cells[1]), None if cells[2] in ("", "NA") else float(cells[2]))
        for row, cells in records
        if row > 1 and cells
    }
    encoding = rng.choice(["utf-8", "utf-8", "utf-16"])
    path = write(rng.choice([bytes, gzip.compress])(content.encode(encoding)))
    whole = batches(path, encoding=encoding)
    assert rows_of(whole) == list(expected.values())
    assert [row for batch in whole for row in batch.rows] == list(expected)
    cut = rng.randrange(len(whole))
    rest = batches(path, start=json.loads(json.dumps(whole[cut].position())), encoding=encoding)
    assert rows_of(whole[: cut + 1] + rest) == list(expected.values())
    assert [row for batch in whole[: cut + 1] + rest for row in batch.rows] == list(expected)


def test_parquet_resumes_at_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_SLICE_CELLS", 140_000)
    frame = pl.select(x=pl.int_range(300_000), y=-pl.int_range(300_000))
    frame.write_parquet(tmp_path / "a.parquet", row_group_size=100_000)
    first, *later = batches(tmp_path / "a.parquet")
    rest = batches(tmp_path / "a.parquet", start=first.position())
    assert later
    assert pl.concat(batch.frame for batch in [first, *rest]).select("x", "y").equals(frame)
