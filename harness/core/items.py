"""Work items: the scheduler's view of a case, with its id, its size and a function to build it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opparity.compare.status import Verdict
from opparity.core.errors import OpparityError
from opparity.core.results import Result
from opparity.core.targets import Target
from opparity.models.ids import get_op_name

MAX_INPUT_BYTES = 2**30


@dataclass(frozen=True)
class IsolationGroup:
    """A set of cases that may share a worker process.

    A worker serves one isolation group for its whole lifetime, so one case file's imports, settings
    and patches cannot affect the cases of another.
    """

    name: str
    runs_in_caller: bool = False
    """Whether its workers are forks of the calling process instead of clean processes."""
    nbytes: int = field(default=0, compare=False)
    """The memory that each of its workers holds permanently, such as a case file's tensors."""


BUILT_IN_GROUP = IsolationGroup("built-in cases")


@dataclass(frozen=True, slots=True)
class WorkItem:
    """One case of a run, in a picklable form that can be scheduled without building the case.

    Raises:
        OpparityError: `input_bytes` exceeds `MAX_INPUT_BYTES`.
    """

    id: str
    source: str
    """The suite, case file or scanned function that the case comes from."""
    input_bytes: int
    build: Callable[[str], Any]
    """Takes `id` and returns the task's input, usually a `Case`. It is called in a worker."""
    export_key: str = ""
    """Items with the same non-empty key share one exported model."""
    weight_bytes: int = 0
    isolation_group: IsolationGroup = BUILT_IN_GROUP
    export_cost: int = 1
    """The estimated export time, as a multiple of that of a static-shape case."""
    build_shape_only: Callable[[str], Any] | None = None
    """Like `build`, but with zero-filled inputs that allocate no memory."""

    def __post_init__(self) -> None:
        if self.input_bytes > MAX_INPUT_BYTES:
            size = f"{self.input_bytes / 2**30:.1f} GiB"
            raise OpparityError(f"case {self.id} has {size} of input; the limit is 1 GiB")

    @property
    def nbytes(self) -> int:
        """The size of the inputs and weights. The size of the outputs is unknown until it runs."""
        return self.input_bytes + self.weight_bytes

    def make_result(self, target: Target, verdict: Verdict, **result_fields: Any) -> Result:
        """Combine this item, `target`, `verdict` and any further `result_fields` into a result."""
        item_fields: dict[str, Any] = {
            "case": self.id,
            "op": get_op_name(self.id),
            "source": self.source,
        }
        return Result(**vars(verdict), **item_fields, **target._asdict(), **result_fields)


def compute_digest(*texts: str) -> str:
    """Return a 16-digit hexadecimal hash of `texts` that is stable across processes."""
    return hashlib.sha256("\n".join(texts).encode(errors="backslashreplace")).hexdigest()[:16]
