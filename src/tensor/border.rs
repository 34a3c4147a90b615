//! Finds out in backward whether the gradients of a replicated tensor's local copies are equal, or are terms of a sum.
//!
//! Let `w` be replicated, and `y = from_local(x.to_local().mm(w.to_local()))` be sharded by rows. Each rank's gradient for `w` covers
//! only its own rows, so the gradient is their sum. If `y` were replicated, each rank would have all of it. So the answer is the
//! placement with which the local results reenter the DTensors, and autograd's graph leads there.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use tch::Tensor;

use crate::context::{self, Mode};
use crate::ffi::autograd::{self, backward_pass};
use crate::layout::Axes;
use crate::{Error, Mesh, Result};

/// A node of autograd's graph between DTensors and plain tensors.
#[derive(Clone, Copy)]
pub(super) struct Border {
    /// The id of the DTensor's mesh.
    pub mesh: u64,
    /// The axes along which the node passes on gradients that differ by rank.
    pub differing: Axes,
}

impl Border {
    /// Marks the node that has just been attached to `output`, if there is one.
    pub(super) fn mark(self, output: Tensor) -> Tensor {
        autograd::set_tag(&output, self.mesh << Axes::LIMIT | u64::from(self.differing.bits()));
        output
    }
}

/// Along which axes a node gets gradients that differ by rank, and along which it gets equal ones, as bits.
#[derive(Clone, Copy, Default)]
struct Incoming {
    differing: u32,
    equal: u32,
}

/// What each border of one backward pass gets. It is worked out for the first that asks.
struct Borders {
    pass_and_mesh: (Option<i32>, u64),
    incoming: FxHashMap<usize, Incoming>,
}

impl Mode for Borders {}

impl Borders {
    fn of_this_pass(mesh: u64) -> Result<Self> {
        // A plain loss is one device's, and so equal on all ranks.
        const ROOT: Incoming = Incoming { differing: 0, equal: u32::MAX };
        let mut incoming = FxHashMap::<usize, Incoming>::default();
        autograd::visit_graph(|node, tag, next| {
            let own = *incoming.entry(node).or_insert(ROOT);
            let passed = match tag {
                0 => own,
                _ if tag >> Axes::LIMIT == mesh => Incoming { differing: tag as u32, equal: !tag as u32 },
                _ => ROOT,
            };
            for &next in next {
                let next = incoming.entry(next).or_default();
                *next = Incoming { differing: next.differing | passed.differing, equal: next.equal | passed.equal };
            }
        })?;
        Ok(Self { pass_and_mesh: (backward_pass(), mesh), incoming })
    }
}

/// Those of the `replicated` axes along which the ranks' gradients for the running node are to be summed.
pub(super) fn axes_to_sum(mesh: &Mesh, replicated: Axes) -> Result<Axes> {
    let known = context::current::<Borders>().filter(|it| it.pass_and_mesh == (backward_pass(), mesh.id()));
    let borders = match known {
        Some(borders) => borders,
        None => Rc::new(Borders::of_this_pass(mesh.id())?),
    };
    let Incoming { differing, equal } = borders.incoming.get(&autograd::running_node()).copied().unwrap_or_default();
    context::replace(Some(borders));
    let axes = || (0..mesh.sizes().len()).filter(|&axis| replicated.contains(axis) && differing >> axis & 1 == 1);
    let Some(mixed) = axes().find(|axis| equal >> axis & 1 == 1) else { return Ok(axes().collect()) };
    let reason = format!(
        "a local tensor went both into values that differ along {:?} and into values that do not, so only a part of its gradient is to \
         be summed",
        mesh.names()[mixed]
    );
    Err(Error::refused(
        "backward",
        reason,
        "Call to_local(), full_tensor() or Mesh::all_reduce once for each of those uses",
    ))
}
