//! The training loop. The same code runs on one device and on each rank.

use std::path::Path;

use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Tensor};
use tch_dtensor::{DTensor, Mesh, Plan, World, optim, recompute, variables};

use super::habits::Hook;
use super::model::{Batch, Model};
use super::program::{Program, Update};

pub const STEPS: usize = 3;

/// The places in the loop at which a habit can act, in their order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// The plans are applied, and the optimizer exists.
    Planned,
    /// A micro-batch begins, and `run.batch` is not yet sharded. From here to `Loss` is a pipeline's closure.
    Loaded,
    /// `run.hidden` is the first block's input.
    Embedded,
    /// `run.hidden` is the first block's output.
    Hidden,
    /// `run.loss` is ready for backward.
    Loss,
    /// All of a step's backward passes are done.
    Gradients,
    /// The optimizer has taken its step.
    Updated,
}

pub enum Optimizer {
    Tch(nn::Optimizer),
    Sharded(optim::AdamW),
}

/// What a program computed, by name: a shape with its values, or `None` for an undefined tensor.
pub type Numbers = Vec<(String, Option<(Vec<i64>, Vec<f64>)>)>;

/// The state of one rank's loop, or of one device's. Habits read and change it.
pub struct Run<'a> {
    pub program: &'a Program<'a>,
    /// `None` on one device.
    pub mesh: Option<Mesh>,
    pub world: Option<&'a World>,
    /// A folder that all ranks see.
    pub folder: &'a Path,
    pub vs: nn::VarStore,
    pub model: Model,
    pub optimizer: Optimizer,
    pub step: usize,
    /// Of the micro-batch.
    pub index: usize,
    pub batch: Batch,
    pub hidden: Tensor,
    pub loss: Tensor,
    pub shards_targets: bool,
    /// Whether each variable's own `zero_grad` replaces the optimizer's.
    pub zeroes_each_gradient: bool,
    is_tracing: bool,
    kept: Vec<(String, Tensor)>,
}

impl Optimizer {
    fn new(vs: &nn::VarStore, update: Update, is_on_mesh: bool) -> Self {
        // With the usual `eps`, a gradient that is zero but for rounding would move its variable.
        let adamw = nn::AdamW { wd: 0.5, eps: 1e-2, ..Default::default() };
        Self::Tch(match update {
            Update::Sgd => nn::Sgd::default().build(vs, 0.1).unwrap(),
            Update::Momentum => nn::Sgd { momentum: 0.9, wd: 0.1, ..Default::default() }.build(vs, 0.05).unwrap(),
            Update::ShardedAdamW if is_on_mesh => return Self::Sharded(optim::AdamW::new(vs, adamw, 0.02).unwrap()),
            Update::TchAdamW | Update::ShardedAdamW => adamw.build(vs, 0.02).unwrap(),
        })
    }

    pub fn step(&mut self) {
        match self {
            Self::Tch(it) => it.step(),
            Self::Sharded(it) => it.step().unwrap(),
        }
    }

    fn zero_grad(&mut self) {
        match self {
            Self::Tch(it) => it.zero_grad(),
            Self::Sharded(it) => it.zero_grad(),
        }
    }
}

/// What habits use.
impl Run<'_> {
    /// 0 on one device.
    pub fn rank(&self) -> usize {
        self.world.map_or(0, World::rank)
    }

    pub fn variable(&self, name: &str) -> Tensor {
        self.vs.variables()[name].shallow_clone()
    }

    pub fn values(&self, shape: &[i64], seed: u64) -> Tensor {
        self.program.model.values(shape, seed)
    }

    /// The same choice on every rank, and on one device.
    pub fn one_of<T, const N: usize>(&self, variants: [T; N]) -> T {
        variants.into_iter().nth(self.program.variant % N).unwrap()
    }

    /// `items` in an order of this rank's own, as a `HashMap` would give them.
    pub fn in_own_order<T>(&self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut items = Vec::from_iter(items);
        let by = self.rank() % items.len();
        items.rotate_left(by);
        items
    }

    /// Has a copy compared at the end. Reading it now would reduce and synchronise what the program itself does not.
    pub fn keep(&mut self, name: &str, tensor: &Tensor) {
        let copy = if tensor.defined() { tch::no_grad(|| tensor * 1) } else { Tensor::new() };
        self.kept.push((format!("{name} in step {}, micro-batch {}", self.step, self.index), copy));
    }

    pub fn keep_number(&mut self, name: &str, number: f64) {
        self.keep(name, &Tensor::from(number));
    }

    /// The crate's `recompute`, which one device's program does without.
    pub fn recompute<T>(&self, f: impl FnOnce() -> T) -> T {
        if self.mesh.is_some() { recompute(f) } else { f() }
    }

    pub fn sharded(&self, batch: &Batch) -> Batch {
        let shard = |tensor: &Tensor| {
            let mut tensor = tensor.shallow_clone();
            for (axis, dim) in [("dp", 0), ("cp", 1)] {
                if let Some(mesh) = self.mesh.as_ref().filter(|_| self.program.parallelism.has_axis(axis)) {
                    tensor = mesh.shard(&tensor, axis, dim).unwrap();
                }
            }
            tensor
        };
        let targets = if self.shards_targets { shard(&batch.targets) } else { batch.targets.shallow_clone() };
        Batch { inputs: shard(&batch.inputs), targets, mask: batch.mask.as_ref().map(Tensor::shallow_clone) }
    }
}

