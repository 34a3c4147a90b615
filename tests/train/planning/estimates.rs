//! Estimates beside real ranks.

use anyhow::Result;
use tch::{Device, Kind, Tensor, nn};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{Launcher, Plan, Setup, Workload, trace, variables};

use super::shapes::{Loss, Shape, Size};
use super::{BATCH, Model, family, filled, held, nameless, stages, tokens};
use crate::common::config_json;
use crate::model::Config;
use crate::plans;

/// Per rank, the bytes of its variables and of their gradients, and the axis and bytes of each collective of a second step.
#[expect(clippy::type_complexity)]
fn really_run(model: Model, setup: &Setup) -> Result<Vec<([usize; 3], Vec<(String, usize)>)>> {
    let axes = Vec::from_iter(setup.axes.iter().map(|(name, size)| (&**name, *size)));
    Ok(Launcher::new().cuda(false).simulate(axes.iter().map(|it| it.1).product(), |world| {
        let (mesh, (mut vs, loss)) = (world.mesh(&axes)?, filled(model, Device::Cpu));
        setup.plans.iter().try_for_each(|plan| plan.apply(&mut vs, &mesh))?;
        let mut optimizer = AdamW::new(&vs, nn::AdamW::default(), 0.01)?;
        let shard = |tokens: Tensor, (axis, dim)| mesh.shard(&tokens, axis, dim).unwrap_or(tokens);
        let batches = tokens().to_device(Device::Cpu).tensor_split(setup.micro_batches as i64, 0).into_iter();
        let batches = Vec::from_iter(batches.map(|it| [[("dp", 0), ("cp", 1)].into_iter().fold(it, shard)]));
        let mut step = || -> Result<_> {
            optimizer.zero_grad();
            match mesh.size("pp") {
                Ok(_) => drop(mesh.pipeline("pp", batches.len(), |index| loss(&batches[index]))?),
                Err(_) => batches.iter().for_each(|batch| loss(batch).backward()),
            }
            Ok(optimizer.clip_and_step(1.0).map(drop)?)
        };
        step()?;
        let (result, record) = trace(step);
        let all = || variables(&vs).into_iter().map(|(_, it)| it);
        // The step has left the gradients sharded as the moments are, so whole ones take another pass.
        let of_moment = held(all().map(|it| it.grad()));
        optimizer.zero_grad();
        loss(&batches[0]).backward();
        let collectives = record.collectives().iter().map(|it| (it.axis.clone(), it.bytes)).collect();
        result.map(|()| ([held(all()), held(all().map(|it| it.grad())), 2 * of_moment], collectives))
    })?)
}

