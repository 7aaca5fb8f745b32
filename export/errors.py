"""Classification of exporter exceptions, and extraction of their one-line cause."""

import re
import traceback
from dataclasses import replace

from opparity.export.exporters import IncompatibleLibraryError
from opparity.export.repair.opsets import OpsetConversionError
from opparity.export.request import ExportFailure

_NO_TRANSLATION = (
    re.compile(r"No ONNX function found for <OpOverload\(op='([\w.]+)', overload='(\w+)'\)>"),
    re.compile(r"No ONNX function found for <(?:built-in )?function (\w+)"),
    re.compile(r"Exporting the operator '([\w:]+)' to ONNX opset version \d+ is not supported"),
    re.compile(r"ONNX export failed on an operator with unrecognized namespace ([\w:]+)"),
)
_UNSUPPORTED_USE = re.compile(
    r"Unsupported: ONNX export of|Unsupported ONNX opset|ONNX export does NOT"
)
_TRANSLATED_NODE = re.compile(r"Error when translating node .*?target=torch\.ops\.([\w.]+)")
_DATA_DEPENDENT = re.compile(
    r"DataDependent|data.dependent|not supported for tensor subclasses|Cannot access data pointer"
)
_CAPTURE_STEPS = re.compile(r"This is step [12]/3")
_ANSI_COLOR = re.compile(r"\x1b\[[\d;]*m")
# Advice and graph dumps that follow the cause on the same line.
_TRAILING_ADVICE = re.compile(
    r" *(Please feel free|\[Caused by the value|\(Occurred when|For more info).*"
)


def classify_export_error(error: BaseException, frame_count: int | None = 2) -> ExportFailure:
    """Convert `error` to an `ExportFailure` that tells an unsupported op from an exporter error.

    Args:
        error: The exception that the exporter raised.
        frame_count: How many innermost frames of each traceback to log, or None for all.

    Raises:
        IncompatibleLibraryError: It is the root cause of `error`.
    """
    log = _ANSI_COLOR.sub(
        "", "".join(traceback.format_exception(error, limit=frame_count and -frame_count))
    )
    return replace(_parse_error(error, log), in_capture=bool(_CAPTURE_STEPS.search(str(error))))


def _parse_error(error: BaseException, log: str) -> ExportFailure:
    if isinstance(error, OpsetConversionError):
        return ExportFailure(True, str(error), log)
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    if isinstance(root_error := chain[-1], IncompatibleLibraryError):
        raise root_error
    for pattern in _NO_TRANSLATION:
        if match := pattern.search(str(root_error)):
            op = ".".join(match.groups()).removesuffix(".default")
            return ExportFailure(True, f"no translation for {op}", log)
    line = _TRAILING_ADVICE.sub(
        "", _ANSI_COLOR.sub("", str(root_error)).strip().partition("\n")[0]
    )[:240]
    node_match = _TRANSLATED_NODE.search("\n".join(map(str, chain)))
    if node_match and isinstance(root_error, NotImplementedError):
        op = node_match[1].removesuffix(".default")
        return ExportFailure(True, f"no translation for this use of {op}: {line}".rstrip(": "), log)
    if _UNSUPPORTED_USE.search(line):
        return ExportFailure(True, line, log)
    if line.startswith(("Constraints violated", "Found the following conflicts between user")):
        return ExportFailure(
            False, "torch.export specializes a dynamic axis to its example size", log
        )
    cause = f"{type(root_error).__name__}: {line}".rstrip(": ")
    return ExportFailure(False, cause, log, is_data_dependent=bool(_DATA_DEPENDENT.search(cause)))
