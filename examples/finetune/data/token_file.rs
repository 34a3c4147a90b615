//! Tokens that are written to a file once, and read a batch at a time.
//!
//! The file is a `Header`, then a little-endian `u32` for each token. It only grows, and the header is written last.
//! So what a killed writer leaves does not count, and a longer run can add to a file that a shorter one is reading.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tempfile::SpooledTempFile;
use tokenizers::Tokenizer;

use super::text::hex;
use super::token_cache::{self, Entry};

/// A part of every key. Change it with the file's layout, or with the tokens that a source gives.
const VERSION: &str = "1";
/// Up to this many tokens take a moment to encode, and are not worth a file in the cache.
pub const FEW: usize = 1 << 16;
/// Without the cache, this many bytes of tokens stay in memory, and more go to a temporary file.
const IN_MEMORY: usize = 64 << 20;

trait Store: Read + Write + Seek + Send {}
impl<T: Read + Write + Seek + Send> Store for T {}

/// Takes the next tokens, and says whether it wants more.
pub type Sink<'a> = &'a mut dyn FnMut(&[u32]) -> Result<bool>;

/// What a file of tokens is made from. Its own faults must not be `io::Error`s, which are blamed on the cache.
pub trait Source {
    fn tokenizer(&self) -> &Tokenizer;

    /// All else that decides the tokens.
    fn key(&self) -> String;

    /// The size of the input.
    fn bytes(&self) -> usize;

    /// Gives `sink` the tokens from the start. Returns whether those were all.
    fn encode(&self, sink: Sink) -> Result<bool>;
}

pub struct TokenFile {
    store: Mutex<Box<dyn Store>>,
    pub count: usize,
}

impl TokenFile {
    /// At least the first `wanted` tokens, or all if there are fewer. Many tokens are kept in the folder `cache`.
    pub fn open(cache: Option<&Path>, source: &dyn Source, wanted: usize) -> Result<Self> {
        let request = Request { source, wanted };
        if let Some(folder) = cache.filter(|_| request.is_large()) {
            match request.in_cache(folder) {
                Ok((file, count)) => return Ok(Self { store: Mutex::new(Box::new(file)), count }),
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
        Ok(Self { store: Mutex::new(Box::new(store)), count: header.count })
    }

    pub fn read(&self, start: usize, count: usize) -> Result<Vec<u32>> {
        let (mut store, mut ids) = (self.store.lock(), vec![[0; 4]; count]);
        let read = store.seek(SeekFrom::Start(offset(start))).and_then(|_| store.read_exact(ids.as_flattened_mut()));
        read.context("cannot read the stored tokens")?;
        Ok(ids.into_iter().map(u32::from_le_bytes).collect())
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
    /// Whether the source has no further tokens.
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

/// At least the first `wanted` tokens of a source.
struct Request<'a> {
    source: &'a dyn Source,
    wanted: usize,
}

impl Request<'_> {
    fn is_large(&self) -> bool {
        self.wanted.min(self.source.bytes()) > FEW
    }

    /// The cache's file and its count of tokens. A fault of the cache, and nothing else, gives an `io::Error`.
    fn in_cache(&self, folder: &Path) -> Result<(File, usize)> {
        let tokenizer = self.source.tokenizer().to_string(false).map_err(|error| anyhow!("tokenizer: {error}"))?;
        let hash = Sha256::new_with_prefix(VERSION).chain_update(self.source.key()).chain_update(tokenizer);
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
            header.write(file)?;
        }
        // The cache removes first what was used longest ago.
        file.set_modified(SystemTime::now())?;
        Ok(header.count)
    }

    /// Encodes the source from its start, and writes the tokens after the first `stored`.
    fn append(&self, store: &mut impl Store, stored: usize) -> Result<Header> {
        let bar = if self.is_large() { ProgressBar::no_length() } else { ProgressBar::hidden() };
        let bar = bar.with_style(ProgressStyle::with_template("tokenizing: {human_pos} tokens in {elapsed}")?);
        let mut count = 0;
        store.seek(SeekFrom::Start(offset(stored)))?;
        let is_all = self.source.encode(&mut |ids| {
            let new = ids.iter().skip(stored.saturating_sub(count));
            store.write_all(&Vec::from_iter(new.flat_map(|id| id.to_le_bytes())))?;
            count += ids.len();
            bar.set_position(count as u64);
            Ok(count < self.wanted)
        })?;
        Ok(Header { count, is_all })
    }
}
