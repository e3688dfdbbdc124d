"""`streamols warm-up`."""

from argparse import Namespace

from ..warming import warm_up


def run(arguments: Namespace) -> int:
    warm_up(progress=not arguments.quiet, all_cpus=arguments.all_cpus)
    return 0
