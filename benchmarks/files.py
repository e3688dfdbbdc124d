"""`streamols fit` as a whole process, beside the reader alone and beside pandas with statsmodels.

    python benchmarks/files.py [GIGABYTES [FOLDER]]

The files have 10 features and are written once to FOLDER, by default a temporary one. pandas and
statsmodels need memory of nine times the size of the Parquet file: 17 GB by default.
"""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from timing import Comparison, report

BYTES_PER_ROW = {"csv": 215, "parquet": 85}
WRITE = """
import sys, numpy as np, polars as pl
rng, rows = np.random.default_rng(0), int(sys.argv[2])
X = rng.normal(size=(500_000, 10))
part = pl.DataFrame(X, schema=[f"x{i}" for i in range(10)]).with_columns(y=X.sum(1) + rng.normal(size=len(X)))
table = pl.concat([part.lazy()] * (rows // len(X) + 1)).head(rows)
(table.sink_csv if sys.argv[1].endswith("csv") else table.sink_parquet)(sys.argv[1])
"""
READER = """
import sys, polars as pl
scan = pl.scan_csv if sys.argv[1].endswith("csv") else pl.scan_parquet
print(sum(len(batch) for batch in scan(sys.argv[1]).collect_batches()))
"""
STATSMODELS = """
import sys, pandas as pd, statsmodels.api as sm
data = (pd.read_csv if sys.argv[1].endswith("csv") else pd.read_parquet)(sys.argv[1])
fit = sm.OLS(data.pop("y"), sm.add_constant(data)).fit()
print(fit.bse["x0"])
"""
# A child's peak memory starts from its parent's, so a small process stands between us and the work.
MEASURE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
output = subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.PIPE, text=True).stdout
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([seconds, peak * (1 if sys.platform == "darwin" else 1024), output]))
"""


def process(*arguments: object) -> tuple[float, int, str]:
    """The seconds, the peak resident bytes and the output of a Python process."""
    command = [sys.executable, "-c", MEASURE, *map(str, arguments)]
    seconds, peak, output = json.loads(subprocess.check_output(command))
    return seconds, peak, output


def ours(path: Path) -> tuple[float, int, str]:
    return process("-m", "streamols", "fit", path, "--target", "y", "--json", "--quiet")


def written(folder: Path, form: str, gigabytes: float) -> Path:
    path = folder / f"{gigabytes:g}GB.{form}"
    if not path.exists():
        process("-c", WRITE, path, int(gigabytes * 1e9 / BYTES_PER_ROW[form]))
    return path


def compared(folder: Path, form: str, gigabytes: float) -> Iterator[Comparison]:
    small, large = written(folder, form, gigabytes / 10), written(folder, form, gigabytes)
    ours(small)  # compiles the kernels, if nothing has yet
    small_peak = ours(small)[1]
    rounds = [(ours(large), process("-c", READER, large)) for _ in range(3)]
    (seconds, peak, output), (reading, _, rows) = map(min, zip(*rounds, strict=True))
    peer_seconds, peer_peak, error = process("-c", STATSMODELS, large)
    fit = json.loads(output)
    assert fit["nobs"] == int(rows)
    assert math.isclose(fit["bse"]["x0"], float(error), rel_tol=1e-9)
    name = f"`streamols fit`, {large.stat().st_size / 1e9:.2g} GB of {'CSV' if form == 'csv' else 'Parquet'}"
    yield Comparison(name, seconds, "polars, only reading", reading, 1 / 1.3, "process")
    yield Comparison(name, seconds, "pandas and statsmodels", peer_seconds, 2, "process")
    yield Comparison(f"{name}, peak memory", peak, "pandas and statsmodels", peer_peak, unit="bytes")
    yield Comparison(f"{name}, peak memory", peak, "streamols, a tenth of the file", small_peak, unit="bytes")


def small_file(folder: Path) -> Comparison:
    """Nearly all of this is the start of the process."""
    path = written(folder, "csv", 5e-5)
    rounds = [(ours(path)[0], process("-c", STATSMODELS, path)[0]) for _ in range(7)]
    seconds, peer_seconds = map(min, zip(*rounds, strict=True))
    return Comparison(
        "`streamols fit`, 50 kB of CSV", seconds, "pandas and statsmodels", peer_seconds, 3, "process"
    )


def run(gigabytes: float = 2.0, folder: str | None = None) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as temporary:
        yield small_file(Path(folder or temporary))
        for form in BYTES_PER_ROW:
            yield from compared(Path(folder or temporary), form, gigabytes)


if __name__ == "__main__":
    report(run(*map(float, sys.argv[1:2]), *sys.argv[2:]))
