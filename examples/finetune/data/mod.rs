//! What a run trains on: rows such as chats, or one long text.
//!
//! | File | Job |
//! |---|---|
//! | `json_rows.rs`, `row.rs`, `pair.rs`, `message.rs` | The JSON values in files, and the spellings of a row. |
//! | `tokenizer_config.rs`, `template.rs`, `labels.rs` | A model's special tokens and chat template; a row's tokens, and which count. |
//! | `rows.rs`, `epoch.rs` | All rows, checked and encoded; their order, and their packing into sequences. |
//! | `text.rs`, `chunks.rs`, `tokens.rs` | A text, its encoding a piece at a time, and its windows. |
//! | `token_file.rs`, `token_cache.rs` | Tokens in a file, which the processes of a machine share. |
//! | `dataset.rs`, `batch.rs` | What each step reads, and its tensors. |

pub mod batch;
mod chunks;
pub mod dataset;
pub mod epoch;
pub mod json_rows;
pub mod labels;
mod message;
mod pair;
pub mod row;
pub mod rows;
pub mod template;
pub mod text;
mod token_cache;
mod token_file;
pub mod tokenizer_config;
pub mod tokens;
