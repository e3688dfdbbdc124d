"""Import these from factors.py and formula.py."""

from .factors import Term, term_label  # noqa: F401
from .formula import STAGE, split_outside_brackets, term_spelling  # noqa: F401
