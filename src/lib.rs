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
#[allow(unused_imports)]
pub use {comm::public::*, launch::*, mesh::*, trace::public::*};
pub use layout::Reduce;
