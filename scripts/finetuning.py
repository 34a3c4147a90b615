"""Times a fine-tuning step of SmolLM2-135M in the example and in transformers.

A machine's speed can drift by a factor of two within a minute. So the jobs that are compared take turns, step by step,
and each is stopped while another runs. The jobs that take turns need about 20 GB of memory together.
"""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import environment
import namespaces
import results

# The first is not timed.
STEPS = 8
MODEL = ("--model", "HuggingFaceTB/SmolLM2-135M", "--text", str(environment.ROOT / "LICENSE-APACHE"))
SIZES = ("--batch", "4", "--seq", "128", "--steps", str(STEPS))
FLAGS = {"tp": (), "dp": ("--dp", "2"), "fsdp": ("--dp", "2", "--fsdp")}

Command = Sequence[str | Path]
# Commands that run side by side. The first prints a line of JSON with the loss after each step.
Job = Sequence[Command]


def ours(example: Path, precision: str, mode: str, sizes: Sequence[str] = SIZES) -> Command:
    return [example, *MODEL, *sizes, *FLAGS[mode], "--precision", precision, "--json"]


def theirs(precision: str, mode: str, sizes: Sequence[str] = SIZES) -> Command:
    """`mode` is one of the script's, or such a mode followed by `_compiled`."""
    python, env = environment.peer("transformers")
    how = [mode.removesuffix("_compiled"), "--compile"] if mode.endswith("_compiled") else [mode]
    variables = [f"{name}={value}" for name, value in env.items()]
    script = environment.ROOT / "scripts/finetune_peer.py"
    return ["env", *variables, python, script, *how, *MODEL, *sizes, "--precision", precision]


def send(processes: Sequence[subprocess.Popen[bytes]], number: signal.Signals) -> None:
    """Signals these processes and their ranks."""
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, number)


def resident(pid: int, figure: str) -> list[int]:
    """A figure in /proc, such as the peak `VmHWM`, in bytes, of a process and its children while they run."""
    found = []
    with suppress(FileNotFoundError, ProcessLookupError):
        children = " ".join(file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children"))
        for member in (pid, *children.split()):
            found += re.findall(rf"{figure}:\s*(\d+) kB", Path(f"/proc/{member}/status").read_text())
    return [int(kibibytes) * 1024 for kibibytes in found]


def peak_of_job(pids: Sequence[int]) -> int:
    """The sum of the processes' peaks so far. They share the pages of libraries and other files, which count once."""
    peaks, of_files = ([it for pid in pids for it in resident(pid, figure)] for figure in ("VmHWM", "RssFile"))
    return sum(peaks) - sum(sorted(of_files)[:-1])


@dataclass
class Run:
    """What a job has printed for each step, each step's time, and its peak memory."""

    lines: list[dict[str, Any]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0


def take_turns(jobs: Mapping[str, Job], steps: int = 1) -> dict[str, Run]:
    """Runs the jobs to their ends, which must be after `steps` or more. All the jobs are in memory at once."""
    running: dict[str, list[subprocess.Popen[bytes]]] = {name: [] for name in jobs}
    runs = {name: Run() for name in jobs}
    with ExitStack() as stack:
        while running:
            for name, processes in list(running.items()):
                if not processes:
                    for command in jobs[name]:
                        process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
                        processes.append(stack.enter_context(process))
                        stack.callback(send, [process], signal.SIGKILL)
                run, began = runs[name], time.perf_counter()
                send(processes, signal.SIGCONT)
                line = next(iter(processes[0].stdout or ()), None)
                if line is None:
                    if len(run.lines) < steps or any(process.wait() for process in processes):
                        sys.exit(f"error: {name} failed")
                    del running[name]
                    continue
                run.seconds.append(time.perf_counter() - began)
                send(processes, signal.SIGSTOP)
                run.lines.append(json.loads(line))
                run.peak_bytes = max(run.peak_bytes, peak_of_job([process.pid for process in processes]))
    return runs


def in_turns(jobs: Mapping[str, Job], steps: int = STEPS) -> results.Figures:
    """Each job's median time for a step, and its last loss."""
    return {
        name: {"seconds": statistics.median(run.seconds[1:]), "loss": run.lines[-1]["loss"]}
        for name, run in take_turns(jobs, steps).items()
    }


def on_slow_link(name: str, example: Command, megabits: int) -> results.Figures:
    """Times a job on two hosts of one rank each, with and without overlap, and on shared memory.

    Overlap is the prefetch of FSDP units and the reduction of gradients during computation. The hosts are network
    namespaces, so the two cores that train also run the network.
    """
    with namespaces.hosts(megabits) as hosts:

        def job(overlap: int) -> Job:
            switch, port = f"TCH_DTENSOR_OVERLAP={overlap}", namespaces.PORT + overlap
            return [[*host, *namespaces.as_rank(rank, 2, port), switch, *example] for rank, host in enumerate(hosts)]

        # The first job also downloads the model, which the hosts could not.
        figures = in_turns({f"{name}/shared_memory": [example], f"{name}/off": job(0), f"{name}/on": job(1)})
    if figures[f"{name}/on"]["loss"] != figures[f"{name}/off"]["loss"]:
        sys.exit(f"error: overlap changed the last loss: {figures}")
    return figures
