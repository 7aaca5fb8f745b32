"""Selection of cases by selector.

A selector is an op glob with any subset of an id's keys, as in `*pool2d/ceil_mode=1,dtype=f16`.
"""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from opparity.models.ids import get_op_name, split_id


class SelectorError(ValueError):
    """A selector that matches no case. The message suggests the closest op, key or value."""


def select_ids(selectors: Sequence[str], ids: Collection[str]) -> list[str]:
    """Return the `ids` that match any of `selectors`, in the order of `ids`.

    Raises:
        SelectorError: A selector matches no id.
    """
    selected_ids: set[str] = set()
    for selector in selectors:
        matches = match_selector(selector, ids)
        if not matches:
            raise SelectorError(_describe_no_match(selector, ids))
        selected_ids.update(matches)
    return [case_id for case_id in ids if case_id in selected_ids]


def match_selector(selector: str, ids: Collection[str]) -> list[str]:
    """Return the `ids` that match `selector`.

    A selector that equals an id matches only that id, not ids with additional keys.
    """
    if selector in ids:
        return [selector]
    glob, patterns = split_id(selector)
    ops = {op for op in set(map(get_op_name, ids)) if fnmatchcase(op, glob)}
    return [
        case_id
        for case_id in ids
        if get_op_name(case_id) in ops and _has_matching_params(split_id(case_id)[1], patterns)
    ]


def _has_matching_params(params: dict[str, str], patterns: dict[str, str]) -> bool:
    return all(
        key in params and fnmatchcase(params[key], glob or "*") for key, glob in patterns.items()
    )


def _describe_no_match(selector: str, ids: Collection[str]) -> str:
    """Return an error message that names the first part of `selector` that matches no id."""
    glob, patterns = split_id(selector)
    case_params = [split_id(case_id)[1] for case_id in match_selector(glob, ids)]
    if not case_params:
        return f"no op matches {glob!r}{suggest_closest(glob, map(get_op_name, ids))}"
    for key, pattern in patterns.items():
        values = [params[key] for params in case_params if key in params]
        if not values:
            suggestion = suggest_closest(key, (name for params in case_params for name in params))
            return f"{glob} has no key {key!r}{suggestion}"
        if not any(fnmatchcase(value, pattern or "*") for value in values):
            return f"no case of {glob} has {key}={pattern}{suggest_closest(pattern, values)}"
    return f"no case has all of {selector!r}; `opparity list '{glob}'` lists the available cases"


def suggest_closest(name: str, known_names: Iterable[str]) -> str:
    """Return a "; did you mean ...?" suffix for `name`, or "" if `known_names` is empty."""
    matches = get_close_matches(name, sorted(set(known_names)), n=1, cutoff=0)
    return f"; did you mean {matches[0]!r}?" if matches else ""
