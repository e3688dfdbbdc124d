"""The loop of a long run: learn, print and checkpoint now and then, and stop cleanly on a signal."""

import math
import signal
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

from ..sources.batch import log
from ..sources.regressors import Regression
from .checks import check_has_rows
from .report import final_report, report

Item = TypeVar("Item")

_GRACE = 0.3  # seconds after a signal, for the rows that a pipe has already handed over
_GREATEST_SHARE = 0.1  # of the time, for one chore: the state of a million groups is slow to save


class Chore:
    """Something to do every `seconds`, if rows have come since it was last done."""

    def __init__(self, action: Callable[[], None], seconds: float) -> None:
        self._action, self._seconds = action, seconds
        self._due, self._is_stale = time.monotonic() + seconds, False

    def tick(self, has_news: bool) -> None:
        self._is_stale |= has_news
        if self._is_stale and (start := time.monotonic()) >= self._due:
            self._action()
            self._is_stale = False
            self._due = start + max(self._seconds, (time.monotonic() - start) / _GREATEST_SHARE)


class Stop:
    """The first Ctrl-C or SIGTERM, kept until the work is between two batches. A second acts at once."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._patient_until = math.inf

    def _receive(self, number: int, _: FrameType | None) -> None:
        # `timeout` and some shells deliver one signal twice, to the process and to its group.
        if time.monotonic() > self._patient_until:
            raise KeyboardInterrupt
        if self.signal is None:
            self.signal, self._patient_until = signal.Signals(number), time.monotonic() + _GRACE

    @property
    def exit_status(self) -> int:
        return 0 if self.signal is None else 128 + self.signal


@contextmanager
def deferred_signals() -> Iterator[Stop]:
    stop = Stop()
    before = {number: signal.signal(number, stop._receive) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _follow(
    batches: Iterable[Item | None], learn: Callable[[Item], None], chores: Sequence[Chore], stop: Stop
) -> None:
    """Learn each batch until the end or a signal. A source gives None while it waits, to let chores run."""
    deadline = math.inf
    for batch in batches:
        if batch is not None:
            learn(batch)
        if stop.signal:  # timed from here, since the batch may have been a long compile
            deadline = min(deadline, time.monotonic() + _GRACE)
        if time.monotonic() > deadline:
            return
        for chore in chores:
            chore.tick(has_news=batch is not None)


def learn_and_report(
    arguments: Namespace,
    model: Regression,
    batches: Iterable[Item | None],
    learn: Callable[[Item], None],
    checkpoint: Callable[[], None],
    *,
    checkpoint_after: tuple[type[Exception], ...],
    print_every: timedelta | None,
    unit: str,
    draw: Callable[[Any], None] | None = None,
) -> int:
    """A whole run, up to its exit status. `checkpoint_after` are the errors that leave a model worth saving."""

    def print_fit() -> None:
        checkpoint()  # so that what has been seen is never lost
        report(model, arguments)

    chores = [Chore(print_fit, print_every.total_seconds())] if print_every else []
    chores.append(Chore(checkpoint, arguments.checkpoint_every.total_seconds()))
    with deferred_signals() as stop:
        try:
            _follow(batches, learn, chores, stop)
        except checkpoint_after:
            checkpoint()
            raise
        checkpoint()
        if stop.signal:
            log.warning(f"stopped by {stop.signal.name}; the fit is of the {unit} read so far")
        check_has_rows(model)  # before an empty model can replace a good one
        try:
            if arguments.save and arguments.save != arguments.checkpoint:
                model.save(arguments.save)
        finally:  # a full disk must not cost the result too
            result = final_report(model, arguments)
        if draw:
            draw(result)
    return stop.exit_status
