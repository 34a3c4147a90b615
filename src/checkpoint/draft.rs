//! A save in progress: each rank's part, and the step by which they replace the last checkpoint atomically.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use tch::Tensor;

use super::disk::{sync, write_json};
use super::error::{At, problem};
use super::file::{FileHeader, Form, Writer};
use super::footprint::Footprint;
use super::index::{Index, SHARDS, ShardRecord, TensorRecord, shard_file, shard_folder};
use super::lock::Lock;
use crate::Result;
use crate::files::copy_access;

/// A shard that this rank stores.
pub(super) struct Piece {
    pub form: Form,
    pub ranges: Footprint,
    pub values: Tensor,
}

/// What a rank has written, by the tensors' keys.
pub(super) type Receipt = Vec<(String, ShardRecord)>;

/// Where a rank writes.
pub(super) struct ShardFile {
    pub rank: usize,
    pub path: PathBuf,
    /// A file of the last checkpoint, whose permissions the new file gets.
    pub old: PathBuf,
}

/// Writes a rank's file, and frees each piece as soon as it is written.
pub(super) fn write_pieces(
    &ShardFile { rank, ref path, ref old }: &ShardFile,
    mut pieces: Vec<Piece>,
) -> Result<Receipt> {
    pieces.sort_by_cached_key(|piece| piece.form.place_in_file());
    let mut writer = Writer::create(path, old, pieces.iter().map(|piece| &piece.form))?;
    let mut receipt = Receipt::new();
    for Piece { form, ranges, values } in pieces {
        let (dtype, checksums) = (Some(form.dtype(path)?), Some(writer.append(&values)?));
        receipt.push((form.name, ShardRecord { rank, ranges, dtype, checksums }));
    }
    writer.finish()?;
    Ok(receipt)
}

/// Rank 0's uncommitted save, which locks the folder. The last checkpoint stays valid until `commit` renames the new index
/// into place.
pub(super) struct Draft {
    folder: PathBuf,
    /// The new index. `commit` adds the shards from the ranks' receipts.
    index: Index,
    /// The generation that this save replaces, or 0.
    pub last: u64,
    /// False if dropping the draft removes the subfolder with its shards.
    stays: bool,
    _lock: Lock,
}

impl Draft {
    pub fn begin(folder: &Path, lock: Lock, index: Index) -> Result<Self> {
        // An index that cannot be read may be someone else's file, so it stops the save.
        let (last, is_sound) = match fs::metadata(Index::path(folder)) {
            Err(error) if error.kind() == ErrorKind::NotFound => (0, true),
            _ => Index::read(folder).map(|mut last| (last.generation, last.verify(folder).is_ok()))?,
        };
        // A rank of an abandoned save may still write into its subfolder, so that number is not used again.
        let generation = generations(folder).fold(last, u64::max).wrapping_add(1);
        // A damaged index may name the wrong shards, and the right ones are all that is left of the run.
        if is_sound {
            remove_shards_except(folder, last);
        }
        let shards = shard_folder(folder, generation);
        fs::create_dir(&shards).at(&shards)?;
        copy_access(&shard_folder(folder, last), &File::open(&shards).at(&shards)?);
        Ok(Self { folder: folder.into(), index: Index { generation, ..index }, last, stays: false, _lock: lock })
    }

    /// Gives up while a rank is still writing. The subfolder is left for the next save to remove.
    pub fn abandon(mut self) {
        self.stays = true;
    }

    pub fn generation(&self) -> u64 {
        self.index.generation
    }

    fn shards(&self) -> PathBuf {
        shard_folder(&self.folder, self.generation())
    }

    /// `receipts` are in the order of the ranks.
    pub fn commit(mut self, receipts: Vec<Receipt>) -> Result<()> {
        self.complete_index(receipts)?;
        let path = Index::path(&self.shards());
        write_json(&path, &Index::path(&self.folder), &self.index)?;
        sync(&self.shards())?;
        sync(&self.folder)?;
        fs::rename(&path, Index::path(&self.folder)).at(&path)?;
        self.stays = true;
        sync(&self.folder)?;
        remove_shards_except(&self.folder, self.generation());
        Ok(())
    }

    fn complete_index(&mut self, receipts: Vec<Receipt>) -> Result<()> {
        let Self { folder, index, .. } = self;
        for (rank, receipt) in receipts.into_iter().enumerate() {
            // Reading the header proves that the rank wrote here, and not into a folder of the same name on another disk.
            FileHeader::read(&shard_file(folder, index.generation, rank))?;
            for (key, shard) in receipt {
                let unknown = || problem(folder, format!("rank {rank} has the tensor {key:?}, and rank 0 does not"));
                index.tensors.get_mut(&key).ok_or_else(unknown)?.shards.push(shard);
            }
        }
        let elements = |shape: &[i64]| shape.iter().product::<i64>();
        let stored =
            |record: &TensorRecord| record.shards.iter().map(|shard| elements(&shard.ranges.shape())).sum::<i64>();
        if let Some((key, _)) = index.tensors.iter().find(|(_, record)| stored(record) != elements(&record.shape)) {
            let cause = "every rank must pass the same variables and optimizer";
            return Err(problem(folder, format!("the ranks' shards do not make up {key:?}; {cause}")));
        }
        index.seal();
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.stays {
            let _ = fs::remove_dir_all(self.shards());
        }
    }
}

/// The numbers of the subfolders with shards.
fn generations(folder: &Path) -> impl Iterator<Item = u64> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix(SHARDS)?.parse().ok())
}

/// Frees the space of older and of interrupted saves. What cannot be removed harms no checkpoint.
fn remove_shards_except(folder: &Path, kept: u64) {
    for generation in generations(folder).filter(|&generation| generation != kept) {
        let _ = fs::remove_dir_all(shard_folder(folder, generation));
    }
}