/// Trains on this rank of `world`, or without one in plain tch.
pub fn train(program: &Program, world: Option<&World>, folder: &Path) -> Numbers {
    let mut run = Run::new(program, world, folder);
    let mut hooks = Vec::from_iter(program.habits.iter().map(|habit| (habit.begin)(&mut run)));
    run.apply_plans(&mut hooks);
    run.reach(Moment::Planned, &mut hooks);
    for step in 0..STEPS {
        run.step = step;
        run.take_step(&mut hooks);
    }
    run.numbers()
}

impl<'a> Run<'a> {
    fn new(program: &'a Program<'a>, world: Option<&'a World>, folder: &'a Path) -> Self {
        let vs = nn::VarStore::new(Device::Cpu);
        Self {
            program,
            mesh: world.map(|world| world.mesh(&program.parallelism.axes).unwrap()),
            world,
            folder,
            model: Model::new(&vs, &program.model, program.seed, world.is_some()),
            optimizer: Optimizer::new(&vs, program.update, world.is_some()),
            vs,
            step: 0,
            index: 0,
            batch: program.model.batch(1, 0),
            hidden: Tensor::new(),
            loss: Tensor::new(),
            shards_targets: true,
            zeroes_each_gradient: false,
            is_tracing: false,
            kept: vec![],
        }
    }

    fn reach(&mut self, moment: Moment, hooks: &mut [Hook]) {
        for (hook, habit) in hooks.iter_mut().zip(&self.program.habits) {
            if habit.is_traced || !self.is_tracing {
                hook(self, moment);
            }
        }
    }

    fn apply_plans(&mut self, hooks: &mut [Hook]) {
        let (program, Some(mesh)) = (self.program, self.mesh.clone()) else { return };
        if program.parallelism.auto {
            // A second handle on the store, since the closure borrows the whole run.
            let mut vs = nn::VarStore::new(Device::Cpu);
            vs.variables_ = self.vs.variables_.clone();
            self.is_tracing = true;
            let plan = Plan::auto("tp", &vs, &mesh, || self.forward(0, hooks)).unwrap();
            self.is_tracing = false;
            plan.apply(&mut self.vs, &mesh).unwrap();
        }
        for plan in &program.parallelism.plans {
            plan.apply(&mut self.vs, &mesh).unwrap();
        }
    }

    fn take_step(&mut self, hooks: &mut [Hook]) {
        match self.zeroes_each_gradient {
            true => variables(&self.vs).iter_mut().for_each(|(_, variable)| variable.zero_grad()),
            false => self.optimizer.zero_grad(),
        }
        let count = self.program.rows.len();
        let losses: Vec<Tensor> = match self.mesh.clone().filter(|_| self.program.parallelism.pipeline) {
            Some(mesh) => {
                let losses = mesh.pipeline("pp", count, |index| self.forward(index, hooks)).unwrap();
                losses.into_iter().map(Tensor::from).collect()
            }
            None => (0..count).map(|index| self.forward(index, hooks)).inspect(Tensor::backward).collect(),
        };
        self.reach(Moment::Gradients, hooks);
        self.optimizer.step();
        for (index, loss) in losses.iter().enumerate() {
            self.keep(&format!("loss {index}"), loss);
        }
        for (name, variable) in variables(&self.vs) {
            self.keep(&format!("the gradient of {name}"), &variable.grad());
        }
        self.reach(Moment::Updated, hooks);
    }

    fn forward(&mut self, index: usize, hooks: &mut [Hook]) -> Tensor {
        let program = self.program;
        self.index = index;
        self.batch = program.model.batch(program.rows[index], program.seed + (10 * self.step + index) as u64);
        self.reach(Moment::Loaded, hooks);
        self.batch = self.sharded(&self.batch);
        self.hidden = self.model.embed(&self.batch);
        self.reach(Moment::Embedded, hooks);
        for block in 0..program.model.blocks.len() {
            let layer = || self.model.layer(block, &self.hidden, &self.batch);
            self.hidden = if program.parallelism.recomputes { self.recompute(layer) } else { layer() };
            if block == 0 {
                self.reach(Moment::Hidden, hooks);
            }
        }
        self.loss = self.model.loss(&self.hidden, &self.batch);
        self.reach(Moment::Loss, hooks);
        self.loss.shallow_clone()
    }

    fn numbers(mut self) -> Numbers {
        for (name, variable) in variables(&self.vs) {
            self.kept.push((format!("requires_grad of {name}"), Tensor::from(f64::from(variable.requires_grad()))));
            self.kept.push((format!("the final {name}"), variable));
        }
        let read = |tensor: &Tensor| {
            let whole = tch::no_grad(|| tensor.full_tensor().unwrap().to_kind(Kind::Double).reshape([-1]));
            (tensor.size(), Vec::try_from(whole).unwrap())
        };
        self.kept.iter().map(|(name, tensor)| (name.clone(), tensor.defined().then(|| read(tensor)))).collect()
    }
}
