//! Random meshes, and plans for them.

use std::fmt;

use fastrand::Rng;
use tch_dtensor::Placement::{self, Shard};
use tch_dtensor::Plan;

use super::model::{Architecture, Block};

const MESHES: [&[usize]; 12] =
    [&[1], &[2], &[2], &[2], &[3], &[3], &[4], &[1, 2], &[2, 2], &[2, 2], &[2, 2], &[2, 1, 2]];

/// Everything that [`Parallelism::kinds`] can hold.
pub const KINDS: [&str; 11] = [
    "dp",
    "fsdp",
    "tp",
    "auto",
    "cp",
    "stages",
    "pipeline",
    "interleaved",
    "experts",
    "recompute by scope",
    "recompute by plan",
];

/// The axis `dp` shards the rows of a batch, `cp` its length, `tp` the weights, and `pp` holds the stages.
#[derive(Clone, Debug)]
pub struct Parallelism {
    pub axes: Vec<(&'static str, usize)>,
    pub plans: Vec<Plan>,
    /// Whether `Plan::auto` finds the plan of `tp`.
    pub auto: bool,
    /// Whether `Mesh::pipeline` runs the micro-batches.
    pub pipeline: bool,
    /// Whether each block runs inside `recompute`.
    pub recomputes: bool,
    /// The kinds of parallelism in use. An axis of one rank counts for none.
    pub kinds: Vec<&'static str>,
}

impl Parallelism {
    pub fn one_rank() -> Self {
        let (axes, plans) = (vec![("dp", 1)], vec![Plan::new("dp")]);
        Self { axes, plans, auto: false, pipeline: false, recomputes: false, kinds: vec![] }
    }

    pub fn draw(rng: &mut Rng, model: &Architecture) -> Self {
        let mut names = ["dp", "tp", "cp", "pp"];
        rng.shuffle(&mut names);
        let axes = Vec::from_iter(names.into_iter().zip(rng.choice(MESHES).unwrap().iter().copied()));
        let mut this = Self { axes: axes.clone(), plans: vec![], ..Self::one_rank() };
        for &(axis, size) in &axes {
            let kinds = this.add_plan(rng, model, axis, size);
            this.kinds.extend(kinds.into_iter().filter(|_| size > 1));
        }
        match rng.usize(..5) {
            0 => {
                this.recomputes = true;
                this.kinds.push("recompute by scope");
            }
            1 => {
                this.plans.push(Plan::new(axes[0].0).recompute("layers.*"));
                this.kinds.push("recompute by plan");
            }
            _ => {}
        }
        rng.shuffle(&mut this.plans);
        this
    }

    /// Returns the kinds of parallelism that the axis gets.
    fn add_plan(&mut self, rng: &mut Rng, model: &Architecture, axis: &'static str, size: usize) -> Vec<&'static str> {
        let (mut plan, mut kinds) = (Plan::new(axis), vec![]);
        match axis {
            "pp" => {
                let most = if rng.bool() { size } else { rng.usize(size + 1..=3 * size) };
                let stages = stages(rng, model, most);
                plan = plan.stages(&stages);
                kinds.extend((stages.len() > size).then_some("interleaved"));
                self.pipeline = rng.usize(..3) > 0;
                kinds.push(if self.pipeline { "pipeline" } else { "stages" });
            }
            // The experts' shapes depend on the data, which `Plan::auto` refuses.
            "tp" if !model.has_experts() && rng.usize(..3) == 0 => {
                self.auto = true;
                return vec!["auto"];
            }
            "tp" => {
                plan = tensor_parallel(rng, model);
                kinds.push("tp");
            }
            _ => {
                kinds.push(axis);
                if rng.usize(..if axis == "dp" { 2 } else { 4 }) == 0 {
                    plan = plan.fully_shard(rng.choice(["*", "*", "layers.*"]).unwrap());
                    kinds.push("fsdp");
                }
            }
        }
        if model.has_experts() && matches!(axis, "dp" | "tp") && rng.usize(..4) > 0 {
            plan = plan.place("*.experts.*", Shard(0));
            kinds.push("experts");
        }
        self.plans.push(plan);
        kinds
    }

    pub fn ranks(&self) -> usize {
        self.axes.iter().map(|(_, size)| size).product()
    }

    pub fn has_axis(&self, axis: &str) -> bool {
        self.axes.iter().any(|(name, _)| *name == axis)
    }

    pub fn uses(&self, kind: &str) -> bool {
        assert!(KINDS.contains(&kind), "{kind} is no kind of parallelism");
        self.kinds.contains(&kind)
    }

    /// A placement for each axis: the one given, or else `Replicate`.
    pub fn placements(&self, given: &[(&str, Placement)]) -> Vec<Placement> {
        let of = |axis: &str| given.iter().find(|it| it.0 == axis).map_or(Placement::Replicate, |it| it.1);
        self.axes.iter().map(|(axis, _)| of(axis)).collect()
    }
}

/// The usual plan, with some entries left out.
fn tensor_parallel(rng: &mut Rng, model: &Architecture) -> Plan {
    let mut plan = Plan::new("tp");
    let mut maybe = |entry: &dyn Fn(Plan) -> Plan| {
        if rng.usize(..5) > 0 {
            plan = entry(plan.clone());
        }
    };
    maybe(&|plan| if model.has_tokens() { plan.vocab("embed") } else { plan.colwise("embed") });
    if model.has_head() {
        maybe(&|plan| plan.colwise("head"));
    }
    for (index, block) in model.blocks.iter().enumerate() {
        let path = |name: &str| format!("layers.{index}.{name}");
        match *block {
            Block::Mlp { .. } => {
                maybe(&|plan| plan.colwise(&path("up")));
                maybe(&|plan| plan.rowwise(&path("down")));
            }
            Block::Attention { heads, is_fused, .. } => {
                maybe(&|plan| match is_fused {
                    true => plan.colwise(&path("qkv")).fused(3).heads(heads),
                    false => plan.colwise(&path("{q,k,v}")).heads(heads),
                });
                maybe(&|plan| plan.rowwise(&path("out")).heads(heads));
            }
            Block::LayerNorm | Block::BatchNorm | Block::Lstm if index % 2 == 1 => {
                maybe(&|plan| plan.place(&path("{norm,lstm}.*"), Shard(0)));
            }
            _ => {}
        }
    }
    plan
}

/// Consecutive runs of the layers, `most` of them if there are enough. No stage names `positions`.
fn stages(rng: &mut Rng, model: &Architecture, most: usize) -> Vec<String> {
    let mut stages = vec!["embed".to_owned()];
    stages.extend((0..model.blocks.len()).map(|index| format!("layers.{index}")));
    stages.push("norm,head".into());
    while stages.len() > most {
        let at = rng.usize(1..stages.len());
        let later = stages.remove(at);
        stages[at - 1] += &format!(",{later}");
    }
    stages.iter().map(|names| format!("{{{names}}}")).collect()
}

impl fmt::Display for Parallelism {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "mesh: {:?} with {:?}", self.axes, self.kinds)?;
        if self.auto {
            write!(f, "\nplan: Plan::auto(\"tp\", ..)")?;
        }
        self.plans.iter().try_for_each(|plan| write!(f, "\nplan: {}", plan.to_string().replace("\n    ", "")))
    }
}
