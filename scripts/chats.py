"""Measures LoRA on chats in the example and in TRL: the answer tokens that each trains on in a second, and its memory.

All jobs make two passes over the same chats, and take turns step by step. The first pass, in which PyTorch compiles, is
not timed. Each side packs the chats in its own way, so the steps differ, but the passes do not. The jobs need about
14 GB of memory together.
"""

import json
import random
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

import environment
import finetuning
from results import Figures
from targets import TRL_MODES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = 24
SIZES = ("--lora", "16", "--batch", "2", "--seq", "512", "--epochs", "2")


def write_chats(path: Path) -> None:
    """Chats of one to three exchanges, in words of the licence. Most turns are short, and a few are long."""
    words, generator = (environment.ROOT / "LICENSE-APACHE").read_text(encoding="utf-8").split(), random.Random(0)

    def turn(role: str, most_words: int) -> dict[str, str]:
        count = 3 + int(most_words * generator.random() ** 2)
        start = int(generator.random() * (len(words) - count))
        return {"role": role, "content": " ".join(words[start : start + count])}

    with path.open("w", encoding="utf-8") as file:
        for index in range(CHATS):
            exchanges = 1 + index % 3
            turns = [("user", 120 // exchanges), ("assistant", 240 // exchanges)] * exchanges
            print(json.dumps({"messages": [turn(*it) for it in turns]}), file=file)


def of_last_pass(tokens: Sequence[int], seconds: Sequence[float]) -> dict[str, float]:
    """The answer tokens and the time of the second of two passes, from those of each step."""
    first = next(step for step in range(len(tokens)) if 2 * sum(tokens[:step]) >= sum(tokens))
    return {"tokens": sum(tokens[first:]), "seconds": sum(seconds[first:])}


def theirs(mode: str, flags: finetuning.Command) -> finetuning.Job:
    """DDP's ranks are started without torchrun, whose process would count as their memory."""
    python, env = environment.trl()
    variables = [f"{name}={value}" for name, value in env.items()]
    compiles = ["--compile"] if mode.endswith("_compiled") else []
    command = [python, environment.ROOT / "scripts/trl_peer.py", *flags, *compiles]
    if mode.startswith("single"):
        return [["env", *variables, *command]]
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables += ["MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free.getsockname()[1]}", "GLOO_SOCKET_IFNAME=lo"]
    variables += ["WORLD_SIZE=2", "LOCAL_WORLD_SIZE=2", "OMP_NUM_THREADS=1"]
    return [["env", *variables, f"RANK={rank}", f"LOCAL_RANK={rank}", *command] for rank in range(2)]


def measure(example: Path, precision: str) -> tuple[Figures, Figures]:
    """Our figures and TRL's."""
    with tempfile.TemporaryDirectory() as folder:
        data, metrics = Path(folder, "chats.jsonl"), Path(folder, "metrics.jsonl")
        write_chats(data)
        flags: finetuning.Command = ["--model", MODEL, "--data", data, *SIZES, "--precision", precision]
        ours: finetuning.Job = [[example, *flags, "--dp", "2", "--json", "--metrics", metrics]]
        runs = finetuning.take_turns({"ours": ours} | {mode: theirs(mode, flags) for mode in TRL_MODES})
        runs["ours"].lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    figures = {
        f"lora/{name}": of_last_pass([it["counted_tokens"] for it in run.lines], run.seconds)
        | {"bytes": run.peak_bytes}
        for name, run in runs.items()
    }
    return {"lora": figures.pop("lora/ours")}, figures
