//! Habits of many loops: clipping, evaluation, logging, checkpoints, and what comes before the plan.

use tch::Tensor;
use tch_dtensor::{DTensor, checkpoint, variables};

use super::{Habit, Hook, at, habit, never};
use crate::training_loops::model::IGNORED;
use crate::training_loops::runner::ALONE;
use crate::training_loops::training::{Moment::*, Optimizer, Run};

pub fn all() -> Vec<Habit> {
    vec![
        habit("none", |_| never()),
        habit("clip_norm", |_| {
            at(Gradients, |run| match &run.optimizer {
                Optimizer::Tch(it) => it.clip_grad_norm(0.2),
                Optimizer::Sharded(it) => drop(it.clip_grad_norm(0.2).unwrap()),
            })
        }),
        habit("clip_value", |_| {
            at(Gradients, |run| {
                for mut gradient in variables(&run.vs).iter().map(|(_, it)| it.grad()).filter(Tensor::defined) {
                    let _ = tch::no_grad(|| gradient.clamp_(-0.02, 0.02));
                }
            })
        }),
        habit("zero_each_gradient", |run| {
            run.zeroes_each_gradient = true;
            never()
        }),
        habit("frozen_variable", |run| {
            let _ = run.variable(run.one_of(["embed.weight", "positions", "norm.bias"])).set_requires_grad(false);
            never()
        }),
        habit("evaluation", |_| {
            at(Updated, |run| {
                run.model.is_training = false;
                let loss = tch::no_grad(|| run.model.forward(&run.sharded(&run.program.model.batch(3, 99))));
                run.model.is_training = true;
                run.keep_number("the held-out loss", f64::try_from(loss).unwrap());
            })
        }),
        habit("moving_average", |_| {
            let mut averages = Vec::new();
            at(Updated, move |run| {
                for (index, (name, variable)) in variables(&run.vs).into_iter().enumerate() {
                    if run.step == 0 {
                        averages.push(variable.detach().zeros_like());
                    }
                    let _ = tch::no_grad(|| averages[index].lerp_(&variable, 0.25));
                    run.keep(&format!("the average of {name}"), &averages[index]);
                }
            })
        }),
        habit("rank_0_reads_the_loss", rank_0_reads_the_loss).needs(|it| !it.parallelism.has_axis("pp")),
        habit("rank_0_reads_a_staged_loss", rank_0_reads_the_loss).needs(|it| it.parallelism.uses("stages")),
        habit("large_plain_labels", |run| {
            run.shards_targets = false;
            at(Loaded, pad)
        })
        .needs(|it| it.model.is_long() && it.model.has_tokens()),
        habit("large_plain_mask", |_| at(Loaded, |run| run.batch.mask = Some(bias_under_a_mask(run, 1))))
            .needs(|it| it.model.is_long() && it.model.has_attention()),
        habit("joined_batch", |_| {
            at(Loaded, |run| {
                // Another habit may have sharded them already.
                let (Some(mesh), None) = (&run.mesh, run.batch.inputs.mesh()) else { return };
                let (ranks, own) = (mesh.size("dp").unwrap() as i64, mesh.coordinate("dp").unwrap());
                let rows = &run.batch.inputs.tensor_split(ranks, 0)[own];
                run.batch.inputs = mesh.join_batch(rows, "dp", 0.0).unwrap();
            })
        })
        .needs(|it| it.parallelism.uses("dp")),
        habit("rollback_to_a_checkpoint", rollback_to_a_checkpoint),
        habit("plan_after_backward", |run| {
            run.model.forward(&run.program.model.batch(3, 98)).backward();
            at(Planned, |run| run.optimizer.step())
        }),
        habit("old_alias", |run| {
            let mut row = run.variable("embed.weight").detach().get(0);
            at(run.one_of([Planned, Updated]), move |_| drop(row.zero_()))
        }),
        habit("new_alias", |_| {
            let mut row = Tensor::new();
            Box::new(move |run, moment| match moment {
                Planned => row = run.variable("embed.weight").detach().get(0),
                Updated => drop(row.zero_()),
                _ => {}
            })
        }),
        habit("logged_variable", |_| {
            at(Updated, |run| {
                let whole = run.variable("embed.weight").detach().full_tensor().unwrap();
                if run.rank() == 0 {
                    run.keep(&format!("{ALONE} log"), &whole.abs().mean(None));
                }
            })
        }),
    ]
}

fn rank_0_reads_the_loss(_: &mut Run) -> Hook {
    at(Updated, |run| {
        if run.rank() == 0 {
            run.keep_number(&format!("{ALONE} loss"), f64::try_from(&run.loss).unwrap());
        }
    })
}

/// Saves after the first step, and goes back to that after the second.
fn rollback_to_a_checkpoint(_: &mut Run) -> Hook {
    let mut saved = Vec::new();
    at(Updated, move |run| match (run.step, &run.mesh) {
        (0, Some(_)) => checkpoint::save(run.folder.join("run"), &run.vs, None, 0).unwrap(),
        (1, Some(_)) => drop(checkpoint::load(run.folder.join("run"), &mut run.vs, None).unwrap()),
        (0, None) => saved.extend(variables(&run.vs).iter().map(|(_, it)| it.detach().copy())),
        (1, None) => variables(&run.vs).iter().zip(&saved).for_each(|((_, it), old)| it.detach().copy_(old)),
        _ => {}
    })
}

/// Ends each row of labels in padding of another length.
pub fn pad(run: &mut Run) {
    for row in 0..run.program.rows[run.index] {
        let _ = run.batch.targets.get(row).slice(0, -1 - 2 * row, None, 1).fill_(IGNORED);
    }
}

/// A plain bias for attention's scores, with -1e9 at all later positions.
pub fn bias_under_a_mask(run: &Run, seed: u64) -> Tensor {
    let bias = run.values(&[run.program.model.length; 2], seed);
    bias.full_like(-1e9).triu(1) + bias
}
