"""OpInfo's samples of all torch ops."""

import os

from opinfo import draw_cases

CASES = draw_cases(int(os.environ.get("CASES", 1200)))
