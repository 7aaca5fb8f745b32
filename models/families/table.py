"""Construction of a family from a table of `Call` entries."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from random import Random
from typing import Any

from opparity.models.case_spec import (
    DTYPES,
    FLOAT_DTYPES,
    SIZE_EXPRESSIONS,
    CaseSpec,
    Operand,
    Shape,
    format_dtype_argument,
    get_shapes,
    make_larger_shapes,
    parse_flag,
    parse_shape,
)
from opparity.models.families.family import Family
from opparity.models.families.tensor_arguments import (
    TensorArguments,
    map_sizes,
    parse_token,
    resize_token,
)
from opparity.models.ids import Params, parse_id

_FLAG_KEYS = [
    "affine",
    "align_corners",
    "antialias",
    "bias",
    "descending",
    "elementwise_affine",
    "keepdim",
    "largest",
    "recompute_scale_factor",
    "stable",
    "track_running_stats",
    "unbiased",
]
_ABBREVIATIONS = {
    r"\bF\.": "torch.nn.functional.",
    r"(?<![\w.])nn\.": "torch.nn.",
    r"\bramp\((\d+)\)": r"torch.linspace(0.5, 1.5, \1, dtype=x.dtype)",
    r"(?<![\w.])aten\.": "torch.ops.aten.",
    r"\bz\b": "torch.complex(x, x * x - 1)",
    r"\bx\b": "x0",
    r"\.seeded\(\)": (
        ".apply(lambda m: [torch.nn.init.uniform_(p, -0.5, 0.5, torch.Generator().manual_seed(i)) "
        "for i, p in enumerate(m.parameters())])"
    ),
}


@dataclass(frozen=True)
class DataSets:
    """The names of an op's data sets for float and integer dtypes. The first is the default."""

    floats: Sequence[str]
    integers: Sequence[str] = ("normal",)

    def get_names(self, dtype: str) -> Sequence[str]:
        """Return the names of the data sets that apply to `dtype`, with the default first."""
        if dtype in FLOAT_DTYPES:
            return self.floats
        excluded = {"i32": ("past53",), "i64": ()}.get(dtype, self.integers[1:])
        return [name for name in self.integers if name not in excluded]


@dataclass(frozen=True)
class Call:
    """A table entry: one way to call an op.

    Entries for the same op must differ in `form` if they differ in `source` or `data`.
    """

    op: str
    source: str
    """The call. `x` is the first input, `{name}` an option, and `...` the remaining options.

    `z` is a complex tensor that is computed from `x`, and `ramp(n)` a weight tensor of n values.
    A source without `x` constructs a layer, whose `.seeded()` makes its weights reproducible.
    """
    options: Sequence[Params] = ({},)
    """The sets of keyword arguments. The first is tried in every dtype, unless `form` is set.

    A set may also contain `shape`, or `out_dtype` for torch's `dtype` argument. A value may be a
    tensor, as `tensor_arguments` describes.
    """
    data: DataSets = field(default_factory=lambda: DataSets(("normal",)))
    form: str | None = None
    shape: Shape = (2, 3, 4, 5)
    static_axes: Sequence[int] = (1,)
    """The axes that are never dynamic."""
    size_step: int = 1
    """The increment by which the sizes of the other axes vary."""
    dynamic_count: int = 2
    """How many of `options` are also tried with dynamic shapes, which takes ten times as long."""
    retyped_count: int = 2
    """How many of `options` after the first are also tried in float16 and int64."""
    layer: str | None = None
    """The construction of a layer that `source` calls as `layer`, with more than one argument."""
    dtypes: Sequence[str] | None = None
    """The dtypes to try. The default is all of them, or three if `form` is set."""
    is_random: bool = False
    """Whether the call draws random numbers. The op then restores the generator's state."""
    is_drawn: bool = True
    """Whether the `random` suite draws this entry. Another entry would change its op's draws."""


def define_call(source: str, options: str = "", op: str | None = None, **fields: Any) -> Call:
    """Return a table entry whose options are written as in case ids.

    Args:
        source: The call, or a function's name as an abbreviation of `name(x, ...)`.
        options: Space-separated sets of options, such as `dim=0|1,keepdim=true shape=4`. `a|b`
            makes a set for each value. Later sets start from the first, and `-` is an empty set.
        op: The op's name. The default is that of the first function that `source` calls.
        **fields: The other fields of `Call`. By default, the first set of options is also tried
            with every axis dynamic.
    """
    source = f"{source}(x, ...)" if re.fullmatch(r"(torch|F|aten)[\w.]+", source) else source
    first, *others = (
        option_set for text in (options or "-").split() for option_set in _expand_options(text)
    )
    defaults: dict[str, Any] = {
        "shape": (3, 4, 5),
        "static_axes": (),
        "dynamic_count": 1,
        "retyped_count": 1,
    }
    fields = defaults | fields
    option_sets = [first, *({**first, **option_set} for option_set in others)]
    return Call(op or re.findall(r"(\w+)\(", source)[0], source, option_sets, **fields)


def _expand_options(text: str) -> Iterator[Params]:
    pairs = (pair.split("=") for pair in text.split(",") if pair != "-")
    for choice in product(*([f"{key}={x}" for x in values.split("|")] for key, values in pairs)):
        params = parse_id(f"/{','.join(choice)}")[1]
        yield params | {"shape": parse_shape(params["shape"])} if "shape" in params else params


CallTable = dict[str, list[Call]]
"""The table entries, keyed by op name."""


