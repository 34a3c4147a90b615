//! Moves single elements between the ranks that split a tensor's last dim, to places that depend on values.
//!
//! The number of elements for each rank is read on the host, so a GPU's host waits.

use tch::{Device, Kind, Tensor};

use super::site::KernelCall;
use crate::Result;
use crate::layout::{Layout, count};

/// Whether `dim` is the last, and one axis splits it into consecutive runs. Only such a dim can be shuffled.
pub(super) fn can_shuffle(layout: &Layout, dim: usize) -> bool {
    let mut cuts = layout.cuts().filter(|(_, cut)| cut.dim == dim);
    dim + 1 == layout.shape.len() && cuts.next().is_some_and(|(_, cut)| cut.outer == 1) && cuts.next().is_none()
}

/// A call whose first operand is split so. This rank's part of it is read as a matrix.
pub(super) struct Shuffle<'a> {
    site: &'a KernelCall<'a>,
    pub rows: i64,
    /// The columns that this rank holds, and that all do.
    pub width: i64,
    pub global_width: i64,
    /// The first column of each member.
    starts: Vec<i64>,
    pub member: usize,
}

/// Flat tensors with an item for each element that has come to this rank: in the order of the senders, and then as they sent them.
pub(super) struct Arrived {
    pub rows: Tensor,
    pub columns: Tensor,
    pub values: Option<Tensor>,
}

impl<'a> Shuffle<'a> {
    pub(super) fn of(site: &'a KernelCall<'a>) -> Self {
        let (axis, local) = (site.choice.crossing[0], site.first().size());
        let (&width, leading) = local.split_last().expect("a split tensor has a dim");
        let (mut starts, mut global_width) = (Vec::new(), 0);
        for columns in site.layout().owned_along(axis, leading.len(), site.mesh.coords()) {
            starts.push(global_width);
            global_width += count(&columns);
        }
        Self { site, rows: leading.iter().product(), width, global_width, starts, member: site.mesh.coords()[axis] }
    }

    pub(super) fn matrix(&self, local: &Tensor) -> Result<Tensor> {
        Ok(local.f_reshape([self.rows, self.width])?)
    }

    /// This rank's first column.
    pub(super) fn start(&self) -> i64 {
        self.starts[self.member]
    }

    /// The first columns of all members but the first.
    pub(super) fn boundaries(&self) -> Result<Tensor> {
        crate::ffi::devices::upload(&Tensor::f_from_slice(&self.starts[1..])?, self.site.first().device())
    }

    /// Sends each element of the matrices `columns` and `values` to the member that `receivers` names.
    pub(super) fn send(&self, receivers: &Tensor, columns: &Tensor, values: Option<&Tensor>) -> Result<Arrived> {
        let (label, group) = (&*self.site.label, self.site.mesh.group(self.site.choice.crossing[0]));
        let (receivers, members) = (receivers.f_flatten(0, 1)?, group.size());
        let counts = receivers.f_bincount(None::<Tensor>, members as i64)?;
        let counts = Vec::<i64>::try_from(self.site.stack(&counts)?.f_to_device(Device::Cpu)?.f_flatten(0, 1)?)?;
        let between = |from: usize, to: usize| counts[from * members + to] as usize;
        let sent = Vec::from_iter((0..members).map(|other| between(self.member, other)));
        let received = Vec::from_iter((0..members).map(|other| between(other, self.member)));

        let order = receivers.f_argsort_stable(true, 0, false)?;
        let send = |matrix: &Tensor| {
            group.all_to_all(label, &matrix.f_flatten(0, 1)?.f_index_select(0, &order)?, &sent, &received)
        };
        // One number carries the row and the column.
        let rows = Tensor::f_arange(self.rows, (Kind::Int64, columns.device()))?.f_unsqueeze(1)?;
        let positions = send(&rows.f_mul_scalar(self.global_width)?.f_add(columns)?)?;
        Ok(Arrived {
            rows: positions.f_floor_divide_scalar(self.global_width)?,
            columns: positions.f_remainder(self.global_width)?,
            values: values.map(send).transpose()?,
        })
    }
}
