"""`streamols fit`."""

from argparse import Namespace
from contextlib import closing, suppress
from dataclasses import replace

from ..errors import StreamolsError
from ..fitting.preparation import resume
from ..fitting.regressors import copy_with, key_kinds
from ..sources.files.file_source import Files
from ..sources.source import StartAgain
from .building import blank_model, check_outputs, read_options, request
from .choices import alpha, check_report
from .long_run import Stop, learn, save_and_report
from .pictures import Trace


def run(arguments: Namespace) -> int:
    with closing(Files(arguments.inputs, read_options(arguments), bookmarked=True)) as files:
        check_outputs([arguments.save, arguments.checkpoint, arguments.plot], files.paths)
        learning = resume(files, blank_model(arguments), request(arguments), arguments.checkpoint)
        learning.position.update(key_kinds(learning.model))
        check_report(learning.model, arguments)
        # After an error, the rows before it are worth saving only if they cannot be read again.
        save_after = () if files.can_be_read_again else (StreamolsError,)
        while True:
            attempt = replace(learning, model=copy_with(learning.model, {}, with_rows=True))
            trace = Trace(attempt, arguments) if arguments.plot_kind else None
            with suppress(StartAgain), Stop() as stop:
                learn(files, trace or attempt, attempt.model, arguments, save_after, stop)
                result = save_and_report(attempt.model, arguments)
                if trace and result:
                    trace.draw(result, alpha(arguments))
                return stop.exit_status
