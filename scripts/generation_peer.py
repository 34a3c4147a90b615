"""Prints the tokens of transformers' greedy `generate` for the tests' tiny models, as tests/train/generation.rs asks."""

import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from peft_peer import ALPHABET, adapted
from reference_peer import build, section

PROMPT = [ALPHABET.index(letter) for letter in "a day?"]
NEW_TOKENS = 10
# The example's cache has to grow twice for these.
MANY_TOKENS = 520


def greedy(model: Any, prompt: list[int], count: int, **options: Any) -> list[int]:
    ids = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None, **options}
    return list(model.generate(input_ids=ids, max_new_tokens=count, **options)[0, len(prompt) :].tolist())


def main() -> None:
    fixtures = Path(sys.argv[1])
    configs = json.loads((fixtures / "models.json").read_text())
    by_model = section({name: greedy(build(config), PROMPT, NEW_TOKENS) for name, config in configs.items()})
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(fixtures / "chats")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "why?"}], add_generation_prompt=True)
    others = {
        "long": greedy(build(configs["qwen3"]), PROMPT, MANY_TOKENS),
        "penalty": greedy(build(configs["llama3"]), PROMPT, NEW_TOKENS, repetition_penalty=1.5),
        "adapter": greedy(adapted("mistral", configs), PROMPT, NEW_TOKENS),
        "chat": greedy(build(configs["llama3"]), chat["input_ids"], NEW_TOKENS),
    }
    versions = f"transformers {transformers.__version__}, peft {peft.__version__}"
    print(f'{{\n  "version": "{versions}",\n  "models": {by_model},\n  "others": {section(others)}\n}}')


if __name__ == "__main__":
    main()
