//! JSON as Python writes it, with `Infinity`, `-Infinity` and `NaN` among the numbers.

use serde::de::DeserializeOwned;
use serde_json::Value;

const NOT_FINITE: [&str; 3] = ["Infinity", "-Infinity", "NaN"];
/// transformers 5 writes and reads such a number as `{"__float__": "Infinity"}`.
const TAG: &str = "__float__";

/// Parses `json`, with each number that is not finite in the form of transformers 5.
pub fn parse<T: DeserializeOwned>(json: &str) -> serde_json::Result<T> {
    let (mut strict, mut rest) = (String::with_capacity(json.len()), json);
    let (mut is_in_string, mut is_escaped) = (false, false);
    while let Some(next) = rest.chars().next() {
        if let Some(word) = NOT_FINITE.into_iter().find(|word| !is_in_string && rest.starts_with(word)) {
            strict += &format!(r#"{{"{TAG}":"{word}"}}"#);
            rest = &rest[word.len()..];
            continue;
        }
        is_in_string ^= next == '"' && !is_escaped;
        is_escaped = next == '\\' && !is_escaped;
        strict.push(next);
        rest = &rest[next.len_utf8()..];
    }
    serde_json::from_str(&strict)
}

/// How Python spells the value, if it is a number that is not finite.
pub fn not_finite(value: &Value) -> Option<&str> {
    value[TAG].as_str()
}
