"""Run every benchmark, or those named, each in a process of its own, put the tables in results.md, and rank the gaps.

python benchmarks/run.py [NAME ...]
"""

import platform
import re
import subprocess
import sys
from pathlib import Path

import streamols
from streamols.compiler import processor
from streamols.threads import core_count

RESULTS = Path(__file__).with_name("results.md")
NAMES = (
    "core",
    "inference",
    "second_pass",
    "few_clusters",
    "readouts",
    "effects",
    "lasso",
    "wide",
    "live",
    "groups",
    "fleets",
    "screening",
    "states",
    "formulas",
    "interfaces",
    "files",
    "engines",
    "accuracy",
    "cold_starts",
    "compiling",
    "stress",
    "capped",
)


def shortfall(line: str) -> float:
    """A row's ratio as a share of its target, or of 1 where it has none."""
    *_, ratio, target, _ = (cell.strip().partition("×")[0] for cell in line.split("|"))
    return float(ratio) / float(target or 1)


def record(name: str, tables: str) -> None:
    """Replace one benchmark's section of the results."""
    head, *sections = re.split(r"^## (\w+)\n", RESULTS.read_text("utf-8"), flags=re.MULTILINE)
    bodies = dict(zip(sections[::2], sections[1::2], strict=True))
    setting = f"Python {platform.python_version()}, {core_count()} cores of {processor.level}"
    bodies[name] = f"\nstreamols {streamols.__version__}, {setting}.\n\n{tables.strip()}\n\n"
    RESULTS.write_text(head + "".join(f"## {n}\n{bodies[n]}" for n in NAMES if n in bodies), "utf-8")


if __name__ == "__main__":
    compared = []
    for name in sys.argv[1:] or NAMES:
        print(f"\n### {name}\n", flush=True)
        lines = []
        with subprocess.Popen(
            [sys.executable, Path(__file__).with_name(f"{name}.py")], stdout=subprocess.PIPE, text=True
        ) as child:
            for line in child.stdout:
                print(line, end="", flush=True)
                lines.append(line)
                compared += [line] * (line.count("|") == 7 and line.split("|")[5].strip().endswith("×"))
        if child.returncode:
            sys.exit(f"{name} failed")
        record(name, "".join(lines))
    print("\n### The worst gaps\n")
    print("".join(line for line in sorted(compared, key=shortfall)[:15] if shortfall(line) < 1))
