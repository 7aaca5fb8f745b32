"""The onnxruntime-web runtime: its WebAssembly engine, in a persistent Node.js process."""

import json
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.resources import files
from typing import IO, Any, cast

import numpy as np

from opparity.compare.rules.base import Array
from opparity.compare.runtimes import (
    Runtime,
    RuntimeCrashError,
    RuntimeUnavailableError,
    Session,
    Unsupported,
    reject_argument,
)
from opparity.compare.runtimes.model_info import get_io_dtypes, parse_missing_kernel


def open_runtime(argument: str) -> Runtime:
    """Start Node.js and return the runtime. `argument` must be empty.

    Raises:
        RuntimeUnavailableError: Node.js is not installed, or cannot resolve the onnxruntime-web
            package from the working directory.
    """
    reject_argument(argument)
    if shutil.which("node") is None:
        raise RuntimeUnavailableError(
            "onnxruntime-web needs node: install it, as with `apt install nodejs npm` or from "
            "nodejs.org, then run: npm install onnxruntime-web"
        )
    engine = _Engine()
    return Runtime(engine.load, lambda: engine.version, engine.close)


class _Engine:
    """A client of web.cjs. A message is one line of JSON, then the blobs whose `sizes` it lists."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        script = files(__package__).joinpath("web.cjs").read_text()
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # With --eval, `require` resolves packages from the working directory.
        self._process = subprocess.Popen(["node", "--eval", script], **pipes)
        self._loaded_model: bytes | None = None
        handshake = json.loads(cast(IO[bytes], self._process.stdout).readline() or "{}")
        if "version" not in handshake:
            self.close()
            problem = handshake.get("error", "node exited during startup")
            raise RuntimeUnavailableError(
                f"{problem}. In the working directory, run: npm install onnxruntime-web"
            )
        self.version: str = handshake["version"]

    def load(self, model: bytes) -> Session:
        if "bfloat16" in get_io_dtypes(model):
            raise Unsupported("onnxruntime-web does not support bfloat16 inputs or outputs")
        self._send_request({"load": True}, [model], model)
        self._loaded_model = model
        return Session(partial(self._run, model))

    def _run(self, model: bytes, feeds: Mapping[str, Array]) -> list[Array]:
        if self._loaded_model is not model:
            self.load(model)
        inputs = [[name, array.dtype.name, array.shape] for name, array in feeds.items()]
        response, blobs = self._send_request(
            {"inputs": inputs}, [x.tobytes() for x in feeds.values()], model
        )
        pairs = zip(response["outputs"], blobs, strict=True)
        return [np.frombuffer(blob, dtype).reshape(shape) for (dtype, shape), blob in pairs]

    def _send_request(
        self, request: dict[str, Any], blobs: Sequence[bytes], model: bytes
    ) -> tuple[dict[str, Any], list[bytes]]:
        stdin, stdout = cast(list[IO[bytes]], [self._process.stdin, self._process.stdout])
        self._loaded_model = None if "load" in request else self._loaded_model
        try:
            header = json.dumps(request | {"sizes": list(map(len, blobs))})
            stdin.writelines([f"{header}\n".encode(), *blobs])
            stdin.flush()
            response = json.loads(stdout.readline())
        except OSError, ValueError:
            response = {"trap": "node exited"}
        if "trap" in response:
            # A WebAssembly trap leaves the engine's memory inconsistent, so restart it.
            self.close()
            self._start()
            raise RuntimeCrashError(f"the WebAssembly engine crashed: {response['trap']}")
        if "error" in response:
            error = RuntimeError(response["error"])
            raise parse_missing_kernel(model, error) or error
        return response, [stdout.read(size) for size in response["sizes"]]

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
