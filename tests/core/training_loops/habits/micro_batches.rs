//! What a loop's body does between backward passes. Each habit also runs in the closure of a pipeline.

use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Tensor};
use tch_dtensor::{Plan, variables};

use super::{Habit, Hook, at, habit};
use crate::training_loops::model::{Architecture, Block, Task};
use crate::training_loops::training::{Moment::*, Run};

pub fn all() -> Vec<Habit> {
    let all = [
        habit("step_of_a_second_store", step_of_a_second_store),
        habit("write_to_a_variable", |run| {
            let mut variable = run.variable(run.one_of(["positions", "embed.weight", "norm.weight"]));
            at(Loaded, move |run| {
                let limit = 0.5 - 0.05 * run.index as f64;
                let _ = tch::no_grad(|| variable.clamp_(-limit, limit));
            })
        }),
        habit("set_requires_grad", |run| {
            let variable = run.variable(run.one_of(["positions", "embed.weight", "norm.bias"]));
            at(Loaded, move |run| drop(variable.set_requires_grad(run.index == 0)))
        }),
        habit("freeze_before_backward", |_| {
            Box::new(|run, moment| match moment {
                Loaded if run.step > 0 => run.vs.unfreeze(),
                Loss if (run.step, run.index) == (1, 0) => {
                    run.vs.freeze();
                    // tch cannot clip if no variable has a gradient.
                    let _ = run.variable("norm.weight").set_requires_grad(true);
                }
                _ => {}
            })
        }),
        habit("read_a_gradient", |run| {
            let variable = run.variable(run.one_of(["positions", "embed.weight", "norm.weight"]));
            at(Loaded, move |run| run.keep("the gradient so far", &variable.grad()))
        }),
        habit("read_a_value", |_| {
            at(Hidden, |run| {
                let size = f64::try_from(run.hidden.square().mean(None)).unwrap();
                run.keep_number("the activations' size", size);
                run.hidden = &run.hidden / (1.0 + size);
            })
        }),
        habit("train_and_eval_in_turns", |_| at(Loaded, |run| run.model.is_training = (run.step + run.index) % 2 == 0))
            .needs(|it| it.model.blocks.contains(&Block::BatchNorm)),
        habit("write_to_an_earlier_tensor", write_to_an_earlier_tensor),
        habit("penalty", |_| {
            at(Loss, |run| {
                if is_the_chosen_micro_batch(run) {
                    penalise(run, &run.variable("norm.weight"));
                }
            })
        }),
        habit("gradient_of_one_loss", |run| {
            let variable = run.variable(run.one_of(["embed.weight", "positions"]));
            at(Loss, move |run| {
                if is_the_chosen_micro_batch(run) && variable.requires_grad() {
                    let gradient = Tensor::run_backward(&[&run.loss], &[&variable], true, false).remove(0);
                    run.keep("one loss's gradient", &gradient);
                }
            })
        }),
        habit("input_penalty", input_penalty).needs(|it| is_twice_differentiable(&it.model) && !it.model.has_experts()),
        habit("input_penalty_through_experts", input_penalty)
            .needs(|it| is_twice_differentiable(&it.model) && it.parallelism.uses("experts")),
        habit("weight_penalty", |_| {
            at(Loss, |run| {
                let terms = variables(&run.vs).into_iter().filter(|(_, it)| it.requires_grad());
                run.loss = terms.fold(run.loss.shallow_clone(), |sum, (_, it)| sum + it.square().sum(None) * 0.01);
            })
        }),
        habit("running_total", |run| {
            let mut total = run.values(&[], 0);
            at(Loss, move |run| {
                total += run.loss.detach();
                run.keep("the total of the losses", &total);
            })
        }),
    ];
    all.into_iter().flat_map(Habit::with_and_without_pipeline).collect()
}

/// The second, if there is one.
fn is_the_chosen_micro_batch(run: &Run) -> bool {
    run.index == 1 || run.program.rows.len() == 1
}

/// A critic, plain or replicated, learns from each micro-batch's activations.
fn step_of_a_second_store(run: &mut Run) -> Hook {
    let mut vs = nn::VarStore::new(Device::Cpu);
    let u = vs.root().add("u", run.values(&[run.program.model.width], 1), true);
    if let Some(mesh) = run.mesh.as_ref().filter(|_| run.one_of([true, false])) {
        Plan::new(run.program.parallelism.axes[0].0).apply(&mut vs, mesh).unwrap();
    }
    let mut critic = nn::Sgd::default().build(&vs, 0.25).unwrap();
    Box::new(move |run, moment| match moment {
        Hidden => critic.backward_step(&(run.hidden.detach() * &u).sin().mean(None)),
        Updated => run.keep("the critic", &u),
        _ => {}
    })
}

/// In one micro-batch only, the first stage's tensor takes in a variable of the last.
fn write_to_an_earlier_tensor(run: &mut Run) -> Hook {
    run.zeroes_each_gradient |= run.one_of([true, true, false]);
    let before_all_stages = match run.program.model.task {
        Task::Regression { features } => Some(run.vs.root().add("mix", run.values(&[features; 2], 1), true)),
        Task::Tokens { .. } => None,
    };
    Box::new(move |run, moment| match (moment, &before_all_stages) {
        (Loaded, Some(mix)) => run.batch.inputs = run.sharded(&run.batch).inputs.matmul(mix),
        (Embedded, _) if is_the_chosen_micro_batch(run) => {
            let bias = run.variable("norm.bias");
            run.hidden += bias;
        }
        _ => {}
    })
}

/// Adds the squares of the loss's gradient with respect to `input`.
fn penalise(run: &mut Run, input: &Tensor) {
    let gradient = Tensor::run_backward(&[&run.loss], &[input], true, true).remove(0);
    run.loss = &run.loss + gradient.square().sum(None) * 0.1;
}

fn input_penalty(_: &mut Run) -> Hook {
    let mut input = Tensor::new();
    Box::new(move |run, moment| match moment {
        Embedded => input = run.hidden.shallow_clone(),
        Loss if input.requires_grad() && run.one_of([true, is_the_chosen_micro_batch(run)]) => penalise(run, &input),
        _ => {}
    })
}

/// libtorch's fused attention has no second derivative, and f32 would need a wider tolerance for one.
fn is_twice_differentiable(model: &Architecture) -> bool {
    let is_fused = |block: &Block| matches!(block, Block::Attention { is_written_out: false, .. });
    model.kind == Kind::Double && !model.blocks.iter().any(is_fused)
}
