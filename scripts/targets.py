"""The rows of each group of scripts/bench, with the targets that `--check` holds them to.

A group takes our figures and PyTorch's. Most targets are ratios within one run, because times depend on the machine.
Ratios move between runs too, by a tenth for fine-tuning and by up to a half for the short workloads, so a figure near
its target can fall on either side.
"""

import math
import statistics
from collections.abc import Iterator

from results import Figures, Row

OPS = ("add", "mm", "view", "softmax", "cumsum", "max_dim")
OPTIMIZERS = {"tch_adamw": "tch's AdamW", "our_adamw": "our AdamW"}
LOSS = "loss/1024x50257"
PRECISIONS = ("f32", "bf16")
# PyTorch's fully sharded way is the slowest, and is timed with ours.
THEIR_MODES = ("single", "single_compiled", "ddp", "ddp_compiled")
# The one process without compiling is left out: it takes more time and more memory than with.
TRL_MODES = ("single_compiled", "ddp", "ddp_compiled")
GENERATE_MODES = ("eager", "compiled")
PARTS_OF_A_CALL = ("key", "cache", "fingerprint", "wrapper")
MEMORY_RANKS = (1, 2, 4)
# The runs whose longest sequence is searched for, with their flags for the example.
SETUPS = {
    "1-rank": ("--ranks", "1"),
    "1-rank-recompute": ("--ranks", "1", "--recompute"),
    "2-ranks": (),
    "2-ranks-cp": ("--cp", "2", "--fsdp"),
}


def get(figures: Figures, name: str, quantity: str = "seconds") -> float:
    return figures.get(name, {}).get(quantity, math.nan)


def beside(figures: Figures, name: str) -> tuple[float, float]:
    """The overhead of a workload, and the time of the plain one that took turns with it."""
    return get(figures, name, "overhead_seconds"), get(figures, name, "plain_seconds")


def least(figures: Figures, prefix: str, names: tuple[str, ...]) -> float:
    """The time of the fastest of these workloads, if all were measured."""
    times = [get(figures, f"{prefix}/{name}") for name in names]
    return math.nan if any(map(math.isnan, times)) else min(times)


def has(ours: Figures, fact: str) -> bool:
    return get(ours, "cpu", fact) == 1


def rivalled(ours: Figures) -> tuple[str, ...]:
    """The precisions in which PyTorch is timed too. With no instructions for bf16, it takes minutes for a step."""
    return PRECISIONS if has(ours, "bf16") else ("f32",)


def finetune(ours: Figures, theirs: Figures) -> Iterator[Row]:
    for precision, speedup in (("f32", 1.6 if has(ours, "amd_avx512") else 1.25), ("bf16", 1.5)):
        name, seconds = f"finetune/{precision}", get(ours, f"finetune/{precision}/dp")
        if precision not in rivalled(ours):
            f32 = get(ours, f"{name}/dp_in_f32")
            yield Row(f"{name}, with no instructions for it", seconds, None, f32, "f32", multiple_at_most=1.2)
            continue
        # Each of PyTorch's times comes with ours from the same turns. Its best is the one that we beat by the least.
        pairs = {it: (get(theirs, f"{name}/{it}", "our_seconds"), get(theirs, f"{name}/{it}")) for it in THEIR_MODES}
        closest = min(pairs.values(), key=lambda pair: 0 if math.isnan(sum(pair)) else pair[1] / pair[0])
        yield Row(name, *closest, speedup_at_least=speedup)
        for mode, pair in pairs.items():
            yield Row(f"{name}, against {mode}", *pair, charted=False)
    # Both sides must have done the same work.
    for mode in THEIR_MODES[:2]:
        error = abs(get(ours, "finetune/f32/dp", "loss") - get(theirs, f"finetune/f32/{mode}", "loss"))
        yield Row(f"finetune/f32, last loss less {mode}'s", error, unit="", at_most=1e-3)


def lora(ours: Figures, theirs: Figures) -> Iterator[Row]:
    """Both sides train on the same answer tokens, so the ratio of their times is that of their tokens a second."""
    seconds, tokens, peak = (get(ours, "lora", quantity) for quantity in ("seconds", "tokens", "bytes"))
    times = {mode: get(theirs, f"lora/{mode}") for mode in TRL_MODES}
    fastest = f"lora/{min(times, key=lambda mode: 0 if math.isnan(times[mode]) else times[mode])}"
    yield Row("lora, a pass over the chats", seconds, get(theirs, fastest), speedup_at_least=1.5)
    yield Row("lora, memory", peak, None, get(theirs, fastest, "bytes"), "TRL's fastest", "B", multiple_at_most=1 / 2)
    for mode in TRL_MODES:
        their_tokens, their_peak = (get(theirs, f"lora/{mode}", quantity) for quantity in ("tokens", "bytes"))
        yield Row(f"lora, answers against {mode}", tokens / seconds, their_tokens / times[mode], unit="tokens/s")
        yield Row(f"lora, memory against {mode}", peak, their_peak, unit="B")
    error = sum(abs(tokens - get(theirs, f"lora/{mode}", "tokens")) for mode in TRL_MODES)
    yield Row("lora, answer tokens less TRL's", error, unit="", at_most=0)


