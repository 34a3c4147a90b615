//! tch's own models, unedited, on a sharded batch.

mod reinforce;
mod script;

use anyhow::Result;
use tch::nn::{self, ModuleT, OptimizerConfig, RNN};
use tch::{Device, Kind, Tensor};
use tch_dtensor::{CollectiveKind, DTensor, Plan, simulate, trace};

type Model = Box<dyn Fn(&Tensor, bool) -> Tensor>;

/// Values that depend on no generator, which the ranks and the other tests would share.
fn wave(shape: &[i64], phase: f64) -> Tensor {
    let steps = Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu));
    (steps.square() * 0.37 + phase).sin().view(shape)
}

fn sorted_variables(vs: &nn::VarStore) -> Vec<(String, Tensor)> {
    let mut variables: Vec<_> = vs.variables().into_iter().collect();
    variables.sort_by(|a, b| a.0.cmp(&b.0));
    variables
}

fn build(model: fn(&nn::Path) -> Model, kind: Kind) -> (nn::VarStore, Model) {
    let mut vs = nn::VarStore::new(Device::Cpu);
    let model = model(&vs.root());
    vs.set_kind(kind);
    for (index, (_, mut variable)) in sorted_variables(&vs).into_iter().enumerate() {
        if variable.requires_grad() {
            let fan_in = variable.numel() as f64 / variable.size()[0] as f64;
            tch::no_grad(|| variable.copy_(&(wave(&variable.size(), index as f64) / fan_in.sqrt())));
        }
    }
    (vs, model)
}

/// The losses of two steps and then of an evaluation, which reads the running statistics.
fn train(vs: &nn::VarStore, model: &Model, x: &Tensor, y: &Tensor) -> Result<Vec<f64>> {
    let mut optimizer = nn::Sgd::default().build(vs, 1e-3)?;
    let step = |training| {
        let loss = model(x, training).cross_entropy_for_logits(y);
        if training {
            optimizer.backward_step(&loss);
        }
        Ok(f64::try_from(&loss)?)
    };
    [true, true, false].into_iter().map(step).collect()
}

/// Trains on `ranks` shards of a batch of `shape`, and compares the losses and every variable with one device's.
fn check(model: fn(&nn::Path) -> Model, shape: &[i64], ranks: usize, kind: Kind) -> Result<()> {
    let tolerance = if kind == Kind::Double { 1e-7 } else { 1e-4 };
    let batch = || (wave(shape, 0.5).to_kind(kind), Tensor::arange(shape[0], (Kind::Int64, Device::Cpu)).remainder(3));
    let (plain_vs, plain) = build(model, kind);
    let expected = train(&plain_vs, &plain, &batch().0, &batch().1)?;
    assert!(expected[1] < expected[0], "the model must learn for the comparison to mean anything: {expected:?}");

    let outcomes = simulate(ranks, |world| {
        let mesh = world.mesh(&[("dp", ranks)])?;
        let (mut vs, model) = build(model, kind);
        Plan::new("dp").apply(&mut vs, &mesh)?;
        let (x, y) = (mesh.shard_batch(&batch().0, "dp")?, mesh.shard_batch(&batch().1, "dp")?);
        let (losses, record) = trace(|| train(&vs, &model, &x, &y));
        assert!(record.fallbacks().is_empty(), "{record}");
        assert!(record.collectives().iter().all(|it| it.kind == CollectiveKind::AllReduce), "{record}");
        let whole = |(_, variable): &(String, Tensor)| variable.detach().full_tensor();
        Ok((losses?, sorted_variables(&vs).iter().map(whole).collect::<Result<Vec<_>, _>>()?))
    })?;
    for (losses, variables) in outcomes {
        for (ours, expected) in losses.iter().zip(&expected) {
            assert!((ours - expected).abs() < tolerance * expected.max(1.0), "a loss of {ours} for {expected}");
        }
        for (ours, (name, expected)) in variables.iter().zip(sorted_variables(&plain_vs)) {
            assert!(ours.allclose(&expected, tolerance, tolerance, false), "{name} differs");
        }
    }
    Ok(())
}

#[test]
fn resnet18_gives_one_devices_losses_weights_and_running_statistics() -> Result<()> {
    let resnet = |root: &nn::Path| -> Model {
        let net = tch::vision::resnet::resnet18(root, 3);
        Box::new(move |x, training| net.forward_t(x, training))
    };
    // Batch norm over a handful of values magnifies rounding, so this runs in f64.
    check(resnet, &[5, 3, 33, 16], 2, Kind::Double)
}

/// A GPU reaches this op through `batch_norm`. A DTensor never runs it, so the route can be checked without one.
#[test]
fn cudnns_batch_norm_takes_global_statistics() -> Result<()> {
    simulate(2, |world| {
        let mesh = world.mesh(&[("dp", 2)])?;
        let (x, weight, none) = (wave(&[5, 3, 2], 0.0), wave(&[3], 1.0), None::<&Tensor>);
        let ours = mesh.shard_batch(&x, "dp")?.cudnn_batch_norm(&weight, none, none, none, true, 0.1, 1e-5).0;
        let expected = x.batch_norm(Some(&weight), none, none, none, true, 0.1, 1e-5, false);
        assert!(ours.full_tensor()?.allclose(&expected, 1e-9, 1e-9, false));
        Ok(())
    })?;
    Ok(())
}

fn config() -> nn::RNNConfig {
    nn::RNNConfig { num_layers: 2, bidirectional: true, ..Default::default() }
}

fn classifier(root: &nn::Path, rnn: impl RNN + 'static) -> Model {
    let head = nn::linear(root / "head", 8, 3, Default::default());
    Box::new(move |x, _| rnn.seq(x).0.select(1, -1).apply(&head))
}

#[test]
fn an_lstm_gives_one_devices_losses_on_uneven_and_empty_shards() -> Result<()> {
    let lstm = |root: &nn::Path| classifier(root, nn::lstm(root / "lstm", 3, 4, config()));
    check(lstm, &[5, 6, 3], 2, Kind::Float)?;
    check(lstm, &[4, 6, 3], 3, Kind::Float)
}

#[test]
fn a_gru_gives_one_devices_losses_on_uneven_and_empty_shards() -> Result<()> {
    let gru = |root: &nn::Path| classifier(root, nn::gru(root / "gru", 3, 4, config()));
    check(gru, &[5, 6, 3], 2, Kind::Float)?;
    check(gru, &[4, 6, 3], 3, Kind::Float)
}
