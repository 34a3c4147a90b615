//! Saving a run's state, shard by shard.
//!
//! Ranks that hold the same shard take turns, so every element is stored once. The shards go into a new subfolder and
//! are flushed, and then the new index is renamed over the old one. `tests/train/fixtures` has a checkpoint of each
//! format version, which every later release must load.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use tch::nn::VarStore;
use tch::{Device, Tensor};

use super::background::Saving;
use super::draft::{Draft, Piece, ShardFile, write_pieces};
use super::error::problem;
use super::file::Form;
use super::footprint::Footprint;
use super::index::{Index, TensorRecord, VALUE, WEIGHT, key, shard_file};
use super::lock::Lock;
use super::ranks::Ranks;
use super::stores::{Chosen, Store, Subset};
use super::value::{Encoded, encode};
use crate::Result;
use crate::ffi::eagerly;
use crate::fingerprint::hash;
use crate::optim::Optimizer;
use crate::variable::{self, is_responsible};

/// Saves the variables, the optimizer's state, `step` and the world's random stream into `folder`.
///
/// Every rank calls this, with a folder that all of them see, and writes its share of the shards. The checkpoint that
/// the folder held stays intact until the new one is complete, even if the job is killed or the disk is full. Other
/// files in the folder are left alone. [`Save`] has the options.
pub fn save(folder: impl AsRef<Path>, vs: &VarStore, optimizer: Option<&dyn Optimizer>, step: u64) -> Result<()> {
    Save::new(step).store("", vs, optimizer).write(folder)
}

/// [`save`] for several stores, some of their variables or the program's own values, at once or in the background.
///
/// ```
/// use tch::{Device, nn};
/// use tch_dtensor::checkpoint::{Load, Save};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let mut vs = nn::VarStore::new(Device::Cpu);
/// let (_base, _adapter) = (vs.root().ones("base", &[4]), vs.root().zeros("lora", &[4]));
/// let saving = Save::new(7).store("", &vs, None).only(|name| name == "lora").value("epoch", &3).start(&folder)?;
/// // Training goes on here.
/// saving.finish()?;
///
/// let loaded = Load::new().store("", &mut vs, None).allow_missing().read(&folder)?;
/// assert_eq!((loaded.step, loaded.value("epoch")?), (7, Some(3)));
/// assert_eq!(loaded.unmatched.missing, ["base"]);
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
#[must_use]
pub struct Save<'a> {
    step: u64,
    stores: Vec<Store<'a, &'a dyn Optimizer>>,
    subset: Subset<'a>,
    values: BTreeMap<String, Result<Encoded, String>>,
}

/// A save on which the ranks have agreed, and of which nothing is written yet.
struct Begun {
    ranks: Ranks,
    file: ShardFile,
    pieces: Vec<Piece>,
    /// `Some` on rank 0 only.
    draft: Option<Draft>,
}

impl<'a> Save<'a> {
    /// A checkpoint of this step, with nothing in it yet.
    pub fn new(step: u64) -> Self {
        Self { step, stores: Vec::new(), subset: Subset::default(), values: BTreeMap::new() }
    }

    /// Adds a store, and the state of its optimizer. In the checkpoint a variable's name is `<name>/<variable>`, or
    /// stays as it is if `name` is empty.
    pub fn store(mut self, name: &'a str, vs: &'a VarStore, optimizer: Option<&'a dyn Optimizer>) -> Self {
        self.stores.push(Store { name, vs, optimizer });
        self
    }

    /// Leaves out the variables, of all stores, whose names in the checkpoint are not chosen.
    pub fn only(self, is_chosen: impl Fn(&str) -> bool + 'a) -> Self {
        Self { subset: Subset(Some(Box::new(is_chosen))), ..self }
    }

    /// Sets a value of the program's own, such as a schedule or a position in the data. It must be equal on all ranks.
    pub fn value(mut self, name: &str, value: &impl Serialize) -> Self {
        self.values.insert(name.into(), encode(value));
        self
    }

    /// Returns when the checkpoint is on the disk.
    pub fn write(self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let Begun { ranks, file, pieces, draft } = self.begin(folder)?;
        let receipts = ranks.exchange(ranks.agree(folder, write_pieces(&file, pieces))?)?;
        ranks.agree(folder, draft.map_or(Ok(()), |draft| draft.commit(receipts)))
    }

    /// Returns when each rank has copied its share into host memory. Background threads then write the copies, and the
    /// checkpoint is complete as soon as all of them have finished. If a save into the same folder is still under way,
    /// this call waits for it first.
    pub fn start(self, folder: impl AsRef<Path>) -> Result<Saving> {
        let folder = folder.as_ref();
        let Begun { ranks, file, mut pieces, draft } = self.begin(folder)?;
        let copy = |Piece { form, values, .. }: &mut Piece| {
            *values = values.f_to_device_(Device::Cpu, form.kind, false, true)?;
            Ok(())
        };
        ranks.agree(folder, eagerly(|| pieces.iter_mut().try_for_each(copy)))?;
        Saving::start(ranks, folder, file, pieces, draft)
    }

