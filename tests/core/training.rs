use tch::nn::{self, Module, OptimizerConfig};
use tch::{Device, Kind, Reduction, Tensor};
use tch_dtensor::{DTensor, Plan, deferred, simulate, trace};

fn mlp(root: &nn::Path) -> impl Module + use<> {
    nn::seq()
        .add(nn::embedding(root / "embed", 11, 6, Default::default()))
        .add(nn::layer_norm(root / "norm", vec![6], Default::default()))
        .add(nn::linear(root / "up", 6, 10, Default::default()))
        .add_fn(|x| x.gelu("none"))
        .add(nn::linear(root / "down", 10, 6, Default::default()))
        .add_fn(Tensor::tanh)
        .add(nn::linear(root / "head", 6, 11, Default::default()))
}

fn plan() -> Plan {
    Plan::new("tp").vocab("embed").colwise("up").rowwise("down").colwise("head")
}

fn train(model: &impl Module, optimizer: &mut nn::Optimizer, x: &Tensor, y: &Tensor) -> Vec<f64> {
    let step = |_| {
        let loss = model.forward(x).flatten(0, 1).cross_entropy_loss::<Tensor>(
            &y.flatten(0, 1),
            None,
            Reduction::Mean,
            -100,
            0.0,
        );
        optimizer.backward_step_clip_norm(&loss, 0.5);
        f64::try_from(&loss).unwrap()
    };
    (0..4).map(step).collect()
}

#[test]
fn tchs_optimizers_give_one_devices_losses_under_every_plan() {
    type Build = fn(&nn::VarStore) -> nn::Optimizer;
    let optimizers: [Build; 4] = [
        |vs| nn::AdamW::default().build(vs, 1e-2).unwrap(),
        |vs| nn::Adam { wd: 0.1, amsgrad: true, ..Default::default() }.build(vs, 1e-2).unwrap(),
        |vs| nn::Sgd { momentum: 0.9, wd: 0.1, nesterov: true, ..Default::default() }.build(vs, 1e-1).unwrap(),
        |vs| nn::RmsProp { momentum: 0.5, centered: true, ..Default::default() }.build(vs, 1e-3).unwrap(),
    ];
    for (dp, tp, fully) in [(1, 1, false), (1, 2, false), (1, 4, false), (2, 2, false), (2, 2, true), (3, 1, true)] {
        simulate(dp * tp, |world| {
            let mesh = world.mesh(&[("dp", dp), ("tp", tp)])?;
            for build in optimizers {
                let (mut vs, plain_vs) = (nn::VarStore::new(Device::Cpu), nn::VarStore::new(Device::Cpu));
                let (model, plain) = (deferred(|| mlp(&vs.root())), mlp(&plain_vs.root()));
                plan().apply(&mut vs, &mesh)?;
                if fully {
                    Plan::new("dp").fully_shard("*").apply(&mut vs, &mesh)?;
                }
                for (name, mut variable) in
                    plain_vs.variables().into_iter().collect::<std::collections::BTreeMap<_, _>>()
                {
                    tch::no_grad(|| variable.copy_(&vs.variables()[&name].full_tensor().unwrap()));
                }
                let x = (Tensor::arange(15, (Kind::Int64, Device::Cpu)) * 7).remainder(11).view([5, 3]);
                let y = (&x * 3i64 + 1i64).remainder(11);
                let (shard_x, shard_y) = (mesh.shard_batch(&x, "dp")?, mesh.shard_batch(&y, "dp")?);
                let (losses, record) = trace(|| train(&model, &mut build(&vs), &shard_x, &shard_y));
                assert!(record.fallbacks().is_empty(), "{record}");
                for (ours, expected) in losses.iter().zip(train(&plain, &mut build(&plain_vs), &x, &y)) {
                    assert!((ours - expected).abs() < 1e-4, "{ours} for {expected} on dp {dp} x tp {tp}");
                }
            }
            Ok(())
        })
        .unwrap();
    }
}
