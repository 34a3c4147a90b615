//! Whole setups for models of many shapes, which then train with one device's numbers.

use anyhow::Result;
use tch::nn::{self, OptimizerConfig, VarStore};
use tch::{Device, Kind, Tensor};
use tch_dtensor::optim::Sgd;
use tch_dtensor::{Constraints, Plan, Setup, Workload, World, mixture_of_experts, simulate};

use super::shapes::{Loss, Shape, Size, backward};
use crate::common::{assert_close, assert_names, device, values};

const SMALL: Size = Size { width: 16, layers: 2, samples: 6, side: 2 };
const LR: f64 = 0.02;

fn size_of(setup: &Setup, axis: &str) -> usize {
    setup.axes.iter().find(|(name, _)| name == axis).unwrap().1
}

fn built(shape: Shape) -> (VarStore, Loss) {
    let vs = VarStore::new(device());
    let loss = shape.model(&vs.root(), SMALL);
    for (name, mut variable) in vs.variables() {
        tch::no_grad(|| variable.copy_(&(values(&name, &variable.size()) * 0.5)));
    }
    (vs, loss)
}

fn plain_losses(shape: Shape) -> Result<Vec<f64>> {
    let ((vs, loss), batch) =
        (built(shape), Vec::from_iter(shape.batch(SMALL).iter().map(|it| it.to_device(device()))));
    let mut optimizer = nn::Sgd::default().build(&vs, LR)?;
    let step = |_| {
        let loss = loss(&batch);
        optimizer.backward_step(&loss);
        Ok(f64::try_from(loss)?)
    };
    (0..3).map(step).collect()
}

fn losses(world: &World, shape: Shape, setup: &Setup) -> Result<Vec<f64>> {
    let (mut vs, loss) = built(shape);
    let (mesh, mut optimizer) = (setup.apply(&mut vs, world)?, Sgd::new(&vs, nn::Sgd::default(), LR)?);
    let step = |_| {
        optimizer.zero_grad();
        let loss = backward(&mesh, setup.micro_batches, &shape.batch(SMALL), &loss)?;
        optimizer.step()?;
        Ok(loss)
    };
    (0..3).map(step).collect()
}

