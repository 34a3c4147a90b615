//! Generating text, as ordinary tch code that runs on any mesh.
//!
//! | File | Job |
//! |---|---|
//! | `settings.rs` | The model's own settings, and which of them are not implemented. |
//! | `request.rs` | The flags, and the prompt's tokens. |
//! | `bans.rs` | The tokens that may not come next. |
//! | `sampling.rs` | Choosing a token by its logits. |
//! | `decoding.rs` | The loop, and what it prints. |
//! | `text_stream.rs` | Tokens as text, a piece at a time. |

mod bans;
pub mod decoding;
pub mod request;
pub mod sampling;
mod settings;
pub mod text_stream;