fn assert_like_real_ranks(workload: &Workload, model: Model, setup: &Setup) -> Result<()> {
    let (estimate, real) = (workload.estimate(setup)?, really_run(model, setup)?);
    let parts = [estimate.weights, estimate.gradients, estimate.optimizer];
    assert!(real.iter().any(|(held, _)| *held == parts), "{setup}\n{estimate}");
    assert!(
        estimate.activations > 0
            && estimate.peak > estimate.weights + estimate.optimizer + estimate.activations.max(estimate.gradients)
    );
    for axis in setup.axes.iter().map(|(name, _)| &**name).chain(["world"]) {
        let along = |all: &[(String, usize)]| {
            all.iter().filter(|it| it.0 == axis).fold((0, 0), |sum, it| (sum.0 + it.1, sum.1 + 1))
        };
        let computed =
            estimate.traffic.iter().find(|it| it.axis == axis).map_or((0, 0), |it| (it.bytes, it.collectives));
        assert_eq!(Some(computed), real.iter().map(|(_, all)| along(all)).max(), "along {axis}:\n{setup}");
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn an_estimate_has_the_collectives_and_the_state_of_real_ranks() -> Result<()> {
    for name in ["gpt2", "llama"] {
        let config = Config::parse(&config_json(name))?;
        let (model, fully) = (family(&config), || Plan::new("dp").fully_shard("*"));
        let workload = Workload::new(&[(&BATCH, Kind::Int64)], &model);
        let (split, staged) = (|ranks| plans::tensor_parallel(&config, ranks), |count| stages(&config, count));
        for setup in [
            Setup::new(&[("tp", 3)], [split(3)]),
            Setup::new(&[("dp", 2), ("tp", 2)], [split(2)]).micro_batches(6),
            Setup::new(&[("dp", 3), ("tp", 2)], [split(2), fully(), plans::recomputed(&config)]).micro_batches(4),
            Setup::new(&[("cp", 2), ("dp", 2)], [fully()]).micro_batches(5),
            Setup::new(&[("pp", 3)], [staged(3)]).micro_batches(12),
            Setup::new(&[("pp", 2)], [staged(4)]).micro_batches(6),
            Setup::new(&[("dp", 2), ("pp", 2)], [staged(2), fully()]).micro_batches(6),
        ] {
            assert_like_real_ranks(&workload, &model, &setup)?;
        }
    }
    Ok(())
}

#[test]
fn an_estimate_knows_which_indices_need_no_check() -> Result<()> {
    let model = |root: &nn::Path| -> Loss {
        let weight = root.ones("weight", &[37, 4]);
        Box::new(move |batch| batch[0].one_hot(37).to_kind(Kind::Float).matmul(&weight).sin().mean(None))
    };
    let setup = Setup::new(&[("pp", 1), ("dp", 2)], [Plan::new("dp")]).micro_batches(4);
    assert_like_real_ranks(&Workload::new(&[(&BATCH, Kind::Int64)], model), &model, &setup)
}

#[test]
fn activations_are_what_backward_needs() -> Result<()> {
    const MIB: usize = 1 << 20;
    let workload = Workload::new(&[(&[4096, 256], Kind::Float)], |root| {
        let scales = Vec::from_iter((0..8).map(|layer| (root / layer).ones("scale", &[256])));
        // Each product saves its input, and each sine too.
        move |batch: &[Tensor]| {
            scales.iter().fold(batch[0].shallow_clone(), |x, scale| (x * scale).sin().sin()).sum(None)
        }
    });
    let in_mib = |axes, plan| workload.estimate(&Setup::new(axes, [plan])).map(|it| it.activations / MIB);
    assert_eq!(in_mib(&[("dp", 1)], Plan::new("dp"))?, 8 * 3 * 4);
    assert_eq!(in_mib(&[("dp", 4)], Plan::new("dp"))?, 8 * 3);
    assert_eq!(in_mib(&[("dp", 4)], Plan::new("dp").recompute("*"))?, 8);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_recommendation_fits_and_runs_or_says_by_how_much_it_does_not() -> Result<()> {
    let config = Config::parse(&config_json("llama3"))?;
    let model = family(&config);
    let workload = Workload::new(&[(&BATCH, Kind::Int64)], &model);
    let (roomy, most) = workload.recommend(4, usize::MAX)?;
    let (tight, less) = workload.recommend(4, most.peak / 2)?;
    assert!(less.peak <= most.peak / 2 && most.time < less.time, "{tight}\n{less}");
    [roomy, tight].iter().try_for_each(|setup| assert_like_real_ranks(&workload, &model, setup))?;
    let error = workload.recommend(4, 1024).unwrap_err().to_string();
    assert!(error.contains("nothing fits in 1.00 KiB") && error.contains("KiB too much"), "{error}");
    Ok(())
}

#[test]
fn bad_setups_are_refused_with_their_cause() {
    let workload = Workload::new(&[(&BATCH, Kind::Int64)], nameless);
    for (setup, cause) in [
        (Setup::new(&[("dp", 0)], []), "1 to 65536 ranks, not 0"),
        (Setup::new(&[("dp", 1 << 40), ("tp", 1 << 40)], []), "1 to 65536 ranks"),
        (Setup::new(&[], []), "at least one axis"),
        (Setup::new(&[("dp", 2)], []).micro_batches(13), "12 cannot be split into 13"),
        (Setup::new(&[("dp", 2)], [Plan::new("tp")]), "no axis \"tp\""),
        (Setup::new(&[("tp", 2)], [Plan::new("tp").colwise("up")]), "\"up\" matches no layer"),
    ] {
        let error = workload.estimate(&setup).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let estimate =
        |batch| Workload::new(batch, nameless).estimate(&Setup::new(&[("dp", 2)], [])).unwrap_err().to_string();
    assert!(estimate(&[]).contains("a batch needs tensors"));
    assert!(estimate(&[(&BATCH, Kind::Float)]).contains("the step panicked"));
}

#[test]
fn evenly_loaded_experts_have_the_collectives_of_real_ranks() -> Result<()> {
    // The tokens choose the experts in turn, as an estimate assumes.
    let model = |root: &nn::Path| -> Loss {
        let (embed, stack) = (root.ones("embed", &[37, 6]), root.ones("stack", &[4, 6, 6]));
        Box::new(move |batch| {
            let x = Tensor::embedding(&embed, &batch[0].flatten(0, 1), -1, false, false);
            let chosen = Tensor::arange(2 * x.size()[0], (Kind::Int64, Device::Cpu)).remainder(4).view([-1, 2]);
            let gates = x.narrow(1, 0, 2).softmax(1, None);
            let mixed =
                tch_dtensor::mixture_of_linear_experts(&x, &chosen, &gates, &[&stack], |rows, linear| linear(rows, 0));
            mixed.unwrap().sin().mean(None)
        })
    };
    let workload = Workload::new(&[(&BATCH, Kind::Int64)], model);
    for axis in ["dp", "tp"] {
        let setup = Setup::new(&[(axis, 2)], [Plan::new(axis).place("stack", tch_dtensor::Placement::Shard(0))]);
        assert_like_real_ranks(&workload, &model, &setup)?;
        assert!(workload.estimate(&setup)?.to_string().contains("evenly loaded"));
    }
    Ok(())
}

#[test]
fn a_pipeline_takes_the_time_of_its_bubble_and_twice_as_long_if_it_takes_turns() -> Result<()> {
    let seconds = |stages: usize, count: usize, reads: bool| -> Result<f64> {
        let workload = Workload::new(&[(&[1 << 16, 8192], Kind::Float)], |root| {
            let layers = Vec::from_iter((0..4).map(|layer| (root / layer).ones("weight", &[8192, 8192])));
            move |batch: &[Tensor]| {
                let layer = |x: Tensor, weight| {
                    let x = x.mm(weight);
                    assert!(!reads || !bool::try_from(x.get(0).isinf().any()).unwrap());
                    x
                };
                layers.iter().fold(batch[0].detach().set_requires_grad(true), layer).sum(None)
            }
        });
        let workload = workload.device(Device::Cuda(0));
        let estimate =
            workload.estimate(&Setup::new(&[("pp", stages)], [workload.stages("pp", stages)?]).micro_batches(count))?;
        assert_eq!((estimate.turns.is_some(), estimate.to_string().contains("take turns")), (reads, reads));
        Ok(estimate.time.as_secs_f64())
    };
    let alone = seconds(1, 1, false)?;
    // With n stages and m micro-batches, 1F1B takes (m + n - 1) / m times the ideal.
    for (stages, count, reads, share) in [(2, 8, false, 9.0 / 16.0), (4, 2, false, 5.0 / 8.0), (2, 8, true, 1.0)] {
        let ratio = seconds(stages, count, reads)? / alone / share;
        assert!((0.99..1.1).contains(&ratio), "{stages} stages, {count} micro-batches: {ratio}");
    }
    Ok(())
}

#[test]
fn stages_are_balanced_by_forward_and_backward() -> Result<()> {
    // A frozen layer with no trained one before it has no backward, so it costs a third of a trained one.
    let workload = Workload::new(&[(&[1 << 16, 1024], Kind::Float)], |root| {
        let layer = |index: usize| (root / index).ones("weight", &[1024, 1024]).set_requires_grad(index >= 6);
        let layers = Vec::from_iter((0..10).map(layer));
        move |batch: &[Tensor]| layers.iter().fold(batch[0].shallow_clone(), |x, weight| x.mm(weight)).sum(None)
    });
    let plan = workload.stages("pp", 2)?.to_string();
    assert!(plan.ends_with(r#"["{0,1,2,3,4,5,6}", "{7,8,9}"])"#), "{plan}");
    assert!(workload.stages("pp", 11).unwrap_err().to_string().contains("10 layers cannot make 11 stages"));
    Ok(())
}

#[test]
fn micro_batches_of_unequal_sizes_take_no_longer_than_their_work() -> Result<()> {
    let workload = Shape::UNet.workload(Size { width: 192, layers: 0, samples: 3, side: 8 }).device(Device::Cpu);
    let setup = Setup::new(&[("pp", 2)], [workload.stages("pp", 2)?]);
    let [whole, split] = [1, 2].map(|count| workload.estimate(&setup.clone().micro_batches(count)).unwrap().time);
    assert!(split < whole, "{split:?} for {whole:?}");
    Ok(())
}

#[test]
fn each_micro_batch_pays_for_setting_up_its_convolutions() -> Result<()> {
    // A convolution of one pixel does the work of a linear layer.
    let added_by_splitting = |layer: fn(&Tensor, &Tensor) -> Tensor| -> Result<f64> {
        let workload = Workload::new(&[(&[8, 32, 1], Kind::Float)], |root| {
            let weights = Vec::from_iter((0..8).map(|index| (root / index).ones("weight", &[32, 32, 1])));
            move |batch: &[Tensor]| weights.iter().fold(batch[0].shallow_clone(), |x, it| layer(&x, it)).sum(None)
        });
        let workload = workload.device(Device::Cpu);
        let time = |count| workload.estimate(&Setup::new(&[("dp", 1)], []).micro_batches(count)).map(|it| it.time);
        Ok((time(8)? - time(1)?).as_secs_f64())
    };
    let convolution = added_by_splitting(|x, weight| x.conv1d(weight, None::<Tensor>, 1, 0, 1, 1))?;
    let linear = added_by_splitting(|x, weight| x.flatten(1, -1).mm(&weight.squeeze_dim(2)))?;
    assert!(convolution > linear, "{convolution} s for {linear} s");
    Ok(())
}

#[test]
fn a_strided_convolution_costs_what_its_products_do() -> Result<()> {
    let time = |patches: fn(&Tensor, &Tensor) -> Tensor| {
        let workload = Workload::new(&[(&[64, 3, 224, 224], Kind::Float)], |root| {
            let weight = root.ones("weight", &[768, 3, 16, 16]);
            move |batch: &[Tensor]| patches(&batch[0], &weight).sum(None)
        });
        workload.device(Device::Cpu).estimate(&Setup::new(&[("dp", 1)], [])).map(|it| it.time.as_secs_f64())
    };
    let convolution = time(|x, weight| x.conv2d(weight, None::<Tensor>, 16, 0, 1, 1))?;
    let product = time(|x, weight| x.view([-1, 768]).mm(&weight.flatten(1, -1)))?;
    assert!((1.0..2.0).contains(&(convolution / product)), "{convolution} s for {product} s");
    Ok(())
}

#[test]
fn interleaving_shrinks_the_estimated_bubble_unless_a_call_cannot_wait() -> Result<()> {
    let estimates = |end: fn(Tensor) -> Tensor| {
        let workload = Workload::new(&[(&[1 << 16, 8192], Kind::Float)], |root| {
            let layers = Vec::from_iter((0..8).map(|index| (root / index).ones("weight", &[8192, 8192])));
            move |batch: &[Tensor]| {
                end(layers.iter().fold(batch[0].shallow_clone(), |x, weight| x.mm(weight)).sum(None))
            }
        });
        let setup = |stages| Setup::new(&[("pp", 4)], [workload.stages("pp", stages).unwrap()]).micro_batches(4);
        [4, 8].map(|stages| workload.estimate(&setup(stages)).unwrap())
    };
    // In units of a rank's pass, 4 + 3 become 4 + 3 / 2.
    let [one, two] = estimates(|loss| loss);
    let gain = one.time.div_duration_f64(two.time);
    assert!((1.15..7.0 / 5.5).contains(&gain) && two.activations > one.activations, "{gain} from {one} to {two}");
    let [one, two] = estimates(|mut loss| loss.unsqueeze_(0));
    assert!(two.time >= one.time && two.to_string().contains("cannot put off"), "{one} beside {two}");
    Ok(())
}
