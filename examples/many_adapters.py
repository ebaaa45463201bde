"""Three adapters and the base model answer in one batch, through opweave and then through PEFT.

The first run trains the adapters with PEFT, for a few steps each, and keeps them in build/adapters.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from opweave.integrations.transformers import Adapters

MODEL, QUESTION, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of Italy?", 24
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


def base_model() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, device_map=device)


def chats(*conversations: tuple[str, ...]) -> Any:
    """Each is a question, perhaps with its answer."""
    roles = "system", "user", "assistant"
    turns = [[{"role": role, "content": text} for role, text in zip(roles, ("Answer.", *one))] for one in conversations]
    options = {"add_generation_prompt": len(conversations[0]) == 1, "padding": True, "return_tensors": "pt"}
    return tokenizer.apply_chat_template(turns, return_dict=True, **options).to(device)


def train(style: Callable[[str], str], options: dict[str, Any], folder: Path) -> None:
    torch.manual_seed(0)
    model = peft.get_peft_model(base_model(), peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", **options))
    batch = chats(*((question, style(answer)) for question, answer in FACTS.items()))
    optimizer = torch.optim.AdamW((weight for weight in model.parameters() if weight.requires_grad), 1e-3)
    # Only what follows the last turn's header is learnt.
    turns = (batch.input_ids == tokenizer.convert_tokens_to_ids("<|im_start|>")).cumsum(1)
    for _ in range(12):
        model(**batch, labels=batch.input_ids.where(turns == 3, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(str(folder))


def timed(model: Any, batch: Any, **options: Any) -> tuple[torch.Tensor, float]:
    """The new tokens, and the milliseconds for each. The first run compiles."""
    for _ in range(2):
        start = time.perf_counter()
        tokens = model.generate(**batch, max_new_tokens=TOKENS, **options)[:, batch.input_ids.shape[1] :].cpu()
    return tokens, (time.perf_counter() - start) * 1000 / tokens.shape[1]


def main(folder: Path) -> None:
    for name, (style, options) in STYLES.items():
        if not (folder / name / "adapter_config.json").exists():
            print(f"training {name}", flush=True)
            train(style, options, folder / name)
    model, names = base_model(), [*STYLES, None]
    batch = chats(*[(QUESTION,)] * len(names))
    _, alone = timed(model, batch)

    with Adapters(model) as adapters:
        for name in STYLES:
            adapters.load(name, folder / name)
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
