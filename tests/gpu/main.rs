//! What only a GPU does, against plain tch. `scripts/gpu_suites.py` says which modules run on which machine.

#[path = "../../examples/finetune/gpt2.rs"]
mod gpt2;
#[path = "../../examples/finetune/llama.rs"]
mod llama;
#[allow(dead_code)]
#[path = "../../examples/finetune/model.rs"]
mod model;
#[path = "../../examples/finetune/plans.rs"]
mod plans;

mod attention;
mod divergence;
mod journal;
mod nccl;
mod numerics;
mod support;
mod training;
