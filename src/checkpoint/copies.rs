//! Checks that ranks which each read their own slices are reading the same weights.

use std::path::Path;

use crc32fast::Hasher;

use super::error::problem;
use super::file::FileHeader;
use super::ranks::Ranks;
use crate::Result;
use crate::fingerprint::hash;

/// Fails on every rank unless all have the same tensors in their `files`. Ranks that have the very same files read nothing. Where
/// hosts have copies, each copy is read once more, in equal parts by the ranks that share it.
pub(super) fn expect_same_weights(ranks: &Ranks, path: &Path, files: &[FileHeader]) -> Result<()> {
    let identity = ranks.agree(path, files.iter().map(FileHeader::identity).collect::<Result<Vec<_>>>())?;
    let identities = ranks.exchange(hash(identity))?;
    let sharing =
        |rank: usize| Vec::from_iter((0..identities.len()).filter(|&other| identities[other] == identities[rank]));
    let readers = sharing(ranks.rank());
    if readers.len() == ranks.size() {
        return Ok(());
    }
    let part = readers.partition_point(|&rank| rank < ranks.rank());
    let crcs = files.iter().map(|file| file.crc_of_part(part as u64, readers.len() as u64)).collect::<Result<Vec<_>>>();
    let all = ranks.exchange((hash(Vec::from_iter(files.iter().map(contents))), ranks.agree(path, crcs)?))?;
    let summary = |rank: usize| {
        let mut joined = Hasher::new();
        for file in 0..all[rank].1.len() {
            for (crc, length) in sharing(rank).into_iter().map(|reader| all[reader].1[file]) {
                joined.combine(&Hasher::new_with_initial_len(crc, length));
            }
        }
        (all[rank].0, joined.finalize())
    };
    let first = summary(0);
    match (1..ranks.size()).find(|&rank| sharing(rank)[0] == rank && summary(rank) != first) {
        Some(rank) => Err(problem(
            path,
            format!("holds other weights for rank {rank} than for rank 0; give every host the same files"),
        )),
        None => Ok(()),
    }
}

/// A hash of which tensors a file has, and where.
fn contents(file: &FileHeader) -> u64 {
    let of = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        hash((name, info.dtype as u8, &info.shape, info.data_offsets))
    };
    file.tensors.tensors().into_iter().map(of).fold(0, u64::wrapping_add)
}
