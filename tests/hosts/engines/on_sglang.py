"""SGLang's offline engine. Only its limits are set, so on a GPU it captures CUDA graphs."""

import sglang

from .cases import DTYPE, RANK


class Engine:
    def __init__(self, case, checkpoint, has_lora, options):
        load = case.load
        own = dict(
            dtype=DTYPE, skip_tokenizer_init=True, disable_radix_cache=True, context_length=load.longest,
            max_running_requests=max(load.requests), chunked_prefill_size=load.step_tokens, log_level="info",
            host="127.0.0.1", sleep_on_idle=True,
            # Other engines take memory meanwhile, so the cache cannot be sized by what is free.
            mem_fraction_static=0.95, max_total_tokens=load.cached_tokens,
        )  # fmt: skip
        if has_lora:  # rows with no adapter take a slot too
            paths = {str(number): str(checkpoint.adapter(number)) for number in range(load.adapters)}
            own |= dict(enable_lora=True, lora_paths=paths, max_device_loras=load.adapters + 1, max_lora_rank=RANK)
        self._engine, self._has_lora = sglang.Engine(model_path=str(checkpoint.model), **own | options), has_lora

    def mode(self):
        info = self._engine.get_server_info()
        return ", ".join(f"{name} {info[name]}" for name in ("attention_backend", "moe_runner_backend"))

    def generate(self, prompts, adapters, count):
        return [answer["output_ids"] for answer in self._answers(prompts, adapters, count)]

    def score(self, prompts, adapters, count):
        found = []
        for answer in self._answers(prompts, adapters, count, return_logprob=True, logprob_start_len=0):
            steps = answer["meta_info"]["input_token_logprobs"] + answer["meta_info"]["output_token_logprobs"]
            found.append(([token for _, token, _ in steps], [logprob for logprob, _, _ in steps[1:]]))
        return found

    def _answers(self, prompts, adapters, count, **wanted):
        if self._has_lora:
            wanted["lora_path"] = [None if adapter is None else str(adapter) for adapter in adapters]
        greedy = dict(temperature=0, max_new_tokens=count, ignore_eos=True)
        return self._engine.generate(input_ids=prompts, sampling_params=greedy, **wanted)
