//! The rows of a data set, all checked and encoded before a run starts. Their tokens stay on the disk.
//!
//! In the file of tokens a row is its length, the number of its file, its line, whether it is in a pair, and then its
//! tokens. A token that the loss counts has its highest bit set. A pair is two rows: the chosen answer's, and the rejected.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use minijinja::Value;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokenizers::Tokenizer;

use super::json_rows::{self, JsonRows};
use super::labels::{Labelled, Labeller};
use super::row::Row;
use super::text::{Text, hex};
use super::token_cache;
use super::token_file::{Sink, Source, TokenFile};

const COUNTS: u32 = 1 << 31;
const HEADER: usize = 4;
/// So many rows are encoded side by side.
const AT_ONCE: usize = 256;

/// What becomes of a row with more tokens than a sequence has.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum TooLong {
    /// The run is refused
    #[default]
    Error,
    /// The row loses its end, and is dropped if no answer is left
    Cut,
    /// The row is left out
    Drop,
}

#[derive(Clone, Copy)]
pub struct Token(u32);

impl Token {
    pub fn id(self) -> i64 {
        (self.0 & !COUNTS).into()
    }

    /// Whether the loss counts the prediction of this token.
    pub fn counts(self) -> bool {
        self.0 & COUNTS != 0
    }
}

pub struct Rows {
    file: TokenFile,
    starts: Vec<usize>,
    /// The tokens that the model reads of each row: all that come before the last one that counts.
    pub lengths: Vec<u32>,
    /// Of the tokens and their labels, so that neither the spelling of the rows nor the names of their files matter.
    pub hash: String,
    pub greatest: i64,
    /// How many tokens count.
    pub counted: usize,
    /// Whether each row with an even number and the next are a pair. A pair is cut or dropped as one.
    pub are_pairs: bool,
    pub cut: usize,
    pub dropped: usize,
}

/// Whether the text begins with a row.
pub fn begins_with_row(text: &Text) -> bool {
    let first = JsonRows::new(text).and_then(|mut rows| rows.next_row());
    matches!(first, Ok(Some((_, row))) if Row::is_row(&row))
}

/// Whether these files and folders hold preferences, which the first row decides.
pub fn are_pairs(paths: &[PathBuf]) -> Result<bool> {
    for path in json_rows::files(paths)? {
        if let Some((line, row)) = JsonRows::new(&Text::open(Some(&path))?)?.next_row()? {
            let row = Row::parse(&row).with_context(|| format!("{}:{line}", path.display()))?;
            return Ok(matches!(row, Row::Pair(_)));
        }
    }
    Ok(false)
}

impl Rows {
    /// Reads these files and folders. No row that is kept has more than `seq` tokens.
    pub fn open(paths: &[PathBuf], labeller: &Labeller, seq: usize, too_long: TooLong) -> Result<Self> {
        let source = RowSource::new(paths, labeller)?;
        let file = TokenFile::open(token_cache::folder().as_deref(), &source, usize::MAX)?;
        let (starts, lengths, hash) = Default::default();
        let mut rows =
            Self { file, starts, lengths, hash, greatest: 0, counted: 0, are_pairs: false, cut: 0, dropped: 0 };
        let (mut next, mut hash) = (0, Sha256::new());
        let (mut first_too_long, mut longest) = (None, 0);
        while next < rows.file.count {
            let header = rows.file.read(next, HEADER)?;
            let (place, is_pair) =
                (|| format!("{}:{}", source.files[header[1] as usize].0.display(), header[2]), header[3] == 1);
            if next == 0 && is_pair {
                rows.are_pairs = true;
                hash.update("pairs");
            }
            let which = if is_pair {
                "has `chosen` and `rejected`, but the first has not"
            } else {
                "lacks the first's `chosen` and `rejected`"
            };
            ensure!(is_pair == rows.are_pairs, "{}: the row {which}; preferences need a run of their own", place());
            let (mut parts, mut length) = (Vec::new(), 0);
            for part in 0..rows.per_item() {
                let own_length = if part == 0 { header[0] } else { rows.file.read(next, 1)?[0] } as usize;
                let mut words = rows.file.read(next + HEADER, own_length.min(seq))?;
                words.truncate(words.iter().rposition(|&word| Token(word).counts()).map_or(0, |last| last + 1));
                parts.push((next + HEADER, words));
                next += HEADER + own_length;
                length = length.max(own_length);
            }
            longest = longest.max(length);
            if length > seq {
                first_too_long.get_or_insert_with(|| format!("{}: the row has {length} tokens", place()));
            }
            if parts.iter().any(|(_, words)| words.is_empty()) || length > seq && too_long != TooLong::Cut {
                rows.dropped += 1;
                continue;
            }
            rows.cut += usize::from(length > seq);
            for (start, words) in parts {
                rows.add(start, &words, &mut hash);
            }
        }
        if let Some(row) = first_too_long.filter(|_| too_long == TooLong::Error) {
            bail!(
                "{row}, more than the {seq} of --seq ({} of {} rows are too long, and the longest has {longest}); \
                 raise --seq, or give --too-long cut or --too-long drop",
                rows.dropped,
                rows.dropped + rows.lengths.len() / rows.per_item(),
            );
        }
        let names = Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(", ");
        ensure!(rows.file.count > 0, "{names} has no rows");
        ensure!(!rows.lengths.is_empty(), "no row of {names} fits the {seq} tokens of --seq; raise it");
        Ok(Self { hash: hex(hash), ..rows })
    }

