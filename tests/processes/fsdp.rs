//! What fully sharded layers keep in memory, and what travels while they compute.

use std::fs;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use serde_json::Value;
use tch::nn::{self, Module, OptimizerConfig, RNN};
use tch::{Device, Kind, Tensor};
use tch_dtensor::CollectiveKind::{AllGather, ReduceScatter};
use tch_dtensor::{DTensor, Plan, World, autocast, deferred, release_memory, trace, variables};

use crate::job::{Job, Mode};
use crate::trial;

const LAYERS: usize = 12;
/// A weight takes 2 MiB.
const SHAPE: [i64; 2] = [1024, 512];

pub fn trials() -> Vec<Trial> {
    let overlapped = |mode, switch| {
        Job::start(mode, "fsdp: overlap", &[("TCH_DTENSOR_OVERLAP", switch)]).succeeds().printed("overlapped")
    };
    vec![
        trial("nothing stays gathered after its layer", || {
            Job::start(Mode::Launched, "fsdp: memory", &[]).succeeds();
        }),
        trial("units travel during computation between hosts only", move || {
            // All gathers but each pass's first, and the scatters during which any other collective is left to begin.
            assert_eq!(overlapped(Mode::TwoHosts, "1"), ["3+3+2"; 4]);
            assert_eq!(overlapped(Mode::TwoHosts, "0"), ["0+0+0"; 4]);
            assert_eq!(overlapped(Mode::Launched, "1"), ["0+0+0"; 4]);
        }),
    ]
}

pub fn run(scenario: &str, world: &World) -> Result<()> {
    if scenario == "memory" { memory(world) } else { overlap(world) }
}

/// In MiB, without what the allocator keeps.
pub fn resident() -> Result<f64> {
    release_memory();
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).context("no RssAnon")?;
    Ok(line.trim().trim_end_matches(" kB").parse::<f64>()? / 1024.0)
}

fn memory(world: &World) -> Result<()> {
    type Layer = Box<dyn Fn(&Tensor) -> Tensor>;
    fn with_weight(path: nn::Path, usage: fn(&Tensor, &Tensor) -> Tensor) -> Layer {
        let weight = path.randn("weight", &SHAPE, 0.0, 0.03);
        Box::new(move |x| usage(x, &weight).view([-1, 2, SHAPE[1]]).mean_dim(1, false, Kind::Float))
    }
    fn by_chunks(x: &Tensor, weight: &Tensor) -> Tensor {
        Tensor::cat(&Vec::from_iter(weight.chunk(4, 0).iter().map(|it| x.linear(it, None::<Tensor>))), 1)
    }
    type Build = fn(nn::Path) -> Layer;
    let builds: [(&str, Build); 6] = [
        ("linear", |path| with_weight(path, |x, w| x.linear(w, None::<Tensor>))),
        ("chunks", |path| with_weight(path, by_chunks)),
        ("an index", |path| with_weight(path, |x, w| x.mm(&w.view([2, 512, 512]).get(1)).repeat([1, 2]))),
        ("a cast", |path| with_weight(path, |x, w| autocast(Kind::BFloat16, || x.linear(w, None::<Tensor>)))),
        ("casts of chunks", |path| with_weight(path, |x, w| autocast(Kind::BFloat16, || by_chunks(x, w)))),
        ("a recurrent layer", |path| {
            let gru = nn::gru(path, SHAPE[1], SHAPE[1] / 2, Default::default());
            Box::new(move |x| gru.seq(&x.unsqueeze(1)).0.squeeze_dim(1).repeat([1, 2]))
        }),
    ];
    let mesh = world.mesh(&[("dp", world.size())])?;
    for (name, build) in builds {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let layers = deferred(|| Vec::from_iter((0..LAYERS).map(|index| build(vs.root() / index))));
        Plan::new("dp").fully_shard("*").apply(&mut vs, &mesh)?;
        let x = mesh.shard_batch(&Tensor::ones([4, SHAPE[1]], (Kind::Float, Device::Cpu)), "dp")?;
        let loss = || layers.iter().fold(x.shallow_clone(), |x, layer| layer(&x)).sum(None);
        loss().backward();
        let before = resident()?;
        let loss = loss();
        let kept = resident()? - before;
        // Gathered, the weights take 24 MiB and their casts 12. A rank's shards of the casts take 3, and the last layer stays.
        ensure!(kept < 7.0, "with {name}, forward keeps {kept} MiB");
        loss.backward();
    }
    Ok(())
}

fn overlap(world: &World) -> Result<()> {
    let mesh = world.mesh(&[("dp", 2), ("tp", 2)])?;
    let build = || {
        tch::manual_seed(0);
        let vs = nn::VarStore::new(Device::Cpu);
        let layer = |index: usize| nn::linear(vs.root() / index, 15, 15, Default::default());
        // The barrier marks in the trace when a layer computes.
        let activation = |world: World| move |x: &Tensor| world.barrier().map(|()| x.tanh()).unwrap();
        let model = (0..4).fold(nn::seq(), |model, index| model.add(layer(index)).add_fn(activation(world.clone())));
        let optimizer = nn::Sgd::default().build(&vs, 0.1);
        (vs, model, optimizer)
    };
    let ((mut vs, model, optimizer), (plain_vs, plain, plain_optimizer)) = (build(), build());
    let (mut optimizer, mut plain_optimizer) = (optimizer?, plain_optimizer?);
    Plan::new("tp").colwise("{0,2}").rowwise("{1,3}").apply(&mut vs, &mesh)?;
    Plan::new("dp").fully_shard("*").apply(&mut vs, &mesh)?;
    let x = Tensor::randn([5, 15], (Kind::Float, Device::Cpu));
    let rows = mesh.shard_batch(&x, "dp")?.set_requires_grad(true);
    let mut step = || {
        plain_optimizer.backward_step(&plain.forward(&x).square().sum(None));
        let ((), record) = trace(|| optimizer.backward_step(&model.forward(&rows).square().sum(None)));
        // A pass that stops early leaves a unit on its way.
        let _ = model.forward_all(&rows, Some(2));
        record
    };
    let _ = [step(), step()];
    model.forward(&rows).sum(None).backward();
    let record = step();
    for ((name, ours), (_, expected)) in variables(&vs).iter().zip(variables(&plain_vs)) {
        ensure!(ours.full_tensor()?.allclose(&expected, 1e-5, 1e-5, false), "{name} is wrong");
    }

    // A unit overlaps if another collective begins while it travels.
    let all = record.collectives();
    let count = |kind, backward| {
        let units = all.iter().filter(|it| (it.kind, it.backward, &*it.axis) == (kind, backward, "dp"));
        units
            .filter(|it| {
                it.waited < it.time
                    && all.iter().any(|other| it.start < other.start && other.start < it.start + it.time)
            })
            .count()
    };
    println!("overlapped={}+{}+{}", count(AllGather, false), count(AllGather, true), count(ReduceScatter, true));
    let file = tempfile::NamedTempFile::new()?;
    record.save_timeline(file.path())?;
    let timeline: Value = serde_json::from_str(&fs::read_to_string(file.path())?)?;
    let events = timeline["traceEvents"].as_array().context("no events")?;
    let in_background = events.iter().filter(|it| it["ph"] == "X" && it["tid"] != world.rank()).count();
    ensure!(in_background == all.iter().filter(|it| it.waited < it.time).count());
    Ok(())
}
