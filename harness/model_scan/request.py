"""The request and result types of a scan. They cross process boundaries, so avoid torch here."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from opparity.core.results import Result
from opparity.core.settings import Settings
from opparity.execution.selection import Selection
from opparity.execution.shards import Shard

MODEL_ID = "model"
FILE_EXPORTER = "file"
"""The exporter name in a target that checks an existing ONNX file."""


class UserModel(NamedTuple):
    """A model and its inputs, as the user passed them."""

    model: Callable[..., Any]
    input_sets: Sequence[Any]
    """Each is an `args` tuple, a `kwargs` dict, an `(args, kwargs)` pair or one tensor."""
    dynamic_shapes: Any
    fallback_line: str
    """The `file:line` to report for a call that involves no line of the user's code."""


@dataclass(frozen=True)
class ScanRequest:
    """The parameters of one scan."""

    load: Callable[[], UserModel]
    """The function that returns the model. It is called in the coordinator process."""
    settings: Settings
    source: str = ""
    selectors: tuple[str, ...] = ()
    shard: Shard | None = None
    onnx: Path | None = None


@dataclass(frozen=True)
class ScanFindings:
    """The results of a scan, as the coordinator returns them to the caller."""

    results: Sequence[Result]
    selection: Selection
    """The scope and shard information. Its `items` is empty, as those stay in the coordinator."""
    notes: Sequence[str] = ()
    unchecked: Counter[str] = field(default_factory=Counter)
    """The number of calls that could not be checked in isolation, by op name and reason."""
    fix: dict[str, Any] | None = None
    """The `to_onnx` keyword arguments that fix the first target, except those the user passed."""
    stderr_text: str = ""
    """The text written to stderr while the model was loaded."""


class Scan(list[Result]):
    """The list of results that `opparity.scan` returns.

    The first result is for the whole model. Each of the others is for one distinct torch call that
    the model makes, exported on its own. A scan of an existing ONNX file has only the first.

    Attributes:
        model: The result for the whole model, which is also `self[0]`. Its `case` is `"model"`.
            If it fails, its `where`, `root_cause` and `evidence` give the location and the likely
            cause, as far as the scan found them.
        fix: Keyword arguments for `opparity.export.to_onnx` with which the exported model passed
            on every input set. None if the model already passes or no fix was found. An empty dict
            means that `to_onnx` needs no extra arguments, so test with `fix is not None`.
        float32_nodes: If the model fails with 16-bit storage, the names of the nodes that must stay
            in float32, for onnxconverter-common's `node_block_list`. Otherwise an empty list.
        out_of_scope: A `Counter` of the calls that were checked only as part of the whole model,
            keyed by op name and reason, such as `"dropout (random)"`.
    """

    def __init__(
        self, results: Iterable[Result], fix: dict[str, Any] | None, out_of_scope: Counter[str]
    ) -> None:
        super().__init__(results)
        self.model, self.fix, self.out_of_scope = self[0], fix, out_of_scope
        self.float32_nodes = list(self.model.float32_nodes)
