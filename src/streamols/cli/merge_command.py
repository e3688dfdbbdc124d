"""`streamols merge`."""

import hashlib
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from .. import provenance
from ..errors import MergeError
from ..fitting.regressors import AnyRegressor, keys_by_column
from ..sources.files import bookmark
from ..sources.files.finding import expand
from .building import check_outputs
from .choices import Choice, check_report, load_regression
from .stdout import final_report


def run(arguments: Namespace) -> int:
    check_outputs(arguments)
    first, *others = expand(arguments.states)
    total, key_types = _tracked(first), defaultdict[str, set[bool]](set)
    check_report(total, arguments)
    _check_keys(total, key_types)
    for path in others:
        _check_keys(model := _tracked(path), key_types)
        try:
            total += model  # type: ignore[operator]
        except MergeError as error:
            raise MergeError(
                f"{first if path == others[0] else 'the states before it'} and {path}: {error}"
            ) from None
    if arguments.save:
        Choice.of(arguments, total).remember(total)
        total.save(arguments.save)
    final_report(total, arguments)
    return 0


def _tracked(path: str) -> AnyRegressor:
    """A state that does not say which rows it holds is known by its bytes."""
    model = load_regression(path)
    model.notes[provenance.UNFINISHED] = bookmark.is_unfinished(model.notes)
    model.notes.pop(bookmark.NOTE, None)  # a total is no longer any one run's place to resume
    if not provenance.is_tracked(model.notes) and not model.is_blank:
        model.notes[provenance.INPUTS] = [hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]]
    return model


def _check_keys(model: AnyRegressor, key_types: dict[str, set[bool]]) -> None:
    """A day whose keys were all digits has the number 7 where another day has the text "7"."""
    for name, keys in keys_by_column(model).items():
        key_types[name] |= (
            {isinstance(keys[0], str)} if len({isinstance(key, str) for key in keys}) == 1 else set()
        )
        if len(key_types[name]) > 1:
            raise MergeError(
                f"{name!r} is text in some states and not in others; fit all with `text={[name]!r}`"
            )
