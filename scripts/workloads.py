"""Runs the workloads of each group of scripts/bench, and returns our figures and PyTorch's."""

import json
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chats
import decoding
import environment
import finetuning
import peaks
import targets
import texts
from environment import json_lines
from results import Figures

# The dev profile already optimises the dependencies, and another profile would compile torch-sys again.
RELEASE = ("opt-level=3", "debug-assertions=false", "overflow-checks=false", "incremental=false", "codegen-units=1")
EXAMPLE = "--example=finetune"
PROGRAMS = {
    **dict.fromkeys(("finetune", "lora", "sharding", "overlap", "memory", "longest"), (EXAMPLE,)),
    **dict.fromkeys(("decoding", "text", "auto_plan", "traffic"), (EXAMPLE,)),
    **{group: (f"--bench={group}",) for group in ("dispatch", "loss", "collectives")},
    **{group: (f"--bench={group}",) for group in ("sequences", "pipeline", "experts")},
    "products": (EXAMPLE, "--bench=products"),
    "head_loss": ("--bench=loss",),
    "step": ("--bench=step", "--bench=products"),
    "leak": ("--bench=scaling",),
    "first_build": (),
}
# The groups that pytorch_peer.py has too.
OF_PEER = ("dispatch", "collectives", "loss", "step", "pipeline")


@dataclass(frozen=True)
class Settings:
    """The options of single groups. `scripts/bench --help` describes them."""

    fsdp: bool
    gib: float
    setups: list[str]
    megabits: int
    megabytes: int
    example_flags: list[str]


def by_name(lines: list[dict[str, Any]]) -> Figures:
    figures: Figures = {}
    for line in lines:
        figures.setdefault(line.pop("name"), {}).update(line)
    return figures


def criterion(bench: Path, *filters: str) -> list[dict[str, Any]]:
    """The medians of one run, in a folder of its own so that no older figure can slip in."""
    with tempfile.TemporaryDirectory() as home:
        printed = json_lines(bench, "--bench", "--noplot", *filters, env={"CRITERION_HOME": home})
        return printed + [
            {
                "name": json.loads((folder / "benchmark.json").read_text())["full_id"],
                "seconds": json.loads((folder / "estimates.json").read_text())["median"]["point_estimate"] / 1e9,
            }
            for folder in Path(home).rglob("new")
        ]


def cpu() -> tuple[str, dict[str, float]]:
    """The CPU's name, and the facts about it on which targets depend."""
    info = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    flags = info.get("flags", info.get("Features", "")).split()
    has = {"AVX-512": "avx512f" in flags, "bf16": not {"avx512_bf16", "bf16"}.isdisjoint(flags)}
    kind = [f"{key} {info[key]}" for key in ("cpu family", "model") if key in info] + [it for it in has if has[it]]
    facts: dict[str, float] = {"amd_avx512": has["AVX-512"] and info.get("vendor_id") == "AuthenticAMD"}
    return f"{info.get('model name', 'Unnamed')} ({', '.join(kind)})", facts | {"bf16": has["bf16"]}


def rivalled() -> tuple[str, ...]:
    return targets.rivalled({"cpu": cpu()[1]})


def build(groups: list[str]) -> dict[str, Path]:
    """Builds all programs at once: cargo puts every build of the example at the same path."""
    programs = sorted({program for group in groups for program in PROGRAMS[group]})
    settings = [f"--config=profile.dev.package.tch-dtensor.{setting}" for setting in RELEASE]
    return environment.build("build", *settings, *programs) if programs else {}


def fine_tune(example: Path, our_modes: tuple[str, ...], their_modes: tuple[str, ...]) -> tuple[Figures, Figures]:
    ours: Figures = {}
    theirs: Figures = {}
    for precision in rivalled():
        jobs = {mode: [finetuning.ours(example, precision, mode)] for mode in our_modes}
        jobs |= {f"PyTorch's {mode}": [finetuning.theirs(precision, mode)] for mode in their_modes}
        figures = finetuning.in_turns(jobs)
        ours |= {f"finetune/{precision}/{mode}": figures[mode] for mode in our_modes}
        beside = {"our_seconds": figures["dp"]["seconds"]}
        theirs |= {f"finetune/{precision}/{mode}": figures[f"PyTorch's {mode}"] | beside for mode in their_modes}
    return ours, theirs


def unaided_bf16(example: Path) -> Figures:
    """Our bf16 beside our f32, where PyTorch's is not timed."""
    names = {"bf16": "finetune/bf16/dp", "f32": "finetune/bf16/dp_in_f32"}
    jobs = {name: [finetuning.ours(example, it, "dp")] for it, name in names.items()}
    return {} if "bf16" in rivalled() else finetuning.in_turns(jobs)


