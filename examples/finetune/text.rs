//! The training text, its tokens and its batches.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use tch::Tensor;
use tokenizers::Tokenizer;

const DEFAULT: &str = include_str!("../../LICENSE-APACHE");
/// Cutting a text changes only its last few tokens; this many are dropped to be safe.
const MARGIN: usize = 1024;

/// Reads a UTF-8 file as Python does, whichever system saved it.
pub fn read(path: &Path) -> Result<String> {
    let mut text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    for ending in ["\r\n", "\r"] {
        if text.contains(ending) {
            text = text.replace(ending, "\n");
        }
    }
    Ok(text)
}

pub fn load(path: Option<&Path>) -> Result<String> {
    let Some(path) = path else {
        // As prose, since a model would learn little but the indentation.
        let unwrap = |paragraph: &str| paragraph.split_whitespace().collect::<Vec<_>>().join(" ") + "\n";
        return Ok(DEFAULT.split("\n\n").map(unwrap).collect());
    };
    ensure!(path.is_file() || !path.exists(), "{} is not a regular file that each rank can read", path.display());
    let text = read(path)?;
    ensure!(!text.trim().is_empty(), "{} is empty", path.display());
    ensure!(!text.contains('\0'), "{} holds NUL bytes; save it as UTF-8 text", path.display());
    Ok(text)
}

pub struct Tokens(pub Vec<i64>);

impl Tokens {
    /// Encodes the text, or as much of a long one as gives `needed` tokens.
    pub fn encode(tokenizer: &Tokenizer, text: &str, needed: usize) -> Result<Self> {
        let wanted = needed.saturating_add(MARGIN);
        let mut bytes = wanted.saturating_mul(5);
        loop {
            let end = (bytes..text.len()).find(|&at| text.is_char_boundary(at)).unwrap_or(text.len());
            let encoding = tokenizer.encode_fast(&text[..end], false).map_err(|error| anyhow!("tokenizer: {error}"))?;
            if end == text.len() || encoding.len() >= wanted {
                ensure!(!encoding.is_empty(), "the tokenizer finds no token in the text");
                return Ok(Self(encoding.get_ids().iter().take(needed).map(|&id| id.into()).collect()));
            }
            bytes *= 2;
        }
    }

    /// A step's inputs and targets, `[batch, seq]`: windows laid end to end, wrapping at the end of the text.
    pub fn batch(&self, step: u64, batch: i64, seq: i64) -> [Tensor; 2] {
        let count = (batch * seq) as usize;
        [0, 1].map(|shift| {
            let ids: Vec<_> = (0..count).map(|i| self.0[(step as usize * count + i + shift) % self.0.len()]).collect();
            Tensor::from_slice(&ids).view([batch, seq])
        })
    }
}
