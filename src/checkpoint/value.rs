//! The program's own values in a checkpoint. They are CBOR, since JSON would lose a best loss of infinity.

use ciborium::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::lineage::hash;

pub(super) struct Encoded {
    pub bytes: Vec<u8>,
    /// Equal on ranks whose values differ only in the order of their maps' entries.
    pub digest: u64,
}

pub(super) fn encode(value: &impl Serialize) -> Result<Encoded, ciborium::value::Error> {
    let value = Value::serialized(value)?;
    Ok(Encoded { bytes: bytes_of(&value), digest: digest(&value) })
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    ciborium::from_reader(bytes).map_err(|error| match error {
        ciborium::de::Error::Semantic(_, message) => message,
        other => other.to_string(),
    })
}

fn bytes_of(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).expect("a Vec takes any bytes");
    bytes
}

fn digest(value: &Value) -> u64 {
    match value {
        Value::Map(entries) => {
            entries.iter().map(|(key, it)| hash((digest(key), digest(it)))).fold(0, u64::wrapping_add)
        }
        Value::Array(items) => hash(Vec::from_iter(items.iter().map(digest))),
        other => hash(bytes_of(other)),
    }
}
