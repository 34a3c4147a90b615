//! The loss of a micro-batch on any mesh.

use anyhow::Result;
use tch::{Kind, Reduction, Tensor};
use tch_dtensor::{LossOptions, Mesh, linear_cross_entropy};

use super::args::Args;
use super::dpo::{self, Dpo};
use crate::data::batch::{IGNORED, MicroBatch};
use crate::models::Packing;
use crate::models::model::Model;

/// The mean over the targets that count, or over the pairs.
pub fn of_batch(
    args: &Args,
    model: &mut dyn Model,
    dpo: Option<&mut Dpo>,
    mesh: Option<&Mesh>,
    batch: &MicroBatch,
) -> Result<Tensor> {
    let device = model.head().device();
    // Shard the batch on the CPU, where the divergence check can compare it. Each rank then uploads only its rows.
    let feed = |tokens: &Tensor| -> Result<Tensor> {
        let shard = |mesh: &Mesh| mesh.shard(&mesh.shard_batch(tokens, "dp")?, "cp", 1);
        let tokens = mesh.map_or(Ok(tokens.shallow_clone()), shard)?;
        Ok(tokens.f_to_device_(device, Kind::Int64, true, false)?)
    };
    let Some(rows) = &batch.rows else {
        return of_all_tokens(args, model, [&feed(&batch.inputs)?, &feed(&batch.targets)?], None, Reduction::Mean);
    };
    let (sequences, seq) = batch.inputs.size2()?;
    // The head reads only the tokens that count. They are chosen within blocks that each lie on one rank, so none is sent.
    let (dp, cp) = (i64::from(args.dp), i64::from(args.cp));
    let blocks = if cp == 1 && sequences % dp == 0 { dp } else { sequences };
    let places = counted_first(&batch.targets.f_view([blocks, cp, -1])?)?;
    let counted = |tokens: &Tensor| feed(&tokens.f_view([blocks, cp, -1])?.f_gather(-1, &places, false)?);
    let answers = batch.answers.as_ref().map(counted).transpose()?;
    let (inputs, targets, places) = (feed(&batch.inputs)?, counted(&batch.targets)?, feed(&places)?);
    let loss = |model: &dyn Model, reduction| {
        args.precision.apply(|| {
            let hidden = model.hidden(&inputs, Some(&Packing::new(rows, seq)));
            let width = hidden.size3()?.2;
            let places = places.f_unsqueeze(-1)?.f_expand([-1, -1, -1, width], false)?;
            head(model, &hidden.f_reshape([blocks, cp, -1, width])?.f_gather(2, &places, false)?, &targets, reduction)
        })
    };
    let Some((dpo, answers)) = dpo.zip(answers) else { return loss(model, Reduction::Mean) };
    dpo.loss(model, |model| dpo::log_probabilities(&loss(model, Reduction::None)?, &answers, batch.terms))
}

pub fn of_all_tokens(
    args: &Args,
    model: &dyn Model,
    [inputs, targets]: [&Tensor; 2],
    packing: Option<&Packing>,
    reduction: Reduction,
) -> Result<Tensor> {
    args.precision.apply(|| head(model, &model.hidden(inputs, packing), targets, reduction))
}

/// The head and the loss are one call, which never holds all the logits.
fn head(model: &dyn Model, hidden: &Tensor, targets: &Tensor, reduction: Reduction) -> Result<Tensor> {
    Ok(linear_cross_entropy(hidden, model.head(), None, targets, &LossOptions::default().reduction(reduction))?)
}

/// The places along the last dim of the targets that count. Ignored ones fill up the shorter blocks.
fn counted_first(targets: &Tensor) -> Result<Tensor> {
    let counts = targets.f_ne(IGNORED)?;
    let most = i64::try_from(counts.f_sum_dim_intlist(-1, false, Kind::Int64)?.f_max()?)?;
    Ok(counts.f_argsort_stable(true, -1, true)?.f_narrow(-1, 0, most)?.f_contiguous()?)
}
