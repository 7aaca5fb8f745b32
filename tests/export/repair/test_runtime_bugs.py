import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

from opparity.compare.runtimes import open_runtime
from opparity.models.catalog.suites import get_suite_ids

BUGS = runpy.run_path(Path(__file__).with_name("runtime_bugs.py"))["BUGS"]


@pytest.fixture(params=BUGS, ids=lambda bug: f"{bug.runtime}: {bug.description}")
def bug(request):
    return request.param


@pytest.fixture(scope="module")
def catalog_ids():
    return list(get_suite_ids("all"))


def is_amd_without_avx512():
    path = Path("/proc/cpuinfo")
    cpu_info = path.read_text() if path.exists() else ""
    return "AuthenticAMD" in cpu_info and "avx512f" not in cpu_info


def test_bug_reproduces(bug):
    """If a bug no longer reproduces, delete its entry."""
    if bug.is_processor_dependent and not is_amd_without_avx512():
        pytest.skip("this bug is known to reproduce only on AMD processors without AVX-512")
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> g {bug.graph}')
    onnx.checker.check_model(model, full_check=True)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)

    session = open_runtime(bug.runtime)(model.SerializeToString())
    (actual,) = session.run({"x": np.array(bug.x, dtype)})
    expected = np.array(bug.expected_y)
    assert actual.shape != expected.shape or not np.allclose(
        actual, expected, rtol=1e-5, atol=0, equal_nan=True
    )


def test_bug_exempts_only_the_declared_number_of_cases(bug, catalog_ids):
    """Raise `case_count` only for cases that never_worse.py reports and that the bug causes."""
    assert sum(map(bug.matches_case, catalog_ids)) == bug.case_count


def test_bug_is_documented(bug, root):
    assert f"| {bug.description} | `{bug.graph}` |" in (root / "docs/repairs.md").read_text()
