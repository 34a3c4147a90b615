//! The products that other CPUs get. A process chooses them once, so each choice is a job.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use tch::{Device, Kind, Reduction, Tensor};
use tch_dtensor::Placement::{Replicate, Shard};
use tch_dtensor::{DTensor, LossOptions, Mesh, Placement, World, autocast, linear_cross_entropy};

use crate::job::{Job, Mode};
use crate::trial;

pub fn trials() -> Vec<Trial> {
    let job = |variables: &[_]| Job::start(Mode::Launched, "kernels: products", variables);
    let on = ("TCH_DTENSOR_ONEDNN", "1");
    let mut trials = Vec::from(["DEFAULT", "AVX2"].map(|isa| {
        trial(format!("products on oneDNN with {isa} instructions match plain tch"), move || {
            let calls = |switch| {
                let job = job(&[switch, ("ONEDNN_MAX_CPU_ISA", isa), ("ONEDNN_VERBOSE", "1")]).succeeds();
                job.stdout().lines().filter(|line| line.contains(",exec,") && line.contains("src:f32")).count()
            };
            assert!(calls(on) > calls(("TCH_DTENSOR_ONEDNN", "0")) + 50);
        })
    }));
    trials.push(trial("large products on AMD's kernel match plain tch", move || {
        let variables = [("TCH_DTENSOR_CPU", "amd,no-narrow"), ("TCH_DTENSOR_ONEDNN", "0")];
        Job::start(Mode::Launched, "kernels: large products", &variables).succeeds();
    }));
    trials.push(trial("a bad TCH_DTENSOR_ONEDNN is refused", move || {
        job(&[("TCH_DTENSOR_ONEDNN", "yes")]).fails(None, &["TCH_DTENSOR_ONEDNN", "0 or 1"]);
    }));
    trials
}

type Layer = fn(&[Tensor; 3]) -> Tensor;

/// Each takes `[10, 40]`, `[70, 40]` and `[70]`.
const LAYERS: [(&str, Layer); 7] = [
    ("mm", |[x, w, _]| x.mm(&w.tr())),
    ("addmm", |[x, w, b]| x.linear(w, Some(b))),
    ("strided", |[x, w, _]| x.slice(1, 0, 40, 2).mm(&w.narrow(1, 3, 20).tr())),
    ("bmm", |[x, w, _]| x.view([10, 2, 20]).transpose(0, 1).bmm(&w.view([70, 2, 20]).permute([1, 2, 0]))),
    ("broadcast", |[x, w, _]| x.narrow(1, 0, 1).expand([10, 40], false).mm(&w.tr())),
    ("attention", |[x, w, _]| {
        let (q, k) = (x.view([10, 1, 5, 8]), w.narrow(0, 0, 10).view([10, 1, 5, 8]));
        Tensor::scaled_dot_product_attention(&q, &k, &k, None::<Tensor>, 0.0, true, None, false)
    }),
    ("head", |[x, w, b]| cross_entropy(x, w, b, &(Tensor::arange(10, (Kind::Int64, Device::Cpu)) * 7))),
];

/// By plain tch in f64, and otherwise by the fused head.
fn cross_entropy(x: &Tensor, w: &Tensor, b: &Tensor, target: &Tensor) -> Tensor {
    match x.kind() {
        Kind::Double => x.linear(w, Some(b)).cross_entropy_loss::<Tensor>(target, None, Reduction::Mean, -100, 0.0),
        _ => linear_cross_entropy(x, w, Some(b), target, &LossOptions::default()).unwrap(),
    }
}

/// Products that are large enough for the crate's own kernel, on several threads.
pub fn run_large(world: &World) -> Result<()> {
    tch::set_num_threads(3);
    let mesh = world.mesh(&[("dp", world.size())])?;
    let values =
        |shape: &[i64]| Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu)).sin().view(shape);
    let operands = [values(&[4, 2, 130, 300]), values(&[301, 300]) / 16, values(&[301])];
    let layers: [Layer; 3] = [
        |[x, w, b]| x.linear(w, Some(b)),
        |[x, w, _]| x.flatten(0, 1).bmm(&w.tr().expand([8, -1, -1], false)),
        |[x, w, b]| {
            cross_entropy(&x.flatten(0, 2), w, b, &Tensor::arange(1040, (Kind::Int64, Device::Cpu)).remainder(301))
        },
    ];
    for (index, layer) in layers.into_iter().enumerate() {
        compare(&format!("layer {index}"), layer, &operands, &mesh, [&[Shard(0)], &[Replicate], &[Replicate]])?;
    }
    Ok(())
}

pub fn run(world: &World) -> Result<()> {
    let mesh = world.mesh(&[("dp", 2), ("tp", 2)])?;
    let placements = [&[Shard(0), Replicate][..], &[Replicate, Shard(0)], &[Replicate, Shard(0)]];
    let operands = [&[10, 40][..], &[70, 40], &[70]].map(|shape| {
        (Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu)) * shape[0]).sin().view(shape) / 2
    });
    LAYERS.into_iter().try_for_each(|(name, layer)| compare(name, layer, &operands, &mesh, placements))
}

/// Compares a layer in f32 and in bf16 with plain tch on its f64 operands.
fn compare(name: &str, layer: Layer, operands: &[Tensor; 3], mesh: &Mesh, placements: [&[Placement]; 3]) -> Result<()> {
    // The result and the gradients in one row.
    let outcome = |layer: Layer, operands: [Tensor; 3], kind| -> Result<Tensor> {
        let operands = operands.map(|it| it.detach().set_requires_grad(true));
        let result = autocast(kind, || layer(&operands));
        result.square().sum(None).backward();
        let parts = operands.iter().map(Tensor::grad).filter(Tensor::defined).chain([result]);
        let parts = parts.map(|it| Ok(it.full_tensor()?.flatten(0, -1).to_kind(Kind::Double)));
        Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0))
    };
    let expected = outcome(layer, operands.each_ref().map(Tensor::copy), Kind::Float)?;
    for (kind, tolerance) in [(Kind::Float, 1e-5), (Kind::BFloat16, 3e-2)] {
        let place = |index: usize| operands[index].to_kind(Kind::Float).distribute(mesh, placements[index]);
        let ours = outcome(layer, [place(0)?, place(1)?, place(2)?], kind)?;
        let error = f64::try_from((ours - &expected).norm() / expected.norm())?;
        ensure!(error < tolerance, "{name} in {kind:?} is {error} off");
    }
    Ok(())
}
