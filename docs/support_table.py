"""Print docs/support.md from docs/runtime_counts.json and the baselines. `make docs` runs this."""

import json
from collections import Counter, defaultdict
from pathlib import Path

from opparity.baseline.store import read_baseline
from opparity.core.targets import Target
from opparity.export.exporters import EXPORTERS
from opparity.models.ids import get_op_name
from opparity.reporting.report import format_counts

RUNTIMES = ("onnxruntime", "onnxruntime-web", "openvino", "tract")


def format_support(counts):
    """Return the cell text for one op on one target, from its entry in runtime_counts.json."""
    pass_count, mismatch_count, case_count = (
        counts["pass"],
        counts["mismatch"],
        sum(counts.values()),
    )
    if pass_count == case_count:
        return "yes"
    fraction = f"{pass_count}/{case_count}" if pass_count else "no"
    return f"{fraction}, **{mismatch_count} wrong**" if mismatch_count else fraction


def format_versions(environment, packages):
    return ", ".join(f"{package} {environment[package]}" for package in packages)


measurements = json.loads(Path(__file__).with_name("runtime_counts.json").read_text())
environment = measurements["environment"]
print(f"""# Support by op

## float32 on each runtime

Each cell shows the result for the default exporter, followed by an arrow and the result for
`repaired` if that differs. *yes* means that every float32 case of the op is `pass` or `tolerated`,
including the cases with NaN, infinities and dynamic sizes. Otherwise the cell shows how many cases
are, or *no* if none is, and how many silently return a **wrong** result. The remaining cases fail
with an error.

Runtimes select their kernels by instruction set, so the results depend on the CPU. `make support`
measured them on a CPU with {environment["processor"]}, and with these versions:
{format_versions(environment, ("torch", *RUNTIMES))}. It covers the suites up to `reductions`,
without their cases and repairs for `median`, `kthvalue`, stable sorts and convolution chains.
For those and for every other op, see [the next table](#every-dtype-and-exporter).

| Op | {" | ".join(RUNTIMES)} |
|---|---|---|---|---|""")
for op, counts_by_target in measurements["ops"].items():
    cells = []
    for runtime in RUNTIMES:
        default = format_support(counts_by_target[f"{runtime} dynamo"])
        repaired = format_support(counts_by_target[f"{runtime} repaired"])
        cells.append(default if default == repaired else f"{default} → {repaired}")
    print(f"| {op} | {' | '.join(cells)} |")

baseline = read_baseline(Path(__file__).parents[1] / "baselines", map(Target, EXPORTERS))
status_counts = defaultdict(Counter)
for target, target_baseline in baseline.items():
    for case_id, status in target_baseline.statuses.items():
        status_counts[get_op_name(case_id), target][status] += 1
        status_counts["**all**", target][status] += 1

versions = format_versions(baseline[Target()].environment, ("torch", "onnxscript", "onnxruntime"))
print(f"""
## Every dtype and exporter

This table counts the cases of `--suite all` by status, on onnxruntime's CPU provider and with each
exporter at its default opset. `make docs` generates it from `baselines/`, which has the status of
every case. The versions are {versions}.

| Op | {" | ".join(f"`{exporter}`" for exporter in EXPORTERS)} |
|---|---|---|---|""")
for op in sorted({op for op, _ in status_counts}):
    cells = [
        ", ".join(text for _, text in format_counts(status_counts[op, target]))
        for target in baseline
    ]
    print(f"| {op} | {' | '.join(cells)} |")
