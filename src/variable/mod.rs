//! A `VarStore`'s variables in an order that all ranks share, and each rank's part of them.

pub(crate) mod copy;

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use rustc_hash::FxHashMap;
use tch::Tensor;
use tch::nn::{VarStore, Variables};

use crate::ffi::{self, Info};
use crate::fingerprint::{Fingerprint, hash};
use crate::layout::Dims;
use crate::tensor::convert::placed;
use crate::tensor::{Sharded, label_of};
use crate::trace::Label;
use crate::{Mesh, Result, World};

/// The variables of `vs` with their names, sorted by name.
///
/// `vs.variables()` is a `HashMap`, whose order differs from rank to rank. Loop over this instead wherever the loop
/// computes: for norms, for initialisers, for logging.
///
/// ```
/// use tch::{Device, nn};
///
/// let vs = nn::VarStore::new(Device::Cpu);
/// nn::linear(vs.root() / "up", 2, 3, Default::default());
/// let names: Vec<String> = tch_dtensor::variables(&vs).into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["up.bias", "up.weight"]);
/// ```
pub fn variables(vs: &VarStore) -> Vec<(String, Tensor)> {
    BTreeMap::from_iter(vs.variables()).into_iter().collect()
}

pub(crate) struct Variable {
    /// Sorted. A tied variable has several.
    pub names: Vec<String>,
    pub tensor: Tensor,
    /// The optimizer's parameter group, if the variable is trainable.
    pub group: Option<usize>,
}

impl Variable {
    /// Each variable once, sorted by its first name, since a `VarStore`'s own order differs by rank.
    pub(crate) fn all(store: &Mutex<Variables>) -> Vec<Self> {
        let store = store.lock().unwrap_or_else(PoisonError::into_inner);
        let identity = |tensor: &Tensor| Info::of(tensor).map(|info| info.identity());
        let groups: FxHashMap<_, _> =
            store.trainable_variables.iter().rev().map(|it| (identity(&it.tensor), it.group)).collect();
        let (mut all, mut seen) = (Vec::new(), FxHashMap::default());
        for (name, tensor) in BTreeMap::from_iter(&store.named_variables) {
            let index = *seen.entry(identity(tensor)).or_insert_with(|| {
                let group = groups.get(&identity(tensor)).copied();
                all.push(Self { names: Vec::new(), tensor: tensor.shallow_clone(), group });
                all.len() - 1
            });
            all[index].names.push(name.clone());
        }
        all
    }

    pub(crate) fn name(&self) -> &str {
        &self.names[0]
    }

    /// Its names with the dots that they have in the model. `TrainableCModule` calls a module's `layers.0.up.weight`
    /// `layers_0_up_weight`, after the path that it is given, and appends a number such as `__7` if that name is taken.
    pub(crate) fn paths(&self) -> Vec<String> {
        let in_module = ffi::script::paths(&self.tensor);
        let path_of = |name: &String| {
            let (prefix, last) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
            let is_flattened = |path: &&String| {
                let Some(suffix) = last.strip_prefix(&path.replace('.', "_")) else { return false };
                suffix.is_empty() || suffix.strip_prefix("__").is_some_and(|number| number.parse::<usize>().is_ok())
            };
            in_module.iter().find(is_flattened).map_or_else(|| name.clone(), |path| format!("{prefix}{path}"))
        };
        self.names.iter().map(path_of).collect()
    }

    /// `None` for a plain variable.
    pub(crate) fn world(&self) -> Option<World> {
        placed(&self.tensor).map(|(mesh, ..)| mesh.world().clone())
    }

    /// Its dims, from the slowest in memory to the fastest.
    pub(crate) fn order(&self) -> Dims {
        Info::of(&self.tensor).map(|info| info.geometry().order()).unwrap_or_default()
    }
}

/// True on one of the ranks that hold the same shard of a tensor. They take turns as `turn` counts up.
pub(crate) fn is_responsible(tensor: &Tensor, turn: usize, world: Option<&World>) -> bool {
    let Some((mesh, layout, _)) = placed(tensor) else {
        return world.is_none_or(|world| turn % world.size() == world.rank());
    };
    let replicated = (0..mesh.sizes().len())
        .filter(|&axis| layout.parts[axis].cut().is_none() && layout.parts[axis].owner().is_none());
    let (replica, replicas) = replicated.fold((0, 1), |(replica, replicas), axis| {
        (replica * mesh.sizes()[axis] + mesh.coords()[axis], replicas * mesh.sizes()[axis])
    });
    turn % replicas == replica && !layout.is_absent(mesh.coords())
}

/// This rank's memory of a tensor, sharded or plain, with its reductions done and in no graph.
pub(crate) fn local(tensor: &Tensor) -> Result<Tensor> {
    match Sharded::of(tensor)? {
        Some(sharded) => {
            sharded.reduce("")?;
            sharded.local("")
        }
        None => ffi::alias(tensor, None),
    }
}

/// Records that a tensor's [`local`] memory has been written. `label` gives that of the write, for a DTensor on this mesh.
pub(crate) fn written(tensor: &Tensor, label: impl FnOnce(&Mesh) -> Result<Label>) -> Result<()> {
    ffi::autograd::advance_version(tensor)?;
    let Some(sharded) = Sharded::of(tensor)? else { return Ok(()) };
    sharded.record_write(&label(sharded.mesh())?)
}

/// The fingerprint of each of these variables, plain or not, by name.
pub(crate) fn fingerprints(
    variables: &[Variable],
    mesh: &Mesh,
    op: &'static str,
) -> Result<BTreeMap<String, Fingerprint>> {
    let of = |it: &Variable| {
        let label = label_of(mesh, op, hash(it.name()), &[&it.tensor], &[])?;
        mesh.world().inputs().share(label.unshared);
        Ok((it.name().to_owned(), label.fingerprint))
    };
    variables.iter().map(of).collect()
}
