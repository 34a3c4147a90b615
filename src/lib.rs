//! Sharded tensors for tch.

pub mod checkpoint;
mod comm;
mod error;
mod ffi;
mod kernels;
mod launch;
mod layout;
mod mesh;
pub mod optim;
mod trace;

pub use error::{Error, Result};
pub use layout::Reduce;
#[allow(unused_imports)]
pub use {launch::*, mesh::*, trace::public::*};
