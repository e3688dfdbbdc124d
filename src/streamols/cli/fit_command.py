"""`streamols fit`."""

from argparse import Namespace
from contextlib import closing, suppress
from dataclasses import asdict, replace

from ..errors import StreamolsError
from ..fitting.preparation import resume
from ..fitting.regression_table import refuse_gaps_in_targets
from ..fitting.regressors import AnyRegressor, copy_with, key_kinds
from ..formulas.formula import Formula
from ..formulas.plan import Plan
from ..inference.result import Result
from ..models.regressor import Regressor, reading_again
from ..second_pass.attaching import Errors
from ..sources.files.file_source import Files
from ..sources.source import StartAgain, log
from .building import blank_model, check_outputs, read_options, request
from .choices import Choice, check_report, columns_in
from .long_run import Stop, learn, save_and_report
from .pictures import Trace

_NARROW = 10  # features, up to which the sums for one-pass errors cost less than parsing a file again


def _rereads(arguments: Namespace, files: Files) -> bool:
    """Whether the errors come from a second pass. They are the same either way, where both ways can give them."""
    unfit = (arguments.by, arguments.window, arguments.half_life, arguments.every, arguments.folds)
    if not files.can_be_read_again or any(unfit):
        return False
    formula = None if arguments.formula is None else Formula(Plan(arguments.formula).learned)
    is_robust = arguments.cov not in (None, "nonrobust") or arguments.cluster
    if arguments.cov in ("HC2", "HC3", "DK") or arguments.influential or (arguments.lags and arguments.time):
        return True
    if is_robust and ((formula and formula.effects) or (arguments.fixed_effects and not arguments.cluster)):
        return True
    keys = set(columns_in(arguments.cluster) + columns_in(arguments.fixed_effects))
    if arguments.save or arguments.checkpoint or arguments.assumptions or not (is_robust or keys):
        return False  # what is saved can then give the same errors, after any merges
    if formula:
        width = len(formula.right.terms) + _NARROW * any(factor.category for factor in formula.factors)
    else:
        width = len(arguments.features or files.schema([arguments.target], whole=True))
    return len(keys) > 1 or width > _NARROW


def run(arguments: Namespace) -> int:
    with closing(Files(arguments.inputs, read_options(arguments), bookmarked=True)) as files:
        check_outputs(arguments, files.paths)
        asked, errors = request(arguments), None
        if _rereads(arguments, files):
            errors = Errors.of(arguments.cov, arguments.cluster, arguments.lags, arguments.time)
            asked = replace(asked, time=None, required=errors.columns, effects=arguments.fixed_effects or ())
        learning = resume(files, blank_model(arguments, in_one_pass=not errors), asked, arguments.checkpoint)
        learning.position.update(key_kinds(learning.model))
        check_report(learning.model, arguments, rereads=bool(errors))
        Choice.of(arguments, learning.model).remember(learning.model)
        # After an error, the rows before it are worth saving only if they cannot be read again.
        save_after = () if files.can_be_read_again else (StreamolsError,)
        while True:
            attempt = replace(learning, model=copy_with(learning.model, {}, with_rows=True))
            trace = Trace(attempt, arguments) if arguments.plot_kind else None
            with suppress(StartAgain), Stop() as stop:
                learn(files, trace or attempt, attempt.model, arguments, save_after, stop)
                if arguments.formula:
                    refuse_gaps_in_targets(attempt.model, Plan(arguments.formula))
                base = _rereadable(attempt.model, errors, arguments, stop) if errors else None
                result = save_and_report(attempt.model, arguments, base)
                if trace and result:
                    trace.draw(result, arguments)
                return stop.exit_status


def _rereadable(model: AnyRegressor, errors: Errors, arguments: Namespace, stop: Stop) -> Result | None:
    assert isinstance(model, Regressor)
    if stop.signal:
        log.warning("with no second pass, the standard errors are the classical ones")
        arguments.cov = arguments.cluster = arguments.lags = arguments.influential = None
        return None
    stop.end_at_once()
    arguments.cov = errors.cov_type
    return reading_again(model, errors, arguments.inputs, **asdict(read_options(arguments)))
