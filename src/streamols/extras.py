"""The libraries that are installed only on request."""

from importlib.util import find_spec

from .errors import StreamolsError


def required(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise StreamolsError(f"{module} is not installed; run: pip install 'streamols[{extra}]'")
