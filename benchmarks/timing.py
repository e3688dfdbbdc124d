"""Timing side by side. Each benchmark file has a `run()` that yields `Comparison`s."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Work = Callable[[], Any]


def best_times(works: Mapping[str, Work], seconds: float = 0.3, rounds: int = 3) -> dict[str, float]:
    """The best time of each piece of work. They take turns, so that a slow spell of the machine hits all."""
    best = dict.fromkeys(works, math.inf)
    for _ in range(rounds):
        for name, work in works.items():
            time.sleep(0.05)  # the previous library's threads spin for a while before they sleep
            deadline = time.perf_counter() + seconds / rounds
            while True:
                start = time.perf_counter()
                work()
                end = time.perf_counter()
                best[name] = min(best[name], end - start)
                if end > deadline:
                    break
    return best


@dataclass
class Comparison:
    work: str
    ours: float  # seconds for each unit, or bytes if `unit` is "bytes"
    peer: str
    theirs: float
    target: float | None = None  # the least ratio, theirs over ours, that we aim for
    unit: str = "row"

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def _amount(self, value: float) -> str:
        scales = (
            [(1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")]
            if self.unit == "bytes"
            else [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")]
        )
        scale, symbol = next((pair for pair in scales if value >= pair[0]), scales[-1])
        return f"{value / scale:.3g} {symbol}"

    def __str__(self) -> str:
        per = "" if self.unit == "bytes" else f", per {self.unit}"
        goal = (
            "" if self.target is None else f"{self.target:.2g}×" + " **missed**" * (self.ratio < self.target)
        )
        cells = (
            self.work + per,
            self._amount(self.ours),
            self.peer,
            self._amount(self.theirs),
            f"{self.ratio:.2f}×" if self.ratio >= 0.1 else f"{self.ratio:.1g}×",
            goal,
        )
        return f"| {' | '.join(cells)} |"


def compare(
    work: str,
    ours: Work,
    peers: Mapping[str, Work],
    units: int = 1,
    target: float | None = None,
    unit: str = "row",
    rounds: int = 3,
) -> Comparison:
    """Our time beside that of the fastest peer."""
    times = best_times({"": ours, **peers}, rounds=rounds)
    peer = min(peers, key=times.__getitem__)
    return Comparison(work, times[""] / units, peer, times[peer] / units, target, unit)


def report(comparisons: Iterable[Comparison]) -> list[Comparison]:
    print("| work | streamols | peer | its figure | ratio | target |\n|---|--:|---|--:|--:|---|")
    done = []
    for comparison in comparisons:
        print(comparison, flush=True)
        done.append(comparison)
    return done
