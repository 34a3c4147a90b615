//! Generating text, as ordinary tch code that runs on any mesh.
//!
//! | File | Job |
//! |---|---|
//! | `request.rs` | The flags, the model's own settings, and the prompt's tokens. |
//! | `sampling.rs` | Choosing a token by its logits. |
//! | `decoding.rs` | The loop, and what it prints. |
//! | `text_stream.rs` | Tokens as text, a piece at a time. |

pub mod decoding;
pub mod request;
pub mod sampling;
pub mod text_stream;
