"""Prints what transformers makes of the tiny chats in a folder of fixtures, one row at a time and without packing.

Each step trains on all rows, and every token that counts has the same weight.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerFast

from reference_peer import build

IGNORED = -100
LR, STEPS = 1e-2, 3
# The model, the optimizer and its weight decay.
RUNS = [("llama", "adamw", 0.01), ("gpt2", "adamw", 2.0), ("llama", "sgd", 0.5), ("llama", "muon", 0.01)]


def labelled(tokenizer: Any, row: dict[str, Any]) -> tuple[list[int], list[int]]:
    """A row's tokens, and its labels."""
    if "messages" not in row:
        ids = tokenizer(row.get("text", "") + row.get("prompt", "") + row.get("completion", "") + "</s>").input_ids
        start = len(tokenizer(row.get("prompt", "")).input_ids)
        return ids, [IGNORED] * start + ids[start:]

    def encode(count: int, prompts: bool) -> list[int]:
        text = tokenizer.apply_chat_template(row["messages"][:count], tokenize=False, add_generation_prompt=prompts)
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    ids = encode(len(row["messages"]), False)
    labels = [IGNORED] * len(ids)
    for index, message in enumerate(row["messages"]):
        if message["role"] == "assistant":
            answer = slice(len(encode(index, True)), len(encode(index + 1, False)))
            labels[answer] = ids[answer]
    return ids, labels


def optimizers(model: Any, name: str, decay: float) -> list[Any]:
    if name == "sgd":
        return [torch.optim.SGD(model.parameters(), lr=LR, momentum=0.9, weight_decay=decay)]
    matrices = {key: it for key, it in model.named_parameters() if name == "muon" and it.dim() == 2 and "layers" in key}
    others = [it for key, it in model.named_parameters() if key not in matrices]
    found: list[Any] = [torch.optim.AdamW(others, lr=LR, weight_decay=decay)]
    if matrices:
        found.append(torch.optim.Muon(list(matrices.values()), LR, decay, adjust_lr_fn="match_rms_adamw"))
    return found


def train(model: Any, updaters: list[Any], rows: list[tuple[list[int], list[int]]]) -> dict[str, Any]:
    counted = sum(label != IGNORED for _, labels in rows for label in labels[1:])
    losses, norms = [], []
    for _ in range(STEPS):
        model.zero_grad()
        loss = torch.zeros([])
        for ids, labels in rows:
            logits = model(torch.tensor([ids])).logits[0, :-1]
            loss = loss + torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum") / counted
        torch.autograd.backward(loss)
        losses.append(round(loss.item(), 6))
        norms.append(round(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item(), 6))
        for updater in updaters:
            updater.step()
    return {"loss": losses, "grad_norm": norms, "counted_tokens": counted}


def main() -> None:
    fixtures = Path(sys.argv[1])
    chats, configs = fixtures / "chats", json.loads((fixtures / "models.json").read_text())
    tokenizer = PreTrainedTokenizerFast.from_pretrained(chats)
    rows = [labelled(tokenizer, json.loads(line)) for line in (chats / "rows.jsonl").read_text().splitlines()]
    answers: dict[str, Any] = {}
    for family, name, decay in RUNS:
        model = build(configs[family])
        answers[f"{family} {name} {decay}"] = train(model, optimizers(model, name, decay), rows)
    chat, template = json.loads((chats / "tools.json").read_text()), (chats / "tools.jinja").read_text()
    answers["tools"] = tokenizer.apply_chat_template(
        chat["messages"], tools=chat["tools"], chat_template=template, tokenize=False
    )
    print("{\n" + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in answers.items()) + "\n}")


if __name__ == "__main__":
    main()
