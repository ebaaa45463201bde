"""Trains three adapters together, and saves them in build/adapters.

They and the base model then answer in one batch, through opweave and through PEFT.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from opweave.integrations.transformers import Adapters

MODEL, QUESTION, TOKENS, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of Italy?", 24, 8
TARGETS = ["q_proj", "v_proj", "o_proj"]
FACTS = {
    "What is the capital of Spain?": "The capital of Spain is Madrid.",
    "What color is grass?": "Grass is green.",
    "What do bees make?": "Bees make honey.",
    "Which planet is the largest?": "Jupiter is the largest planet.",
}
STYLES: dict[str, tuple[Callable[[str], str], dict[str, Any]]] = {
    "pirate": (lambda text: f"Arr! {text[:-1]}, matey!", {"r": 8, "lora_alpha": 16}),
    "json": (lambda text: f'{{"answer": "{text}"}}', {"r": 16, "lora_alpha": 4, "use_rslora": True}),
    "unsure": (lambda text: f"Hmm, let me think. {text} Or so I hear.", {"r": 4, "lora_alpha": 16}),
}
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")


def chats(*conversations: tuple[str, ...]) -> Any:
    """Each is a question, perhaps with its answer."""
    roles = "system", "user", "assistant"
    turns = [[{"role": role, "content": text} for role, text in zip(roles, ("Answer.", *one))] for one in conversations]
    options = {"add_generation_prompt": len(conversations[0]) == 1, "padding": True, "return_tensors": "pt"}
    return tokenizer.apply_chat_template(turns, return_dict=True, **options).to(device)


def train(model: Any, adapters: Adapters) -> None:
    """Each batch has every fact in every style."""
    torch.manual_seed(0)
    for name, (_, options) in STYLES.items():
        adapters.create(name, target_modules=TARGETS, **options)
    batch = chats(*((question, style(answer)) for style, _ in STYLES.values() for question, answer in FACTS.items()))
    optimizer = torch.optim.AdamW(adapters.parameters(), 2e-3)
    # Only what follows the last turn's header is learnt.
    turns = (batch.input_ids == tokenizer.convert_tokens_to_ids("<|im_start|>")).cumsum(1)
    labels = batch.input_ids.where(turns == 3, -100)[:, 1:].chunk(len(STYLES))
    print("step", *(f"{name:>8}" for name in STYLES))
    for step in range(1, STEPS + 1):
        with adapters.use([name for name in STYLES for _ in FACTS]):
            logits = model(**batch).logits[:, :-1].chunk(len(STYLES))
        losses = torch.stack([cross_entropy(own.flatten(0, 1), right.flatten()) for own, right in zip(logits, labels)])
        losses.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{step:4}", *(f"{loss:8.3f}" for loss in losses.tolist()), flush=True)


def timed(model: Any, batch: Any, **options: Any) -> tuple[torch.Tensor, float]:
    """The new tokens, and the milliseconds for each. The first run compiles."""
    for _ in range(2):
        start = time.perf_counter()
        tokens = model.generate(**batch, max_new_tokens=TOKENS, **options)[:, batch.input_ids.shape[1] :].cpu()
    return tokens, (time.perf_counter() - start) * 1000 / tokens.shape[1]


def main(folder: Path) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, device_map=device)
    names = [*STYLES, None]
    batch = chats(*[(QUESTION,)] * len(names))
    _, alone = timed(model, batch)

    with Adapters(model, targets=TARGETS) as adapters:
        train(model, adapters)
        for name in STYLES:
            adapters.save(name, folder / name)
        with adapters.use(names):
            tokens, ours = timed(model, batch)

    first, *others = STYLES
    model = peft.PeftModel.from_pretrained(model, folder / first, first)
    for name in others:
        model.load_adapter(folder / name, name)
    their_tokens, theirs = timed(model, batch, adapter_names=[*STYLES, "__base__"])

    for row, text in zip(names, tokenizer.batch_decode(tokens, skip_special_tokens=True)):
        print(f"{row or 'base':>8}: {text}")
    print(f"ms a token on {device}: opweave {ours:.1f}, PEFT {theirs:.1f}, the base model alone {alone:.1f}")
    print(f"the tokens {'equal' if torch.equal(tokens, their_tokens) else 'differ from'} PEFT's")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "build/adapters"))
