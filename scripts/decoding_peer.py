"""Decodes greedily with transformers' `generate` on two threads, and prints the text and a token's time as JSON.

The first answer is not timed. `compiled` has a static cache and `torch.compile`, which takes minutes the first time.
"""

import argparse
import json
import os
import time

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

CORES = 2


class Clock:
    """A streamer that notes when it gets the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["eager", "compiled"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    options = parser.parse_args()
    torch.set_num_threads(CORES)
    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).eval()
    if options.mode == "compiled":
        model.generation_config.cache_implementation = "static"
        model.forward = torch.compile(model.forward, fullgraph=True, dynamic=False)
    tokenizer = Tokenizer.from_pretrained(options.model)
    prompt = torch.tensor([tokenizer.encode(options.prompt).ids])
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": options.max_new_tokens, "do_sample": False}
    for _ in range(2):
        clock = Clock()
        with torch.inference_mode():
            tokens = model.generate(prompt, streamer=clock, **settings)[0].tolist()
    _, first, *later = clock.times
    figures = {"seconds": (later[-1] - first) / len(later), "tokens": 1 + len(later), "prompt_tokens": prompt.numel()}
    print(json.dumps({**figures, "text": tokenizer.decode(tokens)}))


if __name__ == "__main__":
    main()
