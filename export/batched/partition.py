"""Partitioning of a batched program into one subgraph per module."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import Graph, Node

# Every `Tensor.to` emits this node, even for a constant. The exporter drops it before translation.
_DTYPE_CHECK = torch.ops.aten._assert_tensor_metadata.default


@dataclass
class Subgraph:
    """The nodes, inputs and outputs of a batched program that belong to one module."""

    program: ExportedProgram
    nodes: list[Node] = field(default_factory=list)
    inputs: list[InputSpec] = field(default_factory=list)
    outputs: list[OutputSpec] = field(default_factory=list)

    @property
    def user_inputs(self) -> list[Node]:
        """The placeholder nodes that are not parameters, buffers or constants."""
        names = {spec.arg.name for spec in self.inputs if spec.kind is InputKind.USER_INPUT}
        return [node for node in self.nodes if node.name in names]

    def is_self_contained(self, input_count: int) -> bool:
        """Return whether this has exactly `input_count` user inputs and no nested graph.

        An extra user input belongs to another module. A nested graph, such as a branch of
        `torch.cond`, is an attribute of the program that `to_graph` does not copy.
        """
        has_nested_graph = any(node.op == "get_attr" for node in self.nodes)
        return len(self.user_inputs) == input_count and not has_nested_graph

    def to_graph(self) -> tuple[Graph, ExportGraphSignature]:
        """Return a new graph with copies of the nodes under the same names, and its signature."""
        graph = Graph()
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].name = node.name
        nodes_by_name = {node.name: node for node in copies.values()}
        graph.output(tuple(nodes_by_name[spec.arg.name] for spec in self.outputs))
        return graph, ExportGraphSignature(self.inputs, self.outputs)


def merge_subgraphs(subgraphs: Iterable[Subgraph]) -> Subgraph:
    """Return the union of `subgraphs`, which must come from one program, in program order."""
    subgraphs = list(subgraphs)
    program, names = (
        subgraphs[0].program,
        {node.name for subgraph in subgraphs for node in subgraph.nodes},
    )
    return Subgraph(
        program,
        [node for node in program.graph.nodes if node.name in names],
        [spec for spec in program.graph_signature.input_specs if spec.arg.name in names],
        [spec for subgraph in subgraphs for spec in subgraph.outputs],
    )


def get_module_name(key: int) -> str:
    """Return the submodule name that the request `key` has in the batched program."""
    return f"request{key}"


def find_owner_key(meta: Mapping[str, Any]) -> int | None:
    """Return the key of the module that created the node with `meta`, or None if it has none."""
    match = re.search(r"\brequest(\d+)", str(meta.get("nn_module_stack")))
    return int(match[1]) if match else None


def partition_graph(
    program: ExportedProgram, input_counts: Mapping[int, int], output_counts: Mapping[int, int]
) -> dict[int, Subgraph]:
    """Split `program` into one subgraph per module, and return them by key.

    A subgraph must contain exactly the nodes of the module's unbatched export, including dead
    nodes, because one of those may lack a translation. Two passes find the owners of each node:

    1. Forward: a node that depends on a module's inputs belongs to that module, even if unused.
    2. Backward: a node that a module's nodes or outputs read, such as a weight, belongs to that
       module too. A node without any owner at this point belongs to the module that created it.

    Afterward every subgraph is closed: it contains all nodes that its nodes read. A node may have
    several owners, as when two modules share a weight. A subgraph that contains another module's
    input is invalid, which `Subgraph.is_self_contained` detects.

    Args:
        program: The batched program.
        input_counts: The number of user inputs by module key, in program order.
        output_counts: The number of user outputs by module key, in program order.

    Raises:
        LookupError: A node has no owner, so some subgraph would be incomplete.
    """
    signature = program.graph_signature
    nodes = {node.name: node for node in program.graph.nodes if node.op != "output"}
    owners: dict[Node, set[int]] = defaultdict(set)
    subgraphs = {key: Subgraph(program) for key in input_counts}

    user_inputs = [spec for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
    for key, spec in zip(_list_owner_keys(input_counts), user_inputs, strict=True):
        owners[nodes[spec.arg.name]].add(key)
    for node in nodes.values():
        for source in node.all_input_nodes:
            owners[node] |= owners[source]

    user_outputs = [spec for spec in signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    for key, output in zip(_list_owner_keys(output_counts), user_outputs, strict=True):
        owners[nodes[output.arg.name]].add(key)
        subgraphs[key].outputs.append(output)
    for node in reversed(nodes.values()):
        if not owners[node] and node.op != "placeholder" and node.target is not _DTYPE_CHECK:
            if (owner_key := find_owner_key(node.meta)) is None:
                raise LookupError(f"node {node.name} belongs to no module")
            owners[node].add(owner_key)
        for source in node.all_input_nodes:
            owners[source] |= owners[node]

    specs = {spec.arg.name: spec for spec in signature.input_specs}
    for node in nodes.values():
        for key in owners[node]:
            subgraphs[key].nodes.append(node)
            if node.op == "placeholder":
                subgraphs[key].inputs.append(specs[node.name])
    return subgraphs


def _list_owner_keys(counts: Mapping[int, int]) -> list[int]:
    """Return the module key for each input or output of a program, given the counts by key."""
    return [key for key, count in counts.items() for _ in range(count)]
