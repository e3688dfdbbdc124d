"""The `streamols` command. Nothing heavy is imported until the arguments are parsed: --help is instant.

arguments.py declares the options, and commands.py turns them into a job (see fitting/): start there.
"""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Sequence

from ..errors import StreamolsError
from . import stderr
from .arguments import parse

_START_SECONDS = 1.5


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    # Searching the libraries for cycles, as they load and again at exit, is a quarter of a short run.
    gc.disable()
    (collecting := threading.Timer(_START_SECONDS, gc.enable)).daemon = True
    collecting.start()
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    with stderr.shown(quiet=arguments.quiet):
        try:
            stderr.announce_compiling()
            from . import commands

            status: int = getattr(commands, arguments.command.replace("-", "_"))(arguments)
            sys.stdout.flush()
            return status
        except StreamolsError as error:
            stderr.log.error(str(error))
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except OSError as error:
            stderr.log.error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
    return 1
