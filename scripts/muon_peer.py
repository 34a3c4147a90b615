"""Prints what `torch.optim.Muon` makes of a wide and a tall matrix in three steps, as JSON.

The matrices, the gradients and the settings are those of `muon_matches_pytorchs` in tests/train/muon.rs.
"""

import json
from typing import Any

import torch

from reference_peer import values

SHAPES = {"tall": [12, 5], "wide": [6, 8]}
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "unusual": {
        "momentum": 0.5,
        "nesterov": False,
        "weight_decay": 0,
        "ns_steps": 3,
        "adjust_lr_fn": "match_rms_adamw",
    },
}


def trained(settings: dict[str, Any]) -> list[float]:
    matrices = {name: values(name, shape).requires_grad_() for name, shape in SHAPES.items()}
    optimizer = torch.optim.Muon(matrices.values(), lr=0.1, **settings)
    for step in range(3):
        for name, matrix in matrices.items():
            matrix.grad = values(f"{name}{step}", SHAPES[name])
        optimizer.step()
    return [round(value, 5) for matrix in matrices.values() for value in matrix.flatten().tolist()]


if __name__ == "__main__":
    print(json.dumps({name: trained(settings) for name, settings in SETTINGS.items()}))
