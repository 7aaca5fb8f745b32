"""Generation of a standalone script that reproduces a failure with torch, ONNX and the runtime.

The script embeds the source of several opparity modules, so their top-level names must not collide
with each other or with those in reproduce.py.jinja.
"""

import ast
import inspect
import textwrap
from collections.abc import Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from opparity.compare import dataflow
from opparity.compare.rules import Rule, base
from opparity.compare.runtimes import get_registered_runtimes
from opparity.core.items import WorkItem
from opparity.core.results import Result
from opparity.core.settings import EAGER_ENVIRONMENT
from opparity.diagnosis.shrinker import InputSets
from opparity.models import call_interceptor, ties, torch_compat, upcast_reference
from opparity.models.call_interceptor import Function, intercept_calls
from opparity.models.call_source import SourceGenerationError, format_torch_call
from opparity.models.case import Case
from opparity.models.catalog.suites import SUITES
from opparity.models.eager_runner import error_depends_on_values
from opparity.models.families import build_case_spec
from opparity.models.nested_values import get_tensors
from opparity.models.op_module import wrap_op
from opparity.reporting.templates import render_template

MAX_INLINE_ELEMENTS = 5_000
"""Inputs with more elements in total are saved to `INPUTS_FILE`, next to the script."""
INPUTS_FILE = "inputs.pt"
_EMBEDDED = (torch_compat, call_interceptor, upcast_reference, ties, dataflow, base)
"""The modules that every script embeds, each after those that it imports."""


def generate_script(item: WorkItem, failure: Result) -> str | SourceGenerationError:
    """Return the script's source, or an error if the op or the runtime has no source form."""
    try:
        return _render_script(item.build(item.id), failure)
    except SourceGenerationError as error:
        return error


def _render_script(case: Case, failure: Result) -> str:
    runtime, _, argument = failure.runtime.partition(":")
    run_source = getattr(
        import_module(get_registered_runtimes()[runtime].module), "REPRODUCER", None
    )
    if run_source is None:
        raise SourceGenerationError(f"runtime {runtime} does not define REPRODUCER")
    rule = Rule(failure.rule or "default", case.prec, case.prec16)
    expects_error, input_sets = case.raises is not None, case.input_sets
    return render_template(
        "reproduce.py.jinja",
        title=repr(f"{failure.case} on {failure.target}: {failure.status}"),
        environment=EAGER_ENVIRONMENT,
        default_dtype=torch.get_default_dtype(),
        op_source=f"op = {build_case_spec(case.name).source}"
        if failure.source in SUITES
        else _trace_op_source(case),
        input_sets=[list(map(_format_tensor_literal, inputs)) for inputs in input_sets]
        if is_inline(input_sets)
        else None,
        inputs_file=INPUTS_FILE,
        axes=[list(axes) for axes in case.dynamic_axes] if any(case.dynamic_axes) else None,
        expects_error=expects_error,
        must_be_valid=not expects_error or error_depends_on_values(case),
        exporter=failure.target.export_config[0],
        opset=failure.opset,
        runtime_and_argument=repr((runtime, argument)),
        run_source=run_source.rstrip(),
        rule=rule,
        comparison_source="\n\n\n".join(map(_get_embeddable_source, (*_EMBEDDED, rule.module))),
    )


def is_inline(input_sets: InputSets) -> bool:
    """Return whether `input_sets` are small enough to be literals in the script."""
    return sum(x.numel() for inputs in input_sets for x in inputs) <= MAX_INLINE_ELEMENTS


def _get_embeddable_source(module: ModuleType) -> str:
    """Return `module`'s source without its docstring and its imports from opparity."""
    source = inspect.getsource(module)
    lines = source.splitlines()
    docstring, *statements = ast.parse(source).body
    package_imports = [
        node
        for node in statements
        if isinstance(node, ast.ImportFrom) and "opparity" in str(node.module)
    ]
    for statement in reversed([docstring, *package_imports]):
        del lines[statement.lineno - 1 : statement.end_lineno]
    return "\n".join(lines).strip().replace("\n\n\n\n", "\n\n\n")


def _format_tensor_literal(tensor: torch.Tensor) -> str:
    values = "\n".join(
        textwrap.wrap(repr(tensor.flatten().tolist()), 88, subsequent_indent=" " * 12)
    )
    return f"torch.tensor({values}, dtype={tensor.dtype}).reshape({list(tensor.shape)})"


def _trace_op_source(case: Case) -> str:
    """Return the source of a function `op` with the torch calls made on `case.inputs`."""
    inputs = [x.detach().clone() for x in case.inputs]
    names = {id(x): f"x{index}" for index, x in enumerate(inputs)}
    header = f"def op({', '.join(names.values())}):"
    live_tensors = list(inputs)  # Keep references, so that no `id()` is reused.
    constants: list[str] = []
    lines: list[str] = []

    def get_name(tensor: torch.Tensor) -> str:
        if id(tensor) not in names:
            if tensor.numel() > MAX_INLINE_ELEMENTS:
                raise SourceGenerationError(
                    f"a parameter exceeds the limit of {MAX_INLINE_ELEMENTS} elements"
                )
            names[id(tensor)] = f"c{len(constants)}"
            live_tensors.append(tensor)
            constants.append(f"{names[id(tensor)]} = {_format_tensor_literal(tensor.detach())}")
        return names[id(tensor)]

    def handle_call(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        source = format_torch_call(func, args, kwargs, get_name)
        lines.append(source)  # Append first, so that a call that raises is recorded.
        result = func(*args, **kwargs)
        if result_tensors := get_tensors(result):
            live_tensors.extend(result_tensors)
            result_names = [
                f"t{len(live_tensors) - len(result_tensors) + index}"
                for index in range(len(result_tensors))
            ]
            names.update(zip(map(id, result_tensors), result_names, strict=True))
            unpacking = "," if isinstance(result, tuple | list) else ""
            lines[-1] = f"{', '.join(result_names)}{unpacking} = {source}"
        elif func.__name__ in ("__bool__", "item", "tolist", "numpy", "__float__", "__int__"):
            raise SourceGenerationError("the op reads its tensors' values in Python")
        elif result is not None:
            lines.pop()
        return result

    module = wrap_op(case.op)
    try:
        with torch.no_grad(), intercept_calls(handle_call):
            outputs = module(*inputs)
        lines.append(f"return {', '.join(map(get_name, outputs))}")
    except SourceGenerationError:
        raise
    except Exception as error:
        if case.raises is None:
            raise SourceGenerationError(f"the op raises {error!r}") from error
        lines[-1] = f"return {lines[-1]}" if lines else "pass"
    return "\n".join([*constants, header, *(f"    {line}" for line in lines)])
