"""A model and its place in the input, saved in one atomic write so that each row counts once."""

import dataclasses
import os
from argparse import Namespace
from typing import Any

from ..errors import StreamolsError
from ..models.model import load
from ..sources.batch import Position, log
from ..sources.files import Files
from ..sources.paths import fingerprint
from .building import group_keys, keeps_fourth_moments, max_features

NOTE = "streamols.checkpoint"
_MODEL_OPTIONS = (
    *("target", "formula", "features", "exclude", "no_intercept", "l2", "weights", "weighting"),
    *("window", "half_life", "time"),
)


def settings_of(arguments: Namespace) -> dict[str, str]:
    """The options that decide what is learned. Those of the report may change from run to run."""
    settings = {name: getattr(arguments, name) for name in _MODEL_OPTIONS}
    settings |= {"by": group_keys(arguments), "fourth_moments": keeps_fourth_moments(arguments)}
    settings["max_features"] = max_features(arguments)
    return {name: str(value) for name, value in settings.items()}


class Checkpoint:
    def __init__(self, arguments: Namespace, files: Files) -> None:
        self.path: str = arguments.checkpoint
        self.position: Position | None = None
        self._paths = files.paths
        reading = {name: str(value) for name, value in dataclasses.asdict(files.options).items()}
        self._settings = settings_of(arguments) | reading
        self._inputs = list(map(fingerprint, files.paths)) if files.can_resume else None

    def resume(self) -> Any:
        """The saved model, or None if there is none yet. Sets `position`."""
        if not os.path.exists(self.path):
            return None
        model = load(self.path)
        saved = model.notes.pop(NOTE, None)
        if cause := self._difference(saved):
            raise StreamolsError(
                f"cannot resume from {self.path}: {cause}. To start afresh, delete it or name another"
            )
        self.position = saved["position"]
        if self._inputs is None:
            log.warning(f"resuming from {self.path}; a pipe cannot be rewound, so all that arrives is added")
        elif self.position:
            place = f"{self._paths[self.position['file']]}, after row {self.position['row'] - 1}"
            log.warning(f"resuming from {self.path}, at {place}")
        return model

    def _difference(self, saved: dict[str, Any] | None) -> str | None:
        if saved is None:
            return "it is a saved model, but not a checkpoint"
        for name, ours in self._settings.items():
            if (theirs := saved["settings"].get(name)) != ours:
                return f"it was made with --{name.replace('_', '-')} {theirs}, not {ours}"
        if saved["inputs"] == self._inputs:
            return None
        if saved["inputs"] is None or self._inputs is None:
            return f"it was made from {'files' if saved['inputs'] else 'a pipe'}"
        if len(saved["inputs"]) != len(self._inputs):
            return f"the number of input files has changed from {len(saved['inputs'])} to {len(self._inputs)}"
        changed = (
            path
            for path, *pair in zip(self._paths, saved["inputs"], self._inputs, strict=True)
            if pair[0] != pair[1]
        )
        return f"{next(changed)} has changed"

    def save(self, model: Any) -> None:
        model.notes[NOTE] = {"settings": self._settings, "inputs": self._inputs, "position": self.position}
        try:
            model.save(self.path)
        finally:
            del model.notes[NOTE]
