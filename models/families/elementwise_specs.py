"""Conversion of an elementwise case's parameters to a `CaseSpec`."""

from dataclasses import replace

from opparity.models.case_spec import (
    DTYPES,
    FLOAT_DTYPES,
    SIZE_EXPRESSIONS,
    CaseSpec,
    Operand,
    format_call,
    format_dtype_argument,
    format_literal,
    get_shapes,
    parse_flag,
    parse_shape,
)
from opparity.models.families.elementwise_ops import (
    FIXED_CASE_OPERATORS,
    FUNCTIONAL,
    LAYERS,
    METHOD,
    OPS,
    OpSpec,
    Role,
    Trait,
)
from opparity.models.ids import Params

OPERAND_KEYS = ("first", "second", "third")
"""The parameter keys that refer to an op's operands, in order."""

_FLAG_KEYS = ("equal_nan", "keepdim")
# The `documented` suite calls these as `torch.floor_(x)`. Other `torch.*` ops use the method.
_IN_PLACE_FUNCTIONS = ("floor", "rsqrt")


def build_spec(name: str, params: Params) -> CaseSpec:
    """Return a spec whose source is a lambda that calls the op `name` in the requested form."""
    specs = [
        _build_spec_for_shape(name, {**params, "shape": shape}) for shape in get_shapes(params)
    ]
    return replace(specs[0], input_sets=tuple(spec.input_sets[0] for spec in specs))


def _build_spec_for_shape(name: str, params: Params) -> CaseSpec:
    op, args = OPS[name], {key: value for key, value in params.items() if key != "also"}
    dtype, shape = args.pop("dtype"), parse_shape(args.pop("shape"))
    data, form = args.pop("data", "ordinary"), args.pop("form", None)
    out_shape = parse_shape(args.pop("buffer", shape))
    operands: list[Operand] = []
    operand_sources = []
    for key, role in zip(OPERAND_KEYS, op.operands, strict=False):
        if key in args:
            operand_sources.append(format_literal(args.pop(key)))
            continue
        operand_dtype = args.pop(f"{key}_dtype", "bool" if role is Role.MASK else dtype)
        operand_shape = parse_shape(
            args.pop(f"{key}_shape", shape[1:2] if role is Role.WEIGHT else shape)
        )
        default_data = {Role.COUNT: "counts", Role.MASK: "ordinary"}.get(role, data)
        operand_data = args.pop(f"{key}_data", default_data)
        is_integer_divisor = role is Role.DIVISOR and operand_dtype not in FLOAT_DTYPES
        operand_sources.append(f"x{len(operands)}")
        operands.append(
            Operand(operand_shape, operand_dtype, operand_data, is_nonzero=is_integer_divisor)
        )
    if "out_dtype" in args:
        operand_sources.append(format_dtype_argument(args.pop("out_dtype")))
    args |= {flag: parse_flag(args[flag]) for flag in _FLAG_KEYS if flag in args}
    result_dtype = "bool" if Trait.RETURNS_BOOL in op.traits else dtype
    out_source = f"torch.empty({out_shape}, dtype=torch.{DTYPES[result_dtype][0]})"
    if form == "out_input":
        out_source = f"x{len(operands)}"
        operands.append(Operand(out_shape, result_dtype, "ones"))
    parameters = ", ".join(f"x{index}" for index in range(len(operands)))
    # torch does not accept every Python scalar type, or a size, for every argument.
    has_bool_or_size_argument = any(
        isinstance(value, bool) or value in SIZE_EXPRESSIONS for value in args.values()
    )
    may_be_invalid = (
        form is not None or has_bool_or_size_argument or any(key in params for key in OPERAND_KEYS)
    )
    source = f"lambda {parameters}: {_format_body(op, form, operand_sources, args, out_source)}"
    return CaseSpec(source, (tuple(operands),), may_be_invalid=may_be_invalid)


def _format_body(
    op: OpSpec, form: str | None, operand_sources: list[str], args: Params, out_source: str
) -> str:
    """Return the source of the lambda's body. `out_source` is the source of the `out` tensor."""
    function, call_args = f"{op.namespace}.{op.name}", operand_sources
    if op.namespace == METHOD:
        function, call_args = f"{operand_sources[0]}.{op.name}", operand_sources[1:]
    operator = op.operator or FIXED_CASE_OPERATORS.get(op.name)
    match form:
        case None:
            return format_call(function, call_args, args)
        case "special":
            return format_call(f"torch.special.{op.name}", operand_sources, args)
        case "operator" if operator and not args:
            return f" {operator} ".join(f"({source})" for source in operand_sources)
        case "scalar_overload":
            overload = "Scalar_mode" if "rounding_mode" in args else "Scalar"
            return format_call(f"torch.ops.aten.{op.name}.{overload}", operand_sources, args)
        case "layer" if op.name in LAYERS:
            return format_call(
                format_call(f"torch.nn.{LAYERS[op.name]}", (), args), operand_sources
            )
        case "out" | "out_input":
            return format_call(function, [*call_args, f"out={out_source}"], args)
        case "inplace" if op.namespace == FUNCTIONAL:
            return format_call(function, operand_sources, {**args, "inplace": True})
        case "inplace" if op.name in _IN_PLACE_FUNCTIONS:
            return format_call(f"{function}_", operand_sources, args)
        case "inplace":
            return format_call(f"{operand_sources[0]}.{op.name}_", operand_sources[1:], args)
    raise ValueError(f"{op.name} has no form {form!r} with these arguments")
