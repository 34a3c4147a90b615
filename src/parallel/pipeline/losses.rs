//! Keeps each loss on its stage, and gives all ranks all of them at the end.

use std::time::Duration;

use tch::{Device, Kind, Tensor};

use super::timeline::{PassRecord, now};
use crate::layout::Part;
use crate::tensor::{Sharded, label_of};
use crate::trace::{Label, Pass};
use crate::{Mesh, Result};

const OP: &str = "pipeline";

pub(super) struct Loss {
    /// This rank's value, and a member of the axis whose value counts.
    value: Tensor,
    member: usize,
    label: Label,
}

impl Loss {
    pub(super) fn of(loss: &Tensor, mesh: &Mesh, axis: usize) -> Result<Self> {
        let (sharded, label) = (Sharded::on(loss, mesh, OP)?, label_of(mesh, OP, 0, &[loss], &[])?);
        let layout = sharded.layout().map(|other, part| if other == axis { part.gathered() } else { Part::Replicate });
        let value = sharded.local_as(OP, &layout)?.f_sum(Kind::Double)?.f_to_device(mesh.device())?;
        Ok(Self { value, member: layout.first_coords()[axis], label })
    }
}

/// All losses, in one collective. The stages' passes travel with them, for a trace that any rank may have open.
pub(super) fn gather(losses: &[Loss], passes: &[PassRecord], mesh: &Mesh, axis: usize) -> Result<Vec<f64>> {
    let (count, group) = (losses.len(), mesh.group(axis));
    let values = Vec::from_iter(losses.iter().map(|it| &it.value));
    let mut own = if count == 0 {
        Vec::new()
    } else {
        Vec::<f64>::try_from(Tensor::f_stack(&values, 0)?.f_to_device(Device::Cpu)?)?
    };
    own.extend(passes.as_flattened());
    // It follows from all the losses, so that ranks which were given different batches get an error.
    let joined =
        |all: Label, Loss { label, .. }: &Loss| Label::new(OP, label.name, all.fingerprint.then(label.fingerprint));
    let label = losses.iter().fold(Label::unchecked(OP), joined);
    let all = group.all_gather(&label, &Tensor::f_from_slice(&own)?, &vec![own.len(); group.size()])?;
    let all = Vec::<f64>::try_from(all)?;

    let (now, seconds) = (now(), |seconds: f64| Duration::from_secs_f64(seconds.max(0.0)));
    for (rank, of_rank) in all.chunks(own.len().max(1)).enumerate() {
        for &[index, chunk, backward, start, end] in of_rank[count..].as_chunks().0 {
            let (start, time) = (seconds(now - start), seconds(end - start));
            mesh.world().recorder().add_pass(Pass {
                stage: chunk as usize * group.size() + rank,
                micro_batch: index as usize,
                backward: backward != 0.0,
                start,
                time,
            });
        }
    }
    Ok(losses.iter().enumerate().map(|(index, loss)| all[loss.member * own.len() + index]).collect())
}
