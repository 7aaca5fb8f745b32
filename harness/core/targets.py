"""Targets: combinations of an exporter, an opset and a runtime."""

from collections.abc import Iterable
from itertools import compress, product
from typing import NamedTuple

from opparity.core.errors import OpparityError
from opparity.core.grouping import group_by
from opparity.export.exporters import DYNAMO, EXPORTERS, Exporter
from opparity.models.selectors import suggest_closest

ExportConfig = tuple[Exporter, int | None]
"""An exporter and an opset. Targets with the same `ExportConfig` share one exported model."""


class Target(NamedTuple):
    """One combination of exporter, opset and runtime.

    `str(target)` is its name in reports and baselines, such as `dynamo-default-onnxruntime`.

    Attributes:
        exporter: The exporter's name: `"dynamo"`, `"torchscript"` or `"repaired"`. It is `"file"`
            in a scan of an existing ONNX file.
        opset: The requested ONNX opset, or None for the exporter's default.
        runtime: The runtime, as `NAME` or `NAME:ARGUMENT`.
    """

    exporter: str = DYNAMO.name
    opset: int | None = None
    runtime: str = "onnxruntime"

    def __str__(self) -> str:
        return f"{self.exporter}-{self.opset or 'default'}-{self.runtime}"

    @property
    def export_config(self) -> ExportConfig:
        """The exporter and opset, which determine the exported model."""
        return EXPORTERS[self.exporter], self.opset

    def format_arguments(self, base: Target | None = None) -> list[str]:
        """Return the command-line options that change `base`, or the default target, to this."""
        fields = zip(self._fields, self, base or Target(), strict=True)
        return [
            argument
            for name, value, default in fields
            if value != default
            for argument in (f"--{name}", str(value))
        ]


def combine_targets(
    exporters: Iterable[str], opsets: Iterable[int | None], runtimes: Iterable[str]
) -> list[Target]:
    """Return each distinct combination of the arguments. An empty argument uses its default.

    Raises:
        OpparityError: An exporter or a runtime is unknown, or an opset is not a positive integer.
    """
    from opparity.compare.runtimes import get_registered_runtimes

    requested_axes = (exporters, opsets, runtimes)
    axes = [
        list(values) or [default] for values, default in zip(requested_axes, Target(), strict=True)
    ]
    targets = list(dict.fromkeys(map(Target._make, product(*axes))))
    for exporter, opset, runtime in targets:
        if exporter not in EXPORTERS:
            raise OpparityError(
                f"unknown exporter {exporter!r}{suggest_closest(str(exporter), EXPORTERS)}"
            )
        if opset is not None and (type(opset) is not int or opset < 1):
            raise OpparityError(f"opset must be a positive integer, got {opset!r}")
        if (name := runtime.partition(":")[0]) not in get_registered_runtimes():
            raise OpparityError(
                f"unknown runtime {name!r}{suggest_closest(name, get_registered_runtimes())} "
                "For a third-party runtime, install its package with pip first"
            )
    return targets


def group_by_export(targets: Iterable[Target]) -> dict[ExportConfig, list[Target]]:
    """Group `targets` by exporter and opset, so that each group shares one exported model."""
    return group_by(targets, lambda target: target.export_config)


def get_short_labels(targets: Iterable[Target]) -> dict[Target, str]:
    """Return a column heading per target, with only the fields that differ between `targets`.

    If no field differs, the heading has the exporter and the runtime.
    """
    targets = list(targets)
    axis_varies = [len(set(axis)) > 1 for axis in zip(*targets, strict=True)]
    shown_axes = axis_varies if any(axis_varies) else [True, False, True]
    labels = {x: (x.exporter, f"opset {x.opset or 'default'}", x.runtime) for x in targets}
    return {target: " ".join(compress(labels[target], shown_axes)) for target in targets}
