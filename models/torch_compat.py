"""The private torch modules that eager runs and tracing use. Neither has a public equivalent.

This module imports only torch, because `explain` copies its source into reproducer scripts.
"""

from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "pytree"]
