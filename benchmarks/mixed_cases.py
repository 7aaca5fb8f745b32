"""OpInfo's samples of pooling and elementwise ops, also in place and with `out=`."""

import os

from opinfo import draw_cases

from opparity.models.families import FAMILY_BY_OP


def is_pooling_or_elementwise(info):
    return FAMILY_BY_OP.get(info.name.split(".")[-1]) in ("pooling", "elementwise")


FORMS = ("plain", "plain", "inplace", "out")
CASES = draw_cases(int(os.environ.get("CASES", 1200)), is_pooling_or_elementwise, FORMS)
