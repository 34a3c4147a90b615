"""Repeats the tests whose kernels depend on the CPU, with the choices that other CPUs make."""

import sys
from pathlib import Path

import environment
import libtest

# Together they take both sides of each choice in src/ops/cpu.rs, as far as this CPU has the vector instructions.
CPUS = (
    {"TCH_DTENSOR_CPU": "amd,narrow", "TCH_DTENSOR_ONEDNN": "1"},
    {"TCH_DTENSOR_CPU": "intel,narrow", "TCH_DTENSOR_ONEDNN": "0", "ATEN_CPU_CAPABILITY": "avx2"},
    {"TCH_DTENSOR_CPU": "amd,no-narrow", "TCH_DTENSOR_ONEDNN": "0", "ATEN_CPU_CAPABILITY": "default"},
)
# These tests take long, and no choice of kernel reaches them.
IN_F64 = ("programs::", "layouts::", "families::", "beside_every_other_plan", "gradients_and_running", "a_replay_comm")
SUITES = {
    "core": tuple(f"--skip={name}" for name in IN_F64),
    "loss": (),
    "models": (),
    "tch_dtensor": ("validator::every_sample",),
    "train": ("bf16",),
}


def can_run(cpu: dict[str, str]) -> bool:
    """libtorch takes its variable on trust, and would run instructions that the CPU lacks."""
    return cpu.get("ATEN_CPU_CAPABILITY") != "avx2" or "avx2" in Path("/proc/cpuinfo").read_text().split()


def run(*flags: str) -> None:
    """Exits at the first suite that fails. `flags` go to cargo."""
    programs = environment.executables("test", "--no-run", *flags)
    for cpu in filter(can_run, CPUS):
        print("With", *(f"{name}={value}" for name, value in cpu.items()), file=sys.stderr)
        for program, arguments in SUITES.items():
            libtest.require_matches(programs[program], (*arguments, libtest.BOTH_TIERS), cpu)
            environment.run(programs[program], "--quiet", *arguments, libtest.BOTH_TIERS, env=cpu)
