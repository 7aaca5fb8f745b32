"""The data model of results: `Result`, `Scope` and `Run`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opparity.compare.status import Verdict
from opparity.core.targets import Target


class LayerError(NamedTuple):
    """The error that one layer of a quantized or converted file adds."""

    layer: str
    """The module path."""
    snr: float
    """The SNR in dB of the layer's output, when the file and eager give it the same inputs."""
    nodes: tuple[str, ...]
    """The names that its ONNX nodes had before quantization, as `nodes_to_exclude` takes them."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(Verdict):
    """The outcome of checking one case on one target.

    A field that does not apply is None or empty.

    Attributes:
        status: The outcome, such as `pass` or `mismatch`. `status.fails()` tells whether it is a
            failure.
        stage: The stage in which the case failed or was tolerated.
        detail: A one-line description of the outcome.
        cause: The part of `detail` that is the same for all cases with the same failure. Reports
            group results by it.
        log: The full text of the error, if one was raised.
        note: Caveats, such as a runtime that computed in a higher precision than the model
            declares, or what a scan did not cover.
        max_abs_error: The largest absolute difference from eager torch, over the finite elements.
        max_rel_error: The largest difference relative to the larger of the two magnitudes, over
            the finite elements.
        max_ulp_error: The largest difference in units in the last place (ULPs) of the output's
            dtype, over the finite elements.
        snr: The signal-to-noise ratio in dB of the worst float output against eager torch. It is
            300 for identical outputs, and -300 if a NaN or an infinity differs.
        cosine: The cosine similarity of the same output.
        top1_agreement: The fraction of rows whose largest element is at the same index as in eager
            torch, for the worst output that is shaped like logits.
        plot: For values that differ, the data of the plot in the HTML report.
        case: The case id. It is `"model"` for the whole model of a scan.
        op: The op name, which is the part of `case` before the first `/`.
        exporter: The exporter's name, or `"file"` in a scan of an existing ONNX file.
        opset: The requested opset, or None for the exporter's default.
        runtime: The runtime, as `NAME` or `NAME:ARGUMENT`.
        runtime_version: The version that the runtime reports, if it reports one.
        model_opset: The opset of the exported model, or None if there is no model.
        rule: The name of the precision rule that was applied.
        min_snr: The accuracy budget in dB that was applied, if any.
        source: The suite, case file or scanned function that the case comes from.
        is_model: Whether this is the result for the whole model of a scan, and not for one of its
            calls.
        root_cause: For a scanned model, the kind of cause of its failure, such as `"a call"` or
            `"the capture"`. Also set on any result that differs only in the order of ties.
        evidence: For a scanned model, the observation that supports `root_cause`. `detail` ends
            with it.
        where: In a scan, module paths and source lines: where a call is made, or where the whole
            model first diverges from eager torch.
        repaired: For a failure in a scan, whether it passes with the exporter `repaired`. None if
            that was not tried.
        call: For a scanned call, its source code, with each tensor shown as its dtype and shape.
        sizes: For a scanned model, a description of the input sizes that were checked.
        fix: For a scanned model that fails, the source code of a `to_onnx` call whose model passed.
        layers: For a scanned model, one tuple per module, in call order: the module path, the most
            severe status of its calls, and their largest absolute error.
        layer_errors: For a quantized or converted file, one `(layer, snr, nodes)` tuple per layer,
            in call order: the module path, the SNR in dB of the error that the layer adds, and its
            node names for a quantizer's `nodes_to_exclude`.
        float32_nodes: For a scanned model that fails with 16-bit storage, the nodes that must stay
            in float32, for a converter's `node_block_list`.
        onnx: For a scanned model, the path of the existing ONNX file that was checked.
        rerun: For outputs that a device returned, the command-line arguments that check them again.
    """

    case: str
    op: str
    exporter: str
    opset: int | None
    runtime: str
    model_opset: int | None = None
    rule: str = ""
    min_snr: float | None = None
    source: str = ""
    is_model: bool = False
    evidence: str = ""
    where: str = ""
    repaired: bool | None = None
    call: str = ""
    sizes: str = ""
    fix: str = ""
    layers: tuple[tuple[str, str, float | None], ...] = ()
    layer_errors: tuple[LayerError, ...] = ()
    float32_nodes: tuple[str, ...] = ()
    onnx: str = ""
    rerun: tuple[str, ...] = ()

    @property
    def target(self) -> Target:
        """The exporter, opset and runtime, as a `Target`."""
        return Target(self.exporter, self.opset, self.runtime)

    def __repr__(self) -> str:
        return f"<{self.case} on {self.target}: {self.status}: {self.detail}>"


@dataclass(frozen=True)
class Scope:
    """The cases that a run was asked to cover. It determines which baseline cases are missing."""

    sources: tuple[str, ...] = ()
    """Suites, case files and scanned functions. An empty tuple means all sources."""
    selectors: tuple[str, ...] = ()
    shard: tuple[int, int] | None = None
    """I and N of `--shard I/N`."""
    digest: str = ""
    """A hash of the unsharded selection, which is equal for all shards of one run."""
    targets: tuple[str, ...] = ()
    """In a merged run, the targets that this part ran on. Empty if it ran on all of them."""

    def __post_init__(self) -> None:
        if self.shard is not None and not 1 <= self.shard[0] <= self.shard[1]:
            raise ValueError(f"shard must be [I, N] with 1 <= I <= N, got {list(self.shard)}")


@dataclass(frozen=True)
class Run:
    """The results of one command, or the merged results of several."""

    results: Sequence[Result]
    environment: dict[str, str]
    complete: bool = True
    scopes: Sequence[Scope] = (Scope(),)
    """One scope per merged part. A scope's selectors apply only to its own sources."""
    notes: Sequence[str] = ()
    """Caveats that reports show with the results, such as a missing shard."""

    def with_runtime_versions(self) -> Run:
        """Return a copy with the versions that runtimes reported at the start of `environment`."""
        versions = {
            result.runtime: result.runtime_version
            for result in self.results
            if result.runtime_version
        }
        return replace(self, environment=versions | self.environment | versions)

    @property
    def targets(self) -> list[Target]:
        """The targets that have results, in order of first appearance."""
        return list(dict.fromkeys(result.target for result in self.results))
