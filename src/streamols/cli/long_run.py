"""The loop of a long run: learn, print and checkpoint now and then, and stop cleanly on a signal."""

import math
import signal
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from typing import Any, cast

from ..errors import StreamolsError
from ..fitting.job import Job
from ..io.kafka import BrokerError
from ..io.source import Source, log, scan
from .report import Trace, check_has_rows, print_final, print_fits
from .row_output import Emitter
from .stderr import Progress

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
        self._patient_until = self._deadline = math.inf
        self._before = {kind: signal.signal(kind, self._receive) for kind in (signal.SIGINT, signal.SIGTERM)}

    def close(self) -> None:
        """From now on a signal acts as it did before."""
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: object) -> None:
        # `timeout` and some shells deliver one signal twice, to the process and to its group.
        if time.monotonic() > self._patient_until:
            raise KeyboardInterrupt
        if self.signal is None:
            self.signal, self._patient_until = signal.Signals(number), time.monotonic() + _GRACE

    def is_due(self) -> bool:
        if self.signal:  # timed from here, since the batch may have been a long compile
            self._deadline = min(self._deadline, time.monotonic() + _GRACE)
        return time.monotonic() > self._deadline


def run(job: Job, arguments: Namespace) -> int:
    """Learn until the end or a signal, then save and print. Returns the exit status."""
    with closing(Stop()) as stop:
        trace = job.learn(lambda: _scan(job, arguments, stop))
        if stop.signal:
            log.warning(f"stopped by {stop.signal.name}; the fit is of the rows read so far")
        readouts = job.readouts()
        check_has_rows(model := readouts[0].model, arguments)  # before an empty model can replace a good one
        try:
            if arguments.save and arguments.save != arguments.checkpoint:
                model.save(arguments.save)
        finally:  # a full disk must not cost the result too
            if job.has_second_pass:
                stop.close()
            fits = print_final(readouts, arguments)
        if readouts[0].rows and job.is_saved:  # again, now with the sums for its errors
            readouts[0].remember()
            for path in {arguments.save, arguments.checkpoint} - {None}:
                model.save(path)
        if trace and fits:
            trace.draw(fits[0].result)
    return 0 if stop.signal is None else 128 + stop.signal


def _scan(job: Job, arguments: Namespace, stop: Stop) -> Trace | None:
    source, progress = cast(Source, job.source), Progress()
    trace = Trace(job.blocks[0], arguments) if arguments.plot_kind else None
    emits = arguments.emit or arguments.emit_topic
    emitter = Emitter(cast(Any, source), job.blocks[0], arguments) if emits else None
    # After an error, the rows before it are worth saving only if they cannot be read again. On a topic, only the
    # brokers' errors are sure to come between batches, when the rows and the offsets agree.
    save_after = () if source.can_be_read_again else BrokerError if arguments.topic else StreamolsError

    def checkpoint() -> None:
        if arguments.checkpoint:
            job.blocks[0].model.save(arguments.checkpoint)

    def show() -> None:
        checkpoint()  # so that what has been seen is never lost
        print_fits(job.readouts(), arguments)

    chores = [Chore(show, arguments.every.total_seconds())] if arguments.every else []
    chores.append(Chore(checkpoint, arguments.checkpoint_every.total_seconds()))
    with closing(scan(source, trace or emitter or job.blocks)) as batches:
        try:
            for number, batch in enumerate(batches):
                if emitter and batch.frame is not None:
                    emitter.emit()
                if not number and not source.can_be_read_again:
                    checkpoint()  # where this run starts, should it die before its first row
                progress.add(len(batch.rows), batch.progress)
                if stop.is_due():
                    break
                for chore in chores:
                    chore.tick(has_news=batch.frame is not None)
        except save_after:
            checkpoint()
            raise
    checkpoint()
    return trace
