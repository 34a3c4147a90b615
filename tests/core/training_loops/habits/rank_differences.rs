//! Ranks that differ in ways that one device's program allows: in last bits, and in the order of a `HashMap`.

use std::collections::BTreeMap;

use tch::Tensor;
use tch_dtensor::Placement::Partial;
use tch_dtensor::{DTensor, Reduce, variables};

use super::super::training::{Moment::*, Run};
use super::common::bias_under_a_mask;
use super::{Habit, at, habit};

pub fn all() -> Vec<Habit> {
    let all = [
        habit("rounded_inputs", |_| {
            at(Loaded, |run| {
                // Another habit may have sharded them already.
                if run.batch.inputs.mesh().is_none() && !run.batch.inputs.requires_grad() {
                    run.batch.inputs = rounded(run, &run.batch.inputs);
                }
            })
        })
        .needs(|it| !it.model.has_tokens()),
        habit("rounded_number", |_| at(Hidden, scale_by_a_rounded_number)),
        habit("rounded_table", |_| at(Embedded, |run| run.hidden = &run.hidden + rounded(run, &table(run)))),
        habit("rounded_mask", |_| at(Loaded, |run| run.batch.mask = Some(rounded(run, &bias_under_a_mask(run, 1)))))
            .needs(|it| it.model.has_attention()),
        habit("penalty_in_any_order", |_| {
            at(Loss, |run| {
                let trained = variables(&run.vs).into_iter().filter(|(_, it)| it.requires_grad());
                let total: Tensor = run.in_own_order(trained).iter().map(|(_, it)| it.square().sum(None)).sum();
                run.loss = &run.loss + total * 0.01;
            })
        })
        .needs(|it| !it.parallelism.has_axis("pp") && !it.parallelism.uses("fsdp")),
        habit("total_in_any_order", |_| {
            at(Updated, |run| {
                let terms = run.in_own_order(variables(&run.vs)).into_iter();
                let total: Tensor = tch::no_grad(|| terms.map(|(_, it)| it.square().sum(None)).sum());
                run.keep_number("the variables' norm", f64::try_from(total.sqrt()).unwrap());
            })
        })
        .needs(|it| !it.parallelism.has_axis("pp")),
        habit("decay_in_any_order", |_| {
            at(Updated, |run| {
                for (_, mut variable) in run.in_own_order(variables(&run.vs)) {
                    tch::no_grad(|| variable *= 0.95);
                }
            })
        }),
        habit("counts_in_any_order", |_| at(Updated, read_counts_in_any_order)),
        habit("data_sets_in_any_order", |_| {
            Box::new(|run, moment| match moment {
                Hidden => scale_by_a_rounded_number(run),
                Updated if run.step == 1 => evaluate_in_any_order(run),
                _ => {}
            })
        })
        .needs(|it| it.parallelism.uses("dp")),
    ];
    all.map(|habit| habit.needs(|it| it.parallelism.ranks() > 1)).into()
}

/// On odd ranks, every element that is not zero is one bit larger.
pub fn rounded(run: &Run, tensor: &Tensor) -> Tensor {
    if run.rank() % 2 == 1 { tensor.nextafter(&(tensor * 2)) } else { tensor.shallow_clone() }
}

/// A plain table of positions.
pub fn table(run: &Run) -> Tensor {
    run.values(&[run.program.model.length, run.program.model.width], 1)
}

fn scale_by_a_rounded_number(run: &mut Run) {
    run.hidden = &run.hidden * f64::from_bits(0.7f64.to_bits() + run.rank() as u64);
}

/// Each rank counts 1 of one thing and 100 of another.
fn read_counts_in_any_order(run: &mut Run) {
    let parallelism = &run.program.parallelism;
    let total = |count: f64| match &run.mesh {
        Some(mesh) => {
            let terms = vec![Partial(Reduce::Sum); parallelism.axes.len()];
            Tensor::from_local(&Tensor::from(count), mesh, &terms).unwrap().full_tensor().unwrap()
        }
        None => Tensor::from(count * parallelism.ranks() as f64),
    };
    let counts = run.in_own_order([("rows", 1.0), ("tokens", 100.0)]);
    let totals = BTreeMap::from_iter(counts.into_iter().map(|(name, it)| (name, f64::try_from(total(it)).unwrap())));
    totals.into_iter().for_each(|(name, total)| run.keep_number(name, total));
}

fn evaluate_in_any_order(run: &mut Run) {
    run.model.is_training = false;
    let loss = |seed| tch::no_grad(|| run.model.forward(&run.sharded(&run.program.model.batch(4, seed))));
    let sets = run.in_own_order([("books", 1), ("code", 2)]);
    let losses = BTreeMap::from_iter(sets.into_iter().map(|(name, seed)| (name, f64::try_from(loss(seed)).unwrap())));
    losses.into_iter().for_each(|(name, loss)| run.keep_number(name, loss));
    run.model.is_training = true;
}
