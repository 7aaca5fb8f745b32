"""The Python API. It does not modify the caller's tensors, modules or random state."""

import os
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from opparity.compare.rules import Rule
from opparity.core.results import Result
from opparity.core.settings import DEFAULT_TIMEOUT, SCAN_TIMEOUT, Settings
from opparity.core.targets import combine_targets
from opparity.execution.caller import ForkReference, make_caller_item, use_shared_pool
from opparity.execution.runner import Runner
from opparity.execution.tasks import CheckTask
from opparity.export.exporters import UNBATCHED_NOTE
from opparity.model_scan.launcher import build_scan_targets, run_scan
from opparity.model_scan.request import Scan, ScanRequest, UserModel
from opparity.models.case import Case
from opparity.models.families import FAMILY_BY_OP
from opparity.models.reachable import copy_to_cpu

_OPS_BY_COMPACT_NAME = {op.replace("_", ""): op for op in FAMILY_BY_OP}


def check_all(
    cases: Iterable[Case],
    *,
    exporter: str = "dynamo",
    opset: int | None = None,
    runtime: str = "onnxruntime",
    rule: str | None = None,
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    batch: bool = True,
) -> list[Result]:
    """Check many cases in one batch, which is much faster than calling `check` for each.

    A failing case raises no exception: read the `status` of its result. The ops, their tensors and
    the state of the calling process are not modified.

    Args:
        cases: The cases to check.
        exporter: `"dynamo"` or `"torchscript"` for torch's own exporters, or `"repaired"` for
            `opparity.export.to_onnx`.
        opset: The ONNX opset to export to. None uses the exporter's default.
        runtime: The runtime that runs the models, as `NAME` or `NAME:ARGUMENT`. It takes the same
            values as `--runtime`.
        rule: The precision rule for cases that do not set one: `"default"`, `"npu"`, `"torch"` or
            `"exact"`. None means `"default"`.
        jobs: The maximum number of worker processes. None uses one per CPU core. Fewer are started
            if memory is low.
        timeout: The timeout in seconds for each stage of each case. A case that exceeds it gets
            the status `timeout`.
        batch: Whether to export the cases in batches. False makes one `torch.onnx.export` call per
            case, which gives the same results much more slowly.

    Returns:
        One result per case, in the order of `cases`.

    Raises:
        OpparityError: The check could not run. For example, the exporter is unknown, the runtime
            is not installed, or a case runs out of memory.
        TypeError: An element of `cases` is not a `Case`.
        ValueError: A rule is unknown, `jobs` is less than 1, or `timeout` is not positive.
    """
    cases = list(cases)
    for index, case in enumerate(cases):
        if not isinstance(case, Case):
            raise TypeError(f"cases[{index}] must be an opparity.Case, got {type(case).__name__}")
    for rule_name in {rule, *(case.rule for case in cases)}:
        Rule(rule_name or "default")
    targets = combine_targets([exporter], [opset], [runtime])
    with use_shared_pool() as pool:
        runner = Runner(pool, targets, jobs, timeout)
        results = runner.run(
            CheckTask(Settings(rule, batch)), list(map(make_caller_item, copy_to_cpu(cases)))
        )
    if note := next((result.note for result in results if UNBATCHED_NOTE in result.note), None):
        warnings.warn(note, RuntimeWarning, stacklevel=2)
    return results


