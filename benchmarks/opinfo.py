"""Cases drawn with a fixed seed from OpInfo, the sample database of torch's operator tests."""

import random
import re
import warnings
from dataclasses import replace
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from opparity import Case

DTYPES = (torch.float32, torch.float32, torch.float16, torch.float64, torch.int64, torch.bool)
MAX_ELEMENTS = 100_000
SAMPLE_CACHE = {}
FACTORIZATIONS = re.compile(
    r"cholesky|eig|svd|qr|lu($|_)|ldl|solve|lstsq|inv($|_ex|erse)|householder|lowrank|slogdet"
    r"|linalg\.(cond|polar|matrix_rank|matrix_sqrth)|norm\.nuc"
)


def get_samples(info, dtype):
    if (info.full_name, dtype) not in SAMPLE_CACHE:
        samples = info.sample_inputs_func(info, "cpu", dtype, False)
        SAMPLE_CACHE[info.full_name, dtype] = list(islice(samples, 20))
    return SAMPLE_CACHE[info.full_name, dtype]


def draw_cases(case_count, is_selected=lambda info: True, forms=("plain",)):
    """Draw distinct calls of the ops that `is_selected` accepts, even those that fail to export."""
    rng, cases = random.Random(0), {}
    # The `empty` ops return uninitialized memory, so they have no expected output.
    infos = [info for info in op_db if is_selected(info) and "empty" not in info.name]
    while len(cases) < case_count:
        info, dtype, form = rng.choice(infos), rng.choice(DTYPES), rng.choice(forms)
        if dtype not in info.supported_dtypes("cpu"):
            continue
        with warnings.catch_warnings(action="ignore"):
            samples = get_samples(info, dtype)
            sample_index = rng.randrange(len(samples)) if samples else 0
            name = f"{info.full_name}/dtype={dtype},form={form},sample={sample_index}"
            if samples and (case := build_case(name, info, samples[sample_index], form)):
                cases[name] = case
    return list(cases.values())


def draw_float32_cases(seed, samples_per_op):
    """Draw float32 calls of every op but the random ones and the factorizations."""
    rng, cases = random.Random(seed), []
    for info in op_db:
        name = info.full_name
        is_excluded = "empty" in name or (FACTORIZATIONS.search(name) and name != "erfinv")
        if is_excluded or torch.float32 not in info.supported_dtypes("cpu"):
            continue
        with warnings.catch_warnings(action="ignore"):
            samples = list(enumerate(info.sample_inputs_func(info, "cpu", torch.float32, False)))
            for index, sample in rng.sample(samples, min(samples_per_op, len(samples))):
                if case := build_case(f"{name}/sample={index}", info, sample, "plain"):
                    cases.append(replace(case, rule=None))
    return cases


def build_case(name, info, sample, form):
    """Return a case, or None if the call raises, is random or has a tensor that is not plain."""
    leaves, tree_spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensor_indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    inputs = tuple(leaves[index].detach().clone() for index in tensor_indices)

    def op(*tensors):
        tensors_by_index = dict(zip(tensor_indices, tensors, strict=True))
        args, kwargs = pytree.tree_unflatten(
            [tensors_by_index.get(*item) for item in enumerate(leaves)], tree_spec
        )
        if form == "out":
            return info.op(*args, **kwargs, out=torch.empty_like(outputs[0]))
        return (info.inplace_variant if form == "inplace" else info.op)(*args, **kwargs)

    rng_state = torch.get_rng_state()
    try:
        outputs = pytree.tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
        op(*(x.clone() for x in inputs))
    except Exception:
        return None
    is_random = not torch.equal(
        rng_state, torch.get_rng_state()
    ) or "wrapper_set_seed" in get_referenced_names(info)
    if is_random or not inputs or not outputs or not all(map(is_plain_tensor, (*inputs, *outputs))):
        return None
    return Case(name, op, inputs, rule="torch")


def get_referenced_names(info):
    """Return the names in the code of `info.op`. A random op's include `wrapper_set_seed`."""
    return getattr(getattr(info.op, "__code__", None), "co_names", ())


def is_plain_tensor(x):
    is_dense = isinstance(x, torch.Tensor) and x.layout is torch.strided
    return is_dense and x.dtype in (*DTYPES, torch.int32) and x.numel() <= MAX_ELEMENTS
