"""The interface of an op family. Like the family modules, this module does not import torch."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from random import Random

from opparity.models.case_spec import CaseSpec
from opparity.models.ids import Params


@dataclass(frozen=True)
class Family:
    """The ops and case generators of one built-in suite.

    The suite contains the candidates that eager torch accepts.
    """

    name: str
    ops: Collection[str]
    build_spec: Callable[[str, Params], CaseSpec]
    """Returns the spec for an op and its parameters. Raises ValueError for unknown parameters."""
    list_candidates: Callable[[str], Iterable[Params]]
    """Returns the parameters of each candidate for an op's fixed cases."""
    draw_params: Callable[[str, Random], Params]
    """Returns the parameters of one random case of an op."""
    position: int = 100
    """The family's sort key in the `all` suite."""
    random_weight: int = 1
    """The family's relative frequency in the `random` suite."""
    simplify_params: Callable[[Params], Iterable[Params]] = lambda params: ()
    """Returns the parameters of simpler ops, which `explain` tries on a failing case's inputs."""
