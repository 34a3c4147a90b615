//! A plan, and the methods that add its entries.

use super::balance::balanced_runs;
use super::directive::{Directive, Parts, Style};
use crate::Placement;

/// How to shard a model's variables along one mesh axis.
///
/// Globs match entire dotted paths. `*` matches any text, dots included, and `{a,b}` either. Variables that no glob
/// matches keep their layout, and plain ones are replicated, from rank 0. Plans for different axes compose in any
/// order, but two that cut the same dim by heads must be applied in the mesh's.
///
/// ```
/// use tch_dtensor::Plan;
///
/// let plan = Plan::new("tp")
///     .vocab("embed")
///     .colwise("layers.*.attention.{q,k,v}").heads(8)
///     .rowwise("layers.*.attention.out").heads(8)
///     .colwise("layers.*.mlp.up")
///     .rowwise("layers.*.mlp.down");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Plan {
    pub(super) axis: String,
    pub(super) directives: Vec<Directive>,
    /// The globs that override what a layer is.
    pub(super) layers: Vec<String>,
    /// The globs of the layers to recompute.
    pub(super) recomputed: Vec<String>,
    /// The first mistake in building the plan, which `apply` reports.
    pub(super) mistake: Option<String>,
    /// Lines that are printed before the plan.
    pub(super) comments: Vec<String>,
}

impl Plan {
    /// An empty plan for the mesh axis of this name. It replicates every plain variable: that is data parallelism.
    pub fn new(axis: &str) -> Self {
        let (directives, layers, recomputed, mistake, comments) = Default::default();
        Self { axis: axis.into(), directives, layers, recomputed, mistake, comments }
    }

    /// Splits the output features of the layers that match, which are shaped like `nn::Linear`: dim 0 of their `weight`
    /// and `bias`.
    pub fn colwise(self, glob: &str) -> Self {
        self.with(glob, Style::Colwise)
    }

    /// Splits the input features of the layers that match: dim 1 of their `weight`. Their `bias` is replicated.
    pub fn rowwise(self, glob: &str) -> Self {
        self.with(glob, Style::Rowwise)
    }

    /// Splits the rows of the `weight` of the embeddings that match.
    pub fn vocab(self, glob: &str) -> Self {
        self.with(glob, Style::Vocab)
    }

    /// Gives the variables that match this placement.
    pub fn place(self, glob: &str, placement: Placement) -> Self {
        self.with(glob, Style::Place(placement))
    }

    /// Shards the variables that match only to save memory, with their gradients and optimizer state, and gathers
    /// them for each use on a batch that is sharded along this axis. Other entries of the plan take precedence.
    pub fn fully_shard(self, glob: &str) -> Self {
        self.with(glob, Style::FullyShard)
    }

    /// Puts the variables that the `k`th glob names [`At(k)`](Placement::At), for [`Mesh::pipeline`](crate::Mesh::pipeline). A glob that names a layer
    /// names all its variables.
    ///
    /// Give the stages in the order in which the model reads them. Every stage holds a variable that no glob names, or that is tied
    /// under names on several stages. No two globs may match one name. With more globs than ranks, the `k`th goes to
    /// `At(k % ranks)`, and each rank interleaves its stages.
    pub fn stages(self, globs: &[impl AsRef<str>]) -> Self {
        let mut plan =
            globs.iter().enumerate().fold(self, |plan, (stage, glob)| plan.with(glob.as_ref(), Style::Stage(stage)));
        if globs.is_empty() {
            plan.mistake.get_or_insert("stages() needs at least one glob".into());
        }
        plan
    }

