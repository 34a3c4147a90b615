"""Trains LoRA on chats with TRL's SFTTrainer and PEFT, and prints each step's loss and answer tokens, as JSON.

It has what makes TRL fast on a CPU: packing, a base in bf16, fused AdamW, huge pages, no recomputation, no dropout, and
chats that are tokenized beforehand. With the variables of torchrun in its environment, it is one rank of DDP.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# Workers for compiling would count as memory that training takes.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

CORES = 2
IGNORED = -100


def tokenized(tokenizer: PreTrainedTokenizerFast, messages: list[dict[str, str]]) -> dict[str, list[int]]:
    """The model's template does not mark the answers, which TRL's `assistant_only_loss` would need."""

    def encode(count: int, prompts: bool) -> list[int]:
        text = tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=prompts)
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    ids = encode(len(messages), False)
    labels = [IGNORED] * len(ids)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            answer = slice(len(encode(index, True)), len(encode(index + 1, False)))
            labels[answer] = ids[answer]
    return {"input_ids": ids, "labels": labels}


class Trainer(SFTTrainer):
    """Notes each step's loss and answer tokens, which are those of all ranks."""

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        loss = super().training_step(model, inputs, num_items_in_batch)
        self.record = {"loss": loss.item(), "counted_tokens": int(num_items_in_batch)}
        return loss


class Printer(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_step_end(self, _args: Any, state: Any, _control: Any, **_others: Any) -> None:
        if state.is_world_process_zero:
            print(json.dumps(self.trainer.record), flush=True)


def train(options: argparse.Namespace, folder: str) -> None:
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    is_bf16 = options.precision == "bf16"
    tokenizer = PreTrainedTokenizerFast.from_pretrained(options.model)
    chats = [json.loads(line)["messages"] for line in options.data.read_text(encoding="utf-8").splitlines()]
    config = SFTConfig(
        folder,
        use_cpu=True,
        bf16=is_bf16,
        optim="adamw_torch_fused",
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch // ranks,
        max_length=options.seq,
        packing=True,
        activation_checkpointing=False,
        ddp_backend="gloo" if ranks > 1 else None,
        ddp_find_unused_parameters=False,
        dataloader_pin_memory=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16 if is_bf16 else torch.float32),
        config,
        train_dataset=Dataset.from_list([tokenized(tokenizer, chat) for chat in chats]),
        processing_class=tokenizer,
        peft_config=LoraConfig(
            task_type="CAUSAL_LM", r=options.lora, lora_alpha=2 * options.lora, target_modules="all-linear"
        ),
    )
    if options.compile:
        # The blocks share one compilation, which serves any length.
        for block in trainer.model.get_decoder().layers:
            block.compile(dynamic=True)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Printer(trainer))
    torch.set_num_threads(CORES // ranks)
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--compile", action="store_true", help="use torch.compile; the first step takes a minute")
    for name in ("lora", "batch", "seq", "epochs"):
        parser.add_argument(f"--{name}", type=int, required=True)
    with tempfile.TemporaryDirectory() as folder:
        train(parser.parse_args(), folder)


if __name__ == "__main__":
    main()
