"""The `sequences` family: attention and recurrent layers."""

from functools import partial

from opparity.models.families.table import Call, build_family, define_call

_FLOATS = ("f32", "f16", "bf16", "f64")
attend = partial(
    define_call, op="scaled_dot_product_attention", shape=(2, 3, 5, 8), static_axes=(1, -1)
)
layer_call = partial(define_call, dtypes=("f32",), shape=(5, 2, 4), static_axes=(-1,))

ATTENTION = "F.scaled_dot_product_attention(x, {key}, {value}, ...)"
KEYS = "key=t2x3x6x8,value=t2x3x6x8"
RECURRENT = (
    "- batch_first=true bidirectional=true bias=false shape=5x4 "
    "num_layers=2,bidirectional=true,batch_first=true,dropout=0.5"
)


def _define_recurrent_calls(name: str, extra_options: str) -> list[Call]:
    """Return the entries of the layer `name` and of its cell."""
    op, state = name.lower(), "({h}, {c})" if name == "LSTM" else "{h}"
    states = "h=t{0},c=t{0}" if name == "LSTM" else "h=t{0}"
    return [
        define_call(
            f"nn.{name}(4, 6, ...).seeded()",
            f"{RECURRENT} {extra_options}",
            op,
            shape=(5, 2, 4),
            static_axes=(-1,),
            dtypes=("f32", "f64"),
        ),
        layer_call(
            f"layer(x, {state})",
            f"{states.format('1x2x6')} {states.format('4x2x6')},num_layers=2,bidirectional=true",
            op,
            layer=f"nn.{name}(4, 6, ...).seeded()",
            form="state",
            dynamic_count=0,
        ),
        layer_call(f"nn.{name}Cell(4, 6, ...).seeded()", "shape=2x4|4 bias=false", f"{op}_cell"),
    ]


_CALLS = [
    attend(
        ATTENTION,
        f"{KEYS} is_causal=true attn_mask=e5x6|e2x1x5x6|t5x6|t2x3x1x6 scale=0.5|-0.5|0.0 "
        "value=t2x3x6x4 key=t1x3x6x8,value=t1x3x6x8 key=t2x3x4x8,value=t2x3x4x8,is_causal=true "
        "key=t2x1x6x8,value=t2x1x6x8,enable_gqa=true|false shape=2x6x5x8,enable_gqa=true "
        "shape=2x3x0x8 key=t2x3x0x8,value=t2x3x0x8",
        dtypes=_FLOATS,
        dynamic_count=3,
    ),
    attend(
        "F.scaled_dot_product_attention(x, x, x.flip(0), {mask}.to(x.dtype).log())",
        "mask=e5x5|e2x1x5x5",
        form="infinite_mask",
    ),
    attend(
        "F.scaled_dot_product_attention(x, x, x.flip(0), {mask} | (torch.arange(5) == 0))",
        "mask=b5x5|b2x1x1x5",
        form="padding_mask",
    ),
    *(
        attend(
            ATTENTION,
            f"shape={batch}5x8,key=t{batch}6x8,value=t{batch}6x4 is_causal=true "
            f"attn_mask=e5x6|t5x6 key=t6x8,value=t6x4 {grouped}",
            form=f"rank{rank}",
            static_axes=(-1,),
        )
        for rank, batch, grouped in (
            (2, "", ""),
            (3, "3x", "shape=9x5x8,enable_gqa=true"),
            (5, "2x7x3x", "shape=2x7x9x5x8,enable_gqa=true"),
        )
    ),
    define_call(
        "aten._scaled_dot_product_flash_attention_for_cpu(x, {key}, {value}, ...)[0]",
        f"shape=2x3x5x8,{KEYS} is_causal=true scale=0.5 attn_mask=t5x6",
        dtypes=("f32", "f16"),
        static_axes=(1, -1),
    ),
    layer_call(
        "layer(x, {key}, {key}.flip(0), need_weights={need_weights})",
        "key=t6x2x4,need_weights=true|false bias=false add_bias_kv=true add_zero_attn=true "
        "batch_first=true,key=t5x6x4 shape=5x4,key=t6x4,need_weights=true|false",
        "multi_head_attention",
        layer="nn.MultiheadAttention(4, 2, ...).seeded()",
    ),
    layer_call(
        "layer(x, x, x, {padding} & (torch.arange(x.shape[0]) > 0), {need_weights}, {mask})",
        "padding=b2x5,need_weights=false|true,mask=none|t5x5|t4x5x5",
        "multi_head_attention",
        layer="nn.MultiheadAttention(4, 2).seeded()",
        form="masks",
    ),
    layer_call(
        "nn.TransformerEncoderLayer(4, 2, 8, ...).seeded()",
        "- batch_first=true norm_first=true,activation=gelu",
        "transformer_encoder_layer",
    ),
    *_define_recurrent_calls("LSTM", "proj_size=3 proj_size=3,num_layers=2,bidirectional=true"),
    *_define_recurrent_calls("GRU", ""),
    *_define_recurrent_calls("RNN", "nonlinearity=relu"),
]

FAMILY = build_family("sequences", _CALLS, position=7)
