//! Loading a run's state on any mesh.
//!
//! A rank verifies the checksums of a shard's 4 MiB blocks, from the first to the last block that it needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use tch::nn::VarStore;
use tch::{Device, Kind, Tensor};

use super::error::problem;
use super::fill::{Unmatched, expect_shape, overwrite};
use super::footprint::Footprint;
use super::index::{Index, VALUE, WEIGHT, key};
use super::lock::Lock;
use super::ranks::Ranks;
use super::slices::{Finder, Slices};
use super::stores::{Chosen, Store, Subset};
use super::value::decode;
use crate::ffi::eagerly;
use crate::layout::Layout;
use crate::optim::{Optimizer, VariableState, optimizer_of, roles};
use crate::variable::Variable;
use crate::{Error, Mesh, Result, variable};

/// Restores what [`save`](super::save()) wrote, on any mesh and layout or into plain variables, and returns the step.
///
/// Every rank calls this, and holds only its own slices. Variables keep their dtype, device and layout, and the
/// optimizer its settings. A missing name, a wrong shape or a damaged file fails on every rank before anything changes.
/// With an optimizer it also restores the random stream of DTensors; without one, only if that repeats no draw and undoes no
/// seed. [`Load`] has the options.
pub fn load(folder: impl AsRef<Path>, vs: &mut VarStore, optimizer: Option<&mut dyn Optimizer>) -> Result<u64> {
    // The cast shortens the optimizer's lifetime to that of `vs`.
    Ok(Load::new().store("", vs, optimizer.map(|it| it as _)).read(folder)?.step)
}

/// [`load`] for several stores, some of their variables or the program's own values. [`Save`](super::Save) has an example.
///
/// With no store it reads the step and the values alone, and does not communicate.
#[derive(Default)]
#[must_use]
pub struct Load<'a> {
    stores: Vec<Store<'a, &'a mut dyn Optimizer>>,
    subset: Subset<'a>,
    allow_missing: bool,
}

/// What a [`Load`] has found.
#[derive(Debug)]
pub struct Loaded {
    /// The step that was saved.
    pub step: u64,
    /// The variables, among those that were chosen, that only the stores or only the checkpoint had.
    pub unmatched: Unmatched,
    folder: PathBuf,
    values: BTreeMap<String, Vec<u8>>,
}

impl Loaded {
    /// What [`Save::value`](super::Save::value) set under this name, or `None` if it set nothing.
    pub fn value<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let other_type = |cause| problem(&self.folder, format!("the value {name:?} has another type: {cause}"));
        self.values.get(name).map(|bytes| decode(bytes).map_err(other_type)).transpose()
    }
}

/// Where one variable and its optimizer state are read from.
struct Source {
    weight: Slices,
    state: Option<StateSource>,
}

struct StateSource {
    updates: u64,
    place: Option<(Mesh, Layout)>,
    roles: Vec<String>,
    buffers: Vec<Slices>,
}

impl<'a> Load<'a> {
    /// A load with no store yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a store and its optimizer, under the name that [`Save::store`](super::Save::store) was given.
    pub fn store(mut self, name: &'a str, vs: &'a mut VarStore, optimizer: Option<&'a mut dyn Optimizer>) -> Self {
        self.stores.push(Store { name, vs, optimizer });
        self
    }

    /// Leaves alone the variables whose names in the checkpoint are not chosen, and their optimizer's state.
    pub fn only(self, is_chosen: impl Fn(&str) -> bool + 'a) -> Self {
        Self { subset: Subset(Some(Box::new(is_chosen))), ..self }
    }

    /// Leaves alone the variables that the checkpoint lacks and reports them, where they would be an error.
    pub fn allow_missing(self) -> Self {
        Self { allow_missing: true, ..self }
    }

    /// Checks all that it will read, and then fills the stores.
    pub fn read(mut self, folder: impl AsRef<Path>) -> Result<Loaded> {
        let folder = folder.as_ref();
        let chosen = Chosen::of(&self.stores, &self.subset, folder)?;
        let _lock = Lock::to_read(&chosen.ranks, folder)?;
        let prepare = || {
            let mut index = Index::read(folder)?;
            let soundness = index.verify(folder);
            let mut finder = Finder::new(folder, &index);
            let found = self.sources(&chosen, &mut finder, folder).and_then(|it| Ok((it, values(&mut finder)?)));
            match (soundness, found) {
                // The damage is the cause, and the other error shows where the damage is.
                (Err(Error::File { path, problem: damage }), Err(sign)) => {
                    Err(problem(&path, format!("{damage} ({sign})")))
                }
                (soundness, found) => soundness.and(found).map(|(sources, values)| (index, sources, values)),
            }
        };
        let (index, sources, values) = chosen.ranks.agree(folder, prepare())?;
        expect_one_checkpoint(&chosen.ranks, &index, folder)?;
        chosen.ranks.agree(folder, self.fill(&chosen, &sources))?;
        chosen.ranks.set_random(index.random, self.stores.iter().any(|it| it.optimizer.is_some()));
        Ok(Loaded {
            step: index.step,
            unmatched: self.unmatched(&chosen, &sources, &index),
            folder: folder.into(),
            values,
        })
    }

