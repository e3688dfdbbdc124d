"""A scan drives any consumer, not only a model."""

import json

import pandas as pd
import pytest
from engine_cases import require_engine

from streamols import DataError
from streamols.io.files.file_source import Files
from streamols.io.opening import Frames
from streamols.io.source import ReadOptions, scan_all

DATA = pd.DataFrame({"x": [1, 9, 2, 8], "note": list("abcd")}, index=[10, 11, 12, 13])


class LargeValues:
    """Where x is above 5."""

    def __init__(self):
        self.columns, self.position, self.places = {"x": "number"}, {}, []

    def take(self, batch):
        values = list(batch.frame["x"])
        if -1 in values:
            raise DataError("it is negative", "x", values.index(-1))
        self.places += [[batch.origin, int(row)] for row, x in zip(batch.rows, values, strict=True) if x > 5]

    def blank(self):
        return LargeValues()

    def to_bytes(self):
        return json.dumps(self.places).encode()

    def add(self, result):
        self.places += json.loads(result)


def source_of(kind, data, folder):
    if kind == "files":
        data[:2].to_csv(folder / "a.csv")
        data[2:].to_parquet(folder / "b.parquet")
        return Files([folder], ReadOptions()), [[str(folder / "a.csv"), 3], [str(folder / "b.parquet"), 2]]
    if kind == "frames":
        return Frames([data[:2], data[2:]]), [["the source", 1], ["the source", 3]]
    require_engine("dask")
    import dask.dataframe as dd

    from streamols.io.engines.dask import DaskFrame

    return DaskFrame(dd.from_pandas(data, npartitions=2)), [["the Dask frame", 11], ["the Dask frame", 13]]


@pytest.mark.parametrize("kind", ["files", "frames", "dask"])
def test_a_source_can_be_read_again_and_says_where_each_row_is(tmp_path, kind):
    source, places = source_of(kind, DATA, tmp_path)
    assert source.can_be_read_again
    assert source.schema(["x"])["x"] == "numbers"
    for _ in range(2):
        scan_all(source, found := LargeValues())
        assert found.places == places
    with pytest.raises(DataError) as caught:
        scan_all(source_of(kind, DATA.replace(8, -1), tmp_path)[0], LargeValues())
    assert [caught.value.origin, caught.value.row] == places[1]


def test_what_cannot_be_read_again_says_so():
    assert not Frames(iter([DATA])).can_be_read_again
    assert not Files(["-"], ReadOptions()).can_be_read_again
