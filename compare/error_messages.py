"""One-line summaries of the error messages of the ONNX checker and the runtimes."""

import re

_BOILERPLATE_PATTERN = re.compile(
    "|".join(
        (
            r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
            r"\[\w+Error\] ",
            r"(?:Can't create a session|failed to call OrtRun\(\))\. ERROR_CODE: \d+, \w+: ",
            r"Inference error\(s\): ",
            r"Exception during initialization: ",
            r"This is an invalid model\. ",
            r"Exception from \S+:\d+:",
            r"\S+\.(?:cc|cpp|h|hpp):\d+ (?:[^()\n]*\(.*?\)(?: const)?(?: \[with .*?\])? |\w+ )?",
            r"==> Context: .*",
            r"Stack backtrace:[\s\S]*",
            # Node names differ between exports of one op, which would make equal causes differ.
            r", node name: [^)]*",
            r" ?Name: ?'[^']*'",
            r"(?:(?<=[Nn]ode)|(?<=parameter)|(?<=arg)) \([^)]*\)",
        )
    )
)


def summarize_error(error: BaseException) -> str:
    """Return `error`'s message as one line without source locations, error codes or node names."""
    text = " ".join(_BOILERPLATE_PATTERN.sub("", str(error)).split()) or type(error).__name__
    return text if len(text) <= 240 else text[:237] + "..."
