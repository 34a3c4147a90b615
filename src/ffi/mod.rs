//! The C++ seam and its safe Rust face.
#![allow(unsafe_code)]

mod adopt;
mod allocator;
pub(crate) mod autograd;
pub(crate) mod c10d;
pub(crate) mod devices;
mod elements;
mod errors;
mod extensions;
mod fake;
mod generators;
mod info;
mod keys;
mod observer;
mod op;
mod printing;
mod saved;
pub(crate) mod script;
mod snapshot;
mod store;
mod sys;
mod threads;
mod unboxed;
mod value;
mod wrapper;
mod writers;

pub(crate) use adopt::{Exclusive, Placeholder, fill_placeholder, inspect, placeholder, realize, wrap_placeholder};
pub use allocator::release_memory;
pub(crate) use allocator::reuse_large_blocks;
pub(crate) use elements::{host_bytes, integer_range};
pub(crate) use extensions::{extension, set_extension};
pub(crate) use fake::{Meter, Work, is_fake, is_fake_mode};
pub(crate) use generators::{with_cpu_generator, with_generators};
pub(crate) use info::{Geometry, Info, Payload, is_float_dtype};
pub(crate) use keys::{
    Handler, Overridden, TopHandler, below_autograd, deliver, eagerly, install, install_fake, install_last,
    intercept_all, is_tracing, on_local_tensors, tracing,
};
pub(crate) use observer::{Observer, ThreadSettings, is_observed, observed, unobserved};
pub(crate) use op::{Op, Parameter, Type};
pub(crate) use printing::is_printing;
pub(crate) use saved::{Saved, install_saver};
pub(crate) use snapshot::Snapshot;
pub(crate) use store::KeyValue;
pub(crate) use sys::{AutogradEvent, Value};
pub(crate) use threads::parallel_for;
pub(crate) use unboxed::{Unboxed, UnboxedHandler, describe_call, install_unboxed};
pub(crate) use value::{TensorRef, Values, View, values};
pub(crate) use wrapper::{
    Storage, Template, WeakStorage, WeakTensor, alias, borrows_memory, free_memory, meta, restore_memory, version, wrap,
};
pub(crate) use writers::commit_open_files;