    /// As [`stages`](Self::stages), with consecutive `layers` grouped into `count` stages so that the costliest stage is as cheap as
    /// possible. Each layer is a glob with its cost, in any unit.
    ///
    /// ```
    /// let layers = [("{embed,h.0}", 1.0), ("h.1", 1.0), ("h.2", 1.0), ("head", 2.5)];
    /// let plan = tch_dtensor::Plan::new("pp").balanced_stages(&layers, 2);
    /// assert!(plan.to_string().ends_with(r#".stages(&["{{embed,h.0},h.1,h.2}", "{head}"])"#));
    /// ```
    pub fn balanced_stages(mut self, layers: &[(impl AsRef<str>, f64)], count: usize) -> Self {
        let (globs, costs): (Vec<&str>, Vec<f64>) = layers.iter().map(|(glob, cost)| (glob.as_ref(), *cost)).unzip();
        if let Some(cost) = costs.iter().find(|cost| !(0.0..f64::INFINITY).contains(cost)) {
            self.mistake.get_or_insert(format!("balanced_stages() needs finite costs of 0 or more, not {cost}"));
            return self;
        }
        let Some((lengths, _)) = balanced_runs(&costs, count).filter(|_| count > 0) else {
            self.mistake
                .get_or_insert(format!("balanced_stages() cannot make {count} stages of {} layers", layers.len()));
            return self;
        };
        let mut rest = &globs[..];
        let stage = |length| format!("{{{}}}", rest.split_off(..length).unwrap_or_default().join(","));
        self.stages(&Vec::from_iter(lengths.into_iter().map(stage)))
    }

    /// Makes one layer of each module that matches, and so one FSDP unit. Where several modules around a variable match, the
    /// outermost counts. It does not depend on the plan's axis, and later plans keep it.
    ///
    /// By default a variable's layer is its path up to the first layer number: `gpt2.h.3.attn.weight` is in `gpt2.h.3`. With
    /// `layers("gpt2.h.*.{attn,mlp}")`, FSDP gathers half a block at a time.
    pub fn layers(mut self, glob: &str) -> Self {
        self.layers.push(glob.into());
        self
    }

    /// Drops the activations of each layer that matches, and computes them again in backward, as [`recompute`](crate::recompute)
    /// does. It does not depend on the plan's axis.
    ///
    /// The glob names layers as in [`layers`](Self::layers), so `"layers.*"`
    /// names `layers.0` and `layers.1`. Layers that `layers` has named inside those are recomputed one by one.
    /// A layer's work lasts from when one of its variables is read until another layer's is.
    pub fn recompute(mut self, glob: &str) -> Self {
        self.recomputed.push(glob.into());
        self
    }

    /// Makes the last entry split its dim between `count` heads, never inside one.
    ///
    /// With grouped-query attention, give the number of key/value heads for all four projections, so that the groups stay
    /// together. If the ranks cannot share those evenly, give the query and the output their own number, and replicate the others.
    pub fn heads(self, count: i64) -> Self {
        self.amend(format!("heads({count})"), count > 0, |directive| directive.heads = Some(count))
    }

    /// Says that the last entry's sharded dim holds `parts` equal parts that are each to be split alike, as a fused
    /// query, key and value holds three.
    pub fn fused(self, parts: i64) -> Self {
        self.amend(format!("fused({parts})"), parts > 0, |directive| directive.parts = Some(Parts::Equal(parts)))
    }

    /// As [`fused`](Self::fused), for up to four parts with these numbers of heads, such as `&[4, 2, 2]`.
    ///
    /// Each part is split between as many groups as divide all the numbers, unless [`heads`](Self::heads) says otherwise. Take
    /// the projection's result apart with `split_with_sizes`: after `narrow`, backward has to move data.
    pub fn fused_heads(self, counts: &[i64]) -> Self {
        let (call, is_valid) =
            (format!("fused_heads({counts:?})"), counts.iter().min().is_some_and(|&least| least > 0));
        self.amend(call, is_valid, |directive| directive.parts = Some(Parts::Heads(counts.into())))
    }

    /// The number of stages that its entries name.
    pub(super) fn stage_count(&self) -> usize {
        let stages = self.directives.iter().map(|it| if let Style::Stage(stage) = it.style { stage + 1 } else { 0 });
        stages.max().unwrap_or(0)
    }

    fn with(mut self, glob: &str, style: Style) -> Self {
        self.directives.push(Directive { glob: glob.into(), style, heads: None, parts: None });
        self
    }

    fn amend(mut self, call: String, is_positive: bool, change: impl FnOnce(&mut Directive)) -> Self {
        let shards = |it: &&mut Directive| {
            matches!(it.style, Style::Colwise | Style::Rowwise | Style::Vocab | Style::Place(Placement::Shard(_)))
        };
        match self.directives.last_mut().filter(|it| is_positive && shards(it)) {
            Some(directive) => change(directive),
            None => {
                let mistake = format!("{call} needs a positive count, and must follow an entry that shards a dim");
                self.mistake.get_or_insert(mistake);
            }
        }
        self
    }
}
