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

log = logging.getLogger("streamols")

_KEYWORD = re.compile(r"`(\w+)=([^`]+)`")
# What the models say of their own arguments.
_PHRASES = {
    r"(?<=raise )max_features|(?<=: )max_features(?= must)": "--max-features",
    r"(?<=: )(l2|window)(?= must)|(?<=give )(window)": r"--\g<0>",
    r"(?<=: )half_life(?= must)|(?<=give )half_life": "--half-life",
    r"(OLS\()?fourth_moments=True\)?": "--fourth-moments",
    r"`cov_type=": "`cov=",
    r"in terms=": "in --formula",
    r"as a timedelta and pass t=": "as a time, with --time",
    r"or a timedelta": "or a time such as 1h",
    r"needs t= for": "needs one for",
    r"made with (\w+)=('[^']*'|\"[^\"]*\"|\[[^]]*\]|\w+)": r"made with `\1=\2`",
}
_CLEAR_LINE = "\r\x1b[K"


def as_flags(message: str) -> str:
    """The library writes an option as `skip_rows=[2]`, which is --skip-rows 2 here."""

    def flag(keyword: re.Match[str]) -> str:
        try:
            value = ast.literal_eval(keyword[2])
        except (ValueError, SyntaxError):
            value = keyword[2]
        name = "--" + keyword[1].replace("_", "-")
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        if str(value) in ("None", "False", "[]"):
            return f"no {name}"
        return name if value is True else f"{name}{'=' if text.startswith('-') else ' '}{shlex.quote(text)}"

    for phrase, words in _PHRASES.items():
        message = re.sub(phrase, words, message)
    return _KEYWORD.sub(flag, message)


def clear_progress() -> None:
    if sys.stderr.isatty():
        sys.stderr.write(_CLEAR_LINE)
        sys.stderr.flush()


def say(message: str) -> None:
    clear_progress()
    print("streamols:", *as_flags(message).splitlines(), file=sys.stderr, flush=True)


def fail(message: str) -> None:
    say(f"error: {message}")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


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
            say(line)
        self._due = time.monotonic() + (0.2 if sys.stderr.isatty() else 30)
