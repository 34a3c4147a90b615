//! The fused cross-entropy.
#![allow(dead_code)]

mod cpu;
mod rows;
mod simd;
