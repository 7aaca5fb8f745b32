"""`onnxruntime-strict`: the CPU provider, with each node's result rounded to its declared dtype."""

from opparity.compare.runtimes import Loader, Session, reject_argument
from opparity.compare.runtimes.ort import open_unoptimized
from opparity.compare.stored_model import load_with_weights, save_temporarily
from opparity.compare.strict_model import load_typed_model, make_strict_model

READS_FILES = FOLLOWS_LINKS = True


def open_runtime(argument: str) -> Loader:
    """Return the loader. The runtime takes no argument."""
    reject_argument(argument)
    load_unoptimized = open_unoptimized("")

    def load(model: bytes) -> Session:
        strict_model = make_strict_model(load_typed_model(load_with_weights(model)))
        with save_temporarily(strict_model) as stored_model:
            return load_unoptimized(stored_model)

    return load
