//! Cross-entropy, forward and backward, with 50,257 classes split over two processes.
//!
//! `-- --footprint [ID]` times nothing and prints a JSON line per workload instead: its collectives, and the peak
//! memory that it adds to the larger rank, gradients included.
//!
//! The fused head is slower than `linear` and the loss because its chunks are small. Here a chunk has 80 rows, and each of the
//! 52 chunks reads the whole weight twice and adds to its whole gradient. On an Intel Skylake, MKL's products and their packing
//! take 85% of the call. Products of 80 rows run at 0.76 to 0.88 of a large product's rate. Those of 192 rows reach 0.9 to 1,
//! but their logits take more than the eighth of the memory that `scripts/bench --check` allows.

mod support;

use anyhow::Result;
use support::{Wanted, lazily};
use tch::{Device, Kind, Reduction, Tensor};
use tch_dtensor::{DTensor, LossOptions, Mesh, Placement, World, launch, linear_cross_entropy, trace};

const CLASSES: i64 = 50_257;
const FEATURES: i64 = 768;

struct Workload {
    id: &'static str,
    tokens: i64,
    kind: Kind,
    /// Whether the inputs are hidden states and a weight, rather than logits.
    head: bool,
    loss: fn(&[Tensor], &Tensor) -> Tensor,
}

const LOSS: Workload = Workload {
    id: "loss/1024x50257",
    tokens: 1024,
    kind: Kind::Float,
    head: false,
    loss: |x, y| cross_entropy(&x[0], y),
};
const HEAD: Workload = Workload { tokens: 4096, head: true, ..LOSS };
const WORKLOADS: [Workload; 6] = [
    LOSS,
    Workload { id: "loss/1024x50257/for_logits", loss: |x, y| x[0].cross_entropy_for_logits(y), ..LOSS },
    Workload { id: "loss/1024x50257/bf16", kind: Kind::BFloat16, ..LOSS },
    Workload { id: "loss/10240x50257", tokens: 10_240, ..LOSS },
    Workload {
        id: "head_loss/fused",
        loss: |x, y| linear_cross_entropy(&x[0], &x[1], None, y, &LossOptions::default()).unwrap(),
        ..HEAD
    },
    Workload { id: "head_loss/separate", loss: |x, y| cross_entropy(&x[0].linear::<Tensor>(&x[1], None), y), ..HEAD },
];

fn cross_entropy(logits: &Tensor, target: &Tensor) -> Tensor {
    logits.cross_entropy_loss::<Tensor>(target, None, Reduction::Mean, -100, 0.0)
}

fn own_classes(mesh: &Mesh) -> i64 {
    (CLASSES + 1) / 2 - mesh.coordinate("tp").unwrap() as i64
}

impl Workload {
    /// One forward and backward pass, on inputs that are made now and with no large temporary that it could reuse.
    fn prepare(&self, mesh: &Mesh) -> impl Fn() + use<> {
        tch::manual_seed(0);
        let target = Tensor::randint(CLASSES, [self.tokens], (Kind::Int64, Device::Cpu));
        let normal = |shape: [i64; 2], deviation, placement| {
            let local = Tensor::empty(shape, (self.kind, Device::Cpu)).normal_(0.0, deviation);
            Tensor::from_local(&local, mesh, &[placement]).unwrap()
        };
        let inputs = match self.head {
            true => vec![
                normal([self.tokens, FEATURES], 1.0, Placement::Replicate),
                normal([own_classes(mesh), FEATURES], 0.02, Placement::Shard(0)),
            ],
            false => vec![normal([self.tokens, own_classes(mesh)], 1.0, Placement::Shard(1))],
        };
        let loss = self.loss;
        move || {
            // New leaves start with no gradient, as after `grad = None` in PyTorch.
            let leaves: Vec<_> = inputs.iter().map(|input| input.detach().set_requires_grad(true)).collect();
            loss(&leaves, &target).backward();
        }
    }

    fn footprint(&self, world: &World) -> Result<()> {
        tch::set_num_threads(1);
        let mesh = world.mesh(&[("tp", 2)])?;
        // A one-token pass loads the code, whose pages are not the workload's.
        Self { tokens: 1, head: false, ..LOSS }.prepare(&mesh)();
        let pass = self.prepare(&mesh);
        let mut collectives = 0;
        let bytes = support::added_peak(world, || {
            collectives = trace(&pass).1.collectives().len();
            pass();
        })?;
        if world.rank() == 0 {
            let shard = self.tokens * own_classes(&mesh);
            let shards = bytes as f64 / (shard as usize * self.kind.elt_size_in_bytes()) as f64;
            let line = serde_json::json!({
                "name": self.id, "collectives": collectives, "extra_bytes": bytes, "extra_shards": shards,
            });
            println!("{line}");
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    match support::footprint_wanted(&WORKLOADS, |it| it.id)? {
        Wanted::One(workload) => Ok(launch(2, |world| workload.footprint(&world))?),
        Wanted::Done => Ok(()),
        Wanted::Times => support::run(2, |world, bench| {
            let mesh = world.mesh(&[("tp", 2)])?;
            let [losses @ .., fused, separate] = &WORKLOADS;
            losses.iter().for_each(|workload| bench.time_slow(workload.id, lazily(|| workload.prepare(&mesh))));
            bench.time_beside::<11>(fused.id, lazily(|| fused.prepare(&mesh)), lazily(|| separate.prepare(&mesh)));
            Ok(())
        }),
    }
}
