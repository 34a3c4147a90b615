"""Which commands each tier runs, and the check of a suite's filters."""

import io
import runpy
import sys
import tempfile
import unittest
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import cpu_suites
import environment
import gpu_suites
import libtest

# Lists its tests as Rust's test programs do.
LISTS = """
import sys
names = ["slow::soak"] if "--ignored" in sys.argv else ["quick::one", "quick::two", "slow::soak"]
skips = [word.removeprefix("--skip=") for word in sys.argv if word.startswith("--skip=")]
print(*(f"{name}: test" for name in names if not any(skip in name for skip in skips)), "", "3 tests", sep="\\n")
"""


def commands(*arguments):
    """The commands of scripts/test on the CPU, and those on the emulator."""
    programs = {name: Path(name) for name in (*cpu_suites.SUITES, "gpu")}
    with (
        mock.patch.multiple(environment, prepare=mock.DEFAULT, executables=lambda *_, **__: programs),
        mock.patch.multiple("emulator", libtorch=Path, variables=lambda _: {}),
        mock.patch("libtest.require_matches"),
        mock.patch("environment.run") as on_cpu,
        mock.patch("subprocess.run", return_value=mock.Mock(returncode=0)) as on_emulator,
        mock.patch("sys.argv", ["test", *arguments]),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        runpy.run_path(str(environment.ROOT / "scripts/test"))["main"]()
    return [list(call.args) for call in on_cpu.call_args_list], [call.args[0] for call in on_emulator.call_args_list]


class Tiers(unittest.TestCase):
    def test_the_quick_tier_is_cargo_test_and_a_part_of_the_emulators_run(self):
        on_cpu, on_emulator = commands("--locked")
        self.assertEqual(on_cpu, [["cargo", "test", "--locked"]])
        self.assertIn(len(on_emulator), range(1, len(gpu_suites.SUITES)))
        self.assertFalse(any("--include-ignored" in command for command in on_emulator))

    def test_all_runs_every_suite_once_with_its_slow_tests(self):
        on_cpu, on_emulator = commands("--all", "--locked")
        self.assertEqual(on_cpu[0], ["cargo", "test", "--locked", "--", "--include-ignored"])
        cpus = sum(map(cpu_suites.can_run, cpu_suites.CPUS))
        self.assertEqual((len(on_cpu), len(on_emulator)), (1 + cpus * len(cpu_suites.SUITES), len(gpu_suites.SUITES)))
        self.assertTrue(all("--include-ignored" in command for command in on_cpu + on_emulator))

    def test_a_choice_of_tests_runs_nothing_else(self):
        cargo = ["cargo", "test", "--test=core", "--", "--nocapture", "--include-ignored"]
        self.assertEqual(commands("--all", "--test=core", "--", "--nocapture"), ([cargo], []))


class Filters(unittest.TestCase):
    def check(self, *arguments):
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "suite")
            program.write_text(f"#!{sys.executable}{LISTS}")
            program.chmod(0o755)
            libtest.require_matches(program, arguments, {})

    def test_filters_that_select_tests_pass(self):
        for arguments in ((), ("quick::", "--skip=one"), ("quick::", "soak", "--include-ignored")):
            self.check(*arguments)

    def test_a_filter_that_selects_nothing_is_named(self):
        for arguments, pattern in (
            (("quick::", "renamed"), "renamed"),
            (("one", "--skip=quick::"), "one"),
            (("soak",), "soak"),
            (("--skip=quick::",), ""),
        ):
            with self.subTest(arguments), self.assertRaisesRegex(SystemExit, f"no test that matches '{pattern}'"):
                self.check(*arguments)
