//! A TorchScript module from Python, whose names tch has flattened. `fixtures/make_script.py` has its source.

use std::path::Path;

use anyhow::Result;
use tch::nn::{self, OptimizerConfig, VarStore};
use tch::{Device, Kind, Tensor, TrainableCModule};
use tch_dtensor::CollectiveKind::{AllGather, Send};
use tch_dtensor::Placement::{At, Replicate, Shard};
use tch_dtensor::{DTensor, Mesh, Placement, Plan, Trace, checkpoint, copy_variables, simulate, trace, variables};

const FIXTURE: &[u8] = include_bytes!("fixtures/script.pt");
const MICRO_BATCHES: usize = 2;
/// TorchScript's executor rewrites a method after its first calls.
const STEPS: usize = 3;

struct Script {
    vs: VarStore,
    module: TrainableCModule,
    mesh: Option<Mesh>,
}

impl Script {
    fn new(mesh: Option<&Mesh>, plans: &[Plan]) -> Result<Self> {
        let mut vs = VarStore::new(Device::Cpu);
        let module = TrainableCModule::load_data(&mut &*FIXTURE, vs.root())?;
        for plan in plans {
            plan.apply(&mut vs, mesh.expect("a plan needs a mesh"))?;
        }
        Ok(Self { vs, module, mesh: mesh.cloned() })
    }

    fn load(path: &Path) -> Result<Self> {
        let vs = VarStore::new(Device::Cpu);
        Ok(Self { module: TrainableCModule::load(path, vs.root())?, vs, mesh: None })
    }

    fn loss(&self, index: usize) -> Result<Tensor> {
        let [tokens, targets] = [3, 5].map(|step| {
            let tokens = (Tensor::arange(20, (Kind::Int64, Device::Cpu)).square() * step + index as i64).remainder(11);
            let tokens = tokens.view([4, 5]);
            self.mesh.as_ref().and_then(|mesh| mesh.shard_batch(&tokens, "dp").ok()).unwrap_or(tokens)
        });
        Ok(self.module.forward_ts(&[tokens])?.cross_entropy_for_logits(&targets.flatten(0, 1)))
    }

    /// The losses of training, and then of an evaluation, which reads the running statistics.
    fn train(&mut self) -> Result<Vec<f64>> {
        let (mut optimizer, mut losses) = (nn::Sgd::default().build(&self.vs, 0.02)?, Vec::new());
        self.module.set_train();
        for _ in 0..STEPS {
            optimizer.zero_grad();
            if let Some(mesh) = self.mesh.as_ref().filter(|mesh| mesh.size("pp").is_ok()) {
                losses.extend(mesh.pipeline("pp", MICRO_BATCHES, |index| self.loss(index))?);
            } else {
                for index in 0..MICRO_BATCHES {
                    let loss = self.loss(index)?;
                    loss.backward();
                    losses.push(f64::try_from(loss)?);
                }
            }
            optimizer.step();
        }
        losses.push(self.evaluate()?);
        Ok(losses)
    }

    fn evaluate(&mut self) -> Result<f64> {
        self.module.set_eval();
        Ok(f64::try_from(tch::no_grad(|| self.loss(7))?)?)
    }

    fn placement(&self, name: &str) -> Placement {
        self.vs.variables()[name].placements().expect("a plan has placed it")[0]
    }

    /// Those of all variables.
    fn values(&self) -> Result<Vec<f64>> {
        let flat = |(_, variable): (String, Tensor)| Ok(variable.detach().full_tensor()?.flatten(0, -1));
        Ok(Tensor::cat(&variables(&self.vs).into_iter().map(flat).collect::<Result<Vec<_>>>()?, 0).try_into()?)
    }
}

#[track_caller]
fn assert_near(ours: &[f64], expected: &[f64]) {
    let is_near = ours.len() == expected.len() && ours.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_near, "{ours:?} for {expected:?}");
}

