//! Training as a whole: the optimizer, weights, checkpoints, and the fine-tuning example with its models and plans.

#[path = "../../examples/finetune/chunks.rs"]
mod chunks;
#[path = "../../examples/finetune/gpt2.rs"]
mod gpt2;
#[path = "../../examples/finetune/llama.rs"]
mod llama;
#[allow(dead_code)]
#[path = "../../examples/finetune/model.rs"]
mod model;
#[allow(dead_code)]
#[path = "../../examples/finetune/plans.rs"]
mod plans;
#[path = "../../examples/finetune/schedule.rs"]
mod schedule;
#[path = "../../examples/finetune/text.rs"]
mod text;
#[path = "../../examples/finetune/token_cache.rs"]
mod token_cache;
#[allow(dead_code)]
#[path = "../../examples/finetune/tokens.rs"]
mod tokens;

mod checkpoints;
mod command;
mod common;
mod configs;
mod contents;
#[path = "../support/device.rs"]
mod device;
mod families;
mod hub;
mod integrity;
mod interruptions;
mod long_runs;
mod models;
mod muon;
mod optimizer;
mod optimizers;
mod overwriting;
mod planning;
mod tokenizing;
mod weights;