def decoding(ours: Figures, theirs: Figures) -> Iterator[Row]:
    """The time of a token. In bf16 the two sides round differently, so only in f32 must their texts be equal."""
    for name in (f"decoding/{precision}" for precision in rivalled(ours)):
        seconds = get(ours, name)
        yield Row(name, seconds, least(theirs, name, GENERATE_MODES), speedup_at_least=2.5)
        for mode in GENERATE_MODES:
            yield Row(f"{name}, against {mode}", seconds, get(theirs, f"{name}/{mode}"), charted=False)
        if f"{name}/llama.cpp" in theirs:
            yield Row(f"{name}, beside llama.cpp", seconds, None, get(theirs, f"{name}/llama.cpp"), "llama.cpp")
        error = sum(abs(get(ours, name, "tokens") - get(theirs, f"{name}/{it}", "tokens")) for it in GENERATE_MODES)
        yield Row(f"{name}, tokens less transformers'", error, unit="", at_most=0)
    differing = sum(get(theirs, f"decoding/f32/{mode}", "differs") for mode in GENERATE_MODES)
    yield Row("decoding/f32, texts of transformers that differ", differing, unit="", at_most=0)


def sharding(ours: Figures, theirs: Figures) -> Iterator[Row]:
    """FSDP copies each weight for both passes, and those copies are bound by memory bandwidth."""
    for name in (f"finetune/{precision}" for precision in rivalled(ours)):
        tp, dp, fsdp = (get(ours, f"{name}/{mode}") for mode in ("tp", "dp", "fsdp"))
        yield Row(f"{name}, tensor-parallel", tp, None, dp, "data-parallel")
        yield Row(f"{name}, fully sharded", fsdp, None, dp, "data-parallel", multiple_at_most=1.05)
        yield Row(f"{name}, fully sharded on both sides", fsdp, get(theirs, f"{name}/fsdp"), charted=False)
    for mode in ("tp", "fsdp"):
        error = abs(get(ours, f"finetune/f32/{mode}", "loss") - get(ours, "finetune/f32/dp", "loss"))
        yield Row(f"finetune/f32, last loss of {mode} less dp's", error, unit="", at_most=1e-3)


def products(ours: Figures, _theirs: Figures) -> Iterator[Row]:
    """PyTorch runs the same products on Intel's CPUs, so they bound a step's speed-up there."""
    for precision, most in zip(rivalled(ours), (1.15, 1.3), strict=False):
        name = f"finetune/{precision}"
        seconds, alone = get(ours, f"{name}/dp"), least(ours, f"{name}/products", ("by_tokens", "by_features"))
        yield Row(f"{name}, beside its products", seconds, None, alone, "matrix products", multiple_at_most=most)


def dispatch(ours: Figures, theirs: Figures) -> Iterator[Row]:
    def paired(op: str) -> tuple[float, float]:
        return beside(ours, f"dispatch/{op}/cached")

    def mean(case: str) -> float:
        return statistics.geometric_mean(get(ours, f"dispatch/{op}/{case}") for op in OPS)

    for op in OPS:
        name, (overhead, plain) = f"dispatch/{op}", paired(op)
        their_overhead = get(theirs, name) - get(theirs, name, "plain_seconds")
        yield Row(f"{name}, overhead", overhead, their_overhead, plain, "plain op", speedup_at_least=25)
    cached = statistics.geometric_mean(sum(paired(op)) for op in OPS)
    plain = statistics.geometric_mean(paired(op)[1] for op in OPS)
    yield Row("dispatch, mean of the six ops", cached, None, plain, "plain op", multiple_at_most=1.4)
    for op, label in (("maximum", "by its signature"), ("cat", "boxed")):
        yield Row(f"dispatch/{op}, {label}", sum(paired(op)), None, paired(op)[1], "plain op", multiple_at_most=1.6)
    for part in PARTS_OF_A_CALL:
        yield Row(f"dispatch/mul, the {part} alone", get(ours, f"dispatch/parts/{part}"))
    yield Row("dispatch, plain tensors", mean("plain"), None, mean("uninstalled"), "before installing")
    miss, hit = (get(ours, f"dispatch/slice/{case}") for case in ("miss", "cached"))
    yield Row("dispatch/slice, cache miss", miss, None, hit, "cached")
    threads, processes = (get(ours, f"dispatch/add/{case}") for case in ("threads", "cached"))
    yield Row("dispatch/add, ranks as threads", threads, None, processes, "as processes")


