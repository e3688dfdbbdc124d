"""A small unbalanced panel, made without a random generator, on which R's fixest gave the recorded values."""

import numpy as np
import pandas as pd
import polars as pl
from engine_cases import require_engine


def panel(length=600):
    def noise(salt):
        return (
            np.array([(row * row * salt + row * 7919 + salt**3) % 10007 for row in range(length)]) / 2889
            - 1.73
        )

    row = np.arange(length)
    firm, year = (row * row // 7 + row) % 37, 2001 + (row * 5 + row // 11) % 12
    z1, z2, x, shock = noise(31), noise(57), noise(101) + np.sin(firm), noise(211)
    d = z1 + 0.5 * z2 + 0.5 * shock + noise(307) + np.cos(year)
    y = 1 + x - 2 * d + np.sin(firm * 2.0) + np.cos(year * 3.0) + shock * (1 + x * x / 2)
    keys = {
        "firm": firm,
        "year": year,
        "region": firm % 5,
        "city": np.array(list("abcdefg"))[(row * row + row // 3) % 7],
    }
    return pd.DataFrame(
        keys | {"t": row, "x": x, "d": d, "z1": z1, "z2": z2, "w": 1.0 + row % 3, "y": y, "v": shock + x}
    )


def source_of(kind, rows, folder):
    parts = [rows[:1], rows[1:4], rows[4:4], rows[4:333], rows[333:]]
    if kind == "files":
        rows[:333].to_csv(folder / "a.csv", index=False)
        rows[333:].to_parquet(folder / "b.parquet")
        return folder
    if kind == "dask":
        require_engine("dask")
        import dask.dataframe as dd

        return dd.from_map(lambda part: part, parts, meta=rows[:0])
    return {"pandas": rows, "lazy": pl.from_pandas(rows).lazy(), "batches": parts}[kind]