/// Chooses a setup and trains with it.
fn assert_trains(shape: Shape, ranks: usize, constraints: &Constraints) -> Result<Setup> {
    let mut all = simulate(ranks, |world| {
        let setup = shape.workload(SMALL).choose(&world, constraints)?;
        Ok((losses(&world, shape, &setup)?, setup))
    })?;
    let expected = plain_losses(shape)?;
    assert!((expected[0] - expected[2]).abs() > 1e-3, "{shape:?} does not learn: {expected:?}");
    for (found, setup) in &all {
        assert_eq!(setup.to_string(), all[0].1.to_string());
        assert_close(found, &expected);
    }
    let (_, setup) = all.swap_remove(0);
    assert!(setup.skipped.is_empty(), "{setup}");
    Ok(setup)
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn models_of_many_shapes_train_as_planned_with_one_devices_losses() -> Result<()> {
    for shape in Shape::ALL {
        assert_trains(shape, 2, &Constraints::new())?;
        let fixed = Constraints::new().axis("pp", 2).axis("tp", 2).recompute(true).micro_batches(4);
        let setup = assert_trains(shape, 4, &fixed)?;
        assert_eq!((size_of(&setup, "pp"), size_of(&setup, "tp"), setup.micro_batches), (2, 2, 4));
        assert!(setup.to_string().contains(".recompute("), "{setup}");
    }
    let setup = assert_trains(Shape::Experts, 4, &Constraints::new().axis("cp", 2).fsdp(true).expert_parallel(true))?
        .to_string();
    let expected = "Plan::new(\"dp\")\n    .place(\"blocks.*.mlp.experts.down\", Placement::Shard(0))";
    assert!(setup.contains(expected) && setup.matches("fully_shard").count() == 2, "{setup}");
    Ok(())
}

#[test]
fn a_position_bias_that_layers_share_is_cut_with_their_heads() -> Result<()> {
    let plan = Shape::EncoderDecoder.workload(SMALL).plan("tp", 2)?.to_string();
    for stack in ["encoder", "decoder"] {
        for (name, dim) in [("q", 0), ("k", 0), ("v", 0), ("o", 1), ("distances", 1)] {
            assert!(plan.contains(&format!("{stack}.block.*.own.{name}.weight\", Placement::Shard({dim}))")), "{plan}");
        }
    }
    Ok(())
}

#[test]
fn stages_that_would_take_turns_are_not_chosen() -> Result<()> {
    // Between hosts, a large model on few tokens is best split into stages, which send no weights.
    let stages = |reads: bool| -> Result<usize> {
        let workload = Workload::new(&[(&[2048, 8192], Kind::Float)], |root| {
            let layers = Vec::from_iter((0..16).map(|layer| (root / layer).ones("weight", &[8192, 8192])));
            move |batch: &[Tensor]| {
                let layer = |x: Tensor, weight| {
                    assert!(!reads || !bool::try_from(x.isinf().any()).unwrap());
                    x.mm(weight)
                };
                layers.iter().fold(batch[0].shallow_clone(), layer).sum(None)
            }
        });
        let fixed = Constraints::new().axis("tp", 1).axis("cp", 1).fsdp(false).micro_batches(4);
        Ok(size_of(&workload.recommend_with(16, &fixed)?.0, "pp"))
    };
    assert!(stages(false)? > stages(true)?);
    Ok(())
}

#[test]
fn a_plan_says_why_large_variables_stayed_replicated() -> Result<()> {
    let workload = Workload::new(&[(&[8, 64], Kind::Float)], |root| {
        let [up, down, inverted, _] = ["up", "down", "inverted", "unread"].map(|name| root.ones(name, &[64, 64]));
        let (kernel, scale) = (root.ones("kernel", &[32, 64, 1]), root.ones("scale", &[1]));
        move |batch: &[Tensor]| {
            let x = batch[0].mm(&up).relu().mm(&down).tanh() * &scale;
            let x = x.unsqueeze(2).conv1d(&kernel, None::<Tensor>, 1, 0, 1, 1).sum(None);
            x + inverted.inverse().sum(None)
        }
    });
    let plan = workload.plan("tp", 2)?.to_string();
    let (comments, code) = plan.split_once("Plan::new").unwrap();
    assert!(
        comments.lines().all(|line| line.starts_with("// ")) && code.contains("\"up\"") && !code.contains("//"),
        "{plan}"
    );
    for (variable, reason) in [("unread", "does not read"), ("kernel", "no matrix"), ("inverted", "inv")] {
        let paragraph = comments.split("Replicated").find(|it| it.contains(&format!("  {variable}\n")));
        assert!(paragraph.is_some_and(|it| it.lines().next().unwrap().contains(reason)), "{variable}:\n{plan}");
    }
    assert!(!plan.contains("scale"), "{plan}");
    Ok(())
}

/// An MLP that ends in `finish`.
fn mlp(finish: fn(Tensor) -> Result<Tensor>) -> Workload<'static> {
    let workload = Workload::new(&[(&[4096, 256], Kind::Float)], move |root| {
        let [up, down] = ["up", "down"].map(|name| root.ones(name, &[256, 256]));
        move |batch: &[Tensor]| finish(batch[0].mm(&up).relu().mm(&down))
    });
    workload.device(Device::Cpu)
}

#[test]
fn a_setup_that_fails_is_skipped_with_its_reason() -> Result<()> {
    let workload = mlp(|x| {
        let replicas = tch_dtensor::DTensor::mesh(&x).and_then(|mesh| mesh.size("dp").ok());
        anyhow::ensure!(replicas != Some(2), "no data parallelism, please");
        Ok(x.sin().mean(None))
    });
    assert_eq!(size_of(&mlp(|x| Ok(x.sin().mean(None))).recommend(2, usize::MAX)?.0, "dp"), 2);
    let (setup, _) = workload.recommend(2, usize::MAX)?;
    assert_eq!(size_of(&setup, "dp"), 1);
    assert!(setup.to_string().contains("// Skipped dp 2: the loss: no data parallelism, please\n"), "{setup}");
    let only_dp = workload.recommend_with(2, &Constraints::new().axis("dp", 2));
    assert_names(only_dp, &["no setup could be estimated", "dp 2 with FSDP: the loss: no data"]);
    Ok(())
}

