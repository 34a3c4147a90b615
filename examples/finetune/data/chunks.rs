//! Encodes a long text chunk by chunk, with the tokens that one call would give.
//!
//! A cut changes the tokens near it: it may split a word, and some tokenizers put a space before whatever they are
//! given. So chunks overlap, and the overlap is also encoded by itself:
//!
//! ```text
//! chunk      ... 11  12  13  14  15  16  17  18  91
//! overlap                80  14  15  16  17  18  91
//! next chunk             80  14  15  16  17  18  19  20  21 ...
//!                                    ^ the seam
//! ```
//!
//! The overlap ends where the chunk does, so their common suffix shows that the cut on the left changed only the 13.
//! It starts where the next chunk does, so their common prefix shows that the cut on the right changed only the 19.
//! The tokens around its middle depend on neither cut, and there the next chunk takes over.

use std::collections::BTreeSet;
use std::iter::Fuse;

use anyhow::{Result, anyhow, ensure};
use tokenizers::{ModelWrapper, Tokenizer};

/// The usual size of a chunk, in bytes.
const CHUNK: usize = 64 << 10;
/// A chunk without a seam grows up to this size. Encoding takes several hundred bytes of memory for each byte.
const LONGEST_CHUNK: usize = 512 << 10;
const OVERLAP: usize = 2 << 10;
/// How many starts are tried for an overlap. Where "aaaaaaaa…" is encoded four letters at a time, only every fourth
/// start is in step with the chunk.
const STARTS: usize = 128;

pub struct Chunks<'a, Pieces> {
    tokenizer: &'a Tokenizer,
    /// The text's name, for errors.
    name: String,
    pieces: Fuse<Pieces>,
    /// The text from the current chunk's start: all that is left, or more than two of the longest chunks.
    ahead: String,
    /// The bytes before `ahead`.
    behind: usize,
    /// `None` before the first chunk.
    current: Option<Chunk>,
    is_done: bool,
}

struct Chunk {
    bytes: usize,
    ids: Vec<u32>,
    /// How many of `ids` come before the seam with the previous chunk.
    repeated: usize,
}

/// Where the next chunk takes over from a chunk.
struct Seam {
    /// The next chunk's first byte in the chunk.
    start: usize,
    /// How many of the chunk's tokens come before the seam.
    kept: usize,
    next: Chunk,
}

impl<'a, Pieces: Iterator<Item = Result<String>>> Chunks<'a, Pieces> {
    pub fn new(tokenizer: &'a Tokenizer, name: String, pieces: Pieces) -> Self {
        Self { tokenizer, name, pieces: pieces.fuse(), ahead: String::new(), behind: 0, current: None, is_done: false }
    }

    /// Whether all tokens have been returned.
    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// The tokens up to the next seam, or up to the end of the text.
    pub fn advance(&mut self) -> Result<Vec<u32>> {
        while self.ahead.len() <= 2 * LONGEST_CHUNK {
            let Some(piece) = self.pieces.next() else { break };
            self.ahead += &piece?;
        }
        let mut chunk = self.current.take().map_or_else(|| self.chunk(0, CHUNK, 0), Ok)?;
        while chunk.bytes < self.ahead.len() {
            if let Some(Seam { start, kept, next }) = self.seam(&chunk)? {
                self.ahead.drain(..start);
                self.behind += start;
                self.current = Some(next);
                return Ok(chunk.ids[chunk.repeated..kept].into());
            }
            ensure!(
                chunk.bytes < LONGEST_CHUNK,
                "{}: the {} KiB from byte {} on cannot be tokenized in parts; shorten the run of whitespace or of \
                 repeated characters there",
                self.name,
                LONGEST_CHUNK >> 10,
                self.behind
            );
            chunk = self.chunk(0, chunk.bytes + CHUNK, chunk.repeated)?;
        }
        self.is_done = true;
        Ok(chunk.ids.split_off(chunk.repeated))
    }

    /// Encodes `bytes` bytes from `start`, and on to the first character that is not whitespace.
    fn chunk(&self, start: usize, bytes: usize, repeated: usize) -> Result<Chunk> {
        let text = &self.ahead[start..];
        let text = &text[..boundary(text, LONGEST_CHUNK)];
        let mut rest = text[boundary(text, bytes)..].trim_start().chars();
        rest.next();
        let bytes = text.len() - rest.as_str().len();
        Ok(Chunk { bytes, ids: self.encode(&text[..bytes])?, repeated })
    }

    fn seam(&self, chunk: &Chunk) -> Result<Option<Seam>> {
        let text = &self.ahead[..chunk.bytes];
        // What follows a run of whitespace can change the run's first token, and no overlap would show it.
        if text.ends_with(char::is_whitespace) {
            return Ok(None);
        }
        let first = boundary(text, text.len() - OVERLAP);
        for start in text[first..].char_indices().take(STARTS).map(|(at, _)| first + at) {
            let overlap = self.encode(&text[start..])?;
            // The outer quarters are all that the cuts may change.
            let (quarter, middle) = (overlap.len() / 4, overlap.len() / 2);
            if quarter < 2 || self.hides_a_later_change(&overlap[middle..middle + quarter]) {
                break;
            }
            if chunk.ids[chunk.repeated..].ends_with(&overlap[quarter..]) {
                let next = self.chunk(start, CHUNK, middle)?;
                let agrees = next.ids.starts_with(&overlap[..overlap.len() - quarter]);
                let kept = chunk.ids.len() - (overlap.len() - middle);
                return Ok(agrees.then_some(Seam { start, kept, next }));
            }
        }
        Ok(None)
    }

    /// Whether these tokens may be part of a run of repeated characters whose first tokens depend on its length. BPE pairs
    /// such a run up from the left, but a unigram model may put the odd piece first.
    fn hides_a_later_change(&self, ids: &[u32]) -> bool {
        !matches!(self.tokenizer.get_model(), ModelWrapper::BPE(_)) && BTreeSet::from_iter(ids).len() < 4
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(text, false).map_err(|error| anyhow!("tokenizer: {error}"))?;
        Ok(encoding.get_ids().into())
    }
}

/// The first boundary between characters from byte `at` on, or the text's end.
fn boundary(text: &str, at: usize) -> usize {
    (at..text.len()).find(|&at| text.is_char_boundary(at)).unwrap_or(text.len())
}
