//! The models, their files, and how each is sharded.
//!
//! | File | Job |
//! |---|---|
//! | `gpt2.rs`, `llama.rs`, `qwen3_moe.rs`, `model.rs` | The models: ordinary tch code, but for one call to `mixture_of_experts`. |
//! | `linear.rs`, `lora.rs`, `peft.rs` | LoRA: a layer with an adapter, a model with adapters, and their files. |
//! | `context.rs`, `packing.rs`, `cache.rs` | What attention sees: a whole sequence, one of its rows, or the key/value cache. |
//! | `options.rs`, `llama_config.rs`, `rope.rs`, `python_json.rs` | Reading `config.json`. |
//! | `plans.rs` | How each family is sharded. |
//! | `pretrained.rs`, `head.rs`, `source.rs`, `hub.rs` | A pretrained model's files. |
//! | `export.rs` | The trained model's files. |

pub mod cache;
mod context;
pub mod export;
mod gpt2;
mod head;
mod hub;
pub mod linear;
mod llama;
mod llama_config;
pub mod lora;
pub mod model;
pub mod options;
mod packing;
mod peft;
pub mod plans;
pub mod pretrained;
pub mod python_json;
mod qwen3_moe;
mod rope;
mod source;

pub use packing::Packing;
