"""Measures the fine-tuning example's peak memory, and the longest sequence that trains within a limit.

A run's peak is the kernel's high-water mark of resident memory in the largest of its processes.
"""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import environment
import finetuning
from results import Figures
from targets import MEMORY_RANKS, SETUPS

# SmolLM2-135M takes no more tokens than this.
MOST_TOKENS = 8192
THEIR_SETUPS = {"plain": (), "checkpointing": ("--checkpointing",)}


def output_and_peak(*command: str | Path) -> tuple[str, int]:
    """What the command prints, and the greatest peak in bytes among its processes."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        printed = "".join(process.stdout or ())
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: {' '.join(map(str, command))} failed")
    return printed, usage.ru_maxrss * 1024


def peak_bytes(*command: str | Path) -> int:
    return output_and_peak(*command)[1]


def estimated(*command: str | Path) -> int:
    printed = environment.output(*command, "--estimate")
    _, number, unit = next(line for line in printed.splitlines() if line.startswith("peak")).split()
    return round(float(number) * (1 << 10 * "BKMGT".index(unit[0])))


def by_ranks(example: Path, fsdp: bool, flags: Sequence[str]) -> Figures:
    """The peak of each run above that of a process which only prints its help, and the example's own estimate.

    A sharded run builds the model, loads its weights, takes two steps and saves a checkpoint. A plain run cannot save.
    The estimate counts only tensors, so it is lower than the peak.
    """
    idle = peak_bytes(example, "--help")
    run: list[str | Path] = [example, "--steps", "2", "--json", *flags]
    figures: Figures = {"memory/idle": {"bytes": idle}, "memory/plain": {"bytes": peak_bytes(*run, "--plain") - idle}}
    for ranks in MEMORY_RANKS:
        mesh = ["--ranks", str(ranks), *(["--dp", str(ranks), "--fsdp"] if fsdp else [])]
        # Not in /tmp, which may itself be memory.
        with tempfile.TemporaryDirectory(dir=example.parent) as folder:
            peak = peak_bytes(*run, *mesh, "--save", folder) - idle
        figures[f"memory/{ranks}"] = {"bytes": peak, "estimate": estimated(example, *flags, *mesh)}
    return figures


def longest(peak: Callable[[int], int], limit: float, most: int, grain: int = 256) -> int:
    """The greatest multiple of `grain` up to `most` whose peak is within the limit, or 0.

    Long runs take minutes, so each guess is where the line through the last two peaks meets the limit.
    """
    fits, fails = 0, most + grain
    tried: list[tuple[int, int]] = []
    guess = 4 * grain
    while fails - fits > grain:
        tokens = min(max(guess // grain * grain, fits + grain), fails - grain)
        tried.append((tokens, peak(tokens)))
        fits, fails = (tokens, fails) if tried[-1][1] <= limit else (fits, tokens)
        (before, lower), (_, higher) = tried[-2:][0], tried[-1]
        slope = (higher - lower) / (tokens - before or 1)
        guess = tokens + int((limit - higher) / slope) if slope > 0 else 2 * tokens
    return fits


def longest_sequences(example: Path, setups: Sequence[str], gib: float) -> tuple[Figures, Figures]:
    """For these setups of ours and for PyTorch's, the most tokens on which SmolLM2-135M trains, and the peak there.

    A run takes two steps on one sequence, so that the second step has the optimizer's state.
    """

    def search(setup: str) -> dict[str, float]:
        @functools.cache
        def peak(tokens: int) -> int:
            sizes = ("--batch", "1", "--seq", str(tokens), "--steps", "2")
            if setup in SETUPS:
                found = peak_bytes(*finetuning.ours(example, "f32", "tp", sizes), *SETUPS[setup])
            else:
                found = peak_bytes(*finetuning.theirs("f32", "single", sizes), *THEIR_SETUPS[setup])
            print(f"{setup}: {tokens} tokens take {found / 2**30:.2f} GiB", file=sys.stderr)
            return found

        tokens = longest(peak, gib * 2**30, MOST_TOKENS)
        return {"tokens": tokens, "bytes": tokens and peak(tokens)}

    ours = {f"longest/{setup}": search(setup) for setup in setups}
    return ours, {f"longest/{setup}": search(setup) for setup in THEIR_SETUPS}
