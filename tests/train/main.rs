//! Training as a whole: the optimizer, weights, checkpoints, and the fine-tuning example with its models and plans.

#[allow(dead_code)]
#[path = "../../examples/finetune/data/mod.rs"]
mod data;
#[path = "../../examples/finetune/generation"]
mod example_generation {
    pub mod sampling;
    pub mod text_stream;
}
#[allow(dead_code)]
#[path = "../../examples/finetune/models"]
mod example_models {
    pub mod cache;
    mod context;
    mod gpt2;
    mod linear;
    mod llama;
    mod llama_config;
    pub mod lora;
    pub mod model;
    mod options;
    pub mod packing;
    pub mod plans;
    pub mod python_json;
    mod qwen3_moe;
    mod rope;
}
#[path = "../../examples/finetune/training/schedule.rs"]
mod schedule;

mod chats;
mod checkpoints;
mod command;
mod common;
mod configs;
mod contents;
#[path = "../support/device.rs"]
mod device;
mod families;
mod flag_costs;
mod generation;
mod hub;
mod integrity;
mod interruptions;
mod long_runs;
mod lora;
mod models;
mod muon;
mod optimizer;
mod optimizers;
mod overwriting;
mod packed_rows;
mod planning;
mod preferences;
mod rows;
mod tokenizing;
mod weights;

use example_models::{model, plans};
