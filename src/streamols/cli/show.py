"""`streamols show`."""

from argparse import Namespace

from ..models.model import load
from . import messages
from .building import check_outputs
from .checks import check_report
from .report import final_report


def run(arguments: Namespace) -> int:
    messages.announce_compiling()
    check_outputs([arguments.plot], [arguments.state])
    model = load(arguments.state)
    check_report(model, arguments)
    final_report(model, arguments)
    return 0
