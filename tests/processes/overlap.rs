//! Data-parallel gradients that are reduced during backward, and what programs do that makes those reductions stale.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use tch::nn::{self, Module, OptimizerConfig, VarStore};
use tch::{Device, Kind, Tensor};
use tch_dtensor::CollectiveKind::ReduceScatter;
use tch_dtensor::optim::Sgd;
use tch_dtensor::{DTensor, Plan, World, trace, variables};

use crate::job::{Job, Mode};
use crate::trial;

/// A rank's half of a weight takes nearly half of the smallest bucket.
const WIDTH: i64 = 320;

pub fn trials() -> Vec<Trial> {
    let early =
        |mode, switch| Job::start(mode, "overlap: ", &[("TCH_DTENSOR_OVERLAP", switch)]).succeeds().printed("early");
    vec![trial("data_parallel_gradients_are_reduced_during_backward_between_hosts_only", move || {
        // Two steps learn the order. The last of the four buckets is complete only when backward ends, so only an unexpected
        // second pass starts it. After steps of two passes, one pass completes none.
        assert_eq!(early(Mode::TwoHosts, "1"), ["0,0,3,3,3,4,3,3,0,3"; 4]);
        assert_eq!(early(Mode::TwoHosts, "0"), ["0,0,0,0,0,0,0,0,0,0"; 4]);
    })]
}

/// What a step does between its first backward pass and its update.
#[derive(Clone, Copy, Debug)]
enum Habit {
    Nothing,
    ScaleGradients,
    ReadGradients,
    StartAgain,
    SecondBackward,
}

pub fn run(world: &World) -> Result<()> {
    use Habit::*;
    let mesh = world.mesh(&[("dp", 2), ("tp", 2)])?;
    let build = || {
        tch::manual_seed(0);
        let mut vs = VarStore::new(Device::Cpu);
        let layer = |index: usize| nn::linear(vs.root() / index, WIDTH, WIDTH, Default::default());
        let model = (0..8).fold(nn::seq(), |model, index| model.add(layer(index)).add_fn(Tensor::sin));
        vs.double();
        (vs, model)
    };
    let ((mut vs, model), (plain_vs, plain)) = (build(), build());
    Plan::new("tp").colwise("{0,2,4,6}").rowwise("{1,3,5,7}").apply(&mut vs, &mesh)?;
    let (mut optimizer, mut plain_optimizer) =
        (Sgd::new(&vs, nn::Sgd::default(), 1e-4)?, nn::Sgd::default().build(&plain_vs, 1e-4)?);
    let mut early = Vec::new();
    for habit in [
        Nothing,
        Nothing,
        Nothing,
        ScaleGradients,
        ReadGradients,
        SecondBackward,
        SecondBackward,
        StartAgain,
        Nothing,
        Nothing,
    ] {
        let x = Tensor::randn([6, WIDTH], (Kind::Double, Device::Cpu));
        let passes = |vs: &VarStore, model: &nn::Sequential, x: &Tensor| {
            model.forward(x).square().sum(None).backward();
            for (_, mut variable) in variables(vs) {
                match habit {
                    ScaleGradients => drop(variable.grad().g_mul_scalar_(0.5)),
                    ReadGradients => drop(variable.grad().abs()),
                    StartAgain => variable.zero_grad(),
                    Nothing | SecondBackward => {}
                }
            }
            if matches!(habit, StartAgain | SecondBackward) {
                model.forward(&x.cos()).sum(None).backward();
            }
        };
        plain_optimizer.zero_grad();
        passes(&plain_vs, &plain, &x);
        plain_optimizer.step();
        optimizer.zero_grad();
        let rows = mesh.shard_batch(&x, "dp")?;
        let ((), in_backward) = trace(|| passes(&vs, &model, &rows));
        let (stepped, in_step) = trace(|| optimizer.step());
        stepped?;
        let scatters = |record: &tch_dtensor::Trace| {
            let all = record.collectives().iter().filter(|it| (it.kind, &*it.axis) == (ReduceScatter, "dp"));
            all.fold((0, 0), |(count, bytes), it| (count + 1, bytes + it.bytes))
        };
        let ((count, before), (_, after)) = (scatters(&in_backward), scatters(&in_step));
        ensure!(!matches!(habit, Nothing) || count == 0 || after < before / 2, "the step reduces them again");
        early.push(count.to_string());
        for ((name, ours), (_, expected)) in variables(&vs).iter().zip(variables(&plain_vs)) {
            ensure!(ours.full_tensor()?.allclose(&expected, 0.0, 1e-12, false), "{name} is wrong after {habit:?}");
        }
    }
    println!("early={}", early.join(","));
    with_a_rank_that_runs_backward_alone(world)
}

fn with_a_rank_that_runs_backward_alone(world: &World) -> Result<()> {
    let (mesh, mut vs) = (world.mesh(&[("dp", 4)])?, VarStore::new(Device::Cpu));
    let weights = ["a", "b", "c"].map(|name| vs.root().zeros(name, &[1 << 18]));
    Plan::new("dp").apply(&mut vs, &mesh)?;
    let (mut optimizer, ones) =
        (Sgd::new(&vs, nn::Sgd::default(), 1.0)?, Tensor::ones([4, 1], (Kind::Float, Device::Cpu)));
    let loss = |x: &Tensor| weights.iter().map(|weight| (x * weight).sum(None)).sum::<Tensor>();
    for _ in 0..4 {
        if world.rank() == 0 {
            loss(&ones).backward();
        }
        optimizer.backward_step(&loss(&mesh.shard_batch(&ones, "dp")?))?;
    }
    ensure!(weights.iter().all(|weight| weight.double_value(&[5]) == -16.0));
    Ok(())
}
