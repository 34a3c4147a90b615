//! A text's tokens, and the windows that a run cuts from them.

use std::path::Path;

use anyhow::{Result, ensure};
use tch::Tensor;
use tokenizers::Tokenizer;

use super::chunks::Chunks;
use super::text::Text;
use super::token_cache;
use super::token_file::{FEW, Sink, Source, TokenFile};

/// The first tokens of a text.
pub struct Tokens {
    file: TokenFile,
    len: usize,
    greatest: i64,
}

impl Tokens {
    /// The first `needed` tokens of the text, or all if it has fewer.
    pub fn of(tokenizer: &Tokenizer, text: &Text, needed: usize) -> Result<Self> {
        Self::with_cache(token_cache::folder().as_deref(), tokenizer, text, needed)
    }

    /// As `of`, with the cache in this folder.
    pub fn with_cache(cache: Option<&Path>, tokenizer: &Tokenizer, text: &Text, needed: usize) -> Result<Self> {
        let file = TokenFile::open(cache, &TextSource { tokenizer, text }, needed)?;
        ensure!(file.count > 0, "the tokenizer finds no token in the text");
        let mut tokens = Self { len: needed.clamp(1, file.count), file, greatest: 0 };
        for start in (0..tokens.len).step_by(FEW) {
            let ids = tokens.read(start, FEW.min(tokens.len - start))?;
            tokens.greatest = ids.into_iter().fold(tokens.greatest, i64::max);
        }
        Ok(tokens)
    }

    /// How many tokens are needed, or how many the text has if that is fewer.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The greatest id among the `len` tokens.
    pub fn greatest(&self) -> i64 {
        self.greatest
    }

    /// The first `count` tokens, or all `len` if that is fewer.
    pub fn first(&self, count: usize) -> Result<Vec<i64>> {
        self.read(0, count.min(self.len))
    }

    /// The inputs and targets, `[batch, seq]`, of the windows from `first` on. Windows are consecutive, and wrap with the text.
    pub fn windows(&self, first: u64, batch: i64, seq: i64) -> Result<[Tensor; 2]> {
        let count = (batch * seq) as usize;
        let start = (u128::from(first) * seq as u128 % self.len() as u128) as usize;
        let mut ids = self.read(start, (count + 1).min(self.len - start))?;
        while ids.len() <= count {
            ids.extend(self.first(count + 1 - ids.len())?);
        }
        Ok([&ids[..count], &ids[1..]].map(|ids| Tensor::from_slice(ids).view([batch, seq])))
    }

    fn read(&self, start: usize, count: usize) -> Result<Vec<i64>> {
        Ok(self.file.read(start, count)?.into_iter().map(i64::from).collect())
    }
}

struct TextSource<'a> {
    tokenizer: &'a Tokenizer,
    text: &'a Text,
}

impl Source for TextSource<'_> {
    fn tokenizer(&self) -> &Tokenizer {
        self.tokenizer
    }

    fn key(&self) -> String {
        self.text.hash.clone()
    }

    fn bytes(&self) -> usize {
        self.text.bytes
    }

    fn encode(&self, sink: Sink) -> Result<bool> {
        let mut chunks = Chunks::new(self.tokenizer, self.text.name(), self.text.pieces()?);
        let mut wants_more = true;
        while wants_more && !chunks.is_done() {
            wants_more = sink(&chunks.advance()?)?;
        }
        ensure!(!self.text.has_changed(), "{} changed while it was being tokenized", self.text.name());
        Ok(chunks.is_done())
    }
}
