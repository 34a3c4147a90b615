//! Text files, read as Python reads them, whichever system saved them.

use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{iter, str};

use anyhow::{Error, Result, anyhow, bail, ensure};
use sha2::{Digest, Sha256};

const DEFAULT: &str = include_str!("../../../LICENSE-APACHE");
/// A file is read this many bytes at a time.
const BLOCK: u64 = 1 << 16;

/// Reads a UTF-8 file. A byte order mark is dropped, and any line ending reads as `\n`.
pub fn read(path: &Path) -> Result<String> {
    let file = File::open(path).map_err(|error| unreadable(path, error))?;
    pieces(&file, path).collect()
}

/// What `read` returns, a block at a time.
fn pieces<'a>(file: &'a File, path: &'a Path) -> impl Iterator<Item = Result<String>> + 'a {
    let (mut bytes, mut is_start, mut line) = (Vec::new(), true, 1);
    let mut next = move || {
        let is_end = file.take(BLOCK).read_to_end(&mut bytes).map_err(|error| unreadable(path, error))? == 0;
        if bytes.is_empty() {
            return Ok(None);
        }
        let name = path.display();
        let is_utf16 = is_start && matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
        ensure!(!is_utf16, "{name} is UTF-16; save it as UTF-8, or convert it with `iconv -f UTF-16 -t UTF-8`");
        ensure!(!bytes.contains(&0), "{name} holds NUL bytes, as UTF-16 and binary files do; save it as UTF-8 text");
        // The first part of a character or of "\r\n" stays in `bytes`, and waits for the next block.
        let text = match str::from_utf8(&bytes) {
            Ok(text) if is_end => text,
            Ok(text) => text.strip_suffix('\r').unwrap_or(text),
            Err(error) if error.error_len().is_none() && !is_end => str::from_utf8(&bytes[..error.valid_up_to()])?,
            Err(error) => {
                let line = line + line_ends(&bytes[..error.valid_up_to()]);
                bail!("{name}:{line}: the line is not valid UTF-8; save the file as UTF-8 text")
            }
        };
        let unmarked = if is_start { text.trim_start_matches('\u{feff}') } else { text };
        let piece = unmarked.replace("\r\n", "\n").replace('\r', "\n");
        is_start &= piece.is_empty();
        line += line_ends(piece.as_bytes());
        bytes.drain(..text.len());
        Ok(Some(piece))
    };
    iter::from_fn(move || next().transpose())
}

pub fn line_ends(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

/// Keeps only the cause's message, since `TokenFile` takes an `io::Error` for a fault of its cache.
fn unreadable(path: &Path, cause: impl Display) -> Error {
    anyhow!("cannot read {}: {cause}", path.display())
}

/// A text to train on. All of it has been checked, and none of a file is held in memory.
pub struct Text {
    /// `None` for the default text.
    source: Option<Source>,
    /// The size of the text as `read` returns it.
    pub bytes: usize,
    /// Half of the SHA-256 of the same, in hex.
    pub hash: String,
}

struct Source {
    path: PathBuf,
    file: File,
    /// From before the text was hashed.
    stamp: Option<(u64, SystemTime)>,
}

/// The first 128 bits of a hash.
pub fn hex(hash: Sha256) -> String {
    hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// What a write to the file changes.
fn stamp(file: &File) -> Option<(u64, SystemTime)> {
    let metadata = file.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

impl Text {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            let name = path.display();
            ensure!(path.is_file() || !path.exists(), "{name} is not a regular file that each rank can read");
            let file = File::open(path).map_err(|error| unreadable(path, error))?;
            Ok(Source { path: path.into(), stamp: stamp(&file), file })
        };
        let text = Self { source: path.map(open).transpose()?, bytes: 0, hash: String::new() };
        let (mut bytes, mut hash, mut is_blank) = (0, Sha256::new(), true);
        for piece in text.pieces()? {
            let piece = piece?;
            bytes += piece.len();
            hash.update(&piece);
            is_blank = is_blank && piece.trim().is_empty();
        }
        ensure!(!is_blank, "{} is empty", text.name());
        Ok(Self { bytes, hash: hex(hash), ..text })
    }

    pub fn name(&self) -> String {
        self.source.as_ref().map_or("the default text".into(), |source| source.path.display().to_string())
    }

    /// The text from its start.
    pub fn pieces(&self) -> Result<Box<dyn Iterator<Item = Result<String>> + '_>> {
        let Some(Source { path, file, .. }) = &self.source else {
            // As prose, since a model would learn little but the indentation.
            let unwrap = |paragraph: &str| Ok(paragraph.split_whitespace().collect::<Vec<_>>().join(" ") + "\n");
            return Ok(Box::new(DEFAULT.split("\n\n").map(unwrap)));
        };
        (&*file).rewind().map_err(|error| unreadable(path, error))?;
        Ok(Box::new(pieces(file, path)))
    }

    /// Whether `hash` may no longer be that of the file.
    pub fn has_changed(&self) -> bool {
        self.source.as_ref().is_some_and(|source| stamp(&source.file) != source.stamp)
    }
}
