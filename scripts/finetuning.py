"""Times a fine-tuning step of SmolLM2-135M in the example and in transformers.

A machine's speed can drift by a factor of two within a minute. So the jobs that are compared take turns, step by step,
and each is stopped while another runs. The jobs that take turns need about 20 GB of memory together.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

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


def in_turns(jobs: Mapping[str, Job], steps: int = STEPS) -> results.Figures:
    """Each job's median time for a step, and its last loss. All the jobs are in memory at once."""
    running: dict[str, list[subprocess.Popen[bytes]]] = {name: [] for name in jobs}
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    losses: dict[str, float] = {}
    with ExitStack() as stack:
        for step in range(steps):
            for name, processes in running.items():
                if step == 0:
                    for command in jobs[name]:
                        process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
                        processes.append(stack.enter_context(process))
                        stack.callback(send, [process], signal.SIGKILL)
                began = time.perf_counter()
                send(processes, signal.SIGCONT)
                line = next(iter(processes[0].stdout or ()), None)
                seconds[name].append(time.perf_counter() - began)
                if step < steps - 1:
                    send(processes, signal.SIGSTOP)
                if line is None or (step == steps - 1 and any(process.wait() for process in processes)):
                    sys.exit(f"error: {name} failed")
                losses[name] = json.loads(line)["loss"]
    return {name: {"seconds": statistics.median(seconds[name][1:]), "loss": losses[name]} for name in jobs}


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
