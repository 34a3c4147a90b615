//! What a run trains on.
//!
//! | File | Job |
//! |---|---|
//! | `text.rs`, `chunks.rs` | A text, and its encoding a piece at a time. |
//! | `tokens.rs`, `token_cache.rs` | Its tokens, in a file that the processes of a machine share. |

mod chunks;
pub mod text;
mod token_cache;
pub mod tokens;