    /// How many rows stay together: two of a pair, or one.
    pub fn per_item(&self) -> usize {
        if self.are_pairs { 2 } else { 1 }
    }

    fn add(&mut self, start: usize, words: &[u32], hash: &mut Sha256) {
        self.starts.push(start);
        self.lengths.push(words.len() as u32 - 1);
        self.greatest = words.iter().map(|&word| Token(word).id()).fold(self.greatest, i64::max);
        self.counted += words.iter().filter(|&&word| Token(word).counts()).count();
        hash.update((words.len() as u32).to_le_bytes());
        hash.update(Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())));
    }

    /// A row's tokens, which are one more than its length.
    pub fn tokens(&self, row: u32) -> Result<Vec<Token>> {
        let words = self.file.read(self.starts[row as usize], self.lengths[row as usize] as usize + 1)?;
        Ok(words.into_iter().map(Token).collect())
    }
}

struct RowSource<'a> {
    labeller: &'a Labeller<'a>,
    /// Each file with the hash of its text. They are opened one at a time, since a folder may have thousands.
    files: Vec<(PathBuf, String)>,
    bytes: usize,
}

impl<'a> RowSource<'a> {
    fn new(paths: &[PathBuf], labeller: &'a Labeller) -> Result<Self> {
        let mut source = Self { labeller, files: Vec::new(), bytes: 0 };
        for path in json_rows::files(paths)? {
            let text = Text::open(Some(&path))?;
            source.bytes += text.bytes;
            source.files.push((path, text.hash));
        }
        Ok(source)
    }

    fn encode_file(&self, number: usize, path: &Path, hash: &str, sink: Sink) -> Result<()> {
        let text = Text::open(Some(path))?;
        let mut json = JsonRows::new(&text)?;
        let mut rows = std::iter::from_fn(|| json.next_row().transpose()).peekable();
        while rows.peek().is_some() {
            let mut some = Vec::new();
            // Rows before a broken one are still encoded, so that the first fault in the file is the one reported.
            while some.len() < AT_ONCE && some.last().is_none_or(Result::is_ok) {
                let Some(row) = rows.next() else { break };
                some.push(row);
            }
            let encode = |row: Result<(usize, Value)>| {
                let (line, row) = row?;
                self.words(&row, [number as u32, line as u32]).with_context(|| format!("{}:{line}", path.display()))
            };
            let encoded: Vec<Result<Vec<u32>>> = some.into_par_iter().map(encode).collect();
            sink(&encoded.into_iter().collect::<Result<Vec<_>>>()?.concat())?;
        }
        ensure!(text.hash == hash && !text.has_changed(), "{} changed while it was being tokenized", path.display());
        Ok(())
    }

    /// A row as the file of tokens holds it.
    fn words(&self, row: &Value, [file, line]: [u32; 2]) -> Result<Vec<u32>> {
        let (parts, mut words) = (self.labeller.label(&Row::parse(row)?)?, Vec::new());
        for Labelled { ids, answers } in &parts {
            // Nothing predicts the first token.
            let counts = |index: usize| index > 0 && answers.iter().any(|answer| answer.contains(&index));
            ensure!((0..ids.len()).any(counts), "the row has no token to learn from");
            words.extend([ids.len() as u32, file, line, u32::from(parts.len() == 2)]);
            words.extend(ids.iter().enumerate().map(|(index, &id)| if counts(index) { id | COUNTS } else { id }));
        }
        Ok(words)
    }
}

impl Source for RowSource<'_> {
    fn tokenizer(&self) -> &Tokenizer {
        self.labeller.tokenizer
    }

    fn key(&self) -> String {
        self.files.iter().fold(format!("rows and pairs {}", self.labeller.key()), |key, (_, hash)| key + hash)
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    /// A bad row must be found before the run starts, so this gives all rows, whatever `sink` wants.
    fn encode(&self, sink: Sink) -> Result<bool> {
        for (number, (path, hash)) in self.files.iter().enumerate() {
            self.encode_file(number, path, hash, sink)?;
        }
        Ok(true)
    }
}
