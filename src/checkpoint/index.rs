//! A checkpoint's index, `checkpoint.json`, which docs/checkpoints.md specifies.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::disk::parse_json;
use super::error::{At, problem};
use super::footprint::Footprint;
use crate::Result;
use crate::optim::optimizer_of;

const FILE: &str = "checkpoint.json";
const FORMAT: &str = "tch-dtensor";
const VERSION: u64 = 2;
pub(super) const SHARDS: &str = "dtensor-shards-";
/// No run counts further, and counting on from here cannot overflow.
const GREATEST_COUNT: u64 = 1 << 62;

/// The role of a variable's own values. An optimizer's buffers have their own [roles](crate::optim::roles).
pub(super) const WEIGHT: &str = "weight";
/// The role of the bytes of one of the program's values.
pub(super) const VALUE: &str = "value";

/// The name of a stored tensor.
pub(super) fn key(role: &str, name: &str) -> String {
    format!("{role}/{name}")
}

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Index {
    #[serde(flatten)]
    pub stamp: Stamp,
    /// Grows with each save into this folder, and names the subfolder with the shards.
    pub generation: u64,
    pub step: u64,
    pub random: Option<Random>,
    /// The stores that were saved with their optimizer.
    #[serde(default)]
    pub optimized: BTreeSet<String>,
    /// How often each variable's optimizer has updated it.
    pub updates: Option<BTreeMap<String, u64>>,
    pub tensors: BTreeMap<String, TensorRecord>,
    /// The CRC-32 of all the other fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checksum: Option<u32>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Stamp {
    format: String,
    version: u64,
}

impl Default for Stamp {
    fn default() -> Self {
        Self { format: FORMAT.into(), version: VERSION }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Random {
    pub seed: u64,
    pub offset: u64,
}

/// A tensor's global shape, and the stored shards that make it up.
#[derive(Deserialize, Serialize)]
pub(super) struct TensorRecord {
    pub shape: Vec<i64>,
    pub shards: Vec<ShardRecord>,
}

/// The elements of a tensor that one rank's file holds. Version 1 has neither a dtype nor checksums.
#[derive(Deserialize, Serialize)]
pub(super) struct ShardRecord {
    pub rank: usize,
    pub ranges: Footprint,
    pub dtype: Option<Dtype>,
    pub checksums: Option<Vec<u32>>,
}

pub(super) fn shard_file(folder: &Path, generation: u64, rank: usize) -> PathBuf {
    shard_folder(folder, generation).join(format!("rank-{rank}.safetensors"))
}

pub(super) fn shard_folder(folder: &Path, generation: u64) -> PathBuf {
    folder.join(format!("{SHARDS}{generation}"))
}

impl Index {
    pub fn path(folder: &Path) -> PathBuf {
        folder.join(FILE)
    }

    /// Reads any version as the current one. [`verify`](Self::verify) checks that the index is undamaged.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = Self::path(folder);
        if !path.exists() {
            return Err(problem(folder, format!("is not a checkpoint: it has no {FILE}")));
        }
        let bytes = fs::read(&path).at(&path)?;
        let remedy =
            "restore it from a copy, use another folder, or delete it, which lets the next save remove its shards";
        let unreadable = |cause| problem(&path, format!("is cut off, damaged or no index of ours ({cause}); {remedy}"));
        // The stamp comes first, since another version's other fields need not parse.
        let Stamp { format, version } = parse_json(&bytes).map_err(unreadable)?;
        if format != FORMAT || !(1..=VERSION).contains(&version) {
            let known = format!("only versions 1 to {VERSION} of {FORMAT:?} are known");
            return Err(problem(&path, format!("is version {version} of {format:?}, and {known}")));
        }
        let mut index: Self = parse_json(&bytes).map_err(unreadable)?;
        if version == 1 && index.updates.is_some() {
            index.optimized.insert(String::new());
        }
        Ok(index)
    }

    /// The names of the stored tensors that have this role.
    pub fn names<'a>(&'a self, role: &'a str) -> impl Iterator<Item = &'a str> {
        self.tensors.keys().filter_map(move |key| key.strip_prefix(role)?.strip_prefix('/'))
    }

    /// The roles of all stored tensors.
    pub fn roles(&self) -> BTreeSet<&str> {
        self.tensors.keys().filter_map(|key| Some(key.split_once('/')?.0)).collect()
    }

    pub fn updates_of(&self, variable: &str) -> Option<u64> {
        self.updates.as_ref()?.get(variable).copied()
    }

    /// Equal for copies of one checkpoint. It covers the values through their checksums, which version 1 lacks.
    pub fn identity(&self) -> u32 {
        crc(&(self.step, self.random, &self.updates, &self.tensors))
    }

    /// Sets the checksum, which covers the fields and not the file's bytes, so an editor may reformat the file.
    pub fn seal(&mut self) {
        self.checksum = None;
        self.checksum = Some(crc(self));
    }

    /// Fails if the index contradicts itself or its checksum.
    pub fn verify(&mut self, folder: &Path) -> Result<()> {
        let damaged = |how: String| Err(problem(&Self::path(folder), format!("is damaged: {how}")));
        let is_uncounted =
            |(role, name): &(&str, &str)| optimizer_of(role).is_some() && self.updates_of(name).is_none();
        if let Some((_, name)) = self.tensors.keys().filter_map(|key| key.split_once('/')).find(is_uncounted) {
            return damaged(format!("it has the optimizer's state of {name:?}, which \"updates\" lacks"));
        }
        if let Some((name, count)) = self.updates.iter().flatten().find(|(_, count)| **count > GREATEST_COUNT) {
            return damaged(format!("\"updates\" has the impossible count {count} for {name:?}"));
        }
        if let Some(Random { offset, .. }) = self.random.filter(|random| random.offset > GREATEST_COUNT) {
            return damaged(format!("\"random\" has the impossible offset {offset}"));
        }
        let stored = self.checksum;
        self.seal();
        if (self.stamp.version > 1 || stored.is_some()) && stored != self.checksum {
            return damaged("it does not match its checksum".into());
        }
        Ok(())
    }
}

fn crc(fields: &impl Serialize) -> u32 {
    crc32fast::hash(&serde_json::to_vec(fields).expect("plain data serializes"))
}
