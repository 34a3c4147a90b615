//! Cross-entropy on sharded logits, against plain tch.

mod collectives;
mod decomposed;
mod errors;
mod faults;
mod head;
mod support;
mod sweep;
