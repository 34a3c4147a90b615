"""Prints transformers' losses for a JSON file of configs, its schedules, and each family's default config as it saves it.

The weights, the tokens and the steps are those of `plain_losses` in tests/train/models.rs.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM


def values(name: str, shape: list[int]) -> torch.Tensor:
    """As `values` in tests/train/common.rs."""
    index = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    gain = 1.0 if len(shape) == 1 and name.endswith("weight") else 0.0
    return ((index.square() * 0.37 + sum(name.encode())).sin() * 0.5 + gain).float().view(shape)


def initial(name: str, shape: list[int]) -> torch.Tensor:
    """The example keeps the experts' gate and up projections apart, and names each stack as a weight."""
    if name.endswith("experts.gate_up_proj"):
        half = [shape[0], shape[1] // 2, shape[2]]
        return torch.cat([values(name.replace("gate_up", part) + ".weight", half) for part in ("gate", "up")], 1)
    return values(name + ".weight" if ".experts." in name else name, shape)


def build(config: dict[str, Any]) -> Any:
    # From a file, since only then does a Mistral with layer_types become a Ministral.
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        parsed = AutoConfig.from_pretrained(folder)
    # The grouped kernel refuses such narrow experts.
    model = AutoModelForCausalLM.from_config(parsed, experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(initial(name, list(parameter.shape)))
    return model


def losses(config: dict[str, Any]) -> list[float]:
    model, tokens = build(config), torch.arange(33).square() % 37
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.01)
    found = []
    for _ in range(3):
        loss = torch.nn.functional.cross_entropy(model(tokens[:-1].view(4, 8)).logits.flatten(0, 1), tokens[1:])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        found.append(round(loss.item(), 6))
    return found


def schedule(name: str) -> list[float]:
    """The share of the full rate at each of ten steps, of which three warm up."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = transformers.get_scheduler("constant_with_warmup" if name == "constant" else name, optimizer, 3, 10)
    return [round(scheduler.lr_lambdas[0](step), 6) for step in range(10)]


def section(entries: dict[str, Any]) -> str:
    """A JSON object with an entry on each line."""
    return "{\n" + ",\n".join(f'    "{name}": {json.dumps(entry)}' for name, entry in entries.items()) + "\n  }"


def main() -> None:
    configs = json.loads(Path(sys.argv[1]).read_text())
    families = sorted({config["model_type"] for config in configs.values()} | {"ministral"})
    by_model = section({name: losses(config) for name, config in configs.items()})
    defaults = section({family: AutoConfig.for_model(family).to_dict() for family in families})
    schedules = section({name: schedule(name) for name in ("constant", "linear", "cosine")})
    print(f'{{\n  "version": "{transformers.__version__}",\n  "losses": {by_model},\n  "schedules": {schedules},')
    print(f'  "defaults": {defaults}\n}}')


if __name__ == "__main__":
    main()
