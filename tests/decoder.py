"""Exports a transformers Llama to ONNX, with one packed projection that is sliced for each GroupQueryAttention."""

import torch


class SlicedDecoder(torch.nn.Module):
    def __init__(self, llama):
        super().__init__()
        self.llama, self.config = llama, llama.config
        attentions = [layer.self_attn for layer in llama.model.layers]
        self.packed = torch.nn.ParameterList(
            torch.cat([one.q_proj.weight, one.k_proj.weight, one.v_proj.weight]).detach() for one in attentions
        )
        for name, table in zip(("cos", "sin"), llama.model.rotary_emb(torch.ones(1), torch.arange(64)[None])):
            self.register_buffer(name, table[0, :, : self.config.head_dim // 2].contiguous())

    def forward(self, tokens, seqlens_k, total):
        heads, groups, size = self.config.num_attention_heads, self.config.num_key_value_heads, self.config.head_dim
        x, keys, values = self.llama.model.embed_tokens(tokens), heads * size, (heads + groups) * size
        for layer, packed in zip(self.llama.model.layers, self.packed):
            qkv, cache = layer.input_layernorm(x) @ packed.T, (len(tokens), groups, tokens.shape[1], size)
            inputs = qkv[..., :keys], qkv[..., keys:values], qkv[..., values:], None, None, seqlens_k, total
            attended, _, _ = torch.onnx.ops.symbolic_multi_out(
                "com.microsoft::GroupQueryAttention",
                (*inputs, self.cos, self.sin),
                {"num_heads": heads, "kv_num_heads": groups, "do_rotary": 1},
                dtypes=[x.dtype] * 3,
                shapes=[(*tokens.shape, keys), cache, cache],
                version=1,
            )
            x = x + layer.self_attn.o_proj(attended)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.llama.lm_head(self.llama.model.norm(x))


def export(llama, tokens, path):
    """Returns the inputs of a first prompt. The weights are external data."""
    batch, length = tokens.shape
    inputs = {
        "tokens": tokens,
        "seqlens_k": torch.full((batch,), length - 1).int(),
        "total": torch.tensor(length).int(),
    }
    torch.onnx.export(SlicedDecoder(llama).eval(), tuple(inputs.values()), path, external_data=True, verbose=False)
    return {name: tensor.numpy() for name, tensor in inputs.items()}
