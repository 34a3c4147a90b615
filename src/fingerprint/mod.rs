//! Hashes that are equal in all processes of a job: of plain data, of a tensor's elements, and of how a tensor was computed.
//!
//! Nothing that differs by process, such as an address or an id, may go into a fingerprint.

mod arithmetic;
mod digest;
mod hash;
mod unshared;

pub(crate) use arithmetic::Fingerprint;
pub(crate) use digest::{Digest, TOLERANCE, checksum, form};
pub(crate) use hash::{hash, mix};
pub(crate) use unshared::Unshared;
