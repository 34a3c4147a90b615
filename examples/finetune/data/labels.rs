//! A row's tokens, and which of them the loss counts.
//!
//! An answer counts from the end of the generation prompt to the end of its turn. Both are found by rendering the chat
//! only that far, so a template needs no marks of its own.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::Value;
use tokenizers::{Encoding, Tokenizer};

use super::message::Message;
use super::pair::Pair;
use super::row::{Chat, Row};
use super::template::Template;

/// Marks the end of a message's content. Unicode keeps this character for such use, and out of texts.
const MARK: char = '\u{fdd0}';

pub struct Labelled {
    pub ids: Vec<u32>,
    /// The tokens that the model learns to predict.
    pub answers: Vec<Range<usize>>,
}

impl Labelled {
    /// All tokens from `start` on are the answer.
    fn with_answer_from(start: usize, ids: Vec<u32>) -> Self {
        let answer = start..ids.len();
        Self { ids, answers: vec![answer] }
    }
}

pub struct Labeller<'a> {
    pub tokenizer: &'a Tokenizer,
    template: Template,
    end_token: Option<String>,
    /// The added tokens at which the tokenizer splits a text before it does anything else.
    separators: HashSet<u32>,
}

impl<'a> Labeller<'a> {
    pub fn new(tokenizer: &'a Tokenizer, template: Template, special_tokens: &BTreeMap<String, String>) -> Self {
        let added = tokenizer.get_added_tokens_decoder().into_iter();
        let separators = added.filter(|(_, token)| !token.normalized).map(|(id, _)| id).collect();
        Self { tokenizer, template, end_token: special_tokens.get("eos_token").cloned(), separators }
    }

    /// All that decides the labels, but for the tokenizer.
    pub fn key(&self) -> &str {
        &self.template.key
    }

    pub fn has_template(&self) -> bool {
        self.template.exists()
    }

    pub fn end_token_id(&self) -> Option<i64> {
        self.tokenizer.token_to_id(self.end_token.as_ref()?).map(i64::from)
    }

    /// The tokens from which a model answers this text: a user's turn if it has a template, or else the text itself.
    pub fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        if !self.has_template() {
            return self.encode_text(text);
        }
        self.encode_chat(&[Message::new("user", text.into())], &Value::from(()), true)
    }

    /// A pair gives two: the prompt with its chosen answer, and with its rejected one.
    pub fn label(&self, row: &Row) -> Result<Vec<Labelled>> {
        let (start, text) = match row {
            Row::Chat(chat) => return Ok(vec![self.label_chat(chat)?]),
            Row::Pair(pair) => return self.label_pair(pair),
            Row::Completion { prompt, completion } => {
                (self.encode_text(prompt)?.len(), format!("{prompt}{completion}{}", self.end_token()?))
            }
            Row::Text(text) => {
                ensure!(!text.trim().is_empty(), "`text` is empty");
                (0, self.ended(text)?)
            }
        };
        Ok(vec![Labelled::with_answer_from(start, self.encode_text(&text)?)])
    }

    /// As in TRL, both answers begin where the first of the two texts leaves the prompt's own tokens.
    fn label_pair(&self, pair: &Pair) -> Result<Vec<Labelled>> {
        let (prompt, texts) = match pair {
            Pair::Texts { prompt, answers } => {
                let with = |answer: &String| self.encode_text(&(prompt.clone() + &self.ended(answer)?));
                (self.encode_text(prompt)?, [with(&answers[0])?, with(&answers[1])?])
            }
            Pair::Chats { prompt, answers, tools } => {
                let with = |answer: &[Message]| self.encode_chat(&[prompt, answer].concat(), tools, false);
                (self.encode_chat(prompt, tools, true)?, [with(&answers[0])?, with(&answers[1])?])
            }
        };
        let shared = |ids: &[u32]| ids.iter().zip(&prompt).take_while(|(a, b)| a == b).count();
        let start = shared(&texts[0]).min(shared(&texts[1]));
        Ok(texts.into_iter().map(|ids| Labelled::with_answer_from(start, ids)).collect())
    }

    fn end_token(&self) -> Result<&str> {
        self.end_token.as_deref().context("the model's tokenizer_config.json names no eos_token")
    }

    /// The text with one end token at its end.
    fn ended(&self, text: &str) -> Result<String> {
        let end_token = self.end_token()?;
        Ok(format!("{}{end_token}", text.strip_suffix(end_token).unwrap_or(text)))
    }

    fn encode_chat(&self, messages: &[Message], tools: &Value, prompts: bool) -> Result<Vec<u32>> {
        let text = self.template.render(&Vec::from_iter(messages.iter().map(Message::to_value)), tools, prompts)?;
        Ok(self.encode(&text)?.get_ids().to_vec())
    }

    fn label_chat(&self, chat: &Chat) -> Result<Labelled> {
        let messages = Vec::from_iter(chat.messages.iter().map(|message| message.to_value()));
        let text = self.template.render(&messages, &chat.tools, false)?;
        let rendered = Rendered { labeller: self, chat, messages, encoding: self.encode(&text)?, text };
        let mut answers = Vec::new();
        for (index, _) in chat.messages.iter().enumerate().filter(|(_, message)| message.is_answer) {
            answers.push(rendered.tokens_of(index, true)?..rendered.tokens_of(index + 1, false)?);
        }
        Ok(Labelled { ids: rendered.encoding.get_ids().to_vec(), answers })
    }

    /// With the special tokens that the tokenizer puts around a text.
    fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(text, true).map_err(|error| anyhow!("tokenizer: {error}"))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// A template writes the special tokens itself.
    fn encode(&self, text: &str) -> Result<Encoding> {
        self.tokenizer.encode(text, false).map_err(|error| anyhow!("tokenizer: {error}"))
    }
}

