"""What a whole SGLang engine needs to run on the CPU without its compiled parts."""

import bare  # noqa: F401

from sglang.srt.layers.rotary_embedding import base as rotary

OPTIONS = {"device": "cpu", "attention_backend": "torch_native"}
rotary._is_cpu = True  # or it would import a kernel of vLLM's, which its plain torch path never calls
