"""Fixed effects with clustered errors, beside fixest, pyfixest and hdfe-stream. Each runs in a process of its own.

python benchmarks/effects.py [PART ...]     of "balanced", "movers", "logs", "memory" and "flat"

fixest runs if Rscript has it and nanoparquet. PEER_PYTHON may name another Python for the other two.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from timing import Comparison, report

ROWS, FEATURES = 2_000_000, [f"x{j}" for j in range(5)]
KINDS, EFFECTS = ("balanced", "movers", "logs"), ("unit + year", "unit + firm + year")
PYTHON_PEERS = ("pyfixest", "pyfixest, LSMR", "hdfe-stream")
PATIENCE, HOPELESS = 3.0, 30.0  # seconds, after which a fit is not repeated, and a peer is stopped
FIXEST = f"""
if (!all(c("fixest", "nanoparquet") %in% rownames(installed.packages()))) quit()
given <- commandArgs(TRUE); rows <- as.data.frame(nanoparquet::read_parquet(given[1])); times <- c()
fixest::setFixest_nthreads(as.integer(given[3]))
while (length(times) < 5 && sum(times) < {PATIENCE})
  times <- c(times, system.time(fit <- fixest::feols(as.formula(given[2]), rows, cluster = ~unit))[["elapsed"]])
