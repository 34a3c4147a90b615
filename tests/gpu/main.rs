//! What only a GPU does, against plain tch. `scripts/gpu_suites.py` says which modules run on which machine.

#[allow(dead_code)]
#[path = "../../examples/finetune/models"]
mod example_models {
    mod cache;
    mod context;
    mod gpt2;
    mod linear;
    mod llama;
    mod llama_config;
    pub mod model;
    mod options;
    mod packing;
    pub mod plans;
    pub mod python_json;
    mod qwen3_moe;
    mod rope;
}

mod attention;
mod divergence;
mod journal;
mod nccl;
mod numerics;
mod support;
mod training;

use example_models::{model, plans};
