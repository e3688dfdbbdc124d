"""The public models, in river's interface. Start at ols.py.

model.py is what all share: fixed settings, and the `Store` of store.py, which routes rows to a table of states.
migration.py opens the states that earlier releases saved.
"""

import sys

from . import ols

# A pickle names its class's module, and in 0.2.0 `RollingOLS` and `DecayingOLS` each had one to itself.
sys.modules[f"{__name__}.rolling"] = sys.modules[f"{__name__}.decaying"] = ols
