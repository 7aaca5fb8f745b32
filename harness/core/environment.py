"""The package versions and platform that results depend on, read without importing torch."""

import platform
from collections.abc import Iterable
from importlib import metadata

from opparity.compare.runtimes import get_registered_runtimes
from opparity.core.targets import Target

_EXPORT_PACKAGES = ("torch", "onnxscript", "onnx-ir")
# These distributions all provide the module `onnxruntime`, so at most one is installed.
_ONNXRUNTIME_SUFFIXES = ("", "-gpu", "-directml", "-openvino", "-qnn", "-cann", "-ep-webgpu")
_SIMD_NAME_BY_FLAG = {"AVX512F": "AVX512", "AVX2": "AVX2", "SVE": "SVE", "ASIMD": "NEON"}

MACHINE_KEYS = ("python", "platform", "processor")
"""The environment keys whose values may differ between merged runs."""


def collect_environment(
    targets: Iterable[Target], *, includes_exporter: bool = True
) -> dict[str, str]:
    """Return the version of each package that `targets` use, followed by the `MACHINE_KEYS`.

    Args:
        targets: The targets whose runtime packages to include.
        includes_exporter: Whether to include torch and the exporter's packages.
    """
    packages = [*(_EXPORT_PACKAGES if includes_exporter else ()), "onnx"]
    for name in (target.runtime.partition(":")[0] for target in targets):
        if name in ("onnxruntime", "onnxruntime-noopt", "onnxruntime-strict"):
            packages += [f"onnxruntime{suffix}" for suffix in _ONNXRUNTIME_SUFFIXES]
        elif name in get_registered_runtimes() and name not in (
            "reference",
            "command",
            "onnxruntime-web",
        ):
            provider = get_registered_runtimes()[name].dist
            packages += [name, *([provider.name] if provider else [])]
    versions = {
        package: distribution.version
        for package in dict.fromkeys((*packages, "numpy", "opparity"))
        if (distribution := next(iter(metadata.distributions(name=package)), None))
    }
    system = f"{platform.system()} {platform.machine()}"
    return versions | {
        "python": platform.python_version(),
        "platform": system,
        "processor": _detect_simd_extension(),
    }


def _detect_simd_extension() -> str:
    """Return the CPU's widest SIMD extension. It selects the runtimes' kernels, but not eager's."""
    from numpy._core._multiarray_umath import __cpu_features__ as cpu_features

    return next(
        (name for flag, name in _SIMD_NAME_BY_FLAG.items() if cpu_features.get(flag)), "basic"
    )
