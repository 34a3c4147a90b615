"""What the scripts need to know about the command line of Rust's test programs."""

import sys
from collections.abc import Sequence
from pathlib import Path

import environment

# A test is in the slow tier if it is marked as ignored.
BOTH_TIERS = "--include-ignored"


def with_both_tiers(arguments: Sequence[str]) -> list[str]:
    """Extends arguments of `cargo test`, so that the slow tier runs too."""
    return [*arguments, BOTH_TIERS] if "--" in arguments else [*arguments, "--", BOTH_TIERS]


def require_matches(program: Path, arguments: Sequence[str], env: dict[str, str]) -> None:
    """Exits unless each filter among the arguments selects a test that would run. The program itself would just pass."""
    flags = [argument for argument in arguments if argument.startswith("-")]

    def listed(*words: str) -> set[str]:
        lines = environment.output(program, "--list", *words, env=env).splitlines()
        return {line.removesuffix(": test") for line in lines if line.endswith(": test")}

    names = listed(*flags)
    if BOTH_TIERS not in flags:
        names -= listed("--ignored")
    for pattern in [argument for argument in arguments if argument not in flags] or [""]:
        if not any(pattern in name for name in names):
            sys.exit(f"error: `{' '.join([program.name, *arguments])}` runs no test that matches {pattern!r}")
