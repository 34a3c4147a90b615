//! Model code that tracing, recomputation or the experts could leave a mark on.

use tch::nn::{self, RNN};
use tch::{CModule, Device, Kind, Tensor};
use tch_dtensor::variables;

use super::{Habit, Hook, at, habit, never};
use crate::training_loops::model::{Architecture, initialise};
use crate::training_loops::training::{Moment::*, Run};

pub fn all() -> Vec<Habit> {
    vec![
        Habit { is_traced: true, ..habit("number_kept_under_auto", number_kept) }.needs(|it| it.parallelism.auto),
        Habit { is_traced: true, ..habit("torchscript_under_auto", torchscript) }.needs(|it| it.parallelism.auto),
        habit("expert_reads_one_stack", |run| {
            run.model.expert = Box::new(|rows, weights| rows.mm(&weights[0]).tanh());
            never()
        })
        .needs(|it| it.model.has_experts()),
        habit("expert_captures_a_tensor", |run| {
            let scale = run.values(&[run.program.model.width], 1).set_requires_grad(true);
            let captured = scale.shallow_clone();
            run.model.expert = Box::new(move |rows, weights| (rows.mm(&weights[0]) * &captured).mm(&weights[1]));
            at(Updated, move |run| run.keep("the captured tensor's gradient", &scale.grad()))
        })
        .needs(|it| it.model.has_experts()),
        habit("recomputed_plain_lstm", |_| at(Updated, recompute_a_plain_lstm)),
        habit("counter_in_a_recomputed_layer", |run| {
            let (path, width) = (run.vs.root() / "layers" / 0, run.program.model.width);
            let w = path.add("shift", run.values(&[width], 1), true);
            let mut counter = path.add("counter", run.values(&[width], 2), false);
            at(Hidden, move |run| {
                run.hidden = &run.hidden + (&w + &counter).sin();
                tch::no_grad(|| counter += 1);
            })
        })
        .needs(|it| it.parallelism.uses("recompute by plan")),
        habit("write_to_a_recomputed_input", |run| {
            let book = run.values(&[512, run.program.model.width], 1);
            Box::new(move |run, moment| match moment {
                Hidden => run.hidden = run.recompute(|| &run.hidden * book.cos().get(5)),
                Loss => drop(book.data().get(5).fill_(0.1 * (run.step + run.index) as f64)),
                _ => {}
            })
        }),
    ]
}

/// The first step reads a scale from a variable, and all steps use it.
fn number_kept(run: &mut Run) -> Hook {
    let gain = run.vs.root().add("gain", run.values(&[run.program.model.width], 1) + 1, true);
    let mut scale = None;
    at(Hidden, move |run| {
        let scale = *scale.get_or_insert_with(|| f64::try_from(gain.square().mean(None)).unwrap());
        run.hidden = &run.hidden * &gain * scale;
    })
}

/// A table of positions that TorchScript computes, whose executor specialises on the tensors of its first calls.
fn torchscript(run: &mut Run) -> Hook {
    let width = run.program.model.width;
    let examples = [
        run.values(&[run.program.model.length, width], 1),
        run.values(&[width, width], 2),
        run.values(&[width, width], 3),
    ];
    let mut layer = |it: &[Tensor]| {
        let round =
            |x: Tensor, _| x.linear(&it[1], None::<Tensor>).relu().linear(&it[2], None::<Tensor>).relu() * 0.25 + &x;
        vec![(0..4).fold(it[0].shallow_clone(), round)]
    };
    let module = CModule::create_by_tracing("Layer", "forward", &examples, &mut layer).unwrap();
    let [up, down] = [1, 2].map(|at| run.vs.root().add(&format!("script_{at}"), examples[at].copy(), true));
    at(Hidden, move |run| run.hidden = &run.hidden + module.forward_ts(&[&examples[0], &up, &down]).unwrap())
}

/// In f32, where libtorch has a fused kernel with a workspace.
fn recompute_a_plain_lstm(run: &mut Run) {
    let (vs, floats) =
        (nn::VarStore::new(Device::Cpu), Architecture { kind: Kind::Float, ..run.program.model.clone() });
    let lstm = nn::lstm(vs.root(), 3, 4, Default::default());
    initialise(&vs, &floats, 1);
    let x = floats.values(&[2, 5, 3], 2);
    run.recompute(|| lstm.seq(&x).0).sum(None).backward();
    for (name, variable) in variables(&vs) {
        run.keep(&format!("the gradient of the plain {name}"), &variable.grad());
    }
}
