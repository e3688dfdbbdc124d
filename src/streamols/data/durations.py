"""Lengths of time as text. It imports nothing heavy, since the command line reads them before it starts."""

import datetime as dt
import re

_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
NOT_A_DURATION = "is not a time such as 500ms, 5s, 10m, 1h, 7d or 2w (or, for a window alone, 6mo or 5y)"


def parse_duration(text: str) -> dt.timedelta | None:
    parts = re.fullmatch(rf"(\d{{1,7}}\.?\d*|\.\d+) ?({'|'.join(_SECONDS)})", text)
    return dt.timedelta(seconds=float(parts[1]) * _SECONDS[parts[2]]) if parts else None


def parse_months(text: object) -> int:
    """The months in a text such as 6mo or 5y, and otherwise 0."""
    parts = re.fullmatch(r"([0-9]{1,4}) ?(mo|y)", text) if isinstance(text, str) else None
    return int(parts[1]) * (12 if parts[2] == "y" else 1) if parts else 0
