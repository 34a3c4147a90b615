//! One row of a data set, whichever way it is spelled.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::message::{Message, field, messages, required, string, tools, with_system};
use super::pair::Pair;

/// A row that is no pair has one of these.
const KEYS: [&str; 5] = ["messages", "conversations", "completion", "instruction", "text"];

pub enum Row {
    Chat(Chat),
    Completion { prompt: String, completion: String },
    Text(String),
    Pair(Pair),
}

pub struct Chat {
    pub messages: Vec<Message>,
    /// The tools that the assistant may call, or none.
    pub tools: Value,
}

impl Row {
    /// Whether the object has the key of some kind of row.
    pub fn is_row(row: &Value) -> bool {
        Pair::answers_in(row) > 0 || KEYS.iter().any(|key| field(row, key).is_some())
    }

    /// Published data sets often have a `text` or a `prompt` beside their chat, so the richest spelling wins.
    pub fn parse(row: &Value) -> Result<Self> {
        let found = KEYS.iter().find_map(|key| Some((*key, field(row, key)?)));
        if Pair::answers_in(row) > usize::from(found.is_some()) {
            return Ok(Self::Pair(Pair::parse(row)?));
        }
        let Some((key, value)) = found else {
            let keys = Vec::from_iter(row.try_iter()?.map(|key| key.to_string()));
            bail!(
                "a row needs `messages`, `prompt` and `completion`, `chosen` and `rejected`, `text`, Alpaca's \
                 `instruction` or ShareGPT's `conversations`, but its keys are {keys:?}"
            );
        };
        let messages = match key {
            "text" => return Ok(Self::Text(required(row, key)?)),
            "completion" if value.kind() != ValueKind::Seq => {
                return Ok(Self::Completion { prompt: required(row, "prompt")?, completion: required(row, key)? });
            }
            "completion" => {
                let prompt = messages(row, "prompt")?.into_iter().map(Message::into_prompt);
                prompt.chain(messages(row, key)?).collect()
            }
            "instruction" => alpaca(row)?,
            _ => messages(row, key)?,
        };
        let mut messages = with_system(row, messages)?;
        // Nothing prompts a greeting that opens the chat.
        if let Some(first) = messages.first_mut() {
            first.is_answer = false;
        }
        ensure!(messages.iter().any(|it| it.is_answer), "the chat has no answer of the assistant to learn from");
        Ok(Self::Chat(Chat { messages, tools: tools(row)? }))
    }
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
