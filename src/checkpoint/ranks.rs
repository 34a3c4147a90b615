//! The communication between ranks while they read and write files.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::{Device, Tensor};

use super::error::{At, problem};
use super::index::Random;
use crate::comm::PostedFingerprint;
use crate::fingerprint::{Digest, checksum, hash};
use crate::layout::Part;
use crate::mesh::Stream;
use crate::tensor::Sharded;
use crate::tensor::convert::placed;
use crate::variable::{self, Variable};
use crate::{Error, Result, World, ffi, launch};

/// Plain stores that ranks save into one folder may differ by rounding in this many elements, whose digests fit into a post.
const MOST_ROUNDED: usize = 16 << 20;

/// This rank's part of a variable, where the host can read it.
fn on_host(variable: &Tensor) -> Result<Tensor> {
    let local = variable::local(variable)?;
    ffi::eagerly(|| Ok(local.f_to_device(Device::Cpu)?))
}

/// The world of some variables. Plain variables have none, and make a job of one.
pub(super) struct Ranks(pub Option<World>);

impl Ranks {
    pub fn of(variables: &[Variable]) -> Self {
        Self(variables.iter().find_map(Variable::world))
    }

    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, World::rank)
    }

    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, World::size)
    }

    /// How long to wait for another rank, or for another job.
    pub fn timeout(&self) -> Result<Duration> {
        self.0.clone().or_else(World::of_this_thread).map_or_else(launch::default_timeout, |world| Ok(world.timeout()))
    }

    /// Every rank's `value`, in the order of the ranks.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        match &self.0 {
            Some(world) => world.group().exchange(value),
            None => Ok(vec![value]),
        }
    }

    /// Ends the job if ranks that have diverged are about to write `folder`, which would keep only one rank's values.
    /// `call` is the function's name, and the step if it has one. `values` is a hash of the program's own values.
    pub fn compare(
        &self,
        variables: &[Variable],
        values: u64,
        folder: &Path,
        call: (&'static str, Option<u64>),
    ) -> Result<()> {
        let action = format!("called {} on {folder:?}", call.0);
        if let Some(world) = &self.0 {
            // The variables that were chosen may all be plain, in a store that has DTensors too.
            let mesh = match variables.iter().find_map(|variable| placed(&variable.tensor)) {
                Some((mesh, ..)) => mesh,
                None => world.mesh(&[("world", world.size())])?,
            };
            world.group().compare_variables(&action, variable::fingerprints(variables, &mesh, call.0)?)?;
            return (0..mesh.sizes().len()).try_for_each(|axis| mesh.group(axis).compare_inputs(call.0));
        }
        // One rank may save plain variables alone, so no rank waits for another.
        let Some(world) = World::of_this_thread().filter(|world| world.size() > 1) else { return Ok(()) };
        // Compare values only if there is a step. Without one, ranks that write the folder one after another cannot be
        // told from ranks that overwrite each other.
        let (mut summaries, mut room) = (Vec::new(), MOST_ROUNDED);
        for variable in variables.iter().filter(|_| call.1.is_some()) {
            let local = on_host(&variable.tensor)?;
            room = room.saturating_sub(local.numel());
            summaries.push((checksum(&local), (room > 0).then(|| Digest::of(&local))));
        }
        let names = hash((values, Vec::from_iter(variables.iter().map(|it| (&it.names, it.tensor.size())))));
        let words = [names, hash(Vec::from_iter(summaries.iter().map(|it| it.0)))];
        let is_equal_up_to_rounding = |other: &PostedFingerprint| {
            type Summary = (u64, Option<Digest>);
            let is_near = |(a, b): (&Summary, &Summary)| {
                a.0 == b.0 || a.1.as_ref().zip(b.1.as_ref()).is_some_and(|(a, b)| a.is_near(b))
            };
            let theirs = serde_json::from_str::<Vec<Summary>>(&other.report);
            other.words[0] == names && theirs.is_ok_and(|theirs| summaries.iter().zip(&theirs).all(is_near))
        };
        // Identify the folder by its inode. Hosts can have different folders of one name, and different names for one
        // folder.
        let found = fs::create_dir_all(folder).and_then(|()| fs::metadata(folder)).at(folder)?;
        let report = serde_json::to_string(&summaries).expect("plain data serializes");
        let other = world.post_and_compare(hash((call, found.ino(), found.created().ok())), words, report)?;
        let Some(PostedFingerprint { rank: other, .. }) = other.filter(|other| !is_equal_up_to_rounding(other)) else {
            return Ok(());
        };
        let remedy = "Save on one rank, give each rank a folder of its own, or apply a Plan first";
        let cause = format!(
            "{action} with other plain variables or values than rank {other}, and only one's would be kept.\n{remedy}"
        );
        Err(world.fail(Error::Rank { rank: world.rank(), cause }))
    }

    /// Whether all replicas of these variables have the same bits. They drift apart if ranks round differently, and then only one
    /// rank's replicas make a model. Replicas that the program has itself written apart are an error.
    pub fn replicas_are_equal(&self, variables: &[Variable], folder: &Path) -> Result<bool> {
        let Some(world) = &self.0 else { return Ok(true) };
        // For each variable: which shard this rank holds, its checksum, and whether the program has had it from `to_local()`.
        let mut own: Vec<(u64, u64, bool)> = Vec::new();
        for variable in variables {
            let sharded = Sharded::of(&variable.tensor)?;
            let (mut shard, mut replicas) = (0, if sharded.is_some() { 1 } else { world.size() });
            if let Some(sharded) = &sharded {
                let (parts, mesh) = (&sharded.shard.sharding.parts, sharded.mesh());
                for (axis, part) in parts.iter().enumerate() {
                    match part {
                        Part::Replicate => replicas *= mesh.sizes()[axis],
                        _ => shard = hash((shard, mesh.coords()[axis])),
                    }
                }
            }
            let checksum = if replicas > 1 { checksum(&on_host(&variable.tensor)?) } else { 0 };
            own.push((shard, checksum, sharded.is_some_and(|it| it.shard.memory.is_watched())));
        }
        let all = self.exchange((own, world.inputs().has_rounded() || world.device().is_cuda()))?;
        let (may_drift, mut are_equal) = (all.iter().any(|it| it.1), true);
        for (index, variable) in variables.iter().enumerate() {
            let mut first_of_shard = BTreeMap::new();
            for (rank, (shard, checksum, is_watched)) in all.iter().map(|it| it.0[index]).enumerate() {
                let (first, its_checksum, was_watched) =
                    *first_of_shard.entry(shard).or_insert((rank, checksum, is_watched));
                are_equal &= checksum == its_checksum;
                if checksum != its_checksum && (is_watched || was_watched) && !may_drift {
                    let (name, remedy) =
                        (variable.name(), "writes through to_local() must be the same on all replicas");
                    return Err(problem(
                        folder,
                        format!("ranks {first} and {rank} have different replicas of {name:?}; {remedy}"),
                    ));
                }
            }
        }
        Ok(are_equal)
    }

    /// Returns `result` if every rank succeeded, or else the error of the first rank that failed. An error that names
    /// no file is reported as an error about `default_path`.
    pub fn agree<T>(&self, default_path: &Path, result: Result<T>) -> Result<T> {
        let failure = result.as_ref().err().map(|error| match error {
            Error::File { path, problem } => (path.display().to_string(), problem.clone()),
            other => (default_path.display().to_string(), other.to_string()),
        });
        match self.exchange(failure)?.into_iter().flatten().next() {
            Some((path, cause)) => Err(problem(Path::new(&path), cause)),
            None => result,
        }
    }

    /// Runs `f` on rank 0, whose error becomes everyone's.
    pub fn on_rank_0<T>(&self, default_path: &Path, f: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        self.agree(default_path, (self.rank() == 0).then(f).transpose())
    }

    pub fn random(&self) -> Option<Random> {
        let Stream { seed, offset, .. } = *self.0.as_ref()?.stream().lock();
        Some(Random { seed, offset })
    }

    /// Moves the random stream to a saved position. A load of weights alone may be of a teacher, so it moves only a stream
    /// that nothing depends on yet.
    pub fn set_random(&self, random: Option<Random>, has_optimizer: bool) {
        let (Some(world), Some(Random { seed, offset })) = (&self.0, random) else { return };
        let mut stream = world.stream().lock();
        if has_optimizer || stream.can_continue(seed) {
            (stream.seed, stream.offset) = (seed, offset);
        }
    }
}
