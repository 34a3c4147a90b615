//! Muon against PyTorch's, and its collectives.

use anyhow::Result;
use tch::Tensor;
use tch::nn::{self, OptimizerConfig, VarStore};
use tch_dtensor::Placement::{Blocks, Replicate, Shard};
use tch_dtensor::optim::{Muon, MuonConfig};
use tch_dtensor::{CollectiveKind, Mesh, Plan, simulate, trace, variables};

use crate::common::*;

/// A loss whose gradients are the values of each variable's name and the step. On a mesh they are `Partial` along "dp",
/// with terms that add up exactly.
fn loss(vs: &VarStore, mesh: Option<&Mesh>, step: usize) -> Result<Tensor> {
    let mut terms = Vec::new();
    for (name, variable) in variables(vs) {
        let half = values(&format!("{name}{step}"), &variable.size()) / 2;
        let batch = Tensor::stack(&[&half, &half], 0);
        terms.push((mesh.map_or(Ok(batch.copy()), |mesh| mesh.shard_batch(&batch, "dp"))? * variable).sum(None));
    }
    Ok(terms.into_iter().sum())
}

fn filled(shapes: &[(&str, &[i64])]) -> VarStore {
    let vs = zeros(shapes);
    fill(&vs);
    vs
}

fn flat(vs: &VarStore) -> Tensor {
    Tensor::cat(&Vec::from_iter(variables(vs).iter().map(|(_, it)| whole(it).reshape(-1))), 0)
}

fn train(vs: &VarStore, mesh: Option<&Mesh>, mut optimizer: Muon) -> Result<Tensor> {
    for step in 0..3 {
        optimizer.backward_step(&loss(vs, mesh, step)?)?;
    }
    Ok(flat(vs))
}

#[test]
fn muon_matches_pytorchs() -> Result<()> {
    let answers: serde_json::Value = serde_json::from_slice(&std::fs::read(fixture("muon.json"))?)?;
    let default = MuonConfig::default();
    let unusual = MuonConfig { momentum: 0.5, nesterov: false, wd: 0.0, ns_steps: 3, match_rms_adamw: true, ..default };
    let layouts = [
        ([2, 1], [Replicate, Replicate]),
        ([1, 3], [Replicate, Shard(1)]),
        ([2, 2], [Replicate, Shard(0)]),
        ([2, 2], [Shard(0), Shard(0)]),
        ([2, 2], [Shard(1), Blocks { dim: 0, outer: 3, extent: 2 }]),
    ];
    for (name, config) in [("default", default), ("unusual", unusual)] {
        let new = || filled(&[("tall", &[12, 5]), ("wide", &[6, 8])]);
        let expected = serde_json::from_value::<Vec<f32>>(answers[name].clone())?;
        let check = |found: Tensor| {
            let expected = Tensor::from_slice(&expected).to(device());
            // The iteration runs in bf16, whose rounding depends on the CPU's kernels.
            let error = ((found - &expected).norm() / (&expected - flat(&new())).norm()).double_value(&[]);
            assert!(error < 0.03, "{name} is {error} of its update off");
        };
        let plain = new();
        check(train(&plain, None, Muon::new(&plain, config, 0.1)?)?);
        for layout in layouts {
            simulate(ranks(layout), |world| {
                let mut vs = new();
                let mesh = place(&mut vs, &world, "*", layout)?;
                check(train(&vs, Some(&mesh), Muon::new(&vs, config, 0.1)?)?);
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn other_variables_and_excepted_matrices_get_adamw() -> Result<()> {
    let new = || filled(&[("bias", &[5]), ("embed", &[6, 4]), ("scale", &[]), ("stack", &[2, 3, 4])]);
    let reference = new();
    let mut theirs = nn::AdamW::default().wd(0.1).build(&reference, 0.1)?;
    for step in 0..3 {
        theirs.backward_step(&loss(&reference, None, step)?);
    }
    let expected = Vec::<f64>::try_from(flat(&reference))?;
    simulate(4, |world| {
        let mut vs = new();
        let mesh = place(&mut vs, &world, "embed", ([2, 2], [Replicate, Shard(0)]))?;
        let optimizer = Muon::new(&vs, MuonConfig::default(), 0.1)?.except(|name| name == "embed");
        assert_close(&Vec::try_from(train(&vs, Some(&mesh), optimizer)?)?, &expected);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn the_collectives_do_not_grow_with_the_matrices() -> Result<()> {
    let plans = [
        Plan::new("tp").place("*", Shard(0)),
        Plan::new("dp").fully_shard("*"),
        Plan::new("tp").stages(&["layers.0", "layers.1"]),
    ];
    for plan in plans {
        let collectives = |count: usize| -> Result<Vec<CollectiveKind>> {
            let mut all = simulate(4, |world| {
                let (mut vs, mesh) = (VarStore::new(device()), mesh(&world, [2, 2])?);
                for index in 0..count {
                    drop((vs.root() / "layers" / (index % 2)).ones(&format!("m{index}x"), &[4 + index as i64, 6]));
                }
                plan.apply(&mut vs, &mesh)?;
                let mut optimizer = Muon::new(&vs, MuonConfig::default(), 0.1)?;
                loss(&vs, Some(&mesh), 0)?.backward();
                let (stepped, record) = trace(|| optimizer.clip_and_step(1.0));
                drop(stepped?);
                Ok(Vec::from_iter(record.collectives().iter().map(|it| it.kind)))
            })?;
            Ok(all.swap_remove(0))
        };
        let few = collectives(2)?;
        assert!(few.len() <= 7 && few.contains(&CollectiveKind::AllToAll), "{few:?}");
        assert_eq!(collectives(14)?, few);
    }
    Ok(())
}
