"""Prints what TRL's DPOTrainer logs for the tiny preferences in a folder of fixtures. Each step trains on all pairs."""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import datasets
import torch
import trl
from transformers import PreTrainedTokenizerFast

from peft_peer import adapted
from reference_peer import build, section

STEPS = 4
# The model, the rows, whether an adapter is trained, beta, and the most tokens of a prompt with its answer.
RUNS = {
    "texts": ("llama", "texts", False, 0.1, 16),
    "cut": ("qwen3_moe", "texts", False, 0.1, 7),
    "implicit": ("gpt2", "implicit-texts", False, 0.5, 16),
    "adapter": ("mistral", "chats", True, 0.3, 16),
}
# The example's names for TRL's figures.
FIGURES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "reward_margin": "rewards/margins",
    "reward_accuracy": "rewards/accuracies",
}


def train(fixtures: Path, name: str, file: str, has_adapter: bool, beta: float, seq: int) -> dict[str, Any]:
    configs = json.loads((fixtures / "models.json").read_text())
    rows = [json.loads(line) for line in (fixtures / f"preferences/{file}.jsonl").read_text().splitlines()]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(fixtures / "chats")
    model = adapted(name, configs) if has_adapter else build(configs[name])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with tempfile.TemporaryDirectory() as folder:
        options = trl.DPOConfig(
            output_dir=folder,
            beta=beta,
            router_aux_loss_coef=0.0,
            max_length=seq,
            max_steps=STEPS,
            per_device_train_batch_size=len(rows),
            lr_scheduler_type="constant",
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
        )
        trainer = trl.DPOTrainer(
            model,
            None if has_adapter else build(configs[name]),
            args=options,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            # The gradients of two answers can cancel, and AdamW would magnify what rounding leaves of them.
            optimizers=(torch.optim.SGD(trained, lr=0.1, momentum=0.9), None),
        )
        trainer.train()
    steps = trainer.state.log_history[:STEPS]
    return {ours: [round(step[theirs], 6) for step in steps] for ours, theirs in FIGURES.items()}


def main() -> None:
    with redirect_stdout(sys.stderr):
        runs = section({name: train(Path(sys.argv[1]), *run) for name, run in RUNS.items()})
    print(f'{{\n  "version": "{trl.__version__}",\n  "runs": {runs}\n}}')


if __name__ == "__main__":
    main()
