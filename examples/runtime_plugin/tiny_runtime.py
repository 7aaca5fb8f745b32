"""A minimal runtime plugin with three NumPy kernels."""

import numpy as np
import onnx

from opparity.compare.runtimes import Session, Unsupported

KERNELS = {"Floor": np.floor, "Reciprocal": np.reciprocal, "Sqrt": np.sqrt}


def open_runtime(argument):
    """Return the model loader. `argument` is the ARGUMENT of `--runtime tiny:ARGUMENT`."""
    return load_model


def load_model(model):
    graph = onnx.load_from_string(model).graph
    if missing_op_types := {node.op_type for node in graph.node} - KERNELS.keys():
        raise Unsupported(f"no kernel for {', '.join(sorted(missing_op_types))}")

    def run(feeds):
        values = dict(feeds)
        for node in graph.node:
            values[node.output[0]] = KERNELS[node.op_type](values[node.input[0]])
        return [np.asarray(values[output.name]) for output in graph.output]

    return Session(run)
