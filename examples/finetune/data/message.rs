//! A chat's messages, and the other fields of a row.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

#[derive(Clone)]
pub struct Message {
    role: &'static str,
    /// Only a message with tool calls may have none.
    pub content: Option<String>,
    /// The other keys, such as `tool_calls`, which go to the template as they are.
    others: Vec<(Value, Value)>,
    /// Whether the loss counts this turn.
    pub is_answer: bool,
}

impl Message {
    pub fn new(role: &'static str, content: String) -> Self {
        Self { role, content: Some(content), others: Vec::new(), is_answer: role == "assistant" }
    }

    fn parse(message: &Value) -> Result<Self> {
        ensure!(message.kind() == ValueKind::Map, "it must be an object with a `role` and a `content`");
        let is_sharegpt = field(message, "role").is_none() && field(message, "from").is_some();
        let [role_key, content_key] = if is_sharegpt { ["from", "value"] } else { ["role", "content"] };
        let role = role(&required(message, role_key)?)?;
        let content = match field(message, content_key) {
            None if field(message, "tool_calls").is_some() => None,
            Some(parts) if parts.kind() == ValueKind::Seq => Some(joined(&parts)?),
            _ => Some(required(message, content_key)?),
        };
        // OpenAI's files leave a turn out of the loss with a weight of 0.
        let weight = field(message, "weight").unwrap_or(Value::from(1));
        let is_weighted = weight == Value::from(1);
        ensure!(is_weighted || weight == Value::from(0), "its `weight` must be 0 or 1, not {weight}");
        let mut others = Vec::new();
        for key in message.try_iter()?.filter(|key| ![Some(role_key), Some(content_key)].contains(&key.as_str())) {
            let value = message.get_item(&key)?;
            if !value.is_none() {
                others.push((key, value));
            }
        }
        Ok(Self { role, content, others, is_answer: role == "assistant" && is_weighted })
    }

    /// The same message, left out of the loss.
    pub fn into_prompt(self) -> Self {
        Self { is_answer: false, ..self }
    }

    /// The message as a chat template reads it.
    pub fn to_value(&self) -> Value {
        let own = [("role", Value::from(self.role)), ("content", Value::from(self.content.as_deref()))];
        own.into_iter().map(|(key, value)| (Value::from(key), value)).chain(self.others.iter().cloned()).collect()
    }
}

/// An unknown role is refused, since its turns would silently stay out of the loss.
fn role(name: &str) -> Result<&'static str> {
    Ok(match name.to_lowercase().as_str() {
        "system" => "system",
        "developer" => "developer",
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "model" => "assistant",
        "tool" => "tool",
        "ipython" => "ipython",
        _ => bail!("its role {name:?} is not `system`, `user`, `assistant` or `tool`"),
    })
}

/// A content that is given in parts.
fn joined(parts: &Value) -> Result<String> {
    let text = |part: Value| required(&part, "text").context("a part of its content is not text");
    parts.try_iter()?.map(text).collect()
}

pub fn messages(row: &Value, key: &str) -> Result<Vec<Message>> {
    let list = field(row, key).filter(|list| list.kind() == ValueKind::Seq);
    let list = list.with_context(|| format!("`{key}` must be a list of messages"))?;
    let parse = |(message, number)| Message::parse(&message).with_context(|| format!("message {number} of `{key}`"));
    list.try_iter()?.zip(1..).map(parse).collect()
}

/// Puts the row's `system` before a chat that has none.
pub fn with_system(row: &Value, mut messages: Vec<Message>) -> Result<Vec<Message>> {
    let has_system = messages.first().is_some_and(|first| first.role == "system");
    if let Some(system) = string(row, "system")?.filter(|system| !system.is_empty() && !has_system) {
        messages.insert(0, Message::new("system", system));
    }
    Ok(messages)
}

/// Tables cannot hold tools of differing shapes, so many data sets store them as a string of JSON.
pub fn tools(row: &Value) -> Result<Value> {
    let tools = field(row, "tools").filter(Value::is_true).unwrap_or(Value::from(()));
    let Some(json) = tools.as_str() else { return Ok(tools) };
    serde_json::from_str(json).context("`tools` must be a list, or a string with its JSON")
}

/// A key that is null counts as absent, as it is in a table's export.
pub fn field(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

pub fn string(object: &Value, key: &str) -> Result<Option<String>> {
    let Some(value) = field(object, key) else { return Ok(None) };
    let text = value.as_str().with_context(|| format!("`{key}` must be a string, not a {}", value.kind()))?;
    Ok(Some(text.into()))
}

pub fn required(object: &Value, key: &str) -> Result<String> {
    string(object, key)?.with_context(|| format!("`{key}` is missing or null"))
}
