"""Resolution of suites, selectors, case ids and case files to work items."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from opparity.core.errors import OpparityError, make_onnx_argument_error, wrap_errors
from opparity.core.items import WorkItem, compute_digest
from opparity.core.results import Scope
from opparity.core.settings import CaseQuery
from opparity.execution.shards import Shard, compose_shards, take_shard
from opparity.models.catalog.suites import generate_random_ids, get_suite_ids
from opparity.models.families import FAMILIES, FAMILY_BY_OP, build_case_spec
from opparity.models.ids import get_op_name, split_id, strip_data_key
from opparity.models.selectors import SelectorError, select_ids, suggest_closest

if TYPE_CHECKING:
    from opparity.models.case import Case

_DYNAMIC_EXPORT_COST = 4
_LARGE_CASE_BYTES = 2**20


@dataclass(frozen=True)
class Selection:
    """The items to run, and the scope that selected them."""

    items: Sequence[WorkItem] = ()
    scope: Scope = field(default_factory=Scope)
    other_shards: Mapping[str, str] | None = None
    """The source of each case in the other shards, by id. None if unsharded or unknown."""

    def take_shard(self, shard: Shard | None, *settings: object) -> Selection:
        """Return the part of this selection that belongs to `shard`, or all of it for None.

        `settings` are hashed into the scope's digest: all shards of one run must have equal ones.
        """
        shard_items = self.items if shard is None else take_shard(self.items, shard)
        setting_texts = list(map(str, settings))
        if outer_shard := self.scope.shard:
            # An exported directory that is itself a shard has no record of the other shards' cases.
            composed_shard = compose_shards(outer_shard, shard or (1, 1))
            scope = replace(
                self.scope,
                shard=composed_shard,
                digest=compute_digest(self.scope.digest, *setting_texts),
            )
            return Selection(shard_items, scope)
        if shard is None:
            return self
        ids, shard_ids = sorted(item.id for item in self.items), {item.id for item in shard_items}
        other_sources = {item.id: item.source for item in self.items if item.id not in shard_ids}
        return Selection(
            shard_items,
            replace(self.scope, shard=shard, digest=compute_digest(*ids, *setting_texts)),
            other_sources,
        )


def select_cases(query: CaseQuery, list_file: Callable[[Path], list[WorkItem]]) -> Selection:
    """Return the cases of the suites and files in `query` that match its selectors.

    If `query` names no suite or file, selectors search the suite `all`, and an empty query selects
    the suite `documented`.

    Args:
        query: The suites, case files and selectors.
        list_file: Returns the work items of a case file.

    Raises:
        OpparityError: A selector matches nothing, an id is invalid, or two sources share an id.
    """
    files = list(dict.fromkeys(Path(term) for term in query.terms if _is_case_file(term)))
    selectors = tuple(str(term) for term in query.terms if not _is_case_file(term))
    suites = query.suites
    if not suites and not files:
        suites = ["all" if selectors else "documented"]
    # A random case is not listed in any suite, but can be built from its id alone.
    random_ids = [term for term in selectors if suites and _is_random_id(term)]
    suite_selectors = [term for term in selectors if term not in random_ids]
    source_by_id = dict.fromkeys(random_ids, "random")
    for suite in suites if suite_selectors or not random_ids else ():
        if suite == "random":
            source_by_id |= dict.fromkeys(
                islice(generate_random_ids(query.seed), query.count), "random"
            )
        else:
            source_by_id |= get_suite_ids(suite, partial(_may_match, suite_selectors))
    items = {
        case_id: _make_catalog_item(case_id, source) for case_id, source in source_by_id.items()
    }
    for path in files:
        for item in list_file(path):
            if items.setdefault(item.id, item) is not item:
                raise OpparityError(
                    f"{path}: the case {item.id} is also defined in {items[item.id].source}; "
                    "rename it"
                )
    sources = [path.as_posix() for path in files]
    for suite in suites:
        sources += ["documented", *FAMILIES] if suite == "all" else [suite]
    return apply_selectors(items, Scope(tuple(sources), selectors))


def _is_case_file(term: str | Path) -> bool:
    """Return whether `term` is the path of a case file, as opposed to a selector.

    Case files are executed, so a bare name that happens to match a file remains a selector.
    """
    if isinstance(term, Path):
        return True
    if term.endswith(".onnx"):
        raise make_onnx_argument_error(term)
    is_explicit = term.startswith(("./", "../")) or Path(term).is_absolute()
    return term.endswith(".py") or (is_explicit and Path(term[:250]).is_file())


def apply_selectors(items: dict[str, WorkItem], scope: Scope) -> Selection:
    """Return the `items` that match `scope.selectors`, or all of them if there are none."""
    with wrap_errors(SelectorError):
        selected_ids = select_ids(scope.selectors, items) if scope.selectors else items
    return Selection([items[case_id] for case_id in selected_ids], scope)


def _may_match(selectors: Sequence[str], op: str) -> bool:
    """Return whether the cases of `op` must be listed, which is slow, to resolve `selectors`.

    The op closest to a misspelled selector is included, so that the error can suggest it.
    """
    globs = [get_op_name(selector) for selector in selectors]
    return not globs or any(
        fnmatchcase(op, glob) or repr(op) in _suggest_op(glob) for glob in globs
    )


@cache
def _suggest_op(glob: str) -> str:
    is_known = any(fnmatchcase(op, glob) for op in FAMILY_BY_OP)
    return "" if is_known else suggest_closest(glob, FAMILY_BY_OP)


def _is_random_id(text: str) -> bool:
    op, params = split_id(text)
    return op in FAMILY_BY_OP and {"seed", "dtype", "shape"} <= params.keys()


def _make_catalog_item(case_id: str, source: str) -> WorkItem:
    try:
        spec = build_case_spec(case_id)
        nbytes = spec.nbytes
    except (KeyError, TypeError, ValueError) as error:
        raise OpparityError(f"{case_id} is not a valid case id: {error!r}") from error
    export_cost = _DYNAMIC_EXPORT_COST if len(spec.input_sets) > 1 else 1
    is_large = nbytes > _LARGE_CASE_BYTES and spec.prepare_source is None and spec.raises is None
    build_shape_only = partial(_build_catalog_case, has_data=False) if is_large else None
    export_key = strip_data_key(case_id)
    return WorkItem(
        case_id,
        source,
        nbytes,
        _build_catalog_case,
        export_key,
        export_cost=export_cost,
        build_shape_only=build_shape_only,
    )


def _build_catalog_case(case_id: str, has_data: bool = True) -> Case:
    from opparity.models.catalog.builder import build_case, build_shape_only_case

    try:
        return build_case(case_id) if has_data else build_shape_only_case(case_id)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise OpparityError(f"{case_id} is not a valid case id: {error!r}") from error
