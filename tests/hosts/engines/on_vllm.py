"""vLLM's offline engine. Only its limits are set, so on a GPU it is compiled and captures CUDA graphs."""

from importlib.util import find_spec

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from .cases import DTYPE, ON_GPU, RANK


class Engine:
    def __init__(self, case, checkpoint, has_lora, options):
        load, config = case.load, case.config
        token_bytes = 2 * case.layers * config["num_key_value_heads"] * config["head_dim"] * (2 if ON_GPU else 4)
        own = dict(
            dtype=DTYPE, skip_tokenizer_init=True, enable_prefix_caching=False, max_model_len=load.longest,
            max_num_seqs=max(load.requests), max_num_batched_tokens=load.step_tokens,
            # Other engines take memory meanwhile, so the cache cannot be sized by what is free.
            gpu_memory_utilization=0.1, kv_cache_memory_bytes=load.cached_tokens * token_bytes,
        )  # fmt: skip
        if has_lora:
            own |= dict(enable_lora=True, max_loras=load.adapters, max_lora_rank=RANK)
        self._llm = LLM(str(checkpoint.model), **own | options)
        self._requests = {None: None} | {
            number: LoRARequest(str(number), number + 1, str(checkpoint.adapter(number)))
            for number in range(load.adapters)
        }

    def mode(self):
        compilation = self._llm.llm_engine.vllm_config.compilation_config
        lacks = "" if find_spec("flashinfer") else ", no FlashInfer"  # which has its first choice for experts
        return f"compilation {compilation.mode.name}, graphs {compilation.cudagraph_mode.name}{lacks}"

    def generate(self, prompts, adapters, count):
        return [answer.outputs[0].token_ids for answer in self._answers(prompts, adapters, count)]

    def score(self, prompts, adapters, count):
        found = []
        for answer in self._answers(prompts, adapters, count, logprobs=0, prompt_logprobs=0):
            (output,) = answer.outputs
            tokens, steps = [*answer.prompt_token_ids, *output.token_ids], [*answer.prompt_logprobs, *output.logprobs]
            found.append((tokens, [step[token].logprob for token, step in zip(tokens[1:], steps[1:], strict=True)]))
        return found

    def _answers(self, prompts, adapters, count, **wanted):
        greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, **wanted)
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        requests = [self._requests[adapter] for adapter in adapters]
        return self._llm.generate(inputs, greedy, lora_request=requests, use_tqdm=False)
