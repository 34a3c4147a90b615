"""The table, the targets and the chart, on made-up figures."""

import copy
import io
import re
import runpy
import unittest
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock
from xml.etree import ElementTree

import environment
import results
import targets
import workloads

LOSS = targets.LOSS
DIFFERING = "decoding/f32, texts of transformers that differ"
MODES = (*targets.THEIR_MODES, "fsdp")
SECONDS = {
    **{f"dispatch/{op}/{case}": 1e-6 for op in targets.OPS for case in ("plain", "uninstalled")},
    **{f"dispatch/{name}": 1.5e-6 for name in ("slice/cached", "add/threads")},
    "dispatch/slice/miss": 2e-5,
    **{f"dispatch/parts/{part}": 5e-8 for part in targets.PARTS_OF_A_CALL},
    f"{LOSS}/bf16": 0.03,
    "loss/10240x50257": 0.5,
    "all_reduce/16B": 1e-6,
    "all_reduce/256KiB": 1e-4,
    "all_reduce/16MiB": 4e-3,
    **{f"step/small/{case}": 0.02 for case in (*targets.OPTIMIZERS, "plain", "products")},
    **{f"step/medium/{case}": 0.8 for case in (*targets.OPTIMIZERS, "products")},
    "step/medium/plain": 0.9,
    **{f"finetune/f32/products/{split}": 1.8 for split in ("by_tokens", "by_features")},
    **{f"finetune/bf16/products/{split}": 0.9 for split in ("by_tokens", "by_features")},
    **{f"finetune/bf16/{mode}": 1.0 for mode in ("tp", "dp", "fsdp")},
}
OURS = {name: {"seconds": seconds} for name, seconds in SECONDS.items()} | {
    **{
        f"dispatch/{op}/cached": {"seconds": 1.25e-6, "plain_seconds": 1e-6, "overhead_seconds": 0.25e-6}
        for op in (*targets.OPS, "maximum", "cat")
    },
    "cpu": {"amd_avx512": False, "bf16": True},
    **{f"finetune/f32/{mode}": {"seconds": 2.0, "loss": 3.0} for mode in ("tp", "dp", "fsdp")},
    LOSS: {"seconds": 0.04, "collectives": 1, "extra_shards": 1.0},
    f"{LOSS}/for_logits": {"seconds": 0.06, "collectives": 1, "extra_shards": 1.0},
    "head_loss/fused": {"plain_seconds": 1.0, "overhead_seconds": 0.0, "extra_bytes": 1e8},
    "head_loss/separate": {"extra_bytes": 1e9},
    "memory/plain": {"bytes": 2e9},
    "memory/idle": {"bytes": 1e8},
    "memory/1": {"bytes": 2.1e9, "estimate": 1.9e9},
    "memory/2": {"bytes": 1e9, "estimate": 1e9},
    "memory/4": {"bytes": 5e8, "estimate": 4.5e8},
    **{
        f"overlap/{mode}/{way}": {"seconds": seconds}
        for mode in ("dp", "fsdp")
        for way, seconds in (("on", 3.0), ("off", 4.0), ("shared_memory", 2.0))
    },
    **{f"longest/{setup}": {"tokens": 2048, "bytes": 2**31} for setup in targets.SETUPS},
    **{f"text/{run}": {"seconds": 1.0, "bytes": 2e8} for run in ("default", "large", "cached")},
    **{f"plan/{source}": {"seconds": 3.0} for source in ("auto", "written")},
    "lora": {"seconds": 10.0, "tokens": 3000, "bytes": 1e9},
    **{f"decoding/{precision}": {"seconds": 0.02, "tokens": 128} for precision in targets.PRECISIONS},
    "traffic": {"seconds": 20.0, "bytes": 4e8},
    "first_build": {"seconds": 150.0},
    "recompute/kept": {"extra_bytes": 4e8},
    "recompute/dropped": {"extra_bytes": 1e8, "overhead_seconds": 1.0, "plain_seconds": 4.0},
    **{f"context/{heads}_heads/{ranks}": {"extra_bytes": 8e8 / ranks} for heads in (7, 8) for ranks in (1, 2, 4)},
    "pipeline/step": {"plain_seconds": 2.0, "overhead_seconds": 0.2},
    "pipeline/interleaved": {"plain_seconds": 1.0, "overhead_seconds": -0.1},
    **{f"pipeline/{count}": {"extra_bytes": 1e8 * min(count, 2)} for count in (1, 2, 8)},
    "experts/pass": {"plain_seconds": 2.0, "overhead_seconds": -0.9},
    "experts/leak": {"bytes": 1e8, "growth": 0},
    **{f"leak/{name}": {"bytes": 1e8, "growth": 0} for name in targets.OPTIMIZERS},
}
THEIRS = {f"dispatch/{op}": {"seconds": 21e-6, "plain_seconds": 1e-6} for op in targets.OPS} | {
    **{f"finetune/f32/{mode}": {"seconds": 3.0, "our_seconds": 2.0, "loss": 3.0} for mode in MODES},
    **{f"finetune/bf16/{mode}": {"seconds": 2.0, "our_seconds": 1.0} for mode in MODES},
    LOSS: {"seconds": 0.24, "extra_shards": 4.0},
    "all_reduce/16B": {"seconds": 1e-3},
    "all_reduce/256KiB": {"seconds": 2e-3},
    "all_reduce/16MiB": {"seconds": 15e-3},
    "step/small": {"seconds": 0.18},
    "step/medium": {"seconds": 1.5},
    "pipeline/step": {"seconds": 2.5},
    **{
        f"lora/{mode}": {"seconds": 16.0 + index, "tokens": 3000, "bytes": 2.1e9 + index * 1e9}
        for index, mode in enumerate(reversed(targets.TRL_MODES))
    },
    **{
        f"decoding/{precision}/{mode}": {"seconds": seconds, "tokens": 128, "differs": precision == "bf16"}
        for precision in targets.PRECISIONS
        for mode, seconds in (("eager", 0.07), ("compiled", 0.055))
    },
    "decoding/f32/llama.cpp": {"seconds": 0.016},
    "longest/plain": {"tokens": 512, "bytes": 2**31},
    "longest/checkpointing": {"tokens": 1536, "bytes": 2**31},
}


