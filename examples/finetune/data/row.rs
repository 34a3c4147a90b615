//! One row of a data set, whichever way it is spelled.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

/// A row has one of these.
const KEYS: [&str; 5] = ["messages", "conversations", "completion", "instruction", "text"];

pub enum Row {
    Chat(Chat),
    Completion { prompt: String, completion: String },
    Text(String),
}

pub struct Chat {
    pub messages: Vec<Message>,
    /// The tools that the assistant may call, or none.
    pub tools: Value,
}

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

impl Row {
    /// Whether the object has the key of some kind of row.
    pub fn is_row(row: &Value) -> bool {
        KEYS.iter().any(|key| field(row, key).is_some())
    }

    /// Published data sets often have a `text` or a `prompt` beside their chat, so the richest spelling wins.
    pub fn parse(row: &Value) -> Result<Self> {
        let Some((key, value)) = KEYS.iter().find_map(|key| Some((*key, field(row, key)?))) else {
            let keys = Vec::from_iter(row.try_iter()?.map(|key| key.to_string()));
            bail!(
                "a row needs `messages`, `prompt` and `completion`, `text`, Alpaca's `instruction` or ShareGPT's \
                 `conversations`, but its keys are {keys:?}"
            );
        };
        let mut messages = match key {
            "text" => return Ok(Self::Text(required(row, key)?)),
            "completion" if value.kind() != ValueKind::Seq => {
                return Ok(Self::Completion { prompt: required(row, "prompt")?, completion: required(row, key)? });
            }
            "completion" => {
                let prompt = messages(row, "prompt")?.into_iter().map(|it| Message { is_answer: false, ..it });
                prompt.chain(messages(row, key)?).collect()
            }
            "instruction" => alpaca(row)?,
            _ => messages(row, key)?,
        };
        let has_system = messages.first().is_some_and(|first| first.role == "system");
        if let Some(system) = string(row, "system")?.filter(|system| !system.is_empty() && !has_system) {
            messages.insert(0, Message::new("system", system));
        }
        // Nothing prompts a greeting that opens the chat.
        if let Some(first) = messages.first_mut() {
            first.is_answer = false;
        }
        ensure!(messages.iter().any(|it| it.is_answer), "the chat has no answer of the assistant to learn from");
        Ok(Self::Chat(Chat { messages, tools: tools(row)? }))
    }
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

fn messages(row: &Value, key: &str) -> Result<Vec<Message>> {
    let list = field(row, key).filter(|list| list.kind() == ValueKind::Seq);
    let list = list.with_context(|| format!("`{key}` must be a list of messages"))?;
    let parse = |(message, number)| Message::parse(&message).with_context(|| format!("message {number} of `{key}`"));
    list.try_iter()?.zip(1..).map(parse).collect()
}

fn alpaca(row: &Value) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    for pair in field(row, "history").unwrap_or_default().try_iter()? {
        for (index, role) in ["user", "assistant"].into_iter().enumerate() {
            let turn = pair.get_item_by_index(index).ok().filter(|_| pair.kind() == ValueKind::Seq);
            let turn = turn.as_ref().and_then(Value::as_str).context("`history` must be a list of pairs of strings")?;
            messages.push(Message::new(role, turn.into()));
        }
    }
    let mut question = required(row, "instruction")?;
    // Dolly has `context` and `response` for `input` and `output`.
    let is_dolly = field(row, "output").is_none() && field(row, "response").is_some();
    let [input, output] = if is_dolly { ["context", "response"] } else { ["input", "output"] };
    if let Some(input) = string(row, input)?.filter(|input| !input.is_empty()) {
        question = format!("{question}\n\n{input}");
    }
    messages.extend([Message::new("user", question), Message::new("assistant", required(row, output)?)]);
    Ok(messages)
}

/// Tables cannot hold tools of differing shapes, so many data sets store them as a string of JSON.
fn tools(row: &Value) -> Result<Value> {
    let tools = field(row, "tools").filter(Value::is_true).unwrap_or(Value::from(()));
    let Some(json) = tools.as_str() else { return Ok(tools) };
    serde_json::from_str(json).context("`tools` must be a list, or a string with its JSON")
}

/// A key that is null counts as absent, as it is in a table's export.
fn field(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

fn string(object: &Value, key: &str) -> Result<Option<String>> {
    let Some(value) = field(object, key) else { return Ok(None) };
    let text = value.as_str().with_context(|| format!("`{key}` must be a string, not a {}", value.kind()))?;
    Ok(Some(text.into()))
}

fn required(object: &Value, key: &str) -> Result<String> {
    string(object, key)?.with_context(|| format!("`{key}` is missing or null"))
}
