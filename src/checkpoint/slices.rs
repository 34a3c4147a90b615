//! Finding the parts of a checkpoint's shards that make up a local tensor, and checking them.

use std::collections::btree_map::{BTreeMap, Entry};
use std::path::Path;

use tch::Tensor;

use super::error::problem;
use super::file::{FileHeader, FileTensor};
use super::footprint::{Footprint, Run};
use super::index::{Index, ShardRecord, TensorRecord, shard_file};
use crate::Result;

/// The parts of stored shards that make up one local tensor.
pub(super) struct Slices(Vec<(FileTensor, Vec<Vec<Run>>)>);

impl Slices {
    pub fn read_into(&self, target: &Tensor) -> Result<()> {
        for (stored, runs) in &self.0 {
            stored.read_into(target, runs)?;
        }
        Ok(())
    }
}

pub(super) struct Finder<'a> {
    folder: &'a Path,
    pub index: &'a Index,
    headers: BTreeMap<usize, FileHeader>,
}

impl<'a> Finder<'a> {
    pub fn new(folder: &'a Path, index: &'a Index) -> Self {
        Self { folder, index, headers: BTreeMap::new() }
    }

    pub fn record(&self, key: &str) -> Result<&'a TensorRecord> {
        self.index.tensors.get(key).ok_or_else(|| problem(&Index::path(self.folder), format!("has no tensor {key:?}")))
    }

    /// The `wanted` elements of the tensor `key`, which have passed their checksums.
    pub fn slices(&mut self, key: &str, wanted: &Footprint) -> Result<Slices> {
        let (record, path) = (self.record(key)?, Index::path(self.folder));
        let untiled = || problem(&path, format!("the shards of {key:?} do not hold each element once"));
        let (mut slices, mut used, mut found) = (Vec::new(), Vec::<&Footprint>::new(), 0);
        for shard @ ShardRecord { ranges, .. } in &record.shards {
            if !ranges.fits(&record.shape) {
                return Err(untiled());
            }
            let Some(runs) = ranges.overlap(wanted) else { continue };
            if used.iter().any(|other| other.overlap(ranges).is_some()) {
                return Err(untiled());
            }
            let stored = self.checked(key, shard, &runs)?;
            found += runs.iter().map(|runs| runs.iter().map(|run| run.length).sum::<i64>()).product::<i64>();
            used.push(ranges);
            slices.push((stored, runs));
        }
        if found == wanted.shape().iter().product::<i64>() { Ok(Slices(slices)) } else { Err(untiled()) }
    }

    /// Finds the shard in its file, and checks its shape, its dtype and the checksums of these runs against the index.
    fn checked(&mut self, key: &str, shard: &ShardRecord, runs: &[Vec<Run>]) -> Result<FileTensor> {
        let header = match self.headers.entry(shard.rank) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(FileHeader::read(&shard_file(self.folder, self.index.generation, shard.rank))?)
            }
        };
        let (stored, shape) = (header.find(key)?, shard.ranges.shape());
        let flaw = match (shard.dtype, &shard.checksums) {
            _ if stored.shape != shape => format!("has the shape {:?}, and the index says {shape:?}", stored.shape),
            (Some(dtype), _) if stored.dtype != dtype => {
                format!("has the dtype {}, and the index says {dtype}", stored.dtype)
            }
            (_, Some(checksums)) if !stored.is_intact(runs, checksums)? => {
                "is damaged: it does not match its checksum".into()
            }
            _ => return Ok(stored),
        };
        Err(problem(&header.path, format!("{key:?} {flaw}")))
    }
}
