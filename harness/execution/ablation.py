"""The optimizers that `explain` and `scan` disable to find which one causes a failure."""

from typing import NamedTuple

from opparity.compare.status import RootCause
from opparity.core.results import Result


class Ablation(NamedTuple):
    """A rerun of a failure with one or both optimizers disabled.

    If the rerun passes, the failure is attributed to `root_cause`, with `evidence` as the reason.
    """

    root_cause: RootCause
    evidence: str
    runtime: str
    optimizes_export: bool


def list_ablations(failure: Result) -> list[Ablation]:
    """Return the ablations that apply to `failure`, in order of precedence.

    The runtime's optimizer comes first: if the same model passes without it, the export is correct.
    """
    option, runtime = failure.target.export_config[0].optimizer_option, failure.runtime
    export_ablation = Ablation(
        RootCause.EXPORT_OPTIMIZER, f"it passes with {option}=False", runtime, False
    )
    if failure.model_opset is None or runtime.partition(":")[0] != "onnxruntime":
        return [export_ablation]
    runtime = runtime.replace("onnxruntime", "onnxruntime-noopt", 1)
    runtime_evidence = "the same model passes with onnxruntime's optimizer disabled"
    both_evidence = "it passes only with both optimizers disabled"
    return [
        Ablation(RootCause.RUNTIME_OPTIMIZER, runtime_evidence, runtime, True),
        export_ablation,
        Ablation(RootCause.BOTH_OPTIMIZERS, both_evidence, runtime, False),
    ]
