"""Run every benchmark, or those named, each in a process of its own, and then rank the gaps.

python benchmarks/run.py [NAME ...]
"""

import subprocess
import sys
from pathlib import Path

NAMES = (
    "core",
    "inference",
    "second_pass",
    "effects",
    "lasso",
    "wide",
    "live",
    "groups",
    "fleets",
    "states",
    "formulas",
    "interfaces",
    "files",
    "engines",
    "accuracy",
    "cold_starts",
    "stress",
    "capped",
)


def shortfall(line: str) -> float:
    """A row's ratio as a share of its target, or of 1 where it has none."""
    *_, ratio, target, _ = (cell.strip().partition("×")[0] for cell in line.split("|"))
    return float(ratio) / float(target or 1)


if __name__ == "__main__":
    compared = []
    for name in sys.argv[1:] or NAMES:
        print(f"\n### {name}\n", flush=True)
        with subprocess.Popen(
            [sys.executable, Path(__file__).with_name(f"{name}.py")], stdout=subprocess.PIPE, text=True
        ) as child:
            for line in child.stdout:
                print(line, end="", flush=True)
                compared += [line] * (line.count("|") == 7 and line.split("|")[5].strip().endswith("×"))
        if child.returncode:
            sys.exit(f"{name} failed")
    print("\n### The worst gaps\n")
    print("".join(line for line in sorted(compared, key=shortfall)[:15] if shortfall(line) < 1))
