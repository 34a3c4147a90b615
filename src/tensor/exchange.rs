//! Moves slices of a plain tensor between ranks, for arrangements that no layout describes.

use tch::Tensor;

use super::regions::positions;
use crate::ffi::autograd::attach;
use crate::ffi::devices::upload;
use crate::layout::{Ranges, count, intersect};
use crate::trace::Label;
use crate::{Mesh, Result};

/// One all-to-all along `axis`. Both lists say, for each member, which indices of a dim it has: before, and after.
#[derive(Clone)]
pub(crate) struct Exchange {
    pub label: Label,
    pub mesh: Mesh,
    pub axis: usize,
    pub dim: i64,
    pub held: Vec<Ranges>,
    pub wanted: Vec<Ranges>,
}

impl Exchange {
    pub(crate) fn reversed(&self) -> Self {
        Self { held: self.wanted.clone(), wanted: self.held.clone(), ..self.clone() }
    }

    /// The indices that this rank has afterwards.
    pub(crate) fn own(&self) -> &Ranges {
        &self.wanted[self.mesh.coords()[self.axis]]
    }

    /// New memory with this rank's slices. It is differentiable.
    ///
    /// Several members may want one index. In the reverse, which is also the backward, their slices are summed.
    pub(crate) fn apply(&self, local: &Tensor) -> Result<Tensor> {
        let slices = local.f_detach()?.f_movedim(self.dim, 0)?;
        let slice = &slices.size()[1..];
        // Where among `mine` the indices are that each member shares with it, and how many elements those hold.
        let shared = |mine: &Ranges, members: &[Ranges]| {
            let shared = Vec::from_iter(members.iter().map(|theirs| positions(mine, &intersect(mine, theirs))));
            let counts = Vec::from_iter(shared.iter().map(|it| (count(it) * slice.iter().product::<i64>()) as usize));
            let index = Tensor::f_from_slice(&Vec::from_iter(shared.into_iter().flatten().flatten()))?;
            upload(&index, local.device()).map(|index| (index, counts))
        };
        let (from, sent) = shared(&self.held[self.mesh.coords()[self.axis]], &self.wanted)?;
        let (to, received) = shared(self.own(), &self.held)?;
        let mut flat = slices.f_index_select(0, &from)?;
        // The members hold nothing if the tensor is placed on another stage.
        if self.held.iter().any(|held| !held.is_empty()) {
            flat = self.mesh.group(self.axis).all_to_all(&self.label, &flat, &sent, &received)?;
        }
        let mut result = Tensor::f_zeros([&[count(self.own())], slice].concat(), (local.f_kind()?, local.device()))?;
        let result = result.f_index_add_(0, &to, &flat.f_view(&[&to.size(), slice].concat()[..])?)?;
        let back = self.reversed();
        attach(result.f_movedim(0, self.dim)?.f_data()?, &[local], &[], move |grad, _, _| {
            Ok(vec![Some(back.apply(grad)?)])
        })
    }
}
