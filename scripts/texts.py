"""Measures what a large text costs the fine-tuning example: the time until it trains, and its processes' peak memory.

The model is a tiny GPT-2 with the real tokenizer, so that the text is all that takes time and memory.
"""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import environment
import finetuning
from results import Figures

WIDTH = 8
# The example tokenizes only as far as its steps reach. These reach the end of any text.
ENDLESS = ("--steps", "1000000000")


def write_tiny_model(example: Path, folder: Path) -> None:
    """Exports distilgpt2 for its tokenizer, and replaces its weights by one narrow block of zeros."""
    environment.output(example, "--steps", "1", "--json", "--export", folder)
    config = json.loads((folder / "config.json").read_text()) | {"n_embd": WIDTH, "n_head": 2, "n_layer": 1}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"wte.weight": [config["vocab_size"], WIDTH], "wpe.weight": [config["n_positions"], WIDTH]}
    for norm in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        shapes |= {f"{norm}.weight": [WIDTH], f"{norm}.bias": [WIDTH]}
    linears = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name, (inputs, outputs) in linears.items():
        shapes |= {f"h.0.{name}.weight": [inputs * WIDTH, outputs * WIDTH], f"h.0.{name}.bias": [outputs * WIDTH]}
    tensors, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        tensors[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(tensors).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(end))


def write_text(path: Path, megabytes: int) -> None:
    """Repeats this crate's source code and docs up to that size."""
    files = sorted([*environment.ROOT.glob("src/**/*.rs"), *environment.ROOT.glob("docs/*.md")])
    sample = "".join(file.read_text(encoding="utf-8") for file in files).encode("ascii", "ignore")
    size = megabytes * 10**6
    with path.open("wb") as text:
        for start in range(0, size, len(sample)):
            text.write(sample[: size - start])


def three_steps(command: finetuning.Command, cache: Path) -> dict[str, float]:
    """The time until the third step ends, and the largest rank's peak by then."""
    began, env = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": str(cache)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env, start_new_session=True) as launcher:
        try:
            if not all(next(iter(launcher.stdout or ()), None) for _ in range(3)):
                sys.exit(f"error: {' '.join(map(str, command))} failed")
            seconds = time.perf_counter() - began
            return {"seconds": seconds, "bytes": max(finetuning.resident(launcher.pid, "VmHWM"))}
        finally:
            finetuning.send([launcher], signal.SIGKILL)


def measure(example: Path, megabytes: int) -> Figures:
    """Runs on the default text, on a large one, and on the large one again with its tokens in the cache."""
    # Not in /tmp, which may itself be memory.
    with tempfile.TemporaryDirectory(dir=example.parent) as temporary:
        model, text, cache = (Path(temporary, name) for name in ("model", "text.txt", "cache"))
        write_tiny_model(example, model)
        write_text(text, megabytes)
        default: finetuning.Command = [example, "--model", model, "--json", *ENDLESS]
        large: finetuning.Command = [*default, "--text", text]
        runs = {"text/default": default, "text/large": large, "text/cached": large}
        return {name: three_steps(command, cache) for name, command in runs.items()}
