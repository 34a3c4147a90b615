//! A row of preferences: a prompt, with a chosen and a rejected answer.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::message::{Message, field, messages, required, tools, with_system};

const ANSWERS: [&str; 2] = ["chosen", "rejected"];
/// Other data sets' names for the prompt. Ignoring one would train on answers without their question.
const OTHER_PROMPTS: [&str; 6] = ["question", "instruction", "input", "query", "conversations", "messages"];

pub enum Pair {
    Texts { prompt: String, answers: [String; 2] },
    Chats { prompt: Vec<Message>, answers: [Vec<Message>; 2], tools: Value },
}

impl Pair {
    /// How many of the two answers the row has. A flag or a score under such a name is no answer.
    pub fn answers_in(row: &Value) -> usize {
        let answers = ANSWERS.iter().filter_map(|key| field(row, key));
        answers.filter(|answer| ![ValueKind::Bool, ValueKind::Number].contains(&answer.kind())).count()
    }

    /// Without a `prompt`, the start that both answers share is the prompt, as in TRL.
    pub fn parse(row: &Value) -> Result<Self> {
        let is_list = |key: &str| field(row, key).is_some_and(|value| value.kind() == ValueKind::Seq);
        if !is_list("prompt") && !is_list("chosen") {
            return Self::of_texts(row);
        }
        let turns = |key: &str| match is_list(key) {
            true => messages(row, key),
            false => Ok(vec![Message::new("assistant", required(row, key)?)]),
        };
        let mut answers = [turns("chosen")?, turns("rejected")?];
        let [chosen, rejected] = &answers;
        let shared = chosen.iter().zip(rejected).take_while(|(a, b)| a.to_value() == b.to_value()).count();
        let shared = shared.min(chosen.len().min(rejected.len()).saturating_sub(1));
        let prompt = if is_list("prompt") {
            messages(row, "prompt")?
        } else if shared > 0 {
            // UltraFeedback has whole chats, and beside them their question as a string.
            answers[1].drain(..shared);
            answers[0].drain(..shared).collect()
        } else {
            vec![Message::new("user", required(row, "prompt").context("the two chats do not begin alike")?)]
        };
        ensure!(!prompt.is_empty(), "`prompt` has no message");
        for (key, answer) in ANSWERS.iter().zip(&answers) {
            let is_answer = answer.first().is_some_and(|first| first.is_answer);
            ensure!(is_answer, "after the prompt, `{key}` must begin with a message of the assistant");
        }
        Ok(Self::Chats { prompt: with_system(row, prompt)?, answers, tools: tools(row)? })
    }

    fn of_texts(row: &Value) -> Result<Self> {
        let [chosen, rejected] = [required(row, "chosen")?, required(row, "rejected")?];
        if field(row, "prompt").is_some() {
            return Ok(Self::Texts { prompt: required(row, "prompt")?, answers: [chosen, rejected] });
        }
        if let Some(key) = OTHER_PROMPTS.iter().find(|key| field(row, key).is_some()) {
            bail!("`chosen` and `rejected` need a `prompt`; if `{key}` is that, rename it");
        }
        let mut end = 0;
        for ((place, letter), other) in chosen.char_indices().zip(rejected.chars()) {
            end = place;
            if letter != other {
                // A word's token holds the space before it.
                end -= usize::from(chosen[..place].ends_with(' '));
                break;
            }
        }
        ensure!(end > 0, "`chosen` and `rejected` need a `prompt`, or a start that they share");
        Ok(Self::Texts { prompt: chosen[..end].into(), answers: [chosen[end..].into(), rejected[end..].into()] })
    }
}
