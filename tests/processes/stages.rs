//! Pipelines and experts between processes, on both back ends.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use tch::{Device, Kind, Tensor, nn};
use tch_dtensor::{DTensor, Placement, Plan, World, mixture_of_experts};

use crate::job::{Job, Mode, WARNING};
use crate::trial_in;

/// A hidden state takes 2 MiB, more than any buffer on its way.
const SHAPE: [i64; 2] = [16384, 16];

pub fn trials() -> Vec<Trial> {
    let modes = [Mode::Launched, Mode::LaunchedOnC10d, Mode::TwoHosts];
    let trials = |mode: Mode| {
        [
            trial_in(mode, format!("a pipeline with experts gets one device's gradients, {mode:?}"), move || {
                let mut job = Job::start(mode, "stages: train", &[]);
                let stderr = String::from_iter((0..job.processes.len()).map(|process| job.wait(process).stderr));
                job.succeeds();
                // The closure reads a value and a gradient, and the program has no logger.
                assert_eq!(stderr.matches(&format!("{WARNING}pipeline: the stages take turns")).count(), 1, "{stderr}");
            }),
            trial_in(mode, format!("a stage that fails ends the job, {mode:?}"), move || {
                Job::start(mode, "stages: fail", &[]).fails(None, &["rank 2", "out of data"]);
            }),
        ]
    };
    modes.into_iter().flat_map(trials).collect()
}

fn values(shape: &[i64], phase: usize) -> Tensor {
    (Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu)).square() + phase as f64)
        .sin()
        .view(shape)
}

/// Four layers of three experts, with a connection from the first to the last.
fn loss(stacks: &[Tensor], x: Tensor, layer: impl Fn(&Tensor, &Tensor, &Tensor) -> Tensor) -> Tensor {
    let chosen = Tensor::arange(SHAPE[0], (Kind::Int64, Device::Cpu)).remainder(3).unsqueeze(1);
    let first = layer(&x, &chosen, &stacks[0]);
    (stacks[1..].iter().fold(first.shallow_clone(), |x, stack| layer(&x, &chosen, stack)) * first).mean(None)
}

pub fn run(scenario: &str, world: &World) -> Result<()> {
    let build = |vs: &nn::VarStore| {
        Vec::from_iter((0..4).map(|layer| vs.root().add(&format!("w{layer}"), values(&[3, SHAPE[1]], layer), true)))
    };
    let expected = build(&nn::VarStore::new(Device::Cpu));
    let by_rows = |x: &Tensor, chosen: &Tensor, stack: &Tensor| (x * stack.index_select(0, &chosen.squeeze())).tanh();
    (0..5).for_each(|index| loss(&expected, values(&SHAPE, index), by_rows).backward());

    let each = &["w0", "w1", "w2", "w3"][..];
    for (stages, globs) in [(4, each), (2, &["w{0,1}", "w{2,3}"]), (2, each)] {
        let (mesh, mut vs) = (world.mesh(&[("pp", stages), ("ep", 4 / stages)])?, nn::VarStore::new(Device::Cpu));
        let stacks = build(&vs);
        Plan::new("pp").stages(globs).apply(&mut vs, &mesh)?;
        Plan::new("ep").place("*", Placement::Shard(0)).apply(&mut vs, &mesh)?;
        // No message has passed between the stages yet.
        ensure!(stacks[3].double_value(&[0, 1]) == expected[3].double_value(&[0, 1]), "an element on {mesh:?}");
        let by_experts = |x: &Tensor, chosen: &Tensor, stack: &Tensor| {
            mixture_of_experts(x, chosen, &chosen.ones_like(), &[stack], |rows, it| (rows * &it[0]).tanh()).unwrap()
        };
        mesh.pipeline("pp", 5, |index| {
            assert!((scenario, world.rank(), index) != ("fail", 2, 3), "out of data");
            let loss = loss(&stacks, mesh.shard_batch(&values(&SHAPE, index), "ep").unwrap(), by_experts);
            // The last stage sends its first gradient while the others wait for this number.
            assert!(index != 1 || loss.double_value(&[]).is_finite());
            assert!(index != 3 || stacks[0].grad().defined());
            loss
        })?;
        for (ours, expected) in stacks.iter().zip(&expected) {
            ensure!(
                ours.grad().full_tensor()?.allclose(&expected.grad(), 1e-9, 1e-12, false),
                "a gradient on {mesh:?}"
            );
        }
    }
    Ok(())
}
