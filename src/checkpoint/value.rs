//! The program's own values in a checkpoint. They are CBOR, since JSON would lose a best loss of infinity.

use ciborium::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_content::{Data, Value as Content};

use crate::fingerprint::hash;

pub(super) struct Encoded {
    pub bytes: Vec<u8>,
    /// A hash of the value that ignores the order of its maps' entries.
    pub digest: u64,
}

pub(super) fn encode(value: &impl Serialize) -> Result<Encoded, String> {
    let content = serde_content::Serializer::new().serialize(value).map_err(|error| error.to_string())?;
    if has_ambiguous_option(&content) {
        return Err("it holds a `Some(None)` or `Some(())`, which would come back as `None`; use an enum".into());
    }
    let value = Value::serialized(value).map_err(|error| error.to_string())?;
    Ok(Encoded { bytes: bytes_of(&value), digest: digest(&value) })
}

/// CBOR stores `Some(x)` as `x` and `None` as null, so it cannot tell them apart if `x` is null too.
fn has_ambiguous_option(content: &Content) -> bool {
    let in_data = |data: &Data| match data {
        Data::Unit => false,
        Data::NewType { value } => has_ambiguous_option(value),
        Data::Tuple { values } => values.iter().any(has_ambiguous_option),
        Data::Struct { fields } => fields.iter().any(|(_, value)| has_ambiguous_option(value)),
    };
    match content {
        Content::Option(Some(inner)) => is_null(inner) || has_ambiguous_option(inner),
        Content::Seq(items) | Content::Tuple(items) => items.iter().any(has_ambiguous_option),
        Content::Map(entries) => entries.iter().any(|(key, it)| has_ambiguous_option(key) || has_ambiguous_option(it)),
        Content::Struct(it) => in_data(&it.data),
        Content::Enum(it) => in_data(&it.data),
        _ => false,
    }
}

fn is_null(content: &Content) -> bool {
    match content {
        Content::Unit | Content::Option(None) => true,
        Content::Struct(it) => match &it.data {
            Data::Unit => true,
            Data::NewType { value } => is_null(value),
            _ => false,
        },
        _ => false,
    }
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