cat(sprintf('{{"seconds": %f, "slope": %.17g, "error": %.17g}}', min(times), coef(fit)[1], fixest::se(fit)[1]))
"""


def panel(kind: str, rows: int, seed: int = 0) -> pl.DataFrame:
    """Shuffled rows in which every slope is 1.

    balanced  each unit is seen for 10 years, at a firm drawn afresh for each row
    movers    as in a labour market: a unit keeps its firm, and moves with chance 0.1 a year, mostly nearby
    logs      10,000 units and 500 firms at random over 30 periods: many rows for each level
    """
    rng = np.random.default_rng(seed)
    if kind == "logs":
        unit, firm, year = (rng.integers(0, count, rows) for count in (10_000, 500, 30))
    else:
        units, firms = rows // 10, rows // 200
        unit, year = np.repeat(np.arange(units), 10), np.tile(np.arange(10), units)
        if kind == "balanced":
            firm = rng.integers(0, firms, rows)
        else:
            steps = (rng.random((units, 10)) < 0.1) * np.round(5 * rng.standard_t(2, (units, 10))).astype(int)
            firm = ((rng.integers(0, firms, (units, 1)) + steps.cumsum(1)) % firms).ravel()
    effects = sum(rng.normal(size=key.max() + 1)[key] for key in (unit, firm, year))
    X = rng.normal(size=(len(FEATURES), rows)) + 0.5 * effects
    y = X.sum(0) + effects + rng.normal(size=rows)
    columns = {"unit": unit, "firm": firm, "year": year, **dict(zip(FEATURES, X, strict=True)), "y": y}
    return pl.DataFrame(columns)[rng.permutation(rows)]


def fitter(name: str, formula: str):
    """A function from a frame or a path to the first slope and its error."""
    if name == "streamols":
        from streamols import regress

        return lambda data: ((fit := regress(data, formula, cluster="unit")).params["x0"], fit.bse["x0"])
    if name == "hdfe-stream":
        from hdfe_stream import feols_stream

        return lambda data: (
            (fit := feols_stream(formula, data, vcov={"CRV1": "unit"}, verbose=False)).coef()["x0"],
            fit.se[0],
        )
    from pyfixest import LsmrDemeaner, feols

    options = {"vcov": {"CRV1": "unit"}, "lean": True, "copy_data": False, "store_data": False}
    options |= {"demeaner": LsmrDemeaner()} if "LSMR" in name else {}
    return lambda data: ((fit := feols(formula, data, **options)).coef()["x0"], fit.se()["x0"])


def peak_memory() -> int:
    """Linux's figure, which unlike that of `resource` does not start from the parent's."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def child(name: str, path: str, formula: str, goal: str) -> dict[str, float]:
    if goal == "flat":
        from streamols import fit

        batches = (panel("logs", 1_000_000, seed) for seed in range(int(path) // 1_000_000))
        return {"nobs": fit(batches, formula=formula).result().nobs, "peak": peak_memory()}
    fit, times, data = fitter(name, formula), [], path
    if name.startswith("pyfixest"):
        import pandas

        data = pandas.read_parquet(path)
    elif goal == "time":
        data = pl.read_parquet(path).rechunk()
    if goal == "time":
        fit(data[: len(data) // 20])  # compiles or loads its kernels
    while not times or (goal == "time" and len(times) < 5 and sum(times) < PATIENCE):
        start = time.perf_counter()
        slope, error = fit(data)
        times.append(time.perf_counter() - start)
    return {"seconds": min(times), "slope": slope, "error": error} | (
        {} if goal == "time" else {"peak": peak_memory()}
    )


def measured(name: str, path: object, effects: str, goal: str = "time") -> dict[str, float]:
    """Nothing, if the peer is absent, fails or takes too long."""
    formula = f"y ~ {' + '.join(FEATURES)} | {effects}"
    python = sys.executable if name == "streamols" else os.getenv("PEER_PYTHON", sys.executable)
    command = [python, __file__, "--child", name, str(path), formula, goal]
    if name == "fixest":
        (script := Path(str(path)).with_suffix(".R")).write_text(FIXEST)
        command = ["Rscript", str(script), str(path), formula, str(os.cpu_count())]
    if name == "streamols":
        return json.loads(subprocess.check_output(command))
    try:
        printed = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=HOPELESS)
        return json.loads(printed.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, IndexError) as error:
        print(f"skipped {name} ({type(error).__name__})", file=sys.stderr)
        return {}


def speed(kind: str, folder: Path) -> Iterator[Comparison]:
    rows = panel(kind, ROWS)
    texts = (pl.format(f"{name[0]}{{}}", name).alias(name) for name in ("unit", "firm", "year"))
    for (keys, frame), effects in product(
        {"integer": rows, "text": rows.with_columns(texts)}.items(), EFFECTS
    ):
        frame.write_parquet(path := folder / "panel.parquet")
        ours = measured("streamols", path, effects)
        peers = {
            name: found for name in ("fixest", *PYTHON_PEERS) if (found := measured(name, path, effects))
        }
        for name, theirs in peers.items():
            assert math.isclose(ours["slope"], theirs["slope"], rel_tol=1e-4), (name, ours, theirs)
            assert name != "fixest" or math.isclose(ours["error"], theirs["error"], rel_tol=1e-4), (
                ours,
                theirs,
            )
        if best := min(peers, key=lambda name: peers[name]["seconds"], default=None):
            work = f"{kind}, {effects}, {keys} keys, clustered"
            yield Comparison(work, ours["seconds"], best, peers[best]["seconds"], 3, "fit")


def memory(folder: Path) -> Iterator[Comparison]:
    for kind, effects in product(KINDS, EFFECTS):
        panel(kind, ROWS).write_parquet(path := folder / "panel.parquet")
        ours = [measured("streamols", path, effects, "memory") for _ in range(2)][1]  # the first may compile
        if theirs := measured("pyfixest, LSMR", path, effects, "memory"):
            work = f"{kind}, {effects}, clustered, from Parquet, peak memory"
            yield Comparison(work, ours["peak"], "pyfixest", theirs["peak"], 4, "bytes")


def flat() -> Iterator[Comparison]:
    """By 30 million rows, every pair of levels has come."""
    some, many = (measured("streamols", rows, EFFECTS[1], "flat") for rows in (30_000_000, 100_000_000))
    work = f"logs, {EFFECTS[1]}, {many['nobs']:,} rows, peak memory"
    yield Comparison(work, many["peak"], f"streamols, {some['nobs']:,} rows", some["peak"], 0.9, "bytes")


def run(parts: list[str]) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as folder:
        for part in parts or [*KINDS, "memory", "flat"]:
            yield from (
                flat()
                if part == "flat"
                else memory(Path(folder))
                if part == "memory"
                else speed(part, Path(folder))
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(child(*sys.argv[2:])))
    else:
        report(run(sys.argv[1:]))