/// A whole chat as the template writes it.
struct Rendered<'a> {
    labeller: &'a Labeller<'a>,
    chat: &'a Chat,
    messages: Vec<Value>,
    text: String,
    encoding: Encoding,
}

impl Rendered<'_> {
    /// How many tokens the first `count` messages take, with the generation prompt if `prompts`.
    fn tokens_of(&self, count: usize, prompts: bool) -> Result<usize> {
        if count == self.messages.len() {
            return Ok(self.encoding.len());
        }
        let prefix = self.labeller.template.render(&self.messages[..count], &self.chat.tools, prompts)?;
        if !self.text.starts_with(&prefix) {
            return self.tokens_of_rewritten(count, prompts);
        }
        let (ids, offsets, whole_tokens) =
            (self.encoding.get_ids(), self.encoding.get_offsets(), self.tokens_before(prefix.len()));
        // A prompt is encoded by itself, as it is when the model is used. Up to its last separator the tokens are the same.
        let separator = ids[..whole_tokens].iter().rposition(|id| self.labeller.separators.contains(id));
        let (before, start) = separator.map_or((0, 0), |index| (index, offsets[index].0));
        Ok(before + self.labeller.encode(&prefix[start..])?.len())
    }

    /// How many tokens end within the text's first `bytes`.
    fn tokens_before(&self, bytes: usize) -> usize {
        self.encoding.get_offsets().partition_point(|&(_, end)| end <= bytes)
    }

    /// As `tokens_of`, if the template writes those messages otherwise once more follow.
    ///
    /// Qwen3 drops the reasoning of earlier turns, and Mistral moves the system prompt to the last question. So this
    /// marks the end of a message's content, and goes on from there for as long as both renderings agree.
    fn tokens_of_rewritten(&self, count: usize, prompts: bool) -> Result<usize> {
        let after_mark = |messages: &[Value], prompts| -> Result<Option<Vec<u8>>> {
            let text = self.labeller.template.render(messages, &self.chat.tools, prompts)?;
            Ok(text.rsplit_once(MARK).map(|(_, rest)| rest.into()))
        };
        // A template may leave out the content of a message that calls a tool, and an earlier message then serves.
        for index in (0..count).rev() {
            let (mut marked, mut messages) = (self.chat.messages[index].clone(), self.messages.clone());
            marked.content.get_or_insert_default().push(MARK);
            messages[index] = marked.to_value();
            let both = after_mark(&messages[..count], prompts)?.zip(after_mark(&messages, false)?);
            let Some((in_part, in_whole)) = both else { continue };
            let shared = in_part.iter().zip(&in_whole).take_while(|(a, b)| a == b).count();
            let Some(before) = self.text.as_bytes().strip_suffix(&in_whole[shared..]) else { continue };
            let end = self.tokens_before(before.len());
            // OLMo 3 closes the last turn with another token than the earlier ones, so the renderings part at that token.
            let parts_at_content =
                shared < in_part.len() && end == self.tokens_before(before.len().saturating_sub(shared));
            return Ok(end + usize::from(!prompts && parts_at_content && self.closes_turn(end)));
        }
        bail!("the chat template rewrites message {count}, so that its end cannot be found")
    }

    /// True for a separator that another follows, with only blanks between. One that opens a turn is followed by text.
    fn closes_turn(&self, token: usize) -> bool {
        let tokens = self.encoding.get_ids().iter().zip(self.encoding.get_offsets()).skip(token);
        let is_blank = |start: usize, end: usize| self.text.get(start..end).is_some_and(|text| text.trim().is_empty());
        let visible = tokens.filter(|&(_, &(start, end))| !is_blank(start, end));
        visible.take(2).filter(|(id, _)| self.labeller.separators.contains(id)).count() == 2
    }
}
