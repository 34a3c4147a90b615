//! Our AdamW against tch's.

use anyhow::Result;
use tch::nn::{self, OptimizerConfig, VarStore};
use tch::{Kind, Tensor};
use tch_dtensor::Placement::{Replicate, Shard};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{CollectiveKind, DTensor, Plan, simulate, trace};

use crate::common::{assert_close, assert_names, device, mesh, place, ranks, values, variable, whole, zeros};

const NAMES: [&str; 5] = ["matrix", "bias", "turned", "rare", "frozen"];

fn variables(kind: Kind) -> VarStore {
    let vs = VarStore::new(device());
    let add = |group, name, tensor: Tensor| vs.root().set_group(group).add(name, tensor.to_kind(kind), true);
    drop(add(0, "matrix", values("matrix", &[3, 5])));
    drop(add(1, "bias", values("bias", &[5])));
    drop(add(2, "turned", values("turned", &[5, 3]).tr()));
    drop(add(0, "rare", values("rare", &[])));
    drop(add(0, "frozen", values("frozen", &[5])).set_requires_grad(false));
    vs
}

/// "rare" gets a gradient on odd steps only.
fn loss(vs: &VarStore, inputs: &Tensor, step: i64) -> Tensor {
    let all = vs.variables();
    let hidden = (inputs.matmul(&all["matrix"]) + &all["bias"]).tanh() * inputs.matmul(&all["turned"]) + &all["frozen"];
    (if step % 2 == 1 { hidden * &all["rare"] } else { hidden }).square().sum(None)
}

/// Takes six steps with changing rates. The two optimizers share these methods' names but no trait.
macro_rules! train {
    ($optimizer:expr, $vs:expr, $inputs:expr) => {
        for step in 0..6 {
            match step {
                1 => $optimizer.set_lr_group(1, 0.2),
                2 => $optimizer.set_weight_decay_group(2, 0.5),
                4 => $optimizer.set_lr(0.01),
                5 => $optimizer.set_weight_decay(0.0),
                _ => {}
            }
            let _ = $optimizer.backward_step_clip_norm(&loss(&$vs, &$inputs, step), [0.5, 1e3][step as usize / 3]);
        }
    };
}

