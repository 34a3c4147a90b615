//! Writing files without losing what their paths held.

mod access;
mod formats;
mod replacement;

pub(crate) use access::{copy_access, create_like};
pub(crate) use formats::{LONGEST_SAFETENSORS_HEADER, is_abandoned, is_tensor_file};
pub(crate) use replacement::{Replacement, is_at};
