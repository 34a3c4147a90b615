//! Programs that are wrong. Most have ranks that really differ, so no device's numbers would be right.

use tch::Tensor;
use tch_dtensor::checkpoint::Weights;

use super::common::{bias_under_a_mask, pad};
use super::rank_differences::{rounded, table};
use super::{Habit, at, habit};
use crate::training_loops::model::IGNORED;
use crate::training_loops::training::{Moment::*, Run};

pub fn all() -> Vec<Habit> {
    let mut all = vec![
        habit("own_padding", |run| {
            run.shards_targets = false;
            at(Loaded, |run| {
                // Every label before the padding counts, so a longer padding always differs.
                let _ = run.batch.targets.clamp_min_(0);
                pad(run);
                if is_the_odd_one(run) {
                    let row = run.program.variant as i64 % run.program.rows[run.index];
                    let _ = run
                        .batch
                        .targets
                        .get(row)
                        .slice(0, run.one_of([-2, -2, -21]) - 2 * row, None, 1)
                        .fill_(IGNORED);
                }
            })
        })
        .needs(|it| it.model.is_long() && it.model.has_tokens()),
        // After `Loaded`, so that no other habit replaces the mask.
        habit("own_bias_under_a_mask", |_| {
            at(Embedded, |run| run.batch.mask = Some(bias_under_a_mask(run, run.rank() as u64)))
        })
        .needs(|it| it.model.has_attention()),
        habit("own_element_after_rounding", |_| {
            at(Embedded, |run| {
                let table = rounded(run, &table(run));
                if is_the_odd_one(run) {
                    let _ = table.view(-1).get((run.program.variant % table.numel()) as i64).fill_(2);
                }
                run.hidden = &run.hidden + table;
            })
        }),
        habit("own_number", |_| {
            at(Hidden, |run| run.hidden = &run.hidden * if is_the_odd_one(run) { 0.5 } else { 0.75 })
        }),
        habit("own_weights_file", |_| {
            at(Planned, |run| {
                let file = run.folder.join(format!("host{}.safetensors", run.rank()));
                let own = |(name, it): (String, Tensor)| (name, run.values(&it.size(), run.rank() as u64) + 1);
                Tensor::write_safetensors(&Vec::from_iter(run.vs.variables().into_iter().map(own)), &file).unwrap();
                Weights::open(file).unwrap().load(&mut run.vs).unwrap();
            })
        }),
    ];
    let wrong_shape = habit("wrong_shape", |_| {
        at(Hidden, |run| {
            if run.step == 1 {
                run.hidden = run.hidden.flatten(0, 1).mm(&run.values(&[2, 2], 1));
            }
        })
    });
    all.extend(wrong_shape.with_and_without_pipeline());
    all.into_iter().map(|habit| habit.needs(|it| it.parallelism.ranks() > 1)).collect()
}

/// True on one rank, in one micro-batch of the second step.
fn is_the_odd_one(run: &Run) -> bool {
    (run.step, run.index, run.rank()) == (1, 0, run.program.variant % run.program.parallelism.ranks())
}
