//! A small model with all that a closure may touch, which runs in a pipeline or in a plain loop.

use serde_json::Value;
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Tensor, no_grad};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{DTensor, Mesh, Plan, Trace, World, simulate, variables};

use crate::support::{assert_same, values};

pub const MICRO_BATCHES: usize = 5;

/// Four layers for the stages, and tensors that are on no stage.
pub struct Program {
    pub vs: nn::VarStore,
    pub layers: [Tensor; 4],
    pub norm: nn::BatchNorm,
    /// A variable that no stage names.
    pub free: Tensor,
    /// A variable in a store of its own, which is replicated.
    pub critic: (nn::VarStore, Tensor, nn::Optimizer),
    pub plain_leaf: Tensor,
    pub plain_buffer: Tensor,
    pub sgd: nn::Optimizer,
    pub adamw: AdamW,
    /// What the closure has kept from an earlier micro-batch, and what it has seen.
    pub kept: Tensor,
    pub seen: Vec<Tensor>,
    pub mesh: Option<Mesh>,
}

/// Gives a micro-batch's loss.
pub type Body = fn(&mut Program, usize) -> Tensor;

impl Program {
    pub fn new(mesh: Option<&Mesh>, plans: &[Plan]) -> Self {
        let (mut vs, mut critic) = (nn::VarStore::new(Device::Cpu), nn::VarStore::new(Device::Cpu));
        let layers = ["a", "b", "c", "d"].map(|name| (vs.root() / name).zeros("weight", &[4, 4]));
        let (free, norm) =
            (vs.root().zeros("free", &[4, 4]), nn::batch_norm1d(vs.root() / "b" / "norm", 4, Default::default()));
        let score = critic.root().ones("score", &[4]);
        vs.double();
        critic.double();
        for (seed, (name, mut variable)) in (0..).zip(variables(&vs)) {
            let values = values(&variable.size(), seed) / 2;
            no_grad(|| variable.copy_(&if name.ends_with("var") { values.abs() + 1 } else { values }));
        }
        if let Some(mesh) = mesh {
            plans.iter().for_each(|plan| plan.apply(&mut vs, mesh).unwrap());
            Plan::new("pp").apply(&mut critic, mesh).unwrap();
        }
        let sgd = |vs| nn::Sgd { momentum: 0.5, ..Default::default() }.build(vs, 0.25).unwrap();
        let (sgd, critic_sgd) = (sgd(&vs), sgd(&critic));
        Self {
            adamw: AdamW::new(&vs, nn::AdamW::default().eps(1e-3), 0.05).unwrap(),
            critic: (critic, score, critic_sgd),
            plain_leaf: values(&[4], 40).set_requires_grad(true),
            plain_buffer: values(&[4], 41),
            kept: Tensor::new(),
            seen: Vec::new(),
            mesh: mesh.cloned(),
            vs,
            layers,
            norm,
            free,
            sgd,
        }
    }

    pub fn batch(&self, index: usize) -> Tensor {
        let batch = values(&[4, 4], 20 + index as u64);
        self.mesh.as_ref().and_then(|it| it.shard_batch(&batch, "dp").ok()).unwrap_or(batch)
    }

    pub fn front(&self, index: usize) -> Tensor {
        self.batch(index).mm(&self.free).mm(&self.layers[0]).tanh().mm(&self.layers[1]).tanh()
    }

    /// The last stage reads the first layer too.
    pub fn back(&self, hidden: &Tensor) -> Tensor {
        hidden.mm(&self.layers[2]).tanh().mm(&self.layers[3]).mm(&self.layers[0].tr()).square().mean(None)
    }

    pub fn loss(&self, index: usize) -> Tensor {
        self.back(&self.front(index))
    }

    pub fn passes(&mut self, body: Body) -> Vec<f64> {
        let Some(mesh) = self.mesh.clone() else {
            let losses = (0..MICRO_BATCHES).map(|index| body(self, index)).inspect(Tensor::backward);
            return losses.map(|loss| loss.double_value(&[])).collect();
        };
        mesh.pipeline("pp", MICRO_BATCHES, |index| body(self, index)).unwrap()
    }

    /// All that two steps leave. The second begins with gradients that are zero, where the first has none.
    pub fn outcome(mut self, body: Body) -> Vec<Tensor> {
        for _ in 0..2 {
            let losses = self.passes(body);
            self.seen.push(Tensor::from_slice(&losses));
            self.adamw.step().unwrap();
            let stores = [&self.vs, &self.critic.0].into_iter().flat_map(variables).map(|(_, it)| it);
            for mut leaf in stores.chain([self.plain_leaf.shallow_clone()]) {
                let state = [leaf.grad(), leaf.detach()].into_iter().filter(Tensor::defined);
                self.seen.extend(state.map(|it| it.full_tensor().unwrap().copy()));
                leaf.zero_grad();
            }
        }
        self.seen
    }
}

pub fn stages(count: usize) -> Plan {
    Plan::new("pp").stages([&["{a,b}", "{c,d}"][..], &["a", "b", "{c,d}"], &["a", "b", "c", "d"]][count - 2])
}

pub type Setup = (&'static [(&'static str, usize)], Vec<Plan>);

pub fn on_setup<T: Send>((axes, plans): &Setup, f: impl Fn(Program) -> T + Sync) -> tch_dtensor::Result<Vec<T>> {
    let rank = |world: World| Ok(f(Program::new(Some(&world.mesh(axes)?), plans)));
    simulate(axes.iter().map(|it| it.1).product(), rank)
}

pub fn assert_like_a_loop(setups: &[Setup], bodies: &[(&str, Body)]) {
    for &(name, body) in bodies {
        for setup in setups {
            let what = format!("{name} on {:?}", setup.0);
            let compare = |program: Program| {
                let (ours, expected) = (program.outcome(body), Program::new(None, &[]).outcome(body));
                assert_eq!(ours.len(), expected.len(), "{what}");
                for (index, (ours, expected)) in ours.iter().zip(&expected).enumerate() {
                    assert_same(ours, expected, &format!("tensor {index}"));
                }
            };
            on_setup(setup, compare).unwrap_or_else(|error| panic!("{what}: {error}"));
        }
    }
}

/// Three stages on three ranks, and four on two.
pub fn both_schedules() -> [Setup; 2] {
    [(&[("pp", 3)], vec![stages(3)]), (&[("pp", 2)], vec![stages(4)])]
}

/// The passes of a rank of `ranks` in a timeline, as in `f1.2` for micro-batch 1 on stage 2.
pub fn passes_of(record: &Trace, rank: u64, ranks: u64) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    record.save_timeline(&file).unwrap();
    let timeline: Value = serde_json::from_reader(file).unwrap();
    let is_own = |pass: &&Value| pass["args"]["stage"].as_u64().is_some_and(|stage| stage % ranks == rank);
    let mut passes = Vec::from_iter(timeline["traceEvents"].as_array().unwrap().iter().filter(is_own));
    passes.sort_by(|a, b| a["ts"].as_f64().unwrap().total_cmp(&b["ts"].as_f64().unwrap()));
    let name = |it: &Value| {
        format!("{}{}.{}", &it["cat"].as_str().unwrap()[..1], it["args"]["micro_batch"], it["args"]["stage"])
    };
    Vec::from_iter(passes.into_iter().map(name)).join(" ")
}
