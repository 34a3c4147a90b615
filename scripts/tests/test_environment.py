"""The set-up, on a made-up checkout and libtorch."""

import io
import os
import tempfile
import unittest
from contextlib import ExitStack, redirect_stderr
from pathlib import Path
from unittest import mock

import environment


class SetUp(unittest.TestCase):
    def setUp(self):
        stack = ExitStack()
        self.addCleanup(stack.close)
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="with spaces ")))
        stack.enter_context(mock.patch.multiple(environment, ROOT=self.root, CACHE=self.root / "cache"))
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(redirect_stderr(io.StringIO()))
        environment.forget_libtorch()
        self.lock("0.27.0")

    def lock(self, tch):
        (self.root / "Cargo.lock").write_text(f'[[package]]\nname = "tch"\nversion = "{tch}"\n')

    def name_libtorch(self, minor):
        version = f"#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR {minor}\n"
        for name, text in (("lib/libtorch_cpu.so", ""), ("include/torch/headeronly/version.h", version)):
            (self.root / name).parent.mkdir(parents=True)
            (self.root / name).write_text(text)
        os.environ["LIBTORCH"] = f"{self.root}/"

    def test_a_named_libtorch_is_recorded_as_it_is_spelled(self):
        self.name_libtorch(15)
        environment.prepare()
        self.assertIn(f'LIBTORCH = "{self.root}/"', (self.root / ".cargo/config.toml").read_text())

    def test_another_libtorch_is_taken_once_the_lock_has_its_tch(self):
        self.name_libtorch(11)
        with self.assertRaisesRegex(SystemExit, "cargo update tch --precise 0.24.0"):
            environment.prepare()
        self.lock("0.24.0")
        environment.prepare()
        self.assertTrue((self.root / ".cargo/config.toml").exists())

    def test_an_unsupported_libtorch_is_refused(self):
        self.name_libtorch(4)
        with self.assertRaisesRegex(SystemExit, "2.11.0, 2.13.0, 2.15.0, 2.16.0"):
            environment.prepare()

    def test_a_folder_without_libtorch_is_named(self):
        os.environ["LIBTORCH"] = str(self.root)
        with self.assertRaisesRegex(SystemExit, "with spaces .* has no lib/libtorch_cpu.so"):
            environment.prepare()

    def test_a_missing_compiler_or_pip_comes_with_the_fix(self):
        os.environ["CXX"] = "no-such-compiler"
        with self.assertRaisesRegex(SystemExit, r"no-such-compiler was not found; install g\+\+"):
            environment.prepare()
        with mock.patch("importlib.util.find_spec", return_value=None), self.assertRaisesRegex(SystemExit, "no pip"):
            environment.pip(Path(), "--version")

    def test_an_interrupted_download_starts_again_and_a_finished_one_does_not(self):
        def interrupted(folder):
            (folder / "half").touch()
            raise KeyboardInterrupt

        with self.assertRaises(KeyboardInterrupt):
            environment.cached("thing", interrupted)
        environment.cached("thing", lambda folder: (folder / "whole").touch())
        folder = environment.cached("thing", self.fail)
        self.assertEqual({path.name for path in folder.iterdir()}, {".complete", "whole"})

    def test_a_mirror_dates_only_what_changed_and_drops_what_is_gone(self):
        same, edited, gone = (self.root / name for name in ("same", "edited", "gone"))
        for file in (same, edited, gone):
            file.touch()
        copy = self.root / "copy"
        environment.mirror(self.root, [same, edited, gone], copy)
        edited.write_text("new")
        for file in (*copy.iterdir(), edited):
            os.utime(file, (0, 0))
        environment.mirror(self.root, [same, edited], copy)
        self.assertEqual({it.name: it.stat().st_mtime > 0 for it in copy.iterdir()}, {"same": False, "edited": True})
