"""Three adapters trained together on a real model, beside PEFT with one at a time."""

import torch
import transformers

from adapting import in_peft
from opweave.integrations.transformers import Adapters
from training import row_losses, trainable_in_peft

MODEL, STEPS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 20, 12
ADAPTERS = {
    "sql": (
        {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
        "SELECT name, count(*) FROM orders JOIN people USING (id) WHERE total > 100 GROUP BY name ORDER BY 2 DESC;",
    ),
    "verse": (
        {"r": 16, "lora_alpha": 4, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
        "The tide went out and left the boats asleep on mud, and gulls walked in between them, looking for a meal.",
    ),
    "french": (
        {"r": 4, "lora_alpha": 8, "target_modules": ["o_proj", "down_proj"], "rank_pattern": {"down_proj": 6}},
        "Le train part de la gare tous les matins avant sept heures, et il arrive au bord de la mer vers midi.",
    ),
}


def losses_in_training(model, parameters, batches):
    optimizer, found = torch.optim.AdamW(parameters, 3e-4), []
    for ids in batches:
        (losses := row_losses(model, ids)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(losses.detach())
    return torch.stack(found)


def test_losses_and_logits_are_pefts(device, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    texts = transformers.AutoTokenizer.from_pretrained(MODEL)([text for _, text in ADAPTERS.values()]).input_ids
    batches = torch.tensor([[ids[step % 8 :][:LENGTH] for ids in texts] for step in range(STEPS)], device=device)
    adapters = Adapters(model)
    for name, (fields, _) in ADAPTERS.items():
        adapters.create(name, **fields)
        adapters.save(name, tmp_path / "first" / name)
    with adapters.use(list(ADAPTERS)):
        ours = losses_in_training(model, adapters.parameters(), batches)
        with torch.no_grad():
            logits = model(batches[0]).logits
    assert (ours[16] < 0.9 * ours[0]).all()
    for row, name in enumerate(ADAPTERS):
        alone = trainable_in_peft(model, tmp_path / "first" / name)
        theirs = losses_in_training(alone, [one for one in alone.parameters() if one.requires_grad], batches[:, [row]])
        torch.testing.assert_close(ours[:, [row]], theirs, rtol=0, atol=2e-3)
        adapters.save(name, tmp_path / name)
        with torch.no_grad():
            torch.testing.assert_close(
                logits[[row]], in_peft(model, tmp_path / name)(batches[0, [row]]).logits, rtol=0, atol=1e-3
            )
