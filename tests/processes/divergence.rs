//! Ranks that diverge, on every back end.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use tch::nn::{self, Module, OptimizerConfig};
use tch::{Device, Kind, Tensor};
use tch_dtensor::{DTensor, Placement, Plan, World, variables};

use crate::job::{Job, Mode};
use crate::{trial, trial_in};

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for mode in [Mode::Launched, Mode::TwoHosts, Mode::FourHosts] {
        let mut add = |name: &str, scenario, parts: &'static [&str]| {
            let test = move || drop(Job::start(mode, scenario, &[]).fails_in(2, None, parts));
            trials.push(trial_in(mode, format!("{name}::{mode:?}"), test));
        };
        add("another_order_names_the_variables", "divergence: order", &["\"weight\"", "\"bias\"", "variables(&vs)"]);
        add("own_batches_end_a_long_run_early", "divergence: batches", &["different plain tensors", "join_batch"]);
        add("a_rank_that_draws_alone_is_noticed", "divergence: shuffle", &["shard_batch different plain tensors"]);
        let harmless = move || drop(Job::start(mode, "divergence: harmless", &[]).succeeds());
        trials.push(trial_in(mode, format!("harmless_differences_raise_no_alarm::{mode:?}"), harmless));
    }
    trials.push(trial("one_variable_turns_the_comparison_off", || {
        Job::start(Mode::TwoHosts, "divergence: shuffle", &[("TCH_DTENSOR_COMPARE", "0")]).succeeds();
    }));
    trials
}

pub fn run(scenario: &str, world: &World) -> Result<()> {
    let mesh = world.mesh(&[("dp", 2), ("tp", 2)])?;
    let mut vs = nn::VarStore::new(Device::Cpu);
    let layer = nn::linear(vs.root(), 4, 4, Default::default());
    let plan = if scenario == "batches" { Plan::new("dp") } else { Plan::new("dp").place("*", Placement::Shard(0)) };
    plan.apply(&mut vs, &mesh)?;
    let (mut optimizer, mut own_order) = (nn::Sgd::default().build(&vs, 1e-3)?, variables(&vs));
    own_order.rotate_left(mesh.coordinate("dp")?);
    let batch = Tensor::randn([8, 4], (Kind::Float, Device::Cpu));
    match scenario {
        "order" => own_order.into_iter().for_each(|(_, mut v)| tch::no_grad(|| v /= v.norm().clamp_min(1.0))),
        "batches" => loop {
            optimizer.backward_step(&layer.forward(&(&batch * (1 + world.rank() as i64))).tanh().sum(None));
        },
        "shuffle" => {
            let logits = layer.forward(&batch).full_tensor()?;
            drop((world.rank() == 0).then(|| logits.softmax(1, None).multinomial(1, true)));
            for (x, _) in tch::data::Iter2::new(&batch, &batch, 4).shuffle() {
                optimizer.backward_step(&layer.forward(&mesh.shard_batch(&x, "dp")?).sum(None));
            }
        }
        _ => {
            let nudged = if world.rank() == 3 { batch.nextafter(&(&batch * 2)) } else { batch };
            (0..3).for_each(|_| optimizer.backward_step(&layer.forward(&nudged).square().sum(None)));
            let whole: Result<Vec<_>, _> = variables(&vs).iter().map(|(_, v)| v.full_tensor()).collect();
            let squares = |tensors: Vec<Tensor>| tensors.iter().map(|it| it.square().sum(None)).sum::<Tensor>();
            let (ours, expected) = (squares(own_order.into_iter().map(|(_, v)| v).collect()), squares(whole?));
            ensure!((f64::try_from(ours)? - f64::try_from(expected)?).abs() < 1e-4);
        }
    }
    Ok(())
}
