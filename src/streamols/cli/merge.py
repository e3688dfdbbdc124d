"""`streamols merge`."""

from argparse import Namespace

from ..errors import MergeError
from ..models.stored import load
from ..sources.paths import expand
from . import messages
from .building import check_outputs
from .checkpoint import NOTE
from .report import check_report, final_report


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
    if arguments.save:
        total.save(arguments.save)
    final_report(total, arguments)
    return 0
