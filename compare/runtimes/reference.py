"""The runtime for ONNX's reference evaluator. It is slow, and wrong for some pooling ops."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator

from opparity.compare.error_messages import summarize_error
from opparity.compare.rules.base import Array
from opparity.compare.runtimes import Loader, Session, Unsupported, reject_argument

REPRODUCER = """\
def run(model, feeds):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, feeds)
"""


def open_runtime(argument: str) -> Loader:
    """Return the loader. `argument` must be empty."""
    reject_argument(argument)
    return _load


def _load(model: bytes) -> Session:
    try:
        evaluator = ReferenceEvaluator(model)
    except NotImplementedError as error:
        raise Unsupported(f"no kernel: {summarize_error(error)}") from error

    def run(feeds: Mapping[str, Array]) -> list[Any]:
        # The evaluator may modify its inputs in place, and other runtimes use the same arrays.
        outputs = evaluator.run(None, {name: array.copy() for name, array in feeds.items()})
        return [
            output if isinstance(output, list | None) else np.asarray(output) for output in outputs
        ]

    return Session(run)
