//! Forms FSDP units, and finds a variable's.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tch::Tensor;

use super::all_gather::AllGathers;
use super::reduce_scatter::ReduceScatters;
use super::unit::{Member, Unit};
use crate::layout::Axes;
use crate::tensor::expression::{Expression, Term};
use crate::{Mesh, Result, ffi};

pub(super) type UnitAddresses = SmallVec<[usize; 2]>;

/// What the units on one mesh share, whichever store they are of. None of it holds the mesh.
///
/// It outlives the variables, since ranks may drop those at different times and must still evict and prefetch alike.
#[derive(Default)]
pub(super) struct MeshState {
    pub all_gathers: Mutex<AllGathers>,
    /// The gathered tensors that the current layer has read, each with the units of that call.
    pub in_use: Mutex<Vec<(Arc<Expression>, UnitAddresses)>>,
    /// The last backward pass, by its number. The pass owns its gradients, so they are dropped if it fails.
    pub backward: Mutex<Option<(i32, Weak<Mutex<ReduceScatters>>)>>,
}

impl MeshState {
    fn of(mesh: &Mesh) -> Arc<Self> {
        static BY_MESH: Mutex<BTreeMap<u64, Weak<MeshState>>> = Mutex::new(BTreeMap::new());
        let mut by_mesh = BY_MESH.lock();
        by_mesh.retain(|_, state| state.strong_count() > 0);
        if let Some(state) = by_mesh.get(&mesh.id()).and_then(Weak::upgrade) {
            return state;
        }
        let state = Arc::new(Self::default());
        mesh.world().keep_alive(state.clone());
        by_mesh.insert(mesh.id(), Arc::downgrade(&state));
        state
    }
}

/// The extension of an FSDP-sharded variable's tensor.
pub(super) struct Membership {
    pub unit: Arc<Unit>,
    /// Among the unit's variables.
    pub index: usize,
    pub state: Arc<MeshState>,
    mesh: u64,
}

impl Membership {
    pub(super) fn of(variable: &Tensor, mesh: &Mesh) -> Option<Arc<Self>> {
        ffi::extension::<Self>(variable).filter(|it| it.mesh == mesh.id())
    }

    /// `None` unless the expression is just a live variable.
    pub(super) fn of_expression(expression: &Expression, mesh: &Mesh) -> Option<Arc<Self>> {
        let Term::Variable(variable) = &expression.term else { return None };
        Self::of(&variable.upgrade()?.tensor()?, mesh)
    }

    pub(super) fn member(&self) -> Result<Option<Member>> {
        self.unit.member(self.index)
    }
}

/// Makes a unit of each layer of a store. Each variable comes with the name of its layer and its FSDP axes.
pub(crate) fn form_units<'a>(mesh: &Mesh, variables: impl Iterator<Item = (&'a Tensor, &'a str, Axes)>) -> Result<()> {
    let mut layers = BTreeMap::<_, Vec<&Tensor>>::new();
    for (variable, layer, fsdp_axes) in variables {
        if let Some(axis) = (0..mesh.sizes().len()).find(|&axis| fsdp_axes.contains(axis) && mesh.sizes()[axis] > 1) {
            layers.entry((layer, axis)).or_default().push(variable);
        }
    }
    let state = MeshState::of(mesh);
    for ((layer, axis), variables) in layers {
        let unit = Unit::new(layer, axis, &variables);
        for (index, variable) in variables.into_iter().enumerate() {
            let membership = Membership { unit: unit.clone(), index, state: state.clone(), mesh: mesh.id() };
            ffi::set_extension(variable, Arc::new(membership))?;
        }
    }
    Ok(())
}
