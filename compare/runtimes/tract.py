"""The runtime for Sonos's tract."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx
import tract

from opparity.compare.rules.base import Array
from opparity.compare.runtimes import Loader, Session, Unsupported, reject_argument
from opparity.compare.runtimes.model_info import (
    get_input_names,
    get_io_dtypes,
    make_no_kernel_error,
)
from opparity.compare.stored_model import StoredModel

READS_FILES = True
REPRODUCER = """\
def run(model, feeds):
    import tract

    onnx.save(model, "reproduced.onnx")
    runnable = tract.onnx().load("reproduced.onnx").into_model().into_runnable()
    return [x.to_numpy() for x in runnable.run(list(feeds.values()))]
"""


def open_runtime(argument: str) -> Loader:
    """Return the loader. `argument` must be empty."""
    reject_argument(argument)
    return _load


def _load(model: bytes) -> Session:
    if "bfloat16" in get_io_dtypes(model):
        raise Unsupported("no kernel for any op on bfloat16")
    input_names = get_input_names(onnx.load_from_string(model))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")  # tract loads only from a file.
        if isinstance(model, StoredModel):
            path = model.path
        else:
            path.write_bytes(model)
        try:
            runnable = tract.onnx().load(path).into_model().into_runnable()
        except tract.TractError as error:
            if match := re.search(r"Unimplemented\((\w+)\)", str(error)):
                raise make_no_kernel_error(model, [match[1]]) from error
            raise

    def run(feeds: Mapping[str, Array]) -> list[Array]:
        return [output.to_numpy() for output in runnable.run([feeds[name] for name in input_names])]

    return Session(run)
