"""Fine-tunes a Llama with transformers as the example does, and prints rank 0's loss after each step, as JSON.

It has all that makes PyTorch fast on a CPU: fused AdamW, huge pages, gradients that are views of DDP's buckets, and
with --compile, `torch.compile` on the model and its loss together.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

CORES = 2


class WithLoss(torch.nn.Module):  # type: ignore[misc]  # The type checker runs without PyTorch.
    """A model and its loss as one module, so that the compiler can fuse across them."""

    def __init__(self, model: torch.nn.Module, autocasts: bool) -> None:
        super().__init__()
        self.model, self.autocasts = model, autocasts

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocasts):
            logits = self.model(inputs).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def distribute(model: WithLoss, options: argparse.Namespace) -> torch.nn.Module:
    if options.mode == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    policy = MixedPrecisionPolicy(torch.bfloat16 if options.precision == "bf16" else None, torch.float32)
    mesh = init_device_mesh("cpu", (CORES,))
    for unit in (*model.model.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


def train(rank: int, ranks: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(CORES // ranks)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False).eval()
    if options.checkpointing:
        # transformers recomputes only in training mode, in which this model has no dropout either.
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    # As the example, it follows tokenizer.json. transformers' own class leaves out that file's rule for digits.
    tokenizer = Tokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer.encode(options.text.read_text(encoding="utf-8"), add_special_tokens=False).ids)
    # FSDP casts the weights itself.
    model = WithLoss(model, autocasts=options.precision == "bf16" and options.mode != "fsdp")
    if options.compile:
        model.compile()
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
        model = distribute(model, options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)

    count = options.batch * options.seq
    for step in range(options.steps):
        positions = torch.arange(step * count, (step + 1) * count).view(options.batch, options.seq).chunk(ranks)[rank]
        inputs, targets = (tokens[(positions + shift) % len(tokens)] for shift in (0, 1))
        loss = model(inputs, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(json.dumps({"step": step, "loss": loss.item()}), flush=True)

    if ranks > 1:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["single", "ddp", "fsdp"], help="one process on two threads, or two ranks")
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--compile", action="store_true", help="use torch.compile; the first step takes minutes")
    parser.add_argument("--checkpointing", action="store_true", help="recompute each block in backward")
    for name in ("batch", "seq", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    ranks = 1 if options.mode == "single" else CORES
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (ranks, f"{folder}/store", options), nprocs=ranks)


if __name__ == "__main__":
    main()
