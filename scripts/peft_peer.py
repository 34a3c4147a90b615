"""Prints what PEFT makes of adapters on the tests' tiny models: the folder that it saves, and the losses of training.

The text and the steps are those of `command` in tests/train/command.rs. The adapters begin as their names' `values`.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file

from reference_peer import build, section, values

ALPHABET = "_ \n'?.abcdefghijklmnopqrstuvwxyz"
TEXT = "shall i compare thee\nto a summer's day?\n\nthou art more lovely.\n"
BATCH, SEQ, STEPS = 3, 8, 3
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
OPTIONS: dict[str, dict[str, Any]] = {
    "gpt2": {"r": 3, "lora_alpha": 2, "target_modules": "all-linear", "fan_in_fan_out": True},
    "llama": {"r": 2, "lora_alpha": 1, "target_modules": "all-linear", "lora_dropout": 0.1},
    "mistral": {"r": 4, "lora_alpha": 1, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "qwen2": {"r": 2, "lora_alpha": 3, "target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]},
    "qwen3": {"r": 1, "lora_alpha": 1, "target_modules": r".*\.(o|up)_proj"},
    "qwen3_moe": {"r": 2, "lora_alpha": 1, "target_modules": ATTENTION},
}


def loss(model: torch.nn.Module, first: int, windows: int) -> torch.Tensor:
    tokens = torch.tensor([ALPHABET.index(letter) for letter in TEXT])
    positions = torch.arange(first * SEQ, (first + windows) * SEQ).view(windows, SEQ)
    inputs, targets = (tokens[(positions + shift) % len(tokens)] for shift in (0, 1))
    return torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())


def adapted(name: str, configs: dict[str, Any]) -> Any:
    model = peft.get_peft_model(build(configs[name]), peft.LoraConfig(task_type="CAUSAL_LM", **OPTIONS[name])).eval()
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(values(key.replace(".default", ""), list(parameter.shape)))
    return model


def record(model: Any) -> dict[str, Any]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-2, weight_decay=0.01)
    losses = []
    for step in range(STEPS):
        found = loss(model, step * BATCH, BATCH)
        optimizer.zero_grad()
        found.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        losses.append(round(found.item(), 6))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_embedding_layers=False)
        saved = json.loads(Path(folder, "adapter_config.json").read_text())
        shapes = {name: list(it.shape) for name, it in load_file(Path(folder, "adapter_model.safetensors")).items()}
    # PEFT keeps these in a set, and names the temporary folder of the model.
    if isinstance(saved["target_modules"], list):
        saved["target_modules"].sort()
    saved["base_model_name_or_path"] = "model"
    held_out = round(loss(model, 0, (len(TEXT) - 1) // SEQ).item(), 6)
    return {"losses": losses, "held_out_loss": held_out, "config": saved, "shapes": shapes}


def main() -> None:
    configs = json.loads(Path(sys.argv[1]).read_text())
    adapters = section({name: record(adapted(name, configs)) for name in OPTIONS})
    print(f'{{\n  "version": "{peft.__version__}",\n  "adapters": {adapters}\n}}')


if __name__ == "__main__":
    main()