def check(
    op: Callable[..., Any],
    *inputs: torch.Tensor,
    exporter: str = "dynamo",
    opset: int | None = None,
    runtime: str = "onnxruntime",
    rule: str | None = None,
    raises: str | None = None,
    more_inputs: Sequence[Sequence[torch.Tensor]] = (),
    timeout: float = DEFAULT_TIMEOUT,
) -> Result:
    """Export `op` to ONNX, run the model on `inputs`, and compare its outputs with eager torch's.

    A failure raises no exception: read the result's `status`, or use `assert_parity`. To check many
    ops, `check_all` is much faster.

    Args:
        op: An `nn.Module`, or any callable that takes tensors and returns tensors, which may be
            nested in tuples, lists and dicts. It is not modified.
        *inputs: The tensors to call `op` with. Bind other arguments in `op`, as in
            `lambda x: torch.add(x, 2)`.
        exporter: `"dynamo"` or `"torchscript"` for torch's own exporters, or `"repaired"` for
            `opparity.export.to_onnx`.
        opset: The ONNX opset to export to. None uses the exporter's default.
        runtime: The runtime that runs the model, as `NAME` or `NAME:ARGUMENT`. It takes the same
            values as `--runtime`.
        rule: The precision rule: `"default"`, `"npu"`, `"torch"` or `"exact"`. None means
            `"default"`.
        raises: A regular expression. If set, `op` must raise an error that matches it, and the
            case passes only if the exporter or the runtime rejects the inputs too.
        more_inputs: Additional input tuples to run through the same exported model. Each must
            match `inputs` in length, dtypes and ranks. An axis whose size differs between the
            tuples is exported as dynamic.
        timeout: The timeout in seconds for each stage. If it expires, the status is `timeout`.

    Returns:
        The result. Its `case` is the name of `op`.

    Raises:
        OpparityError: The check could not run. For example, the exporter is unknown, the runtime
            is not installed, or the case runs out of memory.
        TypeError: `op` is not callable, or an input is not a tensor.
        ValueError: `rule` is unknown, `raises` is not a regular expression, `more_inputs` does not
            match `inputs`, or `timeout` is not positive.
    """
    case = Case(_infer_op_name(op), op, inputs, rule, raises, more_inputs)
    return check_all([case], exporter=exporter, opset=opset, runtime=runtime, timeout=timeout)[0]


def assert_parity(
    op: Callable[..., Any], *inputs: torch.Tensor, strict: bool = False, **options: Any
) -> Result:
    """Run `check`, and raise `AssertionError` if the result is a failure.

    Args:
        op: The module or callable to check, as in `check`.
        *inputs: The tensors to call `op` with.
        strict: Whether the status `tolerated` also counts as a failure.
        **options: Keyword arguments of `check`, such as `opset` or `runtime`.

    Returns:
        The result, whose status is `pass` or, unless `strict` is set, `tolerated`.

    Raises:
        AssertionError: The result is a failure. The message has its case, target, status and
            detail.
        OpparityError: The check could not run, as in `check`.
        TypeError: An argument has the wrong type, as in `check`.
        ValueError: An argument has an invalid value, as in `check`.
    """
    __tracebackhide__ = True
    result = check(op, *inputs, **options)
    if result.status.fails(strict):
        raise AssertionError(f"{result.case} on {result.target}: {result.status}: {result.detail}")
    return result


def _infer_op_name(op: Callable[..., Any]) -> str:
    """Return the op name for `op`: torch's function name if it is a torch function or layer."""
    op = getattr(op, "func", op)
    name = getattr(op, "__name__", type(op).__name__).strip("<>_").removeprefix("special_")
    # A layer such as AvgPool2d or LogSigmoid maps to its function: avg_pool2d, logsigmoid.
    return _OPS_BY_COMPACT_NAME.get(name.replace("_", "").lower(), name.lower())


