"""Standard error: notes, errors and progress, one line each."""

import ast
import io
import logging
import re
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .arguments import flags

log = logging.getLogger("streamols")

_CLEAR_LINE = "\r\x1b[K"
_FLAGS = {"cov_type": "--cov", "within": "--fixed-effects"}  # those not named as in Python


def as_flags(message: str) -> str:
    """The library names an option in backticks, as `l1` or `skip_rows=[2]`. Here those are --l1 and --skip-rows 2.

    A message that starts "l2 must" names an option too.
    """

    def flag(keyword: re.Match[str]) -> str:
        word = keyword[1] or keyword[3]
        name = _FLAGS.get(word, "--" + word.replace("_", "-"))
        if name not in flags():  # such as a column that a formula quotes
            return keyword[0]
        try:
            value = ast.literal_eval(keyword[2] or "True")
        except (ValueError, SyntaxError):
            value = keyword[2]
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        if str(value) in ("None", "False", "[]"):
            return f"no {name}"
        return name if value is True else f"{name}{'=' if text.startswith('-') else ' '}{shlex.quote(text)}"

    return re.sub(
        r"`(\w+)(?:=([^`]+))?`|^(\w+)(?= must )", flag, message.replace("streamols.regress", "streamols fit")
    )


def clear_progress() -> None:
    if sys.stderr.isatty():
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        clear_progress()
        prefix = "streamols:" + " error:" * (record.levelno == logging.ERROR)
        print(prefix, *as_flags(record.getMessage()).splitlines(), file=sys.stderr, flush=True)


@contextmanager
def shown(quiet: bool) -> Iterator[None]:
    """Show the library's notes. `quiet` hides progress, but never what was left out of a fit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler, level = _Notes(), log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def announce_compiling() -> None:
    """Say once when numba starts to compile, which it does only where its cache has nothing."""
    from numba.core import event

    class Listener(event.Listener):
        has_spoken = False

        def on_start(self, _: object) -> None:
            if not self.has_spoken:
                self.has_spoken = True
                log.info("compiling for this machine; this takes some seconds, and happens only once")

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", Listener())


class Progress:
    """After the first seconds: one line that a terminal keeps redrawing, or now and then a line in a log."""

    def __init__(self) -> None:
        self.rows, self._due = 0, time.monotonic() + 2

    def add(self, rows: int, fraction: float | None) -> None:
        self.rows += rows
        if time.monotonic() < self._due or fraction == 1 or not log.isEnabledFor(logging.INFO):
            return
        line = f"{self.rows:,} rows read" + ("" if fraction is None else f" ({fraction:.0%})")
        if sys.stderr.isatty():
            print(f"{_CLEAR_LINE}streamols: {line}", end="", file=sys.stderr, flush=True)
        else:
            log.info(line)
        self._due = time.monotonic() + (0.2 if sys.stderr.isatty() else 30)