def loss(ours: Figures, theirs: Figures) -> Iterator[Row]:
    seconds, for_logits = get(ours, LOSS), f"{LOSS}/for_logits"
    for name, speedup, most_shards in ((LOSS, 5, 1.1), (for_logits, 3.5, None)):
        yield Row(name, get(ours, name), get(theirs, LOSS), speedup_at_least=speedup)
        yield Row(f"{name}, collectives", get(ours, name, "collectives"), unit="", at_most=1)
        shards = get(ours, name, "extra_shards"), get(theirs, LOSS, "extra_shards")
        yield Row(f"{name}, extra memory", *shards, unit="shards", at_most=most_shards)
    yield Row(f"{LOSS}/bf16", get(ours, f"{LOSS}/bf16"), None, seconds, "f32")
    yield Row("loss/10240x50257", get(ours, "loss/10240x50257"), None, seconds, "1,024 tokens")


def head_loss(ours: Figures, _theirs: Figures) -> Iterator[Row]:
    overhead, plain = beside(ours, "head_loss/fused")
    yield Row("head_loss", plain + overhead, None, plain, "linear, then loss", multiple_at_most=1.05)
    fused, separate = (get(ours, f"head_loss/{way}", "extra_bytes") for way in ("fused", "separate"))
    yield Row("head_loss, extra memory", fused, None, separate, "linear, then loss", "B", multiple_at_most=1 / 4)


def collectives(ours: Figures, theirs: Figures) -> Iterator[Row]:
    for size, speedup in (("16B", 1000), ("256KiB", None), ("16MiB", 3)):
        name = f"all_reduce/{size}"
        yield Row(name, get(ours, name), get(theirs, name), speedup_at_least=speedup)


def step(ours: Figures, theirs: Figures) -> Iterator[Row]:
    medium = 2.5 if has(ours, "amd_avx512") else 1.5
    for size, speedups, limits in (("small", (6, 8), (None, None)), ("medium", (None, medium), (None, 1))):
        name = f"step/{size}"
        alone, plain = get(ours, f"{name}/products"), get(ours, f"{name}/plain")
        for (key, optimizer), speedup, limit in zip(OPTIMIZERS.items(), speedups, limits, strict=True):
            label, seconds = f"{name}, {optimizer}", get(ours, f"{name}/{key}")
            yield Row(label, seconds, get(theirs, name), alone, "matrix products", speedup_at_least=speedup)
            yield Row(label, seconds, None, plain, "plain tch, 2 threads", multiple_at_most=limit)


def sequences(ours: Figures, _theirs: Figures) -> Iterator[Row]:
    overhead, kept = beside(ours, "recompute/dropped")
    yield Row("recompute", kept + overhead, None, kept, "without", multiple_at_most=1.4)
    dropped, kept = (get(ours, f"recompute/{way}", "extra_bytes") for way in ("dropped", "kept"))
    yield Row("recompute, extra memory", dropped, None, kept, "without", "B", multiple_at_most=1 / 3)
    for heads in (8, 7):
        alone, *shared = (get(ours, f"context/{heads}_heads/{ranks}", "extra_bytes") for ranks in (1, 2, 4))
        for ranks, extra in zip((2, 4), shared, strict=True):
            yield Row(f"sequence on {ranks} ranks, {heads} heads, extra memory", extra, None, alone, "1 rank", "B")


def pipeline(ours: Figures, theirs: Figures) -> Iterator[Row]:
    overhead, parallel = beside(ours, "pipeline/step")
    yield Row("pipeline", parallel + overhead, None, parallel, "data-parallel", multiple_at_most=1.25)
    yield Row("pipeline on both sides", parallel + overhead, get(theirs, "pipeline/step"), charted=False)
    overhead, plain = beside(ours, "pipeline/interleaved")
    yield Row("four stages on two ranks", plain + overhead, None, plain, "two stages", multiple_at_most=1 / 1.07)
    one, two, eight = (get(ours, f"pipeline/{count}", "extra_bytes") for count in (1, 2, 8))
    yield Row("pipeline, extra memory of 2 micro-batches", two, None, one, "1 micro-batch", "B")
    yield Row("pipeline, extra memory of 8 micro-batches", eight, None, two, "2 micro-batches", "B", None, 1.1)


