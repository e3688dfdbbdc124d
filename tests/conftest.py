import os
import random
from collections import defaultdict

from hypothesis import HealthCheck, settings

import streamols

# No deadline: the first example of a run may have to wait for a kernel to compile.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Compile once for all the workers, which would otherwise each compile the same kernels."""
    if session.config.pluginmanager.has_plugin("dsession"):
        streamols.warm_up(progress=False)


def pytest_collection_modifyitems(config, items):
    """CI runs everything. Any other run leaves out the `slow` tests, and most cases of the `sampled` ones."""
    if os.environ.get("CI"):
        return
    left_out, cases = {item for item in items if item.get_closest_marker("slow")}, defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("sampled"):
            cases[item.function, *mark.args].append(item)
    for (_, one_in), alike in cases.items():
        left_out.update(random.Random(0).sample(alike, len(alike) - max(len(alike) // one_in, 1)))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
