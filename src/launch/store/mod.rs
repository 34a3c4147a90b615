//! The store that rank 0 serves to the ranks of a joined job.
//!
//! c10d's `TCPStore` accepts any connection for as long as it lives. This store admits one connection for each rank,
//! and stops listening when the last rank has joined.

mod client;
mod protocol;
mod server;
#[cfg(test)]
mod tests;

pub(super) use client::Client;
pub(super) use protocol::Member;
pub(super) use server::{listen, serve};