def experts(ours: Figures, _theirs: Figures) -> Iterator[Row]:
    overhead, alone = beside(ours, "experts/pass")
    yield Row("experts on 2 ranks", alone + overhead, None, alone, "1 rank", multiple_at_most=1 / 1.6)
    settled, growth = (get(ours, "experts/leak", quantity) for quantity in ("bytes", "growth"))
    yield Row("experts, memory at step 1,200", settled + growth, None, settled, "step 200", "B", multiple_at_most=1.05)


def overlap(ours: Figures, _theirs: Figures) -> Iterator[Row]:
    for way, title in (("dp", "data-parallel"), ("fsdp", "FSDP")):
        overlapped, without, shared = (get(ours, f"overlap/{way}/{it}") for it in ("on", "off", "shared_memory"))
        yield Row(f"{title} on a slow link", overlapped, None, without, "no overlap")
        yield Row(f"{title} on a slow link", overlapped, None, shared, "shared memory")


def memory(ours: Figures, _theirs: Figures) -> Iterator[Row]:
    plain, alone, two, four = (get(ours, f"memory/{run}", "bytes") for run in ("plain", *MEMORY_RANKS))
    yield Row("memory of an idle process", get(ours, "memory/idle", "bytes"), unit="B")
    yield Row("memory, distilgpt2 on 1 rank", alone, None, plain, "plain tch", "B")
    yield Row("memory, distilgpt2 on 2 ranks", two, None, plain, "plain tch", "B", multiple_at_most=0.6)
    yield Row("memory, 2 ranks beside 1", two, None, alone, "1 rank", "B", multiple_at_most=0.6)
    yield Row("memory, 4 ranks beside 1", four, None, alone, "1 rank", "B")
    for ranks in MEMORY_RANKS:
        name = f"memory, estimate for --ranks {ranks}"
        peak, estimate = (get(ours, f"memory/{ranks}", quantity) for quantity in ("bytes", "estimate"))
        yield Row(name, estimate, None, peak, "measured", "B")
        yield Row(f"{name}, relative error", abs(estimate / peak - 1), unit="", at_most=0.2)


def longest(ours: Figures, theirs: Figures) -> Iterator[Row]:
    for name in (f"longest/{setup}" for setup in SETUPS):
        peer = "longest/checkpointing" if name.endswith("recompute") else "longest/plain"
        yield Row(name, get(ours, name, "tokens"), get(theirs, peer, "tokens"), unit="tokens")
        yield Row(f"{name}, peak", get(ours, name, "bytes"), get(theirs, peer, "bytes"), unit="B")


def leak(ours: Figures, _theirs: Figures) -> Iterator[Row]:
    for key, optimizer in OPTIMIZERS.items():
        settled, growth = (get(ours, f"leak/{key}", quantity) for quantity in ("bytes", "growth"))
        name = f"memory at step 10,000, {optimizer}"
        yield Row(name, settled + growth, None, settled, "step 1,000", "B", multiple_at_most=1.01)


def text(ours: Figures, _theirs: Figures) -> Iterator[Row]:
    for run, most in (("default", None), ("large", 300e6), ("cached", None)):
        name = f"text/{run}"
        yield Row(f"{name}, until the third step", get(ours, name))
        yield Row(f"{name}, a rank's peak", get(ours, name, "bytes"), unit="B", at_most=most)


def auto_plan(ours: Figures, _theirs: Figures) -> Iterator[Row]:
    auto, written = (get(ours, f"plan/{source}") for source in ("auto", "written"))
    yield Row("finetune/f32, --plan auto", auto, None, written, "written plan", multiple_at_most=1.1)


def traffic(ours: Figures, _theirs: Figures) -> Iterator[Row]:
    yield Row("planning for 1,024 ranks", get(ours, "traffic"), at_most=60)
    yield Row("planning for 1,024 ranks, peak", get(ours, "traffic", "bytes"), unit="B", at_most=2**30)


def first_build(ours: Figures, _theirs: Figures) -> Iterator[Row]:
    yield Row("first build of the example", get(ours, "first_build"), at_most=200)


GROUPS = {
    group.__name__: group
    for group in (
        *(finetune, lora, decoding, sharding, products, overlap, dispatch, loss, head_loss, collectives, step),
        *(sequences, pipeline, experts, memory, longest, leak, text, auto_plan, traffic, first_build),
    )
}
