"""A `command:` runtime that runs models with IREE's command-line tools.

pip install iree-base-compiler iree-base-runtime
opparity check --runtime 'command:python examples/iree_runtime.py'
"""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import onnx

model_file, input_directory, output_directory = map(Path, sys.argv[1:])
(output_directory / "version.txt").write_text(f"IREE {version('iree-base-compiler')}")


def run_tool(*command):
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        lines = process.stderr.splitlines() or [
            f"{command[0]} exited with status {process.returncode}"
        ]
        cause = next(
            (line.partition("error: ")[2] for line in lines if "error: " in line), lines[0]
        )
        is_unsupported = "failed to legalize operation" in cause
        # A line that starts with "unsupported" tells opparity that a kernel is missing.
        sys.exit(f"{process.stderr}\n{'unsupported: ' if is_unsupported else ''}{cause[:200]}")


source, module = output_directory / "model.mlir", output_directory / "model.vmfb"
graph = onnx.load(model_file, load_external_data=False).graph
run_tool("iree-import-onnx", model_file, "-o", source)
run_tool(
    "iree-compile",
    source,
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=generic",
    "-o",
    module,
)
run_tool(
    "iree-run-module",
    f"--module={module}",
    *(
        f"--input=@{input_directory}/input_{index}.npy"
        for index in range(len(list(input_directory.iterdir())))
    ),
    *(f"--output=@{output_directory}/output_{index}.npy" for index in range(len(graph.output))),
)
