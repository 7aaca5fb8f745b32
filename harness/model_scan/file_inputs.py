"""Matching of an existing ONNX file's inputs to the torch model's arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import torch

from opparity.compare.outputs import is_low_precision
from opparity.compare.rules.base import Array, is_float
from opparity.compare.runtimes.model_info import get_input_names
from opparity.compare.status import RootCause, Stage, Status, Verdict, make_failure
from opparity.model_scan.eager_runs import to_array
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.model_under_test import ModelUnderTest


@dataclass(frozen=True)
class FileInputs:
    """The graph inputs of an ONNX file, by name."""

    leaf_indices: dict[str, int]
    """For each input name, its index among the leaves of the torch model's arguments."""
    dtypes: dict[str, np.dtype[Any]]

    @classmethod
    def from_model(cls, proto: onnx.ModelProto, model: ModelUnderTest) -> FileInputs:
        """Match the inputs of `proto` to the arguments of `model`.

        Raises:
            ValueError: An input of `proto` is not a tensor, or has no matching argument.
        """
        names = get_input_names(proto)
        elem_types = {value.name: value.type.tensor_type.elem_type for value in proto.graph.input}
        if name := next((name for name in names if not elem_types[name]), None):
            raise ValueError(f"its input {name} is not a tensor, and only tensors can be fed")
        dtypes = {name: onnx.helper.tensor_dtype_to_np_dtype(elem_types[name]) for name in names}
        return cls(_match_inputs(names, model), dtypes)

    def check_dtypes(self, model: ModelUnderTest) -> Verdict | None:
        """Return a `mismatch` if an input's dtype differs between the file and `model`.

        The file may take a float32 or float64 tensor as a 16-bit float. It may take a Python number
        in any float dtype, or in any other dtype that represents its value exactly.
        """
        for name, index in self.leaf_indices.items():
            leaf, dtype = model.input_sets[0].leaves[index], self.dtypes[name]
            array = to_array(leaf)
            if isinstance(leaf, torch.Tensor):
                is_converted = is_float(array) and array.itemsize > 2 and is_low_precision(dtype)
                is_accepted = is_converted or dtype == array.dtype
            else:
                is_accepted = is_float(np.empty(0, dtype)) or array.astype(dtype) == array
            if not is_accepted:
                cause = f"the file takes {name} as {dtype}, but the model takes {array.dtype}"
                return make_failure(
                    Status.MISMATCH, Stage.CHECKER, cause, root_cause=RootCause.INTERFACE
                )
        return None

    def build_feeds(self, inputs: InputSet) -> dict[str, Array]:
        """Return `inputs` as arrays in the file's dtypes, keyed by the file's input names."""
        return {
            name: to_array(inputs.leaves[index]).astype(self.dtypes[name])
            for name, index in self.leaf_indices.items()
        }

    def upcast(self) -> FileInputs:
        """Return these inputs with float32 for each 16-bit dtype, so that no feed is rounded."""
        dtypes = {
            name: np.dtype(np.float32) if is_low_precision(dtype) else dtype
            for name, dtype in self.dtypes.items()
        }
        return replace(self, dtypes=dtypes)


def _match_inputs(names: Sequence[str], model: ModelUnderTest) -> dict[str, int]:
    """Map each ONNX input name to a leaf index: by parameter name, or otherwise by position."""
    leaves, leaf_names = dict(enumerate(model.input_sets[0].leaves)), model.leaf_names
    tensor_indices = [index for index, leaf in leaves.items() if isinstance(leaf, torch.Tensor)]
    # The TorchScript exporter also turns every Python number into a graph input.
    numeric_indices = [
        i for i, leaf in leaves.items() if isinstance(leaf, torch.Tensor | int | float)
    ]
    index_by_name = {
        leaf_names[index]: index for index in numeric_indices if leaf_names[index] in names
    }
    unmatched_names = [name for name in names if name not in index_by_name]
    for candidates in (tensor_indices, model.graph_input_indices, numeric_indices):
        unmatched_indices = [index for index in candidates if index not in index_by_name.values()]
        if len(unmatched_indices) == len(unmatched_names) or not unmatched_names:
            index_by_name |= zip(unmatched_names, unmatched_indices, strict=False)
            return {name: index_by_name[name] for name in names}
    tensor_names = ", ".join(leaf_names[index] for index in tensor_indices)
    raise ValueError(
        f"its inputs ({', '.join(names)}) do not match the model's {len(tensor_indices)} input "
        f"tensors ({tensor_names})"
    )
