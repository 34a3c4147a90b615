//! What passes between the store and a rank, as CBOR: a [`Member`] and its [`Admission`], then requests and their replies.

use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The handshake: which rank of which job a connection claims to be.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::launch) struct Member {
    /// The name that srun or mpirun gave the job, or empty.
    pub job: String,
    pub rank: usize,
    pub size: usize,
}

/// An error says why the member is refused.
pub(super) type Admission = Result<(), String>;

/// The methods of [`KeyValue`](crate::ffi::KeyValue). The reply is the key's value for `Get` and `Add`.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Get { key: String },
    Set { key: String, expected: Option<Vec<u8>>, value: Option<Vec<u8>> },
    Add { key: String, amount: i64 },
}

pub(super) type Reply = Option<Vec<u8>>;

/// A counter's value, which is 0 for a key that holds no number.
pub(super) fn counter(value: Option<&[u8]>) -> i64 {
    value.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()).unwrap_or(0)
}

pub(super) fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = Vec::new();
    ciborium::into_writer(message, &mut bytes).map_err(io::Error::other)?;
    stream.write_all(&bytes)
}

pub(super) fn receive<T: DeserializeOwned>(stream: impl Read) -> io::Result<T> {
    ciborium::from_reader(stream).map_err(|error| match error {
        ciborium::de::Error::Io(error) => error,
        _ => io::Error::other("the other side is no store of this program's"),
    })
}
