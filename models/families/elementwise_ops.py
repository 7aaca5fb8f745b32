"""The table of elementwise ops and activations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, Flag, auto

from opparity.models.ids import Params

FUNCTIONAL = "torch.nn.functional"
SPECIAL = "torch.special"
METHOD = "Tensor"


class Role(Enum):
    """The role of an operand, which determines its input data."""

    VALUE = auto()
    DIVISOR = auto()
    """A divisor, which is never 0 in an integer dtype."""
    COUNT = auto()
    """A small non-negative integer, such as a shift count or a polynomial's degree."""
    MASK = auto()
    WEIGHT = auto()
    """A weight with one value per channel."""


class Trait(Flag):
    """Properties of an op that affect which cases are generated."""

    NONE = 0
    RETURNS_BOOL = auto()
    OVERFLOWS = auto()
    """Large integer inputs would overflow, which is undefined behavior in C++."""
    ALIAS = auto()
    """The op is an alias of another op, and so is tested in fewer call forms."""
    HAS_SPECIAL_ALIAS = auto()
    """`torch.special` has a function of the same name."""


VALUE, DIVISOR, COUNT, MASK, WEIGHT = Role
RETURNS_BOOL, OVERFLOWS, ALIAS, HAS_SPECIAL_ALIAS = Trait

Roles = tuple[Role, ...]
UNARY = (VALUE,)
BINARY = (VALUE, VALUE)
TERNARY = (VALUE, VALUE, VALUE)
DIVISION = (VALUE, DIVISOR)
WITH_COUNT = (VALUE, COUNT)
WITH_MASK = (VALUE, MASK)
WITH_WEIGHT = (VALUE, WEIGHT)


@dataclass(frozen=True)
class OpSpec:
    """The table entry for one elementwise op."""

    name: str
    operands: Roles = UNARY
    namespace: str = "torch"
    required_args: Params = field(default_factory=dict)
    """Values for the arguments that have no default."""
    options: Sequence[Params] = ()
    """Sets of arguments to try. `first`, `second` and `third` replace operands with scalars."""
    operator: str = ""
    traits: Trait = Trait.NONE


def _make_ops(
    names: str, operands: Roles = UNARY, namespace: str = "torch", traits: Trait = Trait.NONE
) -> list[OpSpec]:
    return [OpSpec(name, operands, namespace, traits=traits) for name in names.split()]


_ALPHA_OPTIONS: list[Params] = [{"alpha": 2}, {"alpha": -0.5}]
_CLAMP_OPTIONS: list[Params] = [
    {"second": -1, "third": 2},
    {"second": -0.5, "third": 0.5},
    {"second": None, "third": 1},
    {"second": 1, "third": None},
    {"second": 2, "third": -1},
    {"second": None},
    {"third": None},
]
_ROUNDING_OPTIONS = [{"rounding_mode": "floor"}, {"rounding_mode": "trunc"}]
_VALUE_OPTIONS: list[Params] = [{"value": 2}, {"value": -0.5}]
_LAST_DIM = {"dim": -1}