    fn begin(&self, folder: &Path) -> Result<Begun> {
        if self.stores.is_empty() {
            return Err(problem(folder, "a save replaces all of the last checkpoint, so it needs a store"));
        }
        let chosen = Chosen::of(&self.stores, &self.subset, folder)?;
        let ranks = &chosen.ranks;
        ranks.compare(&chosen.variables, hash(self.digests()), folder, ("save", Some(self.step)))?;
        self.compare_values(ranks, folder)?;
        let take_turns = ranks.replicas_are_equal(&chosen.variables, folder)?;
        let (index, pieces) = ranks.agree(folder, self.contents(&chosen, take_turns, folder))?;
        let lock = Lock::to_write(ranks, folder)?;
        let draft = ranks.agree(folder, lock.map(|lock| Draft::begin(folder, lock, index)).transpose())?;
        let (generation, last) = ranks.exchange(draft.as_ref().map_or((0, 0), |it| (it.generation(), it.last)))?[0];
        let rank = ranks.rank();
        let file = ShardFile { rank, path: shard_file(folder, generation, rank), old: shard_file(folder, last, 0) };
        Ok(Begun { file, ranks: chosen.ranks, pieces, draft })
    }

    fn digests(&self) -> BTreeMap<String, Option<u64>> {
        self.values.iter().map(|(name, value)| (name.clone(), value.as_ref().ok().map(|it| it.digest))).collect()
    }

    /// Fails unless all ranks have the same values, since only rank 0's are stored.
    fn compare_values(&self, ranks: &Ranks, folder: &Path) -> Result<()> {
        let all = ranks.exchange(self.digests())?;
        for (rank, theirs) in all.iter().enumerate() {
            if let Some(name) = theirs.keys().chain(all[0].keys()).find(|name| theirs.get(*name) != all[0].get(*name)) {
                let remedy = "a checkpoint keeps one for all ranks, so gather theirs into it, and sort a HashSet";
                return Err(problem(
                    folder,
                    format!("the value {name:?} differs between ranks 0 and {rank}; {remedy}"),
                ));
            }
        }
        Ok(())
    }

    /// The index without its shards, and the shards that this rank stores. Unless replicas `take_turns`, the first stores all.
    fn contents(
        &self,
        Chosen { ranks, variables, origins }: &Chosen,
        take_turns: bool,
        folder: &Path,
    ) -> Result<(Index, Vec<Piece>)> {
        let (mut tensors, mut updates, mut pieces) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        let mut add =
            |key: String, shape: Vec<i64>, ranges: Footprint, values: Tensor, is_responsible: bool| -> Result<()> {
                if is_responsible && values.numel() > 0 {
                    pieces.push(Piece { form: Form::of(&key, &values)?, ranges, values });
                }
                tensors.insert(key, TensorRecord { shape, shards: Vec::new() });
                Ok(())
            };
        // Each variable and its buffers. This may communicate, so it comes before anything that can fail on one rank.
        let (mut stored, mut counts) = (Vec::new(), Vec::new());
        for (turn, (variable, (store, own_name))) in variables.iter().zip(origins).enumerate() {
            let mut parts = vec![(WEIGHT, &variable.tensor)];
            if let Some(state) = self.stores[*store].optimizer.and_then(|it| it.state().by_variable.get(own_name)) {
                counts.push((variable.name(), &state.updates));
                parts.extend(state.roles.iter().map(String::as_str).zip(&state.buffers));
            }
            for (role, tensor) in parts {
                stored.push((key(role, variable.name()), tensor, variable::local(tensor)?, turn));
            }
        }
        for (key, tensor, local, turn) in stored {
            let is_responsible = is_responsible(tensor, if take_turns { turn } else { 0 }, ranks.0.as_ref());
            add(key, tensor.size(), Footprint::held(tensor), local, is_responsible)?;
        }
        for (name, count) in counts {
            updates.insert(name.to_owned(), count.read()?);
        }
        for (name, value) in &self.values {
            let refused = |error| problem(folder, format!("the value {name:?} cannot be stored: {error}"));
            let bytes = &value.as_ref().map_err(refused)?.bytes;
            let bytes = eagerly(|| Tensor::f_from_slice(bytes))?;
            add(key(VALUE, name), bytes.size(), Footprint::full(&bytes.size()), bytes, ranks.rank() == 0)?;
        }
        let optimized = self.stores.iter().filter(|store| store.optimizer.is_some()).map(|store| store.name.into());
        let mut index = Index {
            step: self.step,
            random: ranks.random(),
            optimized: optimized.collect(),
            tensors,
            ..Index::default()
        };
        index.updates = (!index.optimized.is_empty()).then_some(updates);
        Ok((index, pieces))
    }
}
