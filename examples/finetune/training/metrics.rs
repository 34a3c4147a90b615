//! The file of `--metrics`: a line of JSON for each step, and for each held-out loss.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::dpo::Rewards;

/// Of a run's name, which tells its lines from another run's.
const RUN_DIGITS: usize = 8;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Record {
    Step {
        step: u64,
        loss: f64,
        lr: f64,
        grad_norm: f64,
        tokens: usize,
        counted_tokens: usize,
        tokens_per_second: f64,
        #[serde(flatten)]
        rewards: Option<Rewards>,
    },
    /// Measured after this step, which is -1 for the pretrained model.
    HeldOut {
        step: i64,
        held_out_loss: Option<f64>,
        #[serde(flatten)]
        rewards: Option<Rewards>,
    },
}

impl Record {
    pub fn step(&self) -> i64 {
        match *self {
            Self::Step { step, .. } => step as i64,
            Self::HeldOut { step, .. } => step,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Line {
    #[serde(flatten)]
    record: Record,
    run: String,
}

pub struct Metrics {
    path: PathBuf,
    file: File,
    run: String,
}

impl Metrics {
    /// Keeps what the run wrote before step `first`, and returns that too. The later steps are about to be repeated.
    pub fn open(path: &Path, run: &str, first: u64, overwrites: bool) -> Result<(Self, Vec<Record>)> {
        let (name, run) = (path.display(), String::from_iter(run.chars().take(RUN_DIGITS)));
        let file = File::options().append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {name}"))?;
        let (mut earlier, mut kept_bytes) = (Vec::new(), 0);
        if path.is_file() {
            let mut old = BufReader::new(File::open(path).with_context(|| format!("cannot read {name}"))?);
            let (mut text, mut is_kept, mut has_own_line) = (Vec::new(), true, false);
            while old.read_until(b'\n', &mut text)? > 0 {
                let line = serde_json::from_slice(&text).ok().filter(|line: &Line| line.run == run);
                // A kill may have cut the last line short.
                let is_cut_short = has_own_line && !text.ends_with(b"\n");
                ensure!(
                    line.is_some() || is_cut_short || overwrites,
                    "{name} holds what this run did not write; --metrics elsewhere, or replace it with --overwrite"
                );
                has_own_line = line.is_some();
                match line.filter(|line| is_kept && !is_cut_short && first > 0 && line.record.step() < first as i64) {
                    Some(line) => {
                        earlier.push(line.record);
                        kept_bytes += text.len() as u64;
                    }
                    None => is_kept = false,
                }
                text.clear();
            }
            file.set_len(kept_bytes).with_context(|| format!("cannot write {name}"))?;
        }
        Ok((Self { path: path.into(), file, run }, earlier))
    }

    /// A line is one write, so that it can be read while the run goes on.
    pub fn write(&mut self, record: Record) -> Result<()> {
        let line = serde_json::to_string(&Line { record, run: self.run.clone() })? + "\n";
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))
    }
}
