"""The check of the manual, on made-up pages. Shell scripts take the place of the compiled programs."""

import runpy
import tempfile
import unittest
from pathlib import Path

import environment

manual = runpy.run_path(str(environment.ROOT / "scripts/check-manual"))

PROGRAM = "```rust\nfn main() {}\n```\n\n"
OUTPUT = "```text\none\n\ntwo\n```\n\n"


class Manual(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = Path(folder.name)

    def test_only_text_that_follows_at_once_is_a_programs_output(self):
        found = manual["programs"]("a.md", f"# A\n\n{PROGRAM}{OUTPUT}{PROGRAM}Prose.\n\n{OUTPUT}")
        self.assertEqual([(program.line, program.prints) for program in found], [(3, "one\n\ntwo\n"), (13, None)])

    def test_an_ignored_block_is_a_program_too(self):
        self.assertEqual(len(list(manual["programs"]("a.md", "```rust,ignore\nlet x;\n```\n"))), 1)

    def test_a_page_must_begin_with_a_program_and_its_output(self):
        def passes(page, text):
            return not list(manual["opening_problems"](page, f"# Title\n\n{text}"))

        self.assertTrue(passes("docs/new.md", PROGRAM + OUTPUT))
        for text in ("Prose.\n", PROGRAM, f"## Section\n\n{PROGRAM}{OUTPUT}", "```sh\nls\n```\n"):
            self.assertFalse(passes("docs/new.md", text), text)
        self.assertTrue(passes("docs/install.md", "```sh\nls\n```\n"))
        self.assertFalse(passes("docs/install.md", "Prose.\n"))

    def test_a_link_needs_its_file_and_its_heading(self):
        text = "# The `a_b` scope, again\n\n```sh\n# comment\n```\n"
        text += "[a](a.md#the-a_b-scope-again) [b](#the-a_b-scope-again) [c](https://example.com) `x[0](y)`\n"
        text += "[d](b.md) [e](a.md#comment)\n"
        (self.root / "a.md").write_text(text)
        self.assertEqual(
            list(manual["link_problems"](self.root, "a.md", text)),
            ["a.md: the link to b.md finds no file", "a.md: the link to a.md#comment finds no heading"],
        )

    def test_a_program_must_succeed_and_print_what_the_page_shows(self):
        def check(commands):
            executable = self.root / "program"
            executable.write_text(f"#!/bin/sh\n{commands}\n")
            executable.chmod(0o755)
            return "".join(manual["output_problems"](executable, manual["Program"]("a.md", 3, "", "one\n")))

        self.assertEqual(check("echo one"), "")
        self.assertIn("-one\n+two", check("echo two"))
        self.assertIn("a.md:3: the program ended with status 3", check("echo one; exit 3"))
