"""Jobs that take turns, on programs that only count."""

import sys
import unittest

import chats
import finetuning
import peaks

# It prints all its steps at once, so that its turns do not depend on any timing.
COUNTS = "import json, sys; [print(json.dumps({'loss': int(sys.argv[1]) + step}), flush=True) for step in range(3)]"


def job(code, *arguments):
    return [[sys.executable, "-c", code, *arguments]]


class Turns(unittest.TestCase):
    def test_each_job_gives_its_own_last_loss(self):
        figures = finetuning.in_turns({"a": job(COUNTS, "10"), "b": job(COUNTS, "20")}, steps=3)
        self.assertEqual({name: it["loss"] for name, it in figures.items()}, {"a": 12, "b": 22})

    def test_a_job_that_ends_early_or_badly_is_named_and_the_stopped_ones_are_killed(self):
        waits = job(f"{COUNTS}; import signal; signal.pause()", "0")
        for broken in (job("pass"), job(f"{COUNTS}; sys.exit(1)", "0")):
            with self.subTest(broken), self.assertRaisesRegex(SystemExit, "broken failed"):
                finetuning.in_turns({"broken": broken, "waits": waits}, steps=3)

    def test_jobs_may_differ_in_their_number_of_steps(self):
        runs = finetuning.take_turns({"short": job("print('{}')"), "long": job(COUNTS, "0")})
        self.assertEqual({name: len(run.seconds) for name, run in runs.items()}, {"short": 1, "long": 3})

    def test_only_the_second_pass_over_the_chats_is_timed(self):
        self.assertEqual(chats.of_last_pass([5, 4, 1, 7, 3], [90, 80, 70, 2, 1]), {"tokens": 10, "seconds": 3})


class Longest(unittest.TestCase):
    def test_it_finds_what_trying_every_length_would_in_a_few_runs(self):
        curves = (lambda n: 500 + n, lambda n: max(2600, n * 1.3), lambda n: 100 + n * n / 4000, lambda n: 900 + n / 9)
        for curve in (*curves, lambda n: 5000 + n):
            runs = []
            found = peaks.longest(lambda n, runs=runs, curve=curve: runs.append(n) or curve(n), 4000, 8192)
            self.assertEqual(found, max((n for n in range(256, 8193, 256) if curve(n) <= 4000), default=0))
            self.assertLessEqual(len(runs), 7, runs)
