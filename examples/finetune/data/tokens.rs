//! A text's tokens, which are written to a file once and read a batch at a time.
//!
//! The file is a `Header`, then a little-endian `u32` for each token. It only grows, and the header is written last.
//! So what a killed writer leaves does not count, and a longer run can add to a file that a shorter one is reading.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tch::Tensor;
use tempfile::SpooledTempFile;
use tokenizers::Tokenizer;

use super::chunks::Chunks;
use super::text::{Text, hex};
use super::token_cache::{self, Entry};

/// A part of every key. Change it with the file's layout, or with the tokens that a text gives.
const VERSION: &str = "1";
/// Up to this many tokens take a moment to encode, and are not worth a file in the cache.
const FEW: usize = 1 << 16;
/// Without the cache, this many bytes of tokens stay in memory, and more go to a temporary file.
const IN_MEMORY: usize = 64 << 20;

trait Store: Read + Write + Seek + Send {}
impl<T: Read + Write + Seek + Send> Store for T {}

/// The first tokens of a text.
pub struct Tokens {
    store: Mutex<Box<dyn Store>>,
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
        let request = Request { tokenizer, text, wanted: needed };
        if let Some(folder) = cache.filter(|_| needed.min(request.text.bytes) > FEW) {
            match request.in_cache(folder) {
                Ok((file, count)) => return Self::new(Box::new(file), count, needed),
                Err(error) if error.is::<io::Error>() => {
                    eprintln!("warning: cannot keep tokens in {}: {error}; set XDG_CACHE_HOME", folder.display())
                }
                Err(error) => return Err(error),
            }
        }
        let mut store = SpooledTempFile::new(IN_MEMORY);
        let header = request.append(&mut store, 0).map_err(|error| match error.is::<io::Error>() {
            true => error.context("cannot write the tokens to a temporary file; set TMPDIR or XDG_CACHE_HOME"),
            false => error,
        })?;
        Self::new(Box::new(store), header.count, needed)
    }

    fn new(store: Box<dyn Store>, count: usize, needed: usize) -> Result<Self> {
        ensure!(count > 0, "the tokenizer finds no token in the text");
        let mut tokens = Self { store: Mutex::new(store), len: needed.clamp(1, count), greatest: 0 };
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
        let (mut store, mut ids) = (self.store.lock(), vec![[0; 4]; count]);
        let read = store.seek(SeekFrom::Start(offset(start))).and_then(|_| store.read_exact(ids.as_flattened_mut()));
        read.context("cannot read the text's tokens")?;
        Ok(ids.into_iter().map(|id| u32::from_le_bytes(id).into()).collect())
    }
}

/// A token's byte offset in the file.
fn offset(index: usize) -> u64 {
    Header::BYTES as u64 + 4 * index as u64
}

/// Stored as one little-endian `u64`, `2 * count + is_all`.
#[derive(Default)]
struct Header {
    count: usize,
    /// Whether the text has no further tokens.
    is_all: bool,
}

impl Header {
    const BYTES: usize = 8;

    /// A file that is new, or shorter than its header says, has no tokens.
    fn read(mut file: &File) -> io::Result<Self> {
        let Some(rest) = file.metadata()?.len().checked_sub(Self::BYTES as u64) else { return Ok(Self::default()) };
        let mut bytes = [0; Self::BYTES];
        file.read_exact(&mut bytes)?;
        let word = u64::from_le_bytes(bytes);
        Ok(if word / 2 <= rest / 4 {
            Self { count: (word / 2) as usize, is_all: word % 2 == 1 }
        } else {
            Self::default()
        })
    }

    /// Puts the header on the disk after all that was written before, and before all that will be.
    fn write(&self, mut file: &File) -> io::Result<()> {
        file.sync_data()?;
        file.rewind()?;
        file.write_all(&(2 * self.count as u64 + u64::from(self.is_all)).to_le_bytes())?;
        file.sync_data()
    }
}

/// At least the first `wanted` tokens of a text.
struct Request<'a> {
    tokenizer: &'a Tokenizer,
    text: &'a Text,
    wanted: usize,
}

impl Request<'_> {
    /// The cache's file and its count of tokens. A fault of the cache, and nothing else, gives an `io::Error`.
    fn in_cache(&self, folder: &Path) -> Result<(File, usize)> {
        let tokenizer = self.tokenizer.to_string(false).map_err(|error| anyhow!("tokenizer: {error}"))?;
        let hash = Sha256::new_with_prefix(VERSION).chain_update(&self.text.hash).chain_update(tokenizer);
        let (entry, file) = Entry::open(folder, &hex(hash))?;
        match self.complete(&file, folder) {
            Ok(count) => Ok((file, count)),
            Err(error) => {
                // The disk may be full, so remove the incomplete file.
                drop(file);
                token_cache::remove_if_unused(&entry.path);
                Err(error)
            }
        }
    }

    /// Adds the tokens that the cache's file lacks, and returns their new count.
    fn complete(&self, mut file: &File, folder: &Path) -> Result<usize> {
        let mut header = Header::read(file)?;
        if header.count < self.wanted && !header.is_all {
            token_cache::make_room(folder)?;
            // The header of a file that was cut off would look right again once the file has grown.
            header.write(file)?;
            header = self.append(&mut file, header.count)?;
            ensure!(!self.text.has_changed(), "{} changed while it was being tokenized", self.text.name());
            header.write(file)?;
        }
        // The cache removes first what was used longest ago.
        file.set_modified(SystemTime::now())?;
        Ok(header.count)
    }

    /// Encodes the text from its start, and writes the tokens after the first `stored`.
    fn append(&self, store: &mut impl Store, stored: usize) -> Result<Header> {
        let bar = if self.wanted.min(self.text.bytes) > FEW { ProgressBar::no_length() } else { ProgressBar::hidden() };
        let bar = bar.with_style(ProgressStyle::with_template("tokenizing: {human_pos} tokens in {elapsed}")?);
        let mut chunks = Chunks::new(self.tokenizer, self.text.name(), self.text.pieces()?);
        let mut count = 0;
        store.seek(SeekFrom::Start(offset(stored)))?;
        while count < self.wanted && !chunks.is_done() {
            let ids = chunks.advance()?;
            let new = ids.iter().skip(stored.saturating_sub(count));
            store.write_all(&Vec::from_iter(new.flat_map(|id| id.to_le_bytes())))?;
            count += ids.len();
            bar.set_position(count as u64);
        }
        Ok(Header { count, is_all: chunks.is_done() })
    }
}