#[test]
fn updates_match_tch_with_groups_clipping_and_skipped_variables() -> Result<()> {
    let layouts = [
        ([1, 2], [Replicate, Shard(1)]),
        ([1, 4], [Replicate, Shard(0)]),
        ([2, 2], [Replicate, Shard(1)]),
        ([2, 2], [Shard(1), Shard(1)]),
    ];
    let unusual = nn::AdamW { beta1: 0.5, beta2: 0.6, wd: 0.1, eps: 1e-3, amsgrad: true };
    for (config, kind) in [(nn::AdamW::default(), Kind::Float), (unusual, Kind::Double)] {
        let inputs = || values("inputs", &[7, 3]).to_kind(kind);
        let flat =
            |vs: &VarStore| Vec::<f64>::try_from(Tensor::cat(&NAMES.map(|name| variable(vs, name).reshape(-1)), 0));
        let reference = variables(kind);
        let mut theirs = config.build(&reference, 0.05)?;
        train!(theirs, reference, inputs());
        let expected = flat(&reference)?;

        let plain = variables(kind);
        let mut ours = AdamW::new(&plain, config, 0.05)?;
        train!(ours, plain, inputs());
        assert_close(&flat(&plain)?, &expected);

        for layout in layouts {
            simulate(ranks(layout), |world| {
                let mut vs = variables(kind);
                let mesh = place(&mut vs, &world, "{matrix,turned}", layout)?;
                let mut ours = AdamW::new(&vs, config, 0.05)?;
                train!(ours, vs, mesh.shard_batch(&inputs(), "dp")?);
                assert_close(&flat(&vs)?, &expected);
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn clipping_counts_replicas_once_and_takes_one_collective() -> Result<()> {
    simulate(2, |world| {
        let mut vs = zeros(&[("split", &[2]), ("shared", &[1])]);
        Plan::new("tp").place("split", Shard(0)).apply(&mut vs, &mesh(&world, [1, 2])?)?;
        let (all, plain) = (vs.variables(), vs.root().zeros("plain", &[1]));
        let split = (&all["split"] * Tensor::from_slice(&[3f32, 4.0]).to(device())).sum(None);
        (split + (&all["shared"] * 12.0).sum(None)).backward();
        let optimizer = AdamW::new(&vs, nn::AdamW::default(), 0.1)?;
        let (norm, trace) = trace(|| optimizer.clip_grad_norm(1.0));
        assert_eq!((norm?, trace.collectives().len()), (13.0, 1));
        let clipped = Tensor::cat(&[whole(&all["split"].grad()), whole(&all["shared"].grad())], 0);
        assert_close(&Vec::try_from(clipped)?, &[0.230769, 0.307692, 0.923077]);

        plain.sum(None).backward();
        assert_close(&[optimizer.clip_grad_norm(9.0)?], &[2f64.sqrt()]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn clipping_within_the_step_leaves_the_gradients_that_tch_leaves() -> Result<()> {
    for kind in [Kind::Float, Kind::Double] {
        let inputs = || values("inputs", &[7, 3]).to_kind(kind);
        let gradients = |vs: &VarStore| {
            let flat = NAMES[..4].iter().map(|name| whole(&vs.variables()[*name].grad()).reshape(-1));
            Vec::<f64>::try_from(Tensor::cat(&Vec::from_iter(flat), 0) * 1e3)
        };
        let reference = variables(kind);
        nn::AdamW::default().build(&reference, 0.1)?.backward_step_clip_norm(&loss(&reference, &inputs(), 1), 0.01);
        let expected = gradients(&reference)?;
        simulate(2, |world| {
            let mut vs = variables(kind);
            place(&mut vs, &world, "{matrix,turned}", ([1, 2], [Replicate, Shard(1)]))?;
            loss(&vs, &inputs(), 1).backward();
            let norm = AdamW::new(&vs, nn::AdamW::default(), 0.1)?.clip_and_step(0.01)?;
            assert!(norm.double_value(&[]) > 1.0);
            assert_close(&gradients(&vs)?, &expected);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn gradients_larger_than_a_bucket_are_each_reduced_once() -> Result<()> {
    let shapes: [(&str, &[i64]); 5] =
        [("a", &[1, 3_500_000]), ("b", &[1, 3]), ("c", &[1, 3_500_000]), ("d", &[1, 7_000_000]), ("e", &[1, 2])];
    simulate(2, |world| {
        let mut vs = zeros(&shapes);
        let mesh = place(&mut vs, &world, "*", ([2, 1], [Replicate, Replicate]))?;
        let rows = mesh.shard_batch(&Tensor::from_slice(&[1f32, 2.0]).to(device()).view([2, 1]), "dp")?;
        let all = vs.variables();
        shapes.iter().for_each(|(name, _)| rows.matmul(&all[*name]).sum(None).backward());
        let (stepped, trace) = trace(|| AdamW::new(&vs, nn::AdamW::default(), 0.1)?.step());
        stepped?;
        for kind in [CollectiveKind::ReduceScatter, CollectiveKind::AllGather] {
            let calls = Vec::from_iter(trace.collectives().iter().filter(|it| it.kind == kind));
            assert!((2..shapes.len()).contains(&calls.len()), "{trace}");
            assert_eq!(calls.iter().map(|call| call.bytes).sum::<usize>(), 14_000_005 * 4);
        }
        assert!(shapes.iter().all(|(name, _)| whole(&all[*name].grad()).eq(3.0).all().int64_value(&[]) == 1));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_step_invalidates_graphs_that_saved_the_old_values() -> Result<()> {
    simulate(2, |world| {
        let mut vs = zeros(&[("w", &[4])]);
        place(&mut vs, &world, "w", ([1, 2], [Replicate, Shard(0)]))?;
        let loss = || vs.variables()["w"].sin().sum(None);
        let stale = loss();
        AdamW::new(&vs, nn::AdamW::default(), 0.1)?.backward_step(&loss())?;
        assert!(stale.f_backward().unwrap_err().to_string().contains("modified by an inplace operation"));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn bad_settings_and_changed_variables_are_refused() -> Result<()> {
    let mut vs = zeros(&[("w", &[2])]);
    assert_names(AdamW::new(&vs, nn::AdamW::default(), f64::NAN), &["learning rate", "NaN"]);
    assert_names(AdamW::new(&vs, nn::AdamW::default().beta2(1.0), 0.1), &["beta2"]);
    let mut optimizer = AdamW::new(&vs, nn::AdamW::default(), 0.1)?;
    assert_eq!(optimizer.clip_grad_norm(1.0)?, 0.0);
    optimizer.backward_step(&vs.variables()["w"].sum(None))?;
    assert_names(optimizer.clip_grad_norm(-1.0), &["norm", "-1"]);
    vs.double();
    assert_names(optimizer.backward_step(&vs.variables()["w"].sum(None)), &["\"w\"", "dtype"]);
    Ok(())
}

#[test]
fn a_plain_variable_takes_all_of_a_sharded_gradient() -> Result<()> {
    let inputs = || values("inputs", &[5]);
    let expected = zeros(&[("late", &[5])]);
    nn::AdamW::default().build(&expected, 0.1)?.backward_step(&(inputs() * &expected.variables()["late"]).sum(None));
    let expected = Vec::<f64>::try_from(variable(&expected, "late"))?;
    simulate(2, |world| {
        let (vs, sharded) = (zeros(&[("late", &[5])]), inputs().distribute(&world.mesh(&[("tp", 2)])?, &[Shard(0)])?);
        let mut optimizer = AdamW::new(&vs, nn::AdamW::default(), 0.1)?;
        let norm = optimizer.backward_step_clip_norm(&(sharded * &vs.variables()["late"]).sum(None), 1e3)?;
        assert_close(&[norm], &[f64::try_from(inputs().norm())?]);
        assert_close(&Vec::<f64>::try_from(variable(&vs, "late"))?, &expected);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn plain_variables_share_a_bucket_too() -> Result<()> {
    simulate(2, |world| {
        let (vs, mesh) = (zeros(&[("a", &[3, 2]), ("b", &[3, 2])]), world.mesh(&[("dp", 2)])?);
        let (batch, all) = (mesh.shard_batch(&values("inputs", &[4, 3]), "dp")?, vs.variables());
        (batch.mm(&all["a"]) + batch.mm(&all["b"])).sin().sum(None).backward();
        let (stepped, record) = trace(|| AdamW::new(&vs, nn::AdamW::default(), 0.1)?.step());
        assert_eq!(record.collectives().len(), 1, "{record}");
        Ok(stepped?)
    })?;
    Ok(())
}
