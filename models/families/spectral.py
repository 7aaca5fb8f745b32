"""The `spectral` family: FFT, STFT, and steps on complex tensors."""

from functools import partial

from opparity.models.families.table import build_family, define_call

define = partial(define_call, dtypes=("f32", "f64"), shape=(3, 4, 6))
step = partial(define_call, op="complex", dtypes=("f32",))

ONE_AXIS = "- dim=0|1 n=4|9|1 norm=ortho|forward n=5,dim=1,norm=ortho shape=7|8|3x5"
MANY_AXES = "- dim=0+2|2+0|1+ s=3+4|5+7 norm=ortho|forward s=4+-1,dim=1+0 shape=3x5"
STFT = (
    "shape=2x40,n_fft=8,window=p8 hop_length=3|8 win_length=5,window=p5 window=none center=false "
    "normalized=true onesided=false pad_mode=constant shape=40 n_fft=7,window=p7 "
    "win_length=6,window=none"
)
ISTFT = (
    "shape=2x5x6,n_fft=8,window=p8 hop_length=3|8 win_length=5,window=p5 window=none center=false "
    "normalized=true length=7|10|30 shape=5x6 shape=2x4x6,n_fft=7,window=p7 "
    "shape=2x8x6,onesided=false,return_complex=false|true"
)
COMPLEX_STEPS = {
    **{
        name: f"z.{name}()"
        for name in ("abs", "angle", "neg", "reciprocal", "exp", "conj", "conj_physical", "clone")
    },
    "real": "z.real * 2",
    "imag": "z.imag * 2",
    "conj_imag": "z.conj().imag * 2",
    "resolve_conj": "z.conj().resolve_conj() * z",
    "resolve_neg": "z.conj().imag.resolve_neg()",
    "square": "z ** 2",
    "where": "torch.where(x > 0, z, -z)",
    "pad": "F.pad(z, (1, 2))",
    "zeros": "z + torch.zeros_like(z)",
    "cast": "x.to(torch.complex64) * z",
    "subtract_alpha": "torch.sub(z, z.flip(0), alpha=2)",
}
"""The source of each form of `complex` that has no options."""
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}

_CALLS = [
    *(define(f"torch.fft.{name}", ONE_AXIS) for name in ("rfft", "ihfft")),
    *(define(f"torch.fft.{name}(z, ...)", ONE_AXIS) for name in ("fft", "ifft", "irfft", "hfft")),
    *(define(f"torch.fft.{name}", MANY_AXES) for name in ("rfft2", "rfftn", "ihfft2")),
    *(
        define(f"torch.fft.{name}(z, ...)", MANY_AXES)
        for name in ("fft2", "ifft2", "irfft2", "fftn", "ifftn", "irfftn", "hfft2")
    ),
    *(
        define(f"torch.fft.{name}", options, form="real", dtypes=("f32",))
        for names, options in (("fft ifft irfft", "- n=9"), ("fft2 ifftn", "- s=5+7"))
        for name in names.split()
    ),
    define("torch.fft.irfft(torch.fft.rfft(x).conj(), x.shape[-1])", form="round_trip"),
    *(
        define(f"torch.fft.{name}", "- dim=1|-1|0+2 shape=3x5")
        for name in ("fftshift", "ifftshift")
    ),
    *(define(f"torch.fft.{name}(x.shape[-1], ...)", "- d=0.5") for name in ("fftfreq", "rfftfreq")),
    define("torch.stft(x, return_complex=True, ...)", STFT, dynamic_count=3),
    define("torch.stft(x, return_complex=False, ...)", STFT, form="real", dtypes=("f32",)),
    define("torch.stft(z, ...)", "shape=2x40,n_fft=8,window=p8", form="complex", dtypes=("f32",)),
    define("torch.istft(z, ...)", ISTFT, static_axes=(-2,), dynamic_count=3),
    define("torch.complex(x, {imag})", "imag=t3x4x6|t6|t shape=scalar|6|0x6,imag=t"),
    *(step(source, form=form) for form, source in COMPLEX_STEPS.items()),
    *(
        step(source.format(operator), options, form=f"{name}{suffix}")
        for name, operator in OPERATORS.items()
        for suffix, source, options in (
            ("", "z {} torch.complex({{real}}, {{imag}})", "real=p3x4x5|p5|p,imag=p5"),
            ("_real", "z {} {{other}}", "other=p3x4x5|p5|p|2|0.5"),
            ("_reflected", "{{other}} {} z", "other=p5|2"),
            ("_number", "z {} (1 + 2j)", ""),
            ("_imaginary", "x {} 2j", ""),
        )
    ),
    *(
        step(f"z.{name}(...)", "- dim=1|-1|0+-1,keepdim=false|true", form=name)
        for name in ("sum", "mean")
    ),
    define("torch.polar(x.abs(), {angle})", "angle=t3x4x6|t6 shape=6"),
    define("torch.view_as_complex(x) * 2", "shape=3x4x2|2|0x2", static_axes=(-1,)),
    define("aten.view_as_complex_copy", "shape=3x4x2", static_axes=(-1,)),
    define("torch.view_as_real(z)", "- shape=scalar"),
    define("aten.view_as_real_copy(z)"),
]

FAMILY = build_family("spectral", _CALLS, position=8)
