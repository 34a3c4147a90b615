//! Ranks that differ in ways that one device's program allows: in last bits, and in the order of a `HashMap`.

use std::collections::BTreeMap;

use tch::Tensor;
use tch_dtensor::Placement::Partial;
use tch_dtensor::{DTensor, Reduce, variables};

use super::common::bias_under_a_mask;
use super::{Habit, at, habit};
use crate::training_loops::model::Batch;
use crate::training_loops::program::Program;
use crate::training_loops::training::{Moment::*, Run};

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
        habit("penalty_in_any_order", |_| at(Loss, add_a_penalty_in_any_order))
            .needs(|it| has_one_group(it) && !it.parallelism.uses("fsdp")),
        // Its backward gathers the variables, in each rank's order.
        habit("penalty_in_any_order_under_fsdp", |_| at(Loss, add_a_penalty_in_any_order))
            .needs(|it| has_one_group(it) && it.parallelism.uses("fsdp")),
        habit("total_in_any_order", |_| at(Updated, read_a_total_in_any_order)).needs(has_one_group),
        habit("total_in_any_order_across_groups", |_| at(Updated, read_a_total_in_any_order))
            .needs(|it| !has_one_group(it)),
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
        }),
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

/// True if all of a total's terms are reduced among the same ranks. Otherwise their order decides who waits for whom.
fn has_one_group(program: &Program) -> bool {
    let axes = Vec::from_iter(program.parallelism.axes.iter().filter(|(_, size)| *size > 1));
    matches!(axes[..], [(axis, _)] if *axis != "pp")
}

fn sum_of_squares(run: &Run) -> Tensor {
    run.in_own_order(variables(&run.vs)).iter().map(|(_, it)| it.square().sum(None)).sum()
}

fn add_a_penalty_in_any_order(run: &mut Run) {
    run.loss = &run.loss + sum_of_squares(run) * 0.01;
}

fn read_a_total_in_any_order(run: &mut Run) {
    let norm = tch::no_grad(|| sum_of_squares(run).sqrt());
    run.keep_number("the variables' norm", f64::try_from(norm).unwrap());
}

/// Each rank counts 1 of one thing and 100 of another.
fn read_counts_in_any_order(run: &mut Run) {
    let parallelism = &run.program.parallelism;
    let total = |count: f64| match &run.mesh {
        Some(mesh) => {
            let terms = vec![Partial(Reduce::Sum); parallelism.axes.len()];
            Tensor::from_local(&Tensor::from(count), mesh, &terms).unwrap()
        }
        None => Tensor::from(count * parallelism.ranks() as f64),
    };
    // The ranks make them in one order, since nothing else could tell which of their terms belong together.
    let counts = run.in_own_order([("rows", total(1.0)), ("tokens", total(100.0))]);
    let totals = BTreeMap::from_iter(
        counts.into_iter().map(|(name, it)| (name, f64::try_from(it.full_tensor().unwrap()).unwrap())),
    );
    totals.into_iter().for_each(|(name, total)| run.keep_number(name, total));
}

fn evaluate_in_any_order(run: &mut Run) {
    run.model.is_training = false;
    let sets = [("books", 1), ("code", 2)].map(|(name, seed)| {
        let plain = run.program.model.batch(4, seed);
        (name, if run.one_of([true, true, false]) { run.sharded(&plain) } else { plain })
    });
    let loss = |batch: &Batch| f64::try_from(tch::no_grad(|| run.model.forward(batch))).unwrap();
    let losses = BTreeMap::from_iter(run.in_own_order(&sets).into_iter().map(|(name, batch)| (*name, loss(batch))));
    losses.into_iter().for_each(|(name, loss)| run.keep_number(name, loss));
    run.model.is_training = true;
}