def scan(
    model: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    more_inputs: Sequence[Any] = (),
    dynamic_shapes: Any = None,
    onnx: str | os.PathLike[str] | None = None,
    exporter: str | None = None,
    opset: int | None = None,
    runtime: str = "onnxruntime",
    rule: str | None = None,
    jobs: int | None = None,
    timeout: float = SCAN_TIMEOUT,
    min_snr: float | None = None,
    **keyword_inputs: Any,
) -> Scan:
    """Export a whole model, compare it with eager torch, locate any failure and search for a fix.

    Each distinct torch call that the model makes is also exported on its own and checked on its
    real activations. A failure raises no exception: read the `status` of the results.

    Args:
        model: An `nn.Module`, a method of one, or any function. It is checked in evaluation mode
            on the CPU, and is not modified.
        *inputs: The positional arguments to call `model` with. They may be nested, and need not be
            tensors.
        kwargs: Keyword arguments to call `model` with. Use it for names that collide with a
            parameter of `scan`, such as `timeout`.
        more_inputs: Additional input sets to run through the same exported model. Each is a tuple
            of positional arguments, a dict of keyword arguments, or a pair of both. Arguments that
            a set omits come from the first set. Axes and integers that differ between the sets are
            exported as dynamic.
        dynamic_shapes: The argument of the same name of `torch.onnx.export`, to name dynamic axes
            or constrain them to be equal. Requires `more_inputs`.
        onnx: The path of an existing ONNX file to check against `model`, instead of a new export.
            It cannot be combined with `exporter` or `opset`.
        exporter: `"dynamo"` or `"torchscript"` for torch's own exporters, or `"repaired"` for
            `opparity.export.to_onnx`. None means `"dynamo"`.
        opset: The ONNX opset to export to. None uses the exporter's default.
        runtime: The runtime that runs the models, as `NAME` or `NAME:ARGUMENT`. It takes the same
            values as `--runtime`.
        rule: The precision rule: `"default"`, `"npu"`, `"torch"` or `"exact"`. None means
            `"default"`.
        jobs: The maximum number of worker processes. None uses one per CPU core. Fewer are started
            if memory is low.
        timeout: The timeout in seconds for each stage, such as one export of the whole model.
        min_snr: An accuracy budget in dB, as for a quantized file. A float output that fails the
            rule is `tolerated` if its signal-to-noise ratio is at least this.
        **keyword_inputs: Keyword arguments to call `model` with, in addition to `kwargs`.

    Returns:
        A list of results: the whole model's, then one per distinct call. Its attribute `model` is
        the first result. `fix` holds the keyword arguments with which `to_onnx` exports a passing
        model, and is None if the model passes or no fix was found. `out_of_scope` counts, by name,
        the calls that could not be checked on their own.

    Raises:
        OpparityError: The scan could not run. For example, `model` raises on the inputs, the input
            sets are incompatible, or the `onnx` file is unreadable.
        TypeError: `model` is not callable, or `more_inputs` is not a list or a tuple.
        ValueError: `rule` is unknown, `jobs` is less than 1, or `timeout` or `min_snr` is not
            positive.
    """
    Rule(rule or "default", min_snr=min_snr)
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
    if not isinstance(more_inputs, list | tuple):
        raise TypeError(
            f"more_inputs must be a list of input sets, got {type(more_inputs).__name__}"
        )
    onnx_path = None if onnx is None else Path(onnx)
    opsets = [] if opset is None else [opset]
    targets = build_scan_targets([exporter] if exporter else [], opsets, [runtime], onnx_path)
    caller_frame = traceback.extract_stack(limit=2)[0]
    model_kwargs = {**(kwargs or {}), **keyword_inputs}
    # Copy to the CPU before forking, because a forked process cannot access the GPU.
    model, input_sets = copy_to_cpu((model, [(inputs, model_kwargs), *more_inputs]))
    call_site = f"{caller_frame.filename}:{caller_frame.lineno}"
    model_reference = ForkReference(UserModel(model, input_sets, dynamic_shapes, call_site))
    with use_shared_pool() as pool:
        runner = Runner(pool, targets, jobs, timeout)
        settings = Settings(rule, min_snr=min_snr)
        findings = run_scan(ScanRequest(model_reference, settings, onnx=onnx_path), runner)
    user_options = {"kwargs": model_kwargs or None, "dynamic_shapes": dynamic_shapes}
    user_options = {name: value for name, value in user_options.items() if value is not None}
    fix = None if findings.fix is None else user_options | findings.fix
    return Scan(findings.results, fix, findings.unchecked)
