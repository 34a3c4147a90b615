"""Prints the tokens of transformers' greedy `generate` for the tests' tiny models, as tests/train/generation.rs asks."""

import json
import sys
import tempfile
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

Settings = dict[str, Any]

# Files `generation_config.json`. The model's greedy tokens are 30 33 30 33 30 33 33 30 33 33.
IMPLEMENTED: dict[str, Settings] = {
    "penalty": {"repetition_penalty": 1.5, "eos_token_id": [2, 12], "max_new_tokens": 10, "max_length": 8},
    "ngrams": {"no_repeat_ngram_size": 2, "max_length": 30},
    "tokens": {"no_repeat_ngram_size": 1, "max_new_tokens": 20},
    "bans": {"suppress_tokens": [18, 99], "begin_suppress_tokens": [30], "max_new_tokens": 10},
    "words": {"bad_words_ids": [[4, 30], [33, 30, 33], [19], [5]], "eos_token_id": 19, "max_new_tokens": 10},
    "min_length": {"eos_token_id": 30, "min_length": 7, "max_new_tokens": 10},
    "min_new_tokens": {"eos_token_id": 30, "min_new_tokens": 1, "min_length": 12, "max_new_tokens": 10},
    "min_p": {"do_sample": True, "temperature": 9.0, "top_k": 0, "top_p": 1.0, "min_p": 1.0, "max_new_tokens": 10},
}
# These narrow a draw, and so leave greedy text as it is.
OF_SAMPLING: Settings = {"top_h": 0.5, "typical_p": 0.5, "epsilon_cutoff": 0.1, "eta_cutoff": 0.1}
UNIMPLEMENTED: Settings = {
    "num_beams": 2,
    "constraints": [],
    "force_words_ids": [[7]],
    "dola_layers": "high",
    "assistant_ensemble_weight": 0.5,
    "num_return_sequences": 2,
    "token_healing": True,
    "cache_implementation": "quantized",
    "guidance_scale": 0,
    "sequence_bias": [[[7], 9.0]],
    "encoder_repetition_penalty": 2,
    "encoder_no_repeat_ngram_size": 1,
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "exponential_decay_length_penalty": [1, 2.0],
    "watermarking_config": {},
    "stop_strings": "a",
    "max_time": 1.0,
    "is_assistant": True,
}
REFUSED: dict[str, Settings] = {
    "greedy": {**UNIMPLEMENTED, "penalty_alpha": 0.6},
    "sampling": {**UNIMPLEMENTED, **OF_SAMPLING},
}
WITHOUT_EFFECT: Settings = {
    **OF_SAMPLING,
    **dict.fromkeys(UNIMPLEMENTED),
    **dict.fromkeys(["num_beams", "num_return_sequences", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["penalty_alpha", "encoder_no_repeat_ngram_size", "bos_token_id", "pad_token_id"], 0),
    **dict.fromkeys(["token_healing", "is_assistant", "use_mtp", "_from_model_config"], False),
    **dict.fromkeys(["early_stopping", "use_cache", "renormalize_logits", "remove_invalid_values", "low_memory"], True),
    **dict.fromkeys(["output_attentions", "output_hidden_states", "output_scores", "output_logits"], True),
    **dict.fromkeys(["return_dict_in_generate", "disable_compile"], True),
    **dict.fromkeys(["length_penalty", "diversity_penalty", "assistant_confidence_threshold"], 0.5),
    **dict.fromkeys(["num_beam_groups", "num_assistant_tokens", "assistant_lookbehind", "target_lookbehind"], 2),
    **dict.fromkeys(["prompt_lookup_num_tokens", "max_matching_ngram_size", "decoder_start_token_id"], 2),
    # These take objects, or a model with a draft of its own.
    **dict.fromkeys(["compile_config", "continuous_batching_config", "assistant_early_exit", "speculation_type"]),
    "cache_implementation": "dynamic",
    "cache_config": {},
    "max_cache_len": 64,
    "prefill_chunk_size": 64,
    "num_assistant_tokens_schedule": "heuristic",
    "transformers_version": "5.0.0",
    "max_new_tokens": 10,
}


def greedy(model: Any, prompt: list[int], count: int, **options: Any) -> list[int]:
    ids = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None, **options}
    return list(model.generate(input_ids=ids, max_new_tokens=count, **options)[0, len(prompt) :].tolist())


def by_file(model: Any, settings: Settings) -> dict[str, Any]:
    """The settings, and the tokens that they give if the call sets none."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "generation_config.json").write_text(json.dumps(settings))
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    ids = torch.tensor([PROMPT])
    found = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True)
    return {"file": settings, "tokens": found.sequences[0, len(PROMPT) :].tolist()}


def main() -> None:
    fixtures = Path(sys.argv[1])
    configs = json.loads((fixtures / "models.json").read_text())
    by_model = section({name: greedy(build(config), PROMPT, NEW_TOKENS) for name, config in configs.items()})
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(fixtures / "chats")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "why?"}], add_generation_prompt=True)
    others = {
        "long": greedy(build(configs["qwen3"]), PROMPT, MANY_TOKENS),
        "adapter": greedy(adapted("mistral", configs), PROMPT, NEW_TOKENS),
        "chat": greedy(build(configs["llama3"]), chat["input_ids"], NEW_TOKENS),
    }
    files = {**IMPLEMENTED, "without effect": WITHOUT_EFFECT}
    untried = set(transformers.GenerationConfig().to_dict()).difference(*files.values(), *REFUSED.values())
    if untried:
        sys.exit(f"error: no file sets {sorted(untried)}")
    by_settings = section({name: by_file(build(configs["llama3"]), settings) for name, settings in files.items()})
    versions = f"transformers {transformers.__version__}, peft {peft.__version__}"
    print(f'{{\n  "version": "{versions}",\n  "models": {by_model},\n  "others": {section(others)},')
    print(f'  "settings": {by_settings},\n  "refused": {section(REFUSED)}\n}}')


if __name__ == "__main__":
    main()
