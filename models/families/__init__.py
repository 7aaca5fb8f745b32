"""The op families. Every module in this package that defines `FAMILY` becomes a suite."""

import pkgutil
from importlib import import_module

from opparity.models.case_spec import CaseSpec
from opparity.models.families.family import Family
from opparity.models.ids import parse_id


def _discover_families() -> list[Family]:
    modules = (
        import_module(f"{__name__}.{module_info.name}")
        for module_info in pkgutil.iter_modules(__path__)
    )
    families: list[Family] = [module.FAMILY for module in modules if hasattr(module, "FAMILY")]
    return sorted(families, key=lambda family: family.position)


FAMILIES = {family.name: family for family in _discover_families()}
FAMILY_BY_OP = {op: family.name for family in FAMILIES.values() for op in family.ops}


def build_case_spec(case_id: str) -> CaseSpec:
    """Return the specification of the built-in case `case_id`."""
    op, params = parse_id(case_id)
    params.pop("seed", None)  # It affects only the input data, through the id's hash.
    return FAMILIES[FAMILY_BY_OP[op]].build_spec(op, params)
