"""Times greedy decoding of SmolLM2-135M in the example, in transformers and, if `llama-bench` is installed, in llama.cpp.

A time is the mean of each token after the first, which leaves out loading and the prompt.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import environment
from results import Figures
from targets import GENERATE_MODES

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "Once upon a time, in a small village at the edge of a great forest,"
TOKENS = 128
FLAGS = ("--model", MODEL, "--prompt", PROMPT, "--max-new-tokens", str(TOKENS))


def ours(example: Path, precision: str) -> tuple[dict[str, float], str]:
    """Our figures, and the prompt with its completion."""
    command = [str(example), *FLAGS, "--steps", "0", "--temperature", "0", "--precision", precision]
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    summary = re.search(r"^(\d+) tokens: .* then ([\d.]+) ms each$", done.stderr, re.MULTILINE)
    if done.returncode or not summary:
        sys.exit(f"error: decoding failed: {done.stderr}")
    return {"seconds": float(summary[2]) / 1e3, "tokens": int(summary[1])}, done.stdout.removesuffix("\n")


def llama_cpp(precision: str, prompt_tokens: int) -> dict[str, float]:
    """llama-bench computes as many tokens at the same positions, but chooses none."""
    python, env = environment.peer("transformers", "gguf")
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "model.gguf")
        environment.run(python, environment.ROOT / "scripts/gguf_peer.py", MODEL, precision, weights, env=env)
        sizes = ["--n-prompt", "0", "--n-depth", str(prompt_tokens), "--n-gen", str(TOKENS - 1)]
        options = ["--threads", "2", "--repetitions", "1", "--output", "json"]
        [result] = json.loads(environment.output("llama-bench", "--model", weights, *sizes, *options))
    return {"seconds": 1 / result["avg_ts"]}


def measure(example: Path, precisions: tuple[str, ...]) -> tuple[Figures, Figures]:
    """Our figures and the peers'."""
    python, env = environment.peer("transformers")
    script = environment.ROOT / "scripts/decoding_peer.py"
    our_side: Figures = {}
    their_side: Figures = {}
    for precision in precisions:
        name = f"decoding/{precision}"
        our_side[name], text = ours(example, precision)
        for mode in GENERATE_MODES:
            [line] = environment.json_lines(python, script, mode, *FLAGS, "--precision", precision, env=env)
            line["differs"] = line.pop("text") != text
            their_side[f"{name}/{mode}"] = line
        if shutil.which("llama-bench"):
            their_side[f"{name}/llama.cpp"] = llama_cpp(precision, line["prompt_tokens"])
    return our_side, their_side