def peer(group: str) -> Figures:
    """Each group gets new processes, whose peak memory no other workload has raised."""
    python, env = environment.peer()
    return by_name(json_lines(python, environment.ROOT / "scripts/pytorch_peer.py", group, env=env))


def traffic(example: Path) -> Figures:
    """Prints the mesh that the example recommends for a model too large to run, and measures that planning."""
    flags = "--estimate --device cuda --ranks 1024 --memory 80 --batch 1024 --seq 4096 --precision bf16"
    began = time.perf_counter()
    printed, peak = peaks.output_and_peak(example, "--model", environment.ROOT / "benches/llama-70b", *flags.split())
    seconds = time.perf_counter() - began
    print(f"A Llama of 70 billion parameters, with {flags}:\n\n{printed}")
    return {"traffic": {"seconds": seconds, "bytes": peak}}


def first_build() -> Figures:
    """Builds the example into an empty folder. Downloads are not timed.

    Two thirds of the CPU time optimise code in which a run spends time. The largest units are torch-sys's C++, this
    crate's Rust and C++, and the tokenizer's crates; `cargo build --example finetune --timings` lists them all.
    """
    environment.prepare()
    environment.run("cargo", "fetch")
    # Not in /tmp, which may be a small part of memory.
    environment.CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=environment.CACHE) as folder:
        began = time.perf_counter()
        environment.run("cargo", "build", EXAMPLE, "--target-dir", folder)
        return {"first_build": {"seconds": time.perf_counter() - began}}


def our_side(group: str, programs: dict[str, Path], settings: Settings) -> Figures:
    match group:
        case "products":
            steps = {f"finetune/{it}/dp": [finetuning.ours(programs["finetune"], it, "dp")] for it in rivalled()}
            alone = criterion(programs["products"], f"^finetune/({'|'.join(rivalled())})/")
            return by_name(alone) | finetuning.in_turns(steps)
        case "overlap":
            on_link: Figures = {}
            for way in ("dp", "fsdp"):
                example = [*finetuning.ours(programs["finetune"], "f32", way), *settings.example_flags]
                on_link |= finetuning.on_slow_link(f"overlap/{way}", example, settings.megabits)
            return on_link
        case "loss" | "head_loss":
            head = ("head_loss/fused", "head_loss/separate")
            names = {"loss": (targets.LOSS, f"{targets.LOSS}/for_logits"), "head_loss": head}[group]
            footprints = [line for name in names for line in json_lines(programs["loss"], "--footprint", name)]
            return by_name(footprints + criterion(programs["loss"], f"^{group}/"))
        case "step":
            return by_name(criterion(programs["step"]) + criterion(programs["products"], "^step/"))
        case "sequences" | "pipeline" | "experts":
            return by_name(json_lines(programs[group], "--footprint") + criterion(programs[group]))
        case "memory":
            return peaks.by_ranks(programs["finetune"], settings.fsdp, settings.example_flags)
        case "leak":
            return by_name(json_lines(programs["scaling"]))
        case "text":
            return texts.measure(programs["finetune"], settings.megabytes)
        case "auto_plan":
            written = finetuning.ours(programs["finetune"], "f32", "tp")
            auto = [*written, "--plan=auto", "--dp=1", "--cp=1", "--pp=1", "--accumulate=1"]
            return finetuning.in_turns({"plan/written": [written], "plan/auto": [auto]})
        case "traffic":
            return traffic(programs["finetune"])
        case "first_build":
            return first_build()
        case _:
            return by_name(criterion(programs[group]))


def both_sides(group: str, programs: dict[str, Path], settings: Settings) -> tuple[Figures, Figures]:
    """Our figures and PyTorch's."""
    print(f"Measuring {group}", file=sys.stderr)
    if group == "finetune":
        # All of PyTorch's jobs would not fit into memory at once, so ours takes turns with two at a time.
        ours, theirs = fine_tune(programs["finetune"], ("dp",), targets.THEIR_MODES[:2])
        theirs |= fine_tune(programs["finetune"], ("dp",), targets.THEIR_MODES[2:])[1]
        ours |= unaided_bf16(programs["finetune"])
    elif group == "lora":
        ours, theirs = chats.measure(programs["finetune"], rivalled()[-1])
    elif group == "decoding":
        ours, theirs = decoding.measure(programs["finetune"], rivalled())
    elif group == "sharding":
        ours, theirs = fine_tune(programs["finetune"], ("tp", "dp", "fsdp"), ("fsdp",))
    elif group == "longest":
        ours, theirs = peaks.longest_sequences(programs["finetune"], settings.setups, settings.gib)
    else:
        ours, theirs = our_side(group, programs, settings), peer(group) if group in OF_PEER else {}
    return ours | {"cpu": cpu()[1]}, theirs