def rows(ours=OURS, theirs=THEIRS):
    return [row for group in targets.GROUPS.values() for row in group(ours, theirs)]


def changed(name, quantity, value):
    ours = copy.deepcopy(OURS)
    ours[name][quantity] = value
    return ours


def bench(ours, *arguments):
    """What scripts/bench prints, had it measured `ours`."""
    main = runpy.run_path(str(environment.ROOT / "scripts/bench"))["main"]
    measured = {"build": lambda _: {}, "both_sides": lambda *_: (ours, THEIRS)}
    with (
        mock.patch.multiple(workloads, **measured),
        mock.patch("namespaces.require_root"),
        mock.patch("sys.argv", ["bench", *arguments]),
        mock.patch("os.sched_setaffinity"),
        redirect_stdout(io.StringIO()) as printed,
    ):
        main()
    return printed.getvalue()


class Targets(unittest.TestCase):
    def test_good_figures_fill_every_row_and_miss_nothing(self):
        self.assertEqual(results.misses(rows()), [])
        self.assertNotRegex(results.table(rows()), "missing|nan")

    def test_a_figure_just_past_its_target_misses_that_target_alone(self):
        for name, quantity, value, missed in (
            ("finetune/f32/fsdp", "seconds", 2.11, "finetune/f32, fully sharded"),
            ("lora", "seconds", 10.7, "lora, a pass over the chats"),
            ("lora", "bytes", 1.06e9, "lora, memory"),
            ("lora", "tokens", 3001, "lora, answer tokens less TRL's"),
            ("decoding/f32", "seconds", 0.0221, "decoding/f32"),
            ("decoding/bf16", "seconds", 0.0221, "decoding/bf16"),
            ("decoding/bf16", "tokens", 127, "decoding/bf16, tokens less transformers'"),
            ("finetune/f32/tp", "loss", 3.01, "finetune/f32, last loss of tp less dp's"),
            ("finetune/f32/fsdp", "loss", 3.01, "finetune/f32, last loss of fsdp less dp's"),
            ("finetune/bf16/products/by_tokens", "seconds", 0.76, "finetune/bf16, beside its products"),
            ("step/small/our_adamw", "seconds", 0.023, "step/small, our AdamW"),
            ("dispatch/mm/cached", "overhead_seconds", 0.81e-6, "dispatch/mm, overhead"),
            ("dispatch/maximum/cached", "overhead_seconds", 0.61e-6, "dispatch/maximum, by its signature"),
            (LOSS, "seconds", 0.049, LOSS),
            (LOSS, "collectives", 2, f"{LOSS}, collectives"),
            (LOSS, "extra_shards", 1.11, f"{LOSS}, extra memory"),
            (f"{LOSS}/for_logits", "seconds", 0.069, f"{LOSS}/for_logits"),
            (f"{LOSS}/for_logits", "collectives", 2, f"{LOSS}/for_logits, collectives"),
            ("all_reduce/16B", "seconds", 1.1e-6, "all_reduce/16B"),
            ("all_reduce/16MiB", "seconds", 5.1e-3, "all_reduce/16MiB"),
            ("step/small/tch_adamw", "seconds", 0.031, "step/small, tch's AdamW"),
            ("step/medium/our_adamw", "seconds", 0.91, "step/medium, our AdamW"),
            ("head_loss/fused", "overhead_seconds", 0.06, "head_loss"),
            ("head_loss/fused", "extra_bytes", 2.51e8, "head_loss, extra memory"),
            ("pipeline/step", "overhead_seconds", 0.51, "pipeline"),
            ("pipeline/interleaved", "overhead_seconds", -0.05, "four stages on two ranks"),
            ("pipeline/8", "extra_bytes", 2.21e8, "pipeline, extra memory of 8 micro-batches"),
            ("experts/pass", "overhead_seconds", -0.74, "experts on 2 ranks"),
            ("experts/leak", "growth", 5.1e6, "experts, memory at step 1,200"),
            ("memory/2", "bytes", 1.21e9, "memory, distilgpt2 on 2 ranks"),
            ("recompute/dropped", "extra_bytes", 1.4e8, "recompute, extra memory"),
            ("recompute/dropped", "overhead_seconds", 1.7, "recompute"),
            ("leak/our_adamw", "growth", 1.1e6, "memory at step 10,000, our AdamW"),
            ("memory/1", "bytes", 1.66e9, "memory, 2 ranks beside 1"),
            ("memory/4", "estimate", 3.9e8, "memory, estimate for --ranks 4, relative error"),
            ("memory/4", "estimate", 6.1e8, "memory, estimate for --ranks 4, relative error"),
            ("text/large", "bytes", 3.01e8, "text/large, a rank's peak"),
            ("plan/auto", "seconds", 3.31, "finetune/f32, --plan auto"),
            ("traffic", "seconds", 61, "planning for 1,024 ranks"),
            ("traffic", "bytes", 1.08e9, "planning for 1,024 ranks, peak"),
            ("first_build", "seconds", 201, "first build of the example"),
        ):
            with self.subTest(missed):
                self.assertEqual(results.misses(rows(changed(name, quantity, value))), [missed])

    def test_fine_tuning_must_beat_pytorchs_fastest_way(self):
        # The machine was slow in the second case, for both sides.
        for mode, seconds, our_seconds in (("single_compiled", 1.49, 1.0), ("ddp", 2.98, 2.0)):
            theirs = THEIRS | {f"finetune/bf16/{mode}": {"seconds": seconds, "our_seconds": our_seconds}}
            self.assertEqual(results.misses(rows(OURS, theirs)), ["finetune/bf16"])

    def test_fine_tuning_must_get_pytorchs_loss(self):
        theirs = THEIRS | {"finetune/f32/single": {"seconds": 3.0, "our_seconds": 2.0, "loss": 3.01}}
        self.assertEqual(results.misses(rows(OURS, theirs)), ["finetune/f32, last loss less single's"])

    def test_decoding_must_get_the_text_of_transformers(self):
        theirs = THEIRS | {"decoding/f32/eager": {"seconds": 0.07, "tokens": 128, "differs": True}}
        self.assertEqual(results.misses(rows(OURS, theirs)), [DIFFERING])

    def test_targets_follow_the_cpu(self):
        missed = results.misses(rows(changed("cpu", "amd_avx512", True)))
        self.assertEqual(missed, ["finetune/f32", "step/medium, our AdamW"])
        crawling = changed("cpu", "bf16", False) | {"finetune/bf16/dp_in_f32": {"seconds": 0.8}}
        self.assertEqual(results.misses(rows(crawling)), ["finetune/bf16, with no instructions for it"])

    def test_ops_that_each_beat_pytorch_can_miss_the_mean(self):
        slow = {"plain_seconds": 1e-6, "overhead_seconds": 0.41e-6}
        ours = OURS | {f"dispatch/{op}/cached": slow for op in targets.OPS}
        self.assertEqual(results.misses(rows(ours)), ["dispatch, mean of the six ops"])

    def test_a_figure_that_was_not_measured_meets_no_target(self):
        self.assertFalse(any(row.met for row in rows({}, {})))
        self.assertEqual([row.name for row in rows({}) if row.met], ["finetune/f32", DIFFERING])
        self.assertFalse(any(row.met for row in rows(OURS, {}) if row.speedup_at_least))
        self.assertIn("missing", results.table(rows({})))

    def test_the_median_round_decides_and_not_the_best(self):
        good, slow = rows(), rows(changed("all_reduce/16B", "seconds", 1.0))
        for rounds, missed in (
            ([slow, good, good], []),
            ([slow, good, slow], ["all_reduce/16B"]),
            ([good, slow], ["all_reduce/16B"]),
            ([rows({"cpu": OURS["cpu"]}), slow, good], ["all_reduce/16B"]),
        ):
            self.assertEqual(results.misses(results.typical(rounds)), missed)


