"""The tests that run on a GPU, real or emulated."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import environment
import libtest

TARGETS = ("--lib", "--test=loss", "--test=train", "--test=gpu")
# A real GPU that meets a bad index can no longer be used by that process.
BAD_INDICES = "what_one_device_refuses"
# Tests that start the example many times to see what it makes of files and flags, which no device changes.
OF_FILES_ALONE = (
    *("hub::", "tokenizing::", "bad_input", "files_as_others", "an_estimate_needs", "git_lfs", "an_ignored_key"),
    *("another_head", "stays_tied", "only_the_same_run", "a_schedule_sets", "ends_in_its_export", "different_paths"),
    *("overwriting::", "does_not_share_its_folder", "lora::bad_flags", "only_on_its_own_base", "destroys_neither"),
    *("lora::the_estimate",),
)
# Seconds after which a suite counts as hung.
LIMIT = 600


@dataclass(frozen=True)
class Suite:
    name: str
    program: str
    arguments: tuple[str, ...] = ()
    gpus: int = 1
    needs_emulator: bool = False
    # Whether the quick tier runs it too.
    quick: bool = False


SUITES = (
    Suite("attention, random values, autocast", "gpu", ("--skip=journal::", "--skip=nccl::"), quick=True),
    Suite("training and failures on NCCL", "gpu", ("nccl::", "--skip=emulated::"), gpus=2),
    Suite("faults of NCCL, and SLURM's bindings", "gpu", ("nccl::emulated::",), needs_emulator=True),
    Suite("kernels, copies and waits", "gpu", ("journal::",), needs_emulator=True, quick=True),
    Suite("collectives", "tch_dtensor", ("processes_conform_on_this_machines_devices",), quick=True),
    Suite("rules", "tch_dtensor", ("validator::",)),
    Suite("loss", "loss"),
    Suite("optimizer, checkpoints, example", "train", tuple(f"--skip={name}" for name in OF_FILES_ALONE)),
)


@dataclass(frozen=True)
class Outcome:
    name: str
    # None if it could not run here.
    passed: bool | None
    note: str

    def __str__(self) -> str:
        verdict = {True: "passed", False: "FAILED", None: "not run"}[self.passed]
        return f"{verdict:8} {self.name}: {self.note}"


def build(*flags: str, cwd: Path = environment.ROOT, env: dict[str, str] | None = None) -> dict[str, Path]:
    """The suites' programs and the example, by name."""
    tests = environment.executables("test", "--no-run", *TARGETS, *flags, cwd=cwd, env=env)
    return tests | environment.executables("build", "--example=finetune", *flags, cwd=cwd, env=env)


def run(
    programs: dict[str, Path], env: dict[str, str], gpus: int, emulated: bool, both_tiers: bool = True
) -> list[Outcome]:
    # TF32 would round the operands of f32 products to ten bits.
    env = os.environ | env | {"TCH_DTENSOR_DEVICE": "cuda", "VALIDATE_CUDA": "1", "NVIDIA_TF32_OVERRIDE": "0"}

    def outcome(suite: Suite) -> Outcome:
        if suite.needs_emulator and not emulated:
            return Outcome(suite.name, None, "it needs the emulator")
        if suite.gpus > gpus:
            return Outcome(suite.name, None, f"it needs {suite.gpus} GPUs")
        # The tests of `gpu` share their process's GPU as ranks 0, and NCCL's kernels must not queue behind another job's.
        # Each process of the others holds some of a real GPU's memory.
        care = ["--test-threads=1"] if suite.program == "gpu" else [] if emulated else ["--test-threads=4"]
        skips = [] if emulated else [f"--skip={BAD_INDICES}"]
        arguments = [*suite.arguments, *care, *skips, *([libtest.BOTH_TIERS] if both_tiers else [])]
        libtest.require_matches(programs[suite.program], arguments, env)
        command = [str(programs[suite.program]), *arguments]
        print(f"On {'an emulated' if emulated else 'the'} GPU: {suite.name}", file=sys.stderr)
        began = time.monotonic()
        try:
            done = subprocess.run(command, check=False, cwd=environment.ROOT, env=env, stdout=sys.stderr, timeout=LIMIT)
        except subprocess.TimeoutExpired:
            return Outcome(suite.name, False, f"it hung for {LIMIT} s")
        return Outcome(suite.name, done.returncode == 0, f"{time.monotonic() - began:.0f} s")

    return [outcome(suite) for suite in SUITES if both_tiers or suite.quick]


def conclude(outcomes: list[Outcome]) -> None:
    """Prints the outcomes, and exits with status 1 if one has failed."""
    print(*outcomes, sep="\n")
    if failed := [outcome.name for outcome in outcomes if outcome.passed is False]:
        sys.exit(f"error: these failed: {'; '.join(failed)}")
