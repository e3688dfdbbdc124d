"""`streamols show`."""

from argparse import Namespace

from .building import check_outputs
from .choices import check_report, load_regression
from .stdout import final_report


def run(arguments: Namespace) -> int:
    check_outputs(arguments, [arguments.state])
    model = load_regression(arguments.state)
    check_report(model, arguments)
    final_report(model, arguments)
    return 0
