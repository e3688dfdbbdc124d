"""The libraries that are installed only on request."""

from importlib.util import find_spec

from .errors import StreamolsError

_PACKAGES = {
    "confluent_kafka": "confluent-kafka",
    "python_calamine": "python-calamine",
    "sklearn": "scikit-learn",
}


def required(extra: str, *modules: str) -> None:
    if absent := " ".join(_PACKAGES.get(module, module) for module in modules if find_spec(module) is None):
        raise StreamolsError(f"the {extra} extra is not installed; run: pip install {absent}")
