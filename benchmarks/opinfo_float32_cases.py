"""OpInfo's float32 samples, for measuring how many calls export correctly.

SEED=1 opparity check benchmarks/opinfo_float32_cases.py --exporter repaired
"""

import os

from opinfo import draw_float32_cases

CASES = draw_float32_cases(int(os.environ.get("SEED", 0)), int(os.environ.get("SAMPLES", 4)))