def build_family(name: str, calls: Sequence[Call], position: int) -> Family:
    """Build the family whose cases are generated from `calls`."""
    table: CallTable = {}
    for call in calls:
        table.setdefault(call.op, []).append(call)
    build_spec, list_candidates = partial(_build_spec, table), partial(_list_candidates, table)
    return Family(name, table, build_spec, list_candidates, partial(_draw_params, table), position)


def _build_spec(table: CallTable, op: str, params: Params) -> CaseSpec:
    calls_by_form = {call.form: call for call in table[op]}
    call, dtype = calls_by_form[params.get("form")], params["dtype"]
    data_names, shapes = call.data.get_names(dtype), get_shapes(params)
    tensors = TensorArguments(dtype, data_names[0])
    arguments = {
        key: tensors.format_argument(_parse_option(key, value))
        for key, value in params.items()
        if key not in ("dtype", "shape", "also", "data", "form", "out_dtype")
    }
    if not all(map(str.isidentifier, arguments)):
        raise ValueError(f"argument names must be identifiers, got {', '.join(arguments)}")
    source = _format_source(call, tensors, arguments, params.get("out_dtype"))
    data = params.get("data", data_names[0])
    return CaseSpec(
        source,
        tuple(
            (Operand(shape, dtype, data), *tensors.make_operands(map_sizes(shapes[0], shape)))
            for shape in shapes
        ),
    )


def _parse_option(key: str, value: Any) -> Any:
    if value is None:
        return "none" if key == "reduction" else None  # Ids write both as `none`.
    return parse_flag(value) if key in _FLAG_KEYS and not parse_token(value) else value


def _format_source(
    call: Call, tensors: TensorArguments, arguments: dict[str, str], out_dtype: str | None
) -> str:
    """Return the source of the op. `arguments` maps each option's name to its source."""
    cast = f".to(torch.{DTYPES[tensors.dtype][0]})" if tensors.dtype in FLOAT_DTYPES else ""
    parameters = [
        *(f"x{index}" for index in range(len(tensors.input_tokens) + 1)),
        *tensors.constant_parameters,
        *([f"layer={call.layer}{cast}.eval().requires_grad_(False)"] if call.layer else []),
    ]
    is_function = re.search(r"\b[xz]\b", call.source)
    source = f"lambda {', '.join(parameters)}: {call.source}" if is_function else call.source + cast
    source = f"torch.random.fork_rng(devices=[])({source})" if call.is_random else source
    for pattern, replacement in _ABBREVIATIONS.items():
        source = re.sub(pattern, replacement, source)
    keywords = [format_dtype_argument(out_dtype)] if out_dtype else []
    keywords += [f"{key}={text}" for key, text in arguments.items() if f"{{{key}}}" not in source]
    # One pass, so that no text from an id is taken for a placeholder.
    source = re.sub(
        r"\{(\w+)\}|\.\.\.(?=\))",
        lambda match: arguments[match[1]] if match[1] else ", ".join(keywords),
        source,
    )
    return source.replace(", )", ")")


def _make_params(
    call: Call, dtype: str, options: Params, is_dynamic: bool = False
) -> dict[str, Any]:
    shape = options.get("shape", call.shape)
    extra_shapes = (
        make_larger_shapes(shape, call.static_axes, call.size_step) if is_dynamic else [shape]
    )
    dynamic_params = {} if extra_shapes[0] == shape else {"also": extra_shapes}
    form_params = {"form": call.form} if call.form else {}
    return {"dtype": dtype, "shape": shape, **dynamic_params, **options, **form_params}


def _list_candidates(table: CallTable, op: str) -> Iterator[Params]:
    for call in table[op]:
        first_options, *other_options = call.options
        dtypes = call.dtypes or (DTYPES if call.form is None else ("f32", "f16", "i64"))
        main_dtype = next(iter(dtypes))
        combinations = [(dtype, first_options) for dtype in dtypes]
        combinations += [(main_dtype, options) for options in other_options]
        combinations += [
            (dtype, options)
            for options in other_options[: call.retyped_count]
            for dtype in ("f16", "i64")
            if dtype in dtypes
        ]
        for dtype, options in combinations:
            yield _make_params(call, dtype, options)
            # A cast of NaN or an infinity to an integer is undefined.
            for data in () if "out_dtype" in options else call.data.get_names(dtype)[1:]:
                yield _make_params(call, dtype, options) | {"data": data}
        resizable_options = [
            options
            for options in call.options
            if min(options.get("shape", call.shape), default=0) > 0
        ]
        size_derived_options = [
            options
            for options in resizable_options
            if SIZE_EXPRESSIONS.keys() & map(str, options.values())
        ]
        for options in (*resizable_options[: call.dynamic_count], *size_derived_options):
            yield _make_params(call, main_dtype, options, is_dynamic=True)


def _draw_params(table: CallTable, op: str, rng: Random) -> Params:
    call = rng.choice([call for call in table[op] if call.is_drawn])
    dtype = rng.choice(call.dtypes or ["f32", "f32", "f32", "f16", *DTYPES])
    options = dict(rng.choice(call.options))
    if shape := options.get("shape", call.shape):
        size_choices = zip(
            shape, *make_larger_shapes(shape, call.static_axes, call.size_step), strict=True
        )
        drawn_shape = tuple(rng.choice(sizes[:2]) for sizes in size_choices)
        sizes = map_sizes(shape, drawn_shape)
        options = {key: resize_token(value, sizes) for key, value in options.items()}
        options["shape"] = drawn_shape
    params = _make_params(call, dtype, options, is_dynamic=bool(shape) and rng.random() < 0.15)
    return (
        params
        if "out_dtype" in options
        else params | {"data": rng.choice(call.data.get_names(dtype))}
    )
