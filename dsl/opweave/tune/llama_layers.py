"""The linear layers that a config's sizes give in Llama's layout, for a model that transformers does not build."""

import re

from .linears import Linear, Siblings
from .model_config import Fields

# Patterns for the model types whose configs have Llama's sizes, and other layers.
_UNGATED = (
    r"apertus.*|arcee|(?!modern).*bert.*|big_bird|biogpt|blip.*|cosmos3_edge.*|data2vec-text|electra|ernie|falcon|git|"
    r"gpt_neox|jais2|nanochat|nemotron|persimmon|phi|roformer|starcoder2|xmod"
)
_WHOLE_QKV, _WHOLE_GATE_UP = (
    r"falcon|gpt_neox|persimmon|phi3|phi4_multimodal",
    r"glm|glm4|glm4v_text|phi3|phi4_multimodal",
)
_UNLIKE = r"deepseek_v4|inkling2.*|jetmoe|lfm2.*|mimo_v2_flash|minicpm5_moe|modernbert.*|recurrent_gemma|zamba2?|zaya"
_SIGNS_OF_OTHER_ATTENTION = ("kv_lora_rank", "attn_output_gate", "linear_num_key_heads", "global_head_dim")
_SIGNS_OF_DENSE_BLOCKS = (
    "first_k_dense_replace", "mlp_only_layers", "num_dense_layers", "moe_layer_start_index", "expert_layer_offset",
    "interleave_moe_layer_step",
)  # fmt: skip


def llama_layers(fields: Fields) -> list[Siblings]:
    def is_of(types: str) -> bool:
        return bool(re.fullmatch(types, str(fields.values.get("model_type"))))

    for name in filter(fields.values.get, _SIGNS_OF_OTHER_ATTENTION):
        raise fields.error(name, "is set, so its attention is unlike Llama's")
    if is_of(_UNLIKE):
        raise fields.error("model_type", f"is {fields.values['model_type']}, whose layers are unlike Llama's")
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    if fields.values.get("head_dim") is None and hidden % heads:
        raise fields.error(
            "num_attention_heads", f"is {heads}, which does not divide hidden_size, and head_dim is missing"
        )
    head, key_heads = fields.size("head_dim", hidden // heads), fields.size("num_key_value_heads", heads)
    if heads % key_heads:
        raise fields.error("num_key_value_heads", f"is {key_heads}, which does not divide num_attention_heads")

    def module(name: str, widths: dict[str, int], last: str, inner: int) -> Siblings:
        linears = {own: Linear(hidden, width) for own, width in widths.items()}
        return Siblings(name, linears | {last: Linear(inner, hidden)}, heads, head)

    query, key = heads * head, key_heads * head
    qkv = {"qkv_proj": query + 2 * key} if is_of(_WHOLE_QKV) else {"q_proj": query, "k_proj": key, "v_proj": key}
    found = [module("self_attn", qkv, "o_proj", query)]
    for inner in _mlp_widths(fields):
        gated = {"gate_up_proj": 2 * inner} if is_of(_WHOLE_GATE_UP) else {"gate_proj": inner, "up_proj": inner}
        found.append(module("mlp", {"up_proj": inner} if is_of(_UNGATED) else gated, "down_proj", inner))
    return found


def has_experts(fields: Fields) -> bool:
    if fields.values.get("is_moe") is False:
        return False
    return any("experts" in name and type(value) is int and value > 1 for name, value in fields.values.items())


def _mlp_widths(fields: Fields) -> list[int]:
    """Beside experts, intermediate_size may be their width, or that of nothing."""
    inner, values = fields.size("intermediate_size"), fields.values
    has_dense_blocks = any(map(values.get, _SIGNS_OF_DENSE_BLOCKS)) or "'dense'" in str(values.get("mlp_layer_types"))
    shared = map(fields.size, filter(values.get, ["shared_expert_intermediate_size"]))
    return [inner, *shared] if has_dense_blocks or not has_experts(fields) else [*shared]