fn tensor_parallel() -> Plan {
    let attention = Plan::new("tp").colwise("layers.*.qkv").fused(3).heads(2).rowwise("layers.*.out_proj").heads(2);
    attention.vocab("embed").colwise("*.up").rowwise("*.down")
}

fn fully_sharded() -> Plan {
    Plan::new("dp").fully_shard("*")
}

fn two_stages() -> Plan {
    Plan::new("pp").stages(&["{embed,layers.0}", "{layers.{1,2},norm}"])
}

#[test]
fn a_script_trains_as_on_one_device_under_every_plan() -> Result<()> {
    let interleaved = Plan::new("pp").stages(&["{embed,layers.0}", "layers.1", "layers.2", "norm"]);
    type Axes = &'static [(&'static str, usize)];
    let cases: [(Axes, Vec<Plan>); 6] = [
        (&[("tp", 2)], vec![tensor_parallel()]),
        (&[("dp", 3)], vec![fully_sharded()]),
        (&[("pp", 2)], vec![two_stages()]),
        (&[("pp", 2)], vec![interleaved.recompute("layers.*")]),
        (&[("dp", 2)], vec![Plan::new("dp").recompute("layers.*")]),
        (&[("dp", 2), ("tp", 2)], vec![tensor_parallel(), fully_sharded().recompute("layers.*")]),
    ];
    let mut plain = Script::new(None, &[])?;
    let expected = plain.train()?;
    assert!(expected[2 * MICRO_BATCHES] < expected[0], "the model must learn: {expected:?}");
    for (axes, plans) in cases {
        let ranks = simulate(axes.iter().map(|it| it.1).product(), |world| {
            let mut ours = Script::new(Some(&world.mesh(axes)?), &plans)?;
            let (losses, record) = trace(|| ours.train());
            assert_near(&losses?, &expected);
            assert!(record.fallbacks().is_empty(), "{record}");
            ours.values()
        });
        for values in ranks.map_err(|error| anyhow::anyhow!("on {axes:?}: {error}"))? {
            assert_near(&values, &plain.values()?);
        }
    }
    Ok(())
}

#[test]
fn globs_name_a_scripts_own_modules_in_either_spelling() -> Result<()> {
    simulate(2, |world| {
        let mesh = world.mesh(&[("tp", 2)])?;
        let planned = |plan: Plan| Script::new(Some(&mesh), &[plan]);
        for glob in ["*.up", "layers.*.up", "layers_{0,1,2}_up"] {
            let script = planned(Plan::new("tp").colwise(glob))?;
            let names = ["layers_1_up_weight", "layers_1_up_bias", "layers_1_gate_up_weight", "layers_1_up_scale"];
            assert_eq!(names.map(|name| script.placement(name)), [Shard(0), Shard(0), Replicate, Replicate]);
        }
        let script =
            planned(Plan::new("tp").stages(&["layers.0.up", "layers_1"]).place("layers.2.up_scale", Shard(0)))?;
        let names = ["layers_0_up_bias", "layers_0_up_scale", "layers_1_norm_bias", "layers_2_up_scale"];
        assert_eq!(names.map(|name| script.placement(name)), [At(0), Replicate, At(1), Shard(0)]);
        assert_eq!(planned(Plan::new("tp").colwise("head"))?.placement("embed_weight"), Shard(0));
        let error = planned(Plan::new("tp").rowwise("*.out.proj")).err().expect("no module has that path");
        assert!(error.to_string().contains("\"layers.0.down.bias\""), "{error}");

        let mut vs = VarStore::new(Device::Cpu);
        let _modules = ["actor", "critic"].map(|name| TrainableCModule::load_data(&mut &*FIXTURE, vs.root() / name));
        Plan::new("tp").rowwise("critic.layers.*.down").apply(&mut vs, &mesh)?;
        let sharded = variables(&vs).into_iter().filter(|(_, it)| it.placements() == Some(vec![Shard(1)]));
        let expected = [0, 1, 2].map(|layer| format!("critic.layers_{layer}_down_weight"));
        assert_eq!(Vec::from_iter(sharded.map(|(name, _)| name)), expected);
        Ok(())
    })?;
    Ok(())
}

