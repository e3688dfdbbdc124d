"""What a new worker waits for: its first calls, with no kernel compiled and with all of them cached."""

import os
import subprocess
import sys
import tempfile
import time

SET_UP = """
import numpy as np
from streamols import OLS, Grouped, RollingOLS, regress, warm_up
x, y = np.random.default_rng(0).normal(size=(2, 1000))
X = {"x": x, "key": np.arange(1000) % 20}
"""
FIRST_CALLS = {
    "a fit": "model = OLS(); model.learn_many(X, y); model.weights",
    "a fleet's path": "Grouped(RollingOLS(10), 'key').learn_path(X, y)",
    "a clustered `regress` with an effect": "regress(X | {'y': y}, 'y ~ x | key', cluster='key').bse",
    "`warm_up`": "warm_up(progress=False)",
}


def seconds_in_a_new_process(code: str, cache: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", SET_UP + code], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True
    )
    return time.perf_counter() - start


if __name__ == "__main__":
    print("| a new process, with its imports | cold | cached |\n|---|--:|--:|")
    for name, code in FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            cold, cached = (seconds_in_a_new_process(code, cache) for _ in range(2))
        print(f"| {name} | {cold:.1f} s | {cached:.1f} s |", flush=True)
