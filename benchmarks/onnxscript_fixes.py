"""Count how many of onnxscript's own fixes the catalog would have caught.

python benchmarks/onnxscript_fixes.py CLONE [COMMIT...]

CLONE is a clone of github.com/microsoft/onnxscript. A fix counts if a catalog case fails with the
commit before it, and does not fail with the fix. To save time, only the related cases are run.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import OPPARITY

from opparity import Status

# A seeded sample of the 56 fixes since 0.6.2 that, by their titles, a torch program can reach.
SELECTORS_BY_FIX = {
    "963972cbd": "*dropout*",
    "0bab2352f": "view reshape flatten unflatten chain/steps=*reshape*",
    "d7cb02b09": "split chunk",
    "da56dd445": "matmul chain/steps=*bmm* chain/steps=*matmul*",
    "fef8486eb": "bitwise_*_shift",
    "ee2cd9d39": "bitwise_*_shift",
    "9ff5a7c77": "chain/steps=*+sub_x+*",
    "e85069ba7": "_grouped_mm",
    "e33b96c20": "amax amin",
    "9b6d4cc7f": "roll",
    "9709f8a07": "_grouped_mm",
    "fc4357c74": "div/dtype=f16 chain/steps=*truncdiv*",
    "995ce9819": "isclose",
    "f78d33b56": "unfold",
    "7aa6bc85a": "*_like",
    "e1fe5208c": "mul complex",
    "6e2292bbe": "mean",
    "a39c0a5da": "slice_scatter",
    "9aa5d467e": "scaled_dot_product_attention",
    "c234ab364": "full_like",
    "9632ca67a": "linear",
    "d3489d49a": "chain/steps=*reshape* chain/steps=twin*",
    "ae17cb219": "repeat_interleave",
    "18280e026": "interpolate/dtype=f32,mode=*linear",
    "e0d3edc6e": "chain/steps=*relu*,dtype=f32",
    "1fb43af42": "interpolate/dtype=f32,antialias=1",
    "79c0a99a3": "pixel_unshuffle",
    "13f265cd0": "chain/steps=*batchnorm*",
    "864b78502": "chain/steps=*batchnorm* chain/steps=twin*",
    "45ef06bbd": "chain/steps=*swap* chain/steps=*slice* split chunk",
}


def check_at_commit(clone, commit, selectors):
    """Return whether each selected case fails with onnxscript at `commit`, by case id."""
    with tempfile.TemporaryDirectory() as directory:
        archive = subprocess.check_output(["git", "-C", clone, "archive", commit, "onnxscript"])
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
        results_file = Path(directory, "results.json")
        search_path = os.pathsep.join([directory, os.environ.get("PYTHONPATH", "")])
        subprocess.run(
            [*OPPARITY, "check", *selectors, "--json", results_file],
            env=os.environ | {"PYTHONPATH": search_path},
            stdout=subprocess.DEVNULL,
        )
        results = json.loads(results_file.read_text())["results"]
    return {result["case"]: Status(result["status"]).fails() for result in results}


def find_detecting_cases(clone, fix):
    before = check_at_commit(clone, f"{fix}^", SELECTORS_BY_FIX[fix].split())
    failing_ids = [case_id for case_id, fails in before.items() if fails]
    after = check_at_commit(clone, fix, failing_ids) if failing_ids else {}
    return [case_id for case_id in failing_ids if not after[case_id]]


if __name__ == "__main__":
    clone, *fixes = sys.argv[1:]
    detected_count = 0
    for fix in (fixes := fixes or SELECTORS_BY_FIX):
        case_ids = find_detecting_cases(clone, fix)
        detected_count += bool(case_ids)
        print(fix, f"{len(case_ids)} cases", *case_ids[:1], flush=True)
    print(f"The catalog detects {detected_count} of {len(fixes)} fixes.")