#[test]
fn a_batch_whose_samples_affect_each_other_is_not_split() -> Result<()> {
    let apart = mlp(|x| Ok(x.sin().mean(None)));
    let limit = apart.recommend(1, usize::MAX)?.1.peak / 2;
    assert!(apart.recommend(1, limit)?.0.micro_batches > 1);
    let normed = mlp(|x| Ok(x.batch_norm::<Tensor>(None, None, None, None, true, 0.1, 1e-5, false).mean(None)));
    let contrastive = mlp(|x| Ok(x.mm(&x.tr()).log_softmax(1, None).diag(0).mean(None)));
    for workload in [normed, contrastive] {
        assert_names(workload.recommend(1, limit), &["nothing fits", "Skipped micro-batches", "combines the samples"]);
    }
    Ok(())
}

#[test]
fn micro_batches_of_unequal_sizes_are_chosen_if_they_are_the_fewest_that_fit() -> Result<()> {
    let workload = Workload::new(&[(&[5, 4096, 64], Kind::Float)], |root| {
        let weight = root.ones("weight", &[64, 64]);
        move |batch: &[Tensor]| (0..8).fold(batch[0].shallow_clone(), |x, _| x.matmul(&weight).sin()).mean(None)
    });
    let limit = workload.recommend_with(1, &Constraints::new().micro_batches(3))?.1.peak;
    assert_eq!(workload.recommend(1, limit)?.0.micro_batches, 3);
    Ok(())
}

#[test]
fn bad_constraints_are_refused_on_every_rank() -> Result<()> {
    let (workload, new) = (mlp(|x| Ok(x.mean(None))), Constraints::new);
    simulate(2, |world| {
        for (constraints, cause) in [
            (new().axis("ep", 2), "no axis \"ep\""),
            (new().axis("dp", 2).axis("tp", 2), "no mesh of 2 ranks"),
            (new().axis("dp", 0), "no mesh of 2 ranks"),
            (new().micro_batches(0), "cannot be split into 0"),
            (new().expert_parallel(true), "mixture_of_experts"),
            (new().recompute(true), "numbered layers"),
            (new().memory(1024), "nothing fits in 1.00 KiB"),
        ] {
            assert_names(workload.choose(&world, &constraints), &[cause]);
        }
        let terabytes = Workload::new(&[(&[1 << 22, 1 << 20], Kind::Float)], |root| {
            let weight = root.ones("weight", &[1 << 20, 2]);
            move |batch: &[Tensor]| batch[0].mm(&weight).mean(None)
        });
        assert_names(terabytes.choose(&world, &new().micro_batches(1)), &["nothing fits", "TiB too much"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn auto_splits_experts_and_reads_no_number_that_follows_from_them() -> Result<()> {
    simulate(2, |world| {
        let (mesh, vs) = (world.mesh(&[("tp", 2)])?, VarStore::new(device()));
        let (router, stack) = (vs.root().ones("router", &[8, 4]), vs.root().ones("stack", &[4, 8, 8]));
        let loss = || -> Result<Tensor> {
            let x = Tensor::ones([6, 8], (Kind::Float, device()));
            let (gates, chosen) = x.mm(&router).softmax(1, None).topk(2, 1, true, true);
            Ok(mixture_of_experts(&x, &chosen, &gates, &[&stack], |rows, weights| rows.mm(&weights[0]))?.mean(None))
        };
        assert!(Plan::auto("tp", &vs, &mesh, loss)?.to_string().contains(r#".place("stack", Placement::Shard(0))"#));
        let reading = || loss().and_then(|loss| Ok(f64::try_from(&loss)? * loss));
        assert_names(Plan::auto("tp", &vs, &mesh, reading), &["from experts"]);
        Ok(())
    })?;
    Ok(())
}
