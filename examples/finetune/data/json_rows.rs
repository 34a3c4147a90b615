//! The files that hold rows, and the JSON values in them, one at a time.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use serde::Deserialize;
use walkdir::{DirEntry, WalkDir};

use super::text::{Text, line_ends};

const EXTENSIONS: [&str; 3] = ["jsonl", "ndjson", "json"];
/// A row is held in memory, and one that is not closed might take in all of a file.
const MOST_BYTES: u64 = 16 << 20;

pub fn has_json_extension(path: &Path) -> bool {
    path.extension().is_some_and(|found| EXTENSIONS.iter().any(|it| found.eq_ignore_ascii_case(it)))
}

/// These paths, with each folder replaced by the JSON files below it in the order of their names.
pub fn files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let before = files.len();
        let is_shown = |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.');
        for entry in WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_shown) {
            let entry = entry.with_context(|| format!("cannot read the folder {}", path.display()))?;
            if entry.file_type().is_file() && has_json_extension(entry.path()) {
                files.push(entry.into_path());
            }
        }
        ensure!(files.len() > before, "the folder {} has no .jsonl or .json file", path.display());
    }
    Ok(files)
}

/// Reads JSON Lines, or the items of a JSON array. A value may span lines, and keeps the order of its keys.
pub struct JsonRows<'a> {
    name: String,
    cursor: Cursor<'a>,
    place: Place,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Outside,
    BeforeItem,
    AfterItem,
}

impl<'a> JsonRows<'a> {
    pub fn new(text: &'a Text) -> Result<Self> {
        let cursor = Cursor { pieces: text.pieces()?, piece: Vec::new(), at: 0, line: 1 };
        Ok(Self { name: text.name(), cursor, place: Place::Outside })
    }

    /// The next value, and the line on which it begins.
    pub fn next_row(&mut self) -> Result<Option<(usize, Value)>> {
        loop {
            let next = self.cursor.skip_whitespace()?;
            let (name, line) = (&self.name, self.cursor.line);
            self.place = match (self.place, next) {
                (Place::Outside, None) => return Ok(None),
                (_, None) => bail!("{name}:{line}: the file ends before the `]` of its array"),
                (Place::Outside, Some(b'[')) | (Place::AfterItem, Some(b',')) => Place::BeforeItem,
                (Place::BeforeItem | Place::AfterItem, Some(b']')) => Place::Outside,
                (Place::AfterItem, _) => bail!("{name}:{line}: a `,` or `]` must follow each row of an array"),
                (_, Some(b'{')) => return Ok(Some((line, self.object()?))),
                _ => bail!("{name}:{line}: a row must be a JSON object, as in JSON Lines or a JSON array"),
            };
            self.cursor.at += 1;
        }
    }

    fn object(&mut self) -> Result<Value> {
        let (name, line) = (&self.name, self.cursor.line);
        if self.place == Place::BeforeItem {
            self.place = Place::AfterItem;
        }
        // The parser reads nothing beyond the closing brace.
        let mut limited = (&mut self.cursor).take(MOST_BYTES);
        let error = match Value::deserialize(&mut serde_json::Deserializer::from_reader(&mut limited)) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        ensure!(limited.limit() > 0, "{name}:{line}: the row is larger than {} MiB", MOST_BYTES >> 20);
        // The parser counts lines from the start of the row.
        let (message, last) = (error.to_string(), line + error.line().saturating_sub(1));
        let cause = message.split(" at line ").next().unwrap_or_default();
        bail!("{name}:{line}: the row is not valid JSON: {cause} at line {last}, column {}", error.column())
    }
}

/// A place in a text.
struct Cursor<'a> {
    pieces: Box<dyn Iterator<Item = Result<String>> + 'a>,
    piece: Vec<u8>,
    at: usize,
    line: usize,
}

impl Cursor<'_> {
    /// The next bytes, which are none only at the end.
    fn rest(&mut self) -> Result<&[u8]> {
        while self.at == self.piece.len() {
            let Some(piece) = self.pieces.next() else { break };
            (self.piece, self.at) = (piece?.into_bytes(), 0);
        }
        Ok(&self.piece[self.at..])
    }

    /// Returns the byte that follows the whitespace, without taking it.
    fn skip_whitespace(&mut self) -> Result<Option<u8>> {
        loop {
            match self.rest()?.first().copied() {
                Some(byte) if byte.is_ascii_whitespace() => self.line += usize::from(byte == b'\n'),
                other => return Ok(other),
            }
            self.at += 1;
        }
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.rest().map_err(io::Error::other)?.read(buffer)?;
        self.at += count;
        self.line += line_ends(&buffer[..count]);
        Ok(count)
    }
}