    /// A source for each chosen variable; `None` for a variable that the checkpoint lacks, under `allow_missing`.
    fn sources(&self, chosen: &Chosen, finder: &mut Finder, folder: &Path) -> Result<Vec<Option<Source>>> {
        let index = finder.index;
        let (mut sources, stored_roles) = (Vec::new(), index.roles());
        for (variable, (store, own_name)) in chosen.variables.iter().zip(&chosen.origins) {
            let Store { name: store, optimizer, .. } = &self.stores[*store];
            let stored = variable.names.iter().find(|name| index.tensors.contains_key(&key(WEIGHT, name)));
            if stored.is_none() && self.allow_missing {
                sources.push(None);
                continue;
            }
            if stored.is_some() && optimizer.is_some() && !index.optimized.contains(*store) {
                let what = if store.is_empty() { "was".into() } else { format!("the store {store:?} was") };
                return Err(problem(
                    folder,
                    format!("{what} saved without an optimizer; pass None to load the variables alone"),
                ));
            }
            let name = stored.map_or(variable.name(), String::as_str);
            let weight = slices(finder, folder, variable, &key(WEIGHT, name), &Footprint::held(&variable.tensor))?;
            let (Some(optimizer), Some(updates)) = (optimizer, index.updates_of(name)) else {
                sources.push(Some(Source { weight, state: None }));
                continue;
            };
            let ours = optimizer.state().name;
            let mut its_roles = stored_roles.iter().filter(|role| index.tensors.contains_key(&key(role, name)));
            if let Some(theirs) = its_roles.find_map(|role| optimizer_of(role).filter(|it| *it != ours)) {
                let remedy = "pass that optimizer, or None to load the variables alone";
                return Err(problem(
                    folder,
                    format!("has the state of {theirs} for {name:?}, not of {ours}; {remedy}"),
                ));
            }
            let roles = roles(ours, optimizer.buffers(own_name, &variable.tensor))?;
            let place = VariableState::place_for_load(variable);
            let held = match &place {
                Some((mesh, layout)) => Footprint::of(layout, mesh),
                None => Footprint::full(&variable.tensor.size()),
            };
            let buffers = roles.iter().map(|role| slices(finder, folder, variable, &key(role, name), &held));
            let buffers = buffers.collect::<Result<_>>()?;
            sources.push(Some(Source { weight, state: Some(StateSource { updates, place, roles, buffers }) }));
        }
        Ok(sources)
    }

    fn fill(&mut self, chosen: &Chosen, sources: &[Option<Source>]) -> Result<()> {
        for ((variable, (store, own_name)), source) in chosen.variables.iter().zip(&chosen.origins).zip(sources) {
            let Some(Source { weight, state }) = source else { continue };
            overwrite(variable, |local| weight.read_into(local))?;
            let Some(optimizer) = &mut self.stores[*store].optimizer else { continue };
            // Free the old state first, so that a rank never holds both the old and the new one.
            optimizer.state_mut().by_variable.remove(own_name);
            if let Some(StateSource { updates, place, roles, buffers }) = state {
                let device = optimizer.state().device_for(variable);
                let state = VariableState::new(variable, place.as_ref(), device, roles.clone(), *updates)?;
                for (slices, buffer) in buffers.iter().zip(&state.buffers) {
                    slices.read_into(&variable::local(buffer)?)?;
                }
                optimizer.state_mut().by_variable.insert(own_name.clone(), state);
            }
        }
        Ok(())
    }

    fn unmatched(&self, chosen: &Chosen, sources: &[Option<Source>], index: &Index) -> Unmatched {
        let asked = BTreeSet::from_iter(chosen.variables.iter().flat_map(|it| &it.names).map(String::as_str));
        let unexpected = index.names(WEIGHT).filter(|name| self.subset.contains(name) && !asked.contains(name));
        let missing = chosen.variables.iter().zip(sources).filter(|(_, source)| source.is_none());
        let missing = BTreeSet::from_iter(missing.map(|(variable, _)| variable.name().to_owned()));
        Unmatched { missing: missing.into_iter().collect(), unexpected: unexpected.map(String::from).collect() }
    }
}

/// Hosts can have different folders of one name, whose slices would mix two checkpoints into one model.
fn expect_one_checkpoint(ranks: &Ranks, index: &Index, folder: &Path) -> Result<()> {
    let all = ranks.exchange((index.step, index.identity()))?;
    let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
    let (first, other) = (all[0].0, all[rank].0);
    let cause = format!("rank {rank} sees another checkpoint (step {other}) than rank 0 (step {first})");
    Err(problem(folder, format!("{cause}; all ranks must see one folder, or copies of it")))
}

/// The elements `held` of the stored tensor `key`, which must have the variable's shape.
fn slices(finder: &mut Finder, folder: &Path, variable: &Variable, key: &str, held: &Footprint) -> Result<Slices> {
    expect_shape(variable, &variable.tensor.size(), &Index::path(folder), key, &finder.record(key)?.shape)?;
    finder.slices(key, held)
}

/// The bytes of each of the program's values.
fn values(finder: &mut Finder) -> Result<BTreeMap<String, Vec<u8>>> {
    let index = finder.index;
    let read = |name: &str| {
        let key = key(VALUE, name);
        let shape = &finder.record(&key)?.shape;
        let slices = finder.slices(&key, &Footprint::full(shape))?;
        let bytes = Tensor::f_empty(shape, (Kind::Uint8, Device::Cpu))?;
        slices.read_into(&bytes)?;
        Ok((name.into(), bytes.try_into()?))
    };
    eagerly(|| index.names(VALUE).map(read).collect())
}