/// What rank 0 communicates in a forward pass, after calls that would have let the executor rewrite the method. With stages,
/// some come before the plan.
fn warm_forward(axis: &'static str, plan: Plan) -> Result<Trace> {
    let mut records = simulate(2, |world| {
        let (mesh, mut script) = (world.mesh(&[(axis, 2)])?, Script::new(None, &[])?);
        script.module.set_eval();
        let warm_up = |script: &Script| (0..3).try_for_each(|index| script.loss(index).map(drop));
        if axis == "pp" {
            warm_up(&script)?;
        }
        plan.apply(&mut script.vs, &mesh)?;
        script.mesh = Some(mesh);
        warm_up(&script)?;
        let (loss, record) = trace(|| script.loss(0));
        loss.map(|_| record)
    })?;
    Ok(records.remove(0))
}

#[test]
fn a_scripts_layers_are_fsdp_units_and_its_stages_send_only_their_boundary() -> Result<()> {
    let gathers = |plan| {
        Ok::<_, anyhow::Error>(warm_forward("dp", plan)?.collectives().iter().filter(|it| it.kind == AllGather).count())
    };
    // The embedding, which stays for the head, three layers, and the norm.
    assert_eq!(gathers(fully_sharded())?, 5);
    assert_eq!(gathers(fully_sharded().layers("layers"))?, 3);
    let record = warm_forward("pp", Plan::new("pp").stages(&["{layers.0,layers.1}", "layers.2"]))?;
    assert_eq!(record.collectives().iter().filter(|it| it.kind == Send).count(), 1, "{record}");
    Ok(())
}

#[test]
fn the_plan_that_is_found_for_a_script_shards_its_layers() -> Result<()> {
    simulate(2, |world| {
        let mesh = world.mesh(&[("tp", 2)])?;
        let mut ours = Script::new(Some(&mesh), &[])?;
        ours.module.set_train();
        Plan::auto("tp", &ours.vs, &mesh, || ours.loss(0).unwrap())?.apply(&mut ours.vs, &mesh)?;
        assert_eq!(
            ["layers_1_up_weight", "layers_1_down_weight"].map(|name| ours.placement(name)),
            [Shard(0), Shard(1)]
        );
        assert_near(&ours.train()?, &Script::new(None, &[])?.train()?);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_sharded_script_is_saved_by_a_checkpoint_or_once_it_is_replicated() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (file, saved) = (folder.path().join("a model.pt"), folder.path().join("checkpoint"));
    let mut plain = Script::new(None, &[])?;
    let (expected, trained) = (plain.train()?[STEPS * MICRO_BATCHES], plain.values()?);
    for (axis, plan) in [("dp", fully_sharded()), ("tp", tensor_parallel()), ("pp", two_stages())] {
        std::fs::write(&file, FIXTURE)?;
        simulate(2, |world| {
            let mesh = world.mesh(&[(axis, 2)])?;
            let mut ours = Script::new(Some(&mesh), std::slice::from_ref(&plan))?;
            ours.train()?;
            let error = ours.module.save(&file).expect_err("its weights are sharded");
            assert!(error.to_string().contains("full_tensor"), "{error}");
            assert_eq!(std::fs::read(&file)?, FIXTURE);
            checkpoint::save(&saved, &ours.vs, None, 1)?;
            let mut whole = Script::new(None, &[])?;
            copy_variables(&ours.vs, &mut whole.vs)?;
            assert_near(&whole.values()?, &trained);

            Plan::new(axis).place("*", Replicate).apply(&mut ours.vs, &mesh)?;
            Ok(ours.module.save(&file)?)
        })?;
        let (mut loaded, mut resumed) = (Script::load(&file)?, Script::new(None, &[])?);
        assert_near(&[loaded.evaluate()?], &[expected]);
        checkpoint::load(&saved, &mut resumed.vs, None)?;
        assert_near(&resumed.values()?, &trained);
    }
    Ok(())
}
