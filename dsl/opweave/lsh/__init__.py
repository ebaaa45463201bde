"""YOSO's LSH attention, with the signatures of its authors' kernels."""

from .autograd import attention
from .calls import fast_hash, lsh_cumulation, lsh_weighted_cumulation
from .transformers import use_in_transformers

__all__ = ["attention", "fast_hash", "lsh_cumulation", "lsh_weighted_cumulation", "use_in_transformers"]