_OP_TABLE = [
    # Unary
    *_make_ops(
        "abs acos acosh angle asin asinh atan atanh bitwise_not ceil conj_physical cos cosh"
    ),
    *_make_ops(
        "deg2rad exp floor frac frexp lgamma log log10 log2 neg positive rad2deg reciprocal"
    ),
    *_make_ops("rsqrt sgn sigmoid sign sin sinh sqrt tan tanh trunc"),
    *_make_ops("digamma erf erfc erfinv exp2 expm1 i0 log1p sinc", traits=HAS_SPECIAL_ALIAS),
    *_make_ops(
        "isfinite isinf isnan isneginf isposinf isreal logical_not signbit", traits=RETURNS_BOOL
    ),
    OpSpec("logit", options=[{"eps": 0.01}], traits=HAS_SPECIAL_ALIAS),
    OpSpec("mvlgamma", required_args={"p": 2}, options=[{"p": 3}]),
    OpSpec("nan_to_num", options=[{"nan": 2.0}, {"posinf": 9.0}, {"neginf": -9.0}]),
    OpSpec("polygamma", namespace=METHOD, required_args={"n": 1}, options=[{"n": 0}, {"n": 2}]),
    OpSpec("round", options=[{"decimals": 1}, {"decimals": -1}], traits=HAS_SPECIAL_ALIAS),
    OpSpec("square", traits=OVERFLOWS),
    # Binary
    OpSpec("add", BINARY, options=_ALPHA_OPTIONS, operator="+"),
    OpSpec("sub", BINARY, options=_ALPHA_OPTIONS, operator="-"),
    OpSpec("rsub", BINARY, options=_ALPHA_OPTIONS),
    OpSpec("mul", BINARY, operator="*", traits=OVERFLOWS),
    OpSpec("div", DIVISION, options=_ROUNDING_OPTIONS, operator="/"),
    OpSpec("floor_divide", DIVISION, operator="//"),
    OpSpec("remainder", DIVISION, operator="%"),
    OpSpec("fmod", DIVISION),
    OpSpec(
        "pow",
        BINARY,
        options=[{"second": exponent} for exponent in (0, 0.5, -0.5, -1, 2)],
        traits=OVERFLOWS,
    ),
    *_make_ops("atan2 copysign float_power fmax fmin gcd heaviside hypot igamma igammac", BINARY),
    *_make_ops("logaddexp logaddexp2 maximum minimum nextafter clamp_max clamp_min", BINARY),
    *_make_ops("bitwise_and bitwise_or bitwise_xor", BINARY),
    *_make_ops("eq ge gt le lt ne logical_and logical_or logical_xor", BINARY, traits=RETURNS_BOOL),
    OpSpec("bitwise_left_shift", WITH_COUNT, operator="<<", traits=OVERFLOWS),
    OpSpec("bitwise_right_shift", WITH_COUNT, operator=">>"),
    OpSpec(
        "isclose",
        BINARY,
        options=[{"rtol": 0.3}, {"atol": 1.25}, {"equal_nan": 1}],
        traits=RETURNS_BOOL,
    ),
    OpSpec("lcm", BINARY, traits=OVERFLOWS),
    OpSpec("ldexp", WITH_COUNT),
    OpSpec(
        "masked_fill",
        WITH_MASK,
        METHOD,
        required_args={"value": 2},
        options=[{"value": float("-inf")}],
    ),
    OpSpec("xlogy", BINARY, traits=HAS_SPECIAL_ALIAS),
    # Ternary
    OpSpec("addcdiv", TERNARY, options=_VALUE_OPTIONS),
    OpSpec("addcmul", TERNARY, options=_VALUE_OPTIONS, traits=OVERFLOWS),
    OpSpec("clamp", TERNARY, options=_CLAMP_OPTIONS),
    OpSpec("lerp", TERNARY, options=[{"third": 0.25}, {"third": 1.0}]),
    OpSpec("where", (MASK, VALUE, VALUE), options=[{"second": 1.5, "third": 0}, {"third": 2}]),
    # Activations
    *_make_ops(
        "hardsigmoid hardswish logsigmoid mish relu relu6 selu silu softsign tanhshrink",
        namespace=FUNCTIONAL,
    ),
    OpSpec("celu", namespace=FUNCTIONAL, options=[{"alpha": 0.5}, {"alpha": -2.0}]),
    OpSpec("elu", namespace=FUNCTIONAL, options=[{"alpha": 0.5}]),
    OpSpec("gelu", namespace=FUNCTIONAL, options=[{"approximate": "tanh"}]),
    OpSpec("glu", namespace=FUNCTIONAL, options=[{"dim": 0}]),
    OpSpec("hardshrink", namespace=FUNCTIONAL, options=[{"lambd": 1.5}]),
    OpSpec("hardtanh", namespace=FUNCTIONAL, options=[{"min_val": -2.5}, {"max_val": 3.0}]),
    OpSpec(
        "leaky_relu",
        namespace=FUNCTIONAL,
        options=[{"negative_slope": 0.2}, {"negative_slope": -2.0}],
    ),
    OpSpec(
        "log_softmax",
        namespace=FUNCTIONAL,
        required_args=_LAST_DIM,
        options=[{"dim": 0}],
        traits=HAS_SPECIAL_ALIAS,
    ),
    OpSpec("prelu", WITH_WEIGHT, FUNCTIONAL),
    OpSpec("rrelu", namespace=FUNCTIONAL, options=[{"lower": 0.25}, {"upper": 0.5}]),
    OpSpec(
        "softmax",
        namespace=FUNCTIONAL,
        required_args=_LAST_DIM,
        options=[{"dim": 0}],
        traits=HAS_SPECIAL_ALIAS,
    ),
    OpSpec("softmin", namespace=FUNCTIONAL, required_args=_LAST_DIM, options=[{"dim": 0}]),
    OpSpec("softplus", namespace=FUNCTIONAL, options=[{"beta": 2.0}, {"threshold": 1.0}]),
    OpSpec("softshrink", namespace=FUNCTIONAL, options=[{"lambd": 1.5}]),
    OpSpec(
        "threshold",
        namespace=FUNCTIONAL,
        required_args={"threshold": 1, "value": -2},
        options=[{"threshold": 0.5}],
    ),
    # torch.special
    *_make_ops(
        "airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 entr erfcx i0e i1 i1e", namespace=SPECIAL
    ),
    *_make_ops("log_ndtr ndtr ndtri spherical_bessel_j0", namespace=SPECIAL),
    *_make_ops("modified_bessel_i0 modified_bessel_i1 modified_bessel_k0", namespace=SPECIAL),
    *_make_ops(
        "modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1", namespace=SPECIAL
    ),
    *_make_ops(
        "chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v", WITH_COUNT, SPECIAL
    ),
    *_make_ops(
        "chebyshev_polynomial_w hermite_polynomial_h hermite_polynomial_he", WITH_COUNT, SPECIAL
    ),
    *_make_ops(
        "shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u", WITH_COUNT, SPECIAL
    ),
    *_make_ops(
        "shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w", WITH_COUNT, SPECIAL
    ),
    *_make_ops("laguerre_polynomial_l legendre_polynomial_p", WITH_COUNT, SPECIAL),
    OpSpec(
        "logsumexp", required_args=_LAST_DIM, options=[{"keepdim": 1}], traits=HAS_SPECIAL_ALIAS
    ),
    OpSpec("xlog1py", BINARY, SPECIAL),
    OpSpec("zeta", (COUNT, VALUE), SPECIAL),
    # Aliases are listed separately, because the exporter sees each as a distinct op.
    *_make_ops("absolute arccos arccosh arcsin arcsinh arctan arctanh fix negative", traits=ALIAS),
    *_make_ops("arctan2 max min subtract", BINARY, traits=ALIAS),
    *_make_ops(
        "greater greater_equal less less_equal not_equal", BINARY, traits=ALIAS | RETURNS_BOOL
    ),
    *_make_ops("expit gammaln psi", namespace=SPECIAL, traits=ALIAS),
    *_make_ops("gammainc gammaincc", BINARY, SPECIAL, ALIAS),
    OpSpec("clip", TERNARY, options=_CLAMP_OPTIONS[:1], traits=ALIAS),
    OpSpec("divide", DIVISION, options=_ROUNDING_OPTIONS, traits=ALIAS),
    OpSpec("multigammaln", namespace=SPECIAL, required_args={"p": 2}, traits=ALIAS),
    OpSpec("multiply", BINARY, traits=ALIAS | OVERFLOWS),
    OpSpec("true_divide", DIVISION, traits=ALIAS),
]

OPS = {op.name: op for op in _OP_TABLE}

FIXED_CASE_OPERATORS = {
    **{"pow": "**", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
"""Python operators that, unlike `OpSpec.operator`, are not used in random cases."""

_LAYER_NAMES = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "ReLU",
    "ReLU6",
    "SELU",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softmin",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
]
LAYERS = {
    name: layer for name in OPS for layer in _LAYER_NAMES if layer.lower() == name.replace("_", "")
}
"""The name of the `torch.nn` layer for each op that has one."""
