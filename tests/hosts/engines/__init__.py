"""Whole engines of vLLM and SGLang: their tokens a second, and their logprobs beside an f32 reference."""

import torch

if not torch.cuda.is_available():  # on a GPU the hosts have their compiled parts
    import bare  # noqa: F401