class Output(unittest.TestCase):
    def test_a_row_shows_both_sides_the_baseline_the_ratio_and_the_target(self):
        line = "|step/small, tch's AdamW|20 ms|180 ms|20 ms (matrix products)|9 x as fast|>= 6|met|"
        self.assertIn(line, re.sub(r" *\| *", "|", bench(OURS, "--check")).splitlines())

    def test_only_check_turns_a_miss_into_a_failure(self):
        slow = changed("all_reduce/16B", "seconds", 1.0)
        self.assertNotRegex(bench(slow), "Target|MISSED")
        self.assertIn("MISSED", results.table(rows(slow), targets=True))
        self.assertNotIn("MISSED", bench(OURS, "--check"))
        with self.assertRaisesRegex(SystemExit, "all_reduce/16B"):
            bench(slow, "--check")

    def test_a_group_is_shown_and_checked_alone(self):
        printed = bench(changed("all_reduce/16B", "seconds", 1.0), "--check", "step")
        self.assertIn("step/small", printed)
        self.assertNotIn("all_reduce", printed)

    def test_the_quick_form_has_the_comparisons_with_pytorch_and_leads_with_fine_tuning(self):
        names = re.findall(r"^\| (\w+)", bench(OURS, "--quick"), re.MULTILINE)
        self.assertEqual(list(dict.fromkeys(names)), ["Workload", "finetune", "dispatch", "loss", "all_reduce", "step"])

    def test_the_groups_that_need_root_or_much_time_run_only_if_named(self):
        for group, row in (("overlap", "slow link"), ("longest", "longest/"), ("first_build", "first build")):
            self.assertNotIn(row, bench(OURS))
            self.assertIn(row, bench(OURS, group))

    def test_recomputation_stands_beside_pytorchs_checkpointing(self):
        lines = re.sub(r" *\| *", "|", bench(OURS, "longest")).splitlines()
        self.assertIn("|longest/1-rank|2,048 tokens|512 tokens|", lines)
        self.assertIn("|longest/1-rank-recompute|2,048 tokens|1,536 tokens|", lines)

    def test_every_group_says_which_programs_it_needs(self):
        self.assertEqual(set(workloads.PROGRAMS), set(targets.GROUPS))

    def test_bad_options_are_refused(self):
        for arguments, message in (
            ("overlap --megabits 0", "--megabits must be positive"),
            ("longest --gib nan", "--gib must be positive"),
            ("memory step -- --seq 512", "only the groups memory and overlap"),
        ):
            with redirect_stderr(io.StringIO()) as printed, self.assertRaises(SystemExit):
                bench(OURS, *arguments.split())
            self.assertIn(message, printed.getvalue())

    def test_an_unknown_group_is_named(self):
        with redirect_stderr(io.StringIO()) as printed, self.assertRaises(SystemExit):
            bench(OURS, "steps")
        self.assertIn("no group 'steps'", printed.getvalue())

    def test_the_chart_is_xml_whatever_the_names_and_shows_a_slowdown(self):
        chart = results.chart([*rows(), results.Row("a < b & c", 2.0, 1.0)])
        self.assertLessEqual({"a < b & c", "0.5 x", "1,000 x"}, set(ElementTree.fromstring(chart).itertext()))
