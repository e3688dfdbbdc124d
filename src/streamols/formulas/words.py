"""A formula's names and quoted text, hidden from Python's parser behind plain identifiers.

So a column may be called `yield`, `Sepal.Length` or `µ` and a level 'a)', which that would misread.
"""

import re

from ..errors import StreamolsError

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_WORD = re.compile(rf"""{_NUMBER}|(`[^`]+`|"[^"]*"|'[^']*'|[^\W0-9][\w.]*)""")
_MASK = re.compile(r"v[0-9]+_")
_STRAY = re.compile(r"[^\w\s.,()\[\]{}+\-*/:^~%<>=!&|]")
_BINARY = re.compile(rf"{_MASK.pattern}|{_NUMBER}|(?<=[\w.)\]])(\*\*|//|[<>=!]=|[-+*/%<>&|^])")


class Words:
    def __init__(self, text: str) -> None:
        masks: dict[str, str] = {}
        self.masked = _WORD.sub(lambda m: masks.setdefault(m[1], f"v{len(masks)}_") if m[1] else m[0], text)
        self._words = {mask: word for word, mask in masks.items()}
        if stray := _STRAY.search(self.masked):
            if stray[0] in "`'\"":
                raise StreamolsError(f"a {stray[0]} is never closed")
            raise StreamolsError(f"{stray[0]!r} means nothing here; put a name that holds it in backticks")

    def unmasked(self, text: str) -> str:
        return _MASK.sub(lambda m: self._words.get(m[0], m[0]), text)

    def label(self, text: str) -> str:
        """Masked text as its author wrote it, but with statsmodels' spacing."""
        spaced = _BINARY.sub(lambda m: f" {m[1]} " if m[1] else m[0], "".join(text.split()))
        return self.unmasked(spaced.replace(",", ", "))
