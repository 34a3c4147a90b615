//! The C++ seam and its safe Rust face.
#![allow(unsafe_code)]

pub(crate) mod c10d;
