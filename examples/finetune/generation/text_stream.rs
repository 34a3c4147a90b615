//! Turns tokens into text as they come.

use anyhow::{Result, anyhow};
use tokenizers::Tokenizer;

/// A token's text can depend on its neighbours: it may hold a part of a character, or lose its space at a text's start.
/// So new tokens are decoded behind those of the last piece.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    tokens: Vec<u32>,
    /// How many of the tokens have been given out.
    done: usize,
}

impl<'a> TextStream<'a> {
    /// Gives the text that follows the tokens `before`.
    pub fn new(tokenizer: &'a Tokenizer, before: &[i64]) -> Self {
        Self { tokenizer, tokens: before.iter().map(|&token| token as u32).collect(), done: before.len() }
    }

    /// The text that this token completes. It is empty for a special token, or within a character.
    pub fn push(&mut self, token: i64) -> Result<String> {
        self.tokens.push(token as u32);
        let piece = self.rest()?;
        if piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.tokens.drain(..self.done);
        self.done = self.tokens.len();
        Ok(piece)
    }

    /// What has not been given out.
    pub fn rest(&self) -> Result<String> {
        let (old, new) = self.tokens.split_at(self.done);
        match decode(self.tokenizer, &self.tokens)?.strip_prefix(&decode(self.tokenizer, old)?) {
            Some(rest) => Ok(rest.into()),
            None => decode(self.tokenizer, new),
        }
    }
}

/// The text without special tokens.
pub fn decode(tokenizer: &Tokenizer, tokens: &[u32]) -> Result<String> {
    tokenizer.decode(tokens, true).map_err(|error| anyhow!("tokenizer: {error}"))
}
