//! Training as a whole: the optimizer, weights, checkpoints, and the fine-tuning example with its models and plans.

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

mod checkpoints;
mod command;
mod common;
mod configs;
mod contents;
#[path = "../support/device.rs"]
mod device;
mod families;
mod integrity;
mod interruptions;
mod models;
mod optimizer;
mod planning;
mod weights;
