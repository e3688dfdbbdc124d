"""`streamols merge`."""

from argparse import Namespace
from typing import Any

from ..errors import MergeError
from ..models.model import load
from ..sources.paths import expand
from ..sources.regressors import keys_of
from . import messages
from .building import check_outputs
from .checkpoint import NOTE
from .checks import check_report
from .report import final_report


def run(arguments: Namespace) -> int:
    messages.announce_compiling()
    check_outputs([arguments.save, arguments.plot])
    first, *others = expand(arguments.states)
    total = load(first)
    total.notes.pop(NOTE, None)  # the total is no longer any one run's place to resume
    check_report(total, arguments)
    for path in others:
        try:
            total += load(path)
        except MergeError as error:
            raise MergeError(f"{first} and {path}: {error}") from None
    _refuse_mixed_keys(total)
    if arguments.save:
        total.save(arguments.save)
    final_report(total, arguments)
    return 0


def _refuse_mixed_keys(total: Any) -> None:
    """A day whose keys were all digits has the number 7 where another day has the text "7"."""
    by = keys_of(total)
    for i, name in enumerate(by):
        if len({isinstance(key[i] if len(by) > 1 else key, str) for key in total}) > 1:
            raise MergeError(
                f"{name!r} is text in some states and not in others; fit all with `text={[name]!r}`"
            )
