"""Import these from packed.py."""

from .packed import (  # noqa: F401
    FEATURES,
    TARGET,
    WEIGHT,
    Layout,
    Packer,
    never,
    sparse_columns,
    sparse_of_packed,
    sparse_packer,
)
