//! A plan's entries, and what they make of a variable.

use globset::GlobMatcher;
use tch::Tensor;

use super::layers::{modules_of, names_part};
use crate::layout::{Axes, Cut, Layout, Owner, Part, gcd};
use crate::tensor::convert::placed;
use crate::tensor::{layout_for, same_mesh};
use crate::{Mesh, Placement};

#[derive(Clone, Debug)]
pub(super) struct Directive {
    pub glob: String,
    pub style: Style,
    pub heads: Option<i64>,
    pub parts: Option<Parts>,
}

/// What a fused dim consists of.
#[derive(Clone, Debug)]
pub(super) enum Parts {
    Equal(i64),
    Heads(Vec<i64>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Style {
    Colwise,
    Rowwise,
    Vocab,
    Place(Placement),
    FullyShard,
    Stage(usize),
}

/// A variable's layout and its FSDP axes, once the entries that match its names have set `axis`.
pub(super) fn layout(
    tensor: &Tensor,
    matched: &[(&Directive, &str)],
    mesh: &Mesh,
    axis: usize,
) -> Result<(Layout, Axes), String> {
    let shape = tensor.size();
    let (before, mut fsdp_axes) = match placed(tensor) {
        Some((other, layout, fsdp_axes)) => {
            same_mesh("apply", mesh, &other).map(|()| (layout, fsdp_axes)).map_err(|error| error.to_string())?
        }
        None => (Layout::replicated(&shape, mesh.sizes()), Axes::NONE),
    };
    // A `Placement` does not say which of its rank's stages a variable is in.
    let (mut placements, mut owners) = (before.placements(), Vec::from_iter(before.parts.iter().map(|it| it.owner())));
    let stages = || matched.iter().filter(|(directive, _)| matches!(directive.style, Style::Stage(_)));
    for (first, name) in stages() {
        if let Some((second, _)) = stages().find(|(other, its_name)| its_name == name && other.style != first.style) {
            return Err(format!("the stages {:?} and {:?} overlap: both match {name:?}", first.glob, second.glob));
        }
    }
    let exact = matched.iter().filter(|(directive, _)| directive.style != Style::FullyShard);
    let mut wanted: Vec<(&Directive, Placement)> = exact
        .map(|(directive, name)| Ok((*directive, directive.placement(name, &shape)?)))
        .collect::<Result<_, String>>()?;
    // A variable that is tied across stages has a name on each.
    let is_stage = |(directive, _): &(&Directive, Placement)| matches!(directive.style, Style::Stage(_));
    if wanted.iter().all(is_stage) && wanted.iter().any(|(_, placement)| *placement != wanted[0].1) {
        for (_, placement) in &mut wanted {
            *placement = Placement::Replicate;
        }
    }
    if let Some((directive, other)) = wanted.iter().find(|(_, placement)| *placement != wanted[0].1) {
        return Err(format!(
            "{:?} places it as {:?} and {:?} as {other:?}",
            wanted[0].0.glob, wanted[0].1, directive.glob
        ));
    }
    if let Some(&(_, placement)) = wanted.first() {
        owners[axis] = match placement {
            Placement::At(stage) if wanted.iter().any(is_stage) => Some(Owner::of_stage(stage, mesh.sizes()[axis])),
            _ => None,
        };
        placements[axis] = owners[axis].map_or(placement, |owner| Placement::At(owner.member));
        fsdp_axes = fsdp_axes.without(axis);
    } else if !matched.is_empty() && !shape.is_empty() {
        fsdp_axes = fsdp_axes.with(axis);
    }
    // Gathering one axis of a dim that two cut moves the other's shards too, so FSDP axes take a dim of their own.
    let is_fsdp = |&axis: &usize| fsdp_axes.contains(axis);
    for axis in (0..placements.len()).filter(is_fsdp) {
        (placements[axis], owners[axis]) = (Placement::Replicate, None);
    }
    let layout =
        |placements: &[Placement]| layout_for("apply", &shape, mesh, placements).map_err(|error| error.to_string());
    for axis in (0..placements.len()).filter(is_fsdp) {
        let current = layout(&placements)?;
        let free = |&dim: &usize| current.axes_cutting(dim).next().is_none() && shape[dim] >= mesh.sizes()[axis] as i64;
        // Failing that, as with a column-parallel bias, they cut inside each unit that later axes split by.
        let later = current.cuts().filter(|(other, cut)| *other > axis && cut.dim == 0);
        let units = later.map(|(_, cut)| cut.outer * cut.extent).max();
        placements[axis] = match ((0..shape.len()).find(free), units) {
            (None, Some(outer)) => Placement::Blocks { dim: 0, outer, extent: (shape[0] / outer).max(1) },
            (dim, _) => Placement::Shard(dim.unwrap_or(0) as i64),
        };
    }
    Ok((layout(&placements)?.map(|axis, part| owners[axis].map_or(part, Part::At)), fsdp_axes))
}

impl Directive {
    /// `path` is the variable's `name` with the dots that it has in the model.
    pub(super) fn matches(&self, glob: &GlobMatcher, path: &str, name: &str) -> bool {
        let (layer, variable) = path.rsplit_once('.').unwrap_or(("", path));
        let names = |part: &str| names_part(glob, part, path, name);
        match self.style {
            Style::Place(_) | Style::FullyShard => names(path),
            Style::Stage(_) => names(path) || modules_of(path).any(names),
            Style::Colwise => ["weight", "bias"].contains(&variable) && names(layer),
            Style::Rowwise | Style::Vocab => variable == "weight" && names(layer),
        }
    }

    fn placement(&self, name: &str, shape: &[i64]) -> Result<Placement, String> {
        let dim = match self.style {
            Style::Place(Placement::Partial(_)) => return Err("a variable cannot be Partial".into()),
            Style::Place(Placement::Shard(dim)) => crate::layout::wrap_dim(dim, shape.len())?,
            Style::Place(placement) => return Ok(placement),
            Style::Stage(stage) => return Ok(Placement::At(stage)),
            _ if name.ends_with("weight") && shape.len() < 2 => {
                return Err(format!("{:?} names it as a layer's weight, but its shape is {shape:?}", self.glob));
            }
            style => usize::from(style == Style::Rowwise),
        };
        let size = shape.get(dim).copied().unwrap_or(0);
        let cut = match (self.heads, self.parts.as_ref().unwrap_or(&Parts::Equal(1))) {
            (None, _) if self.parts.is_none() => return Ok(Placement::Shard(dim as i64)),
            (heads, &Parts::Equal(outer)) => Cut::new(dim, outer, heads.unwrap_or((size / outer).max(1))),
            (heads, Parts::Heads(counts)) => {
                if counts.iter().try_fold(0i64, |sum, &count| sum.checked_add(count)).is_none_or(|sum| size % sum != 0)
                {
                    return Err(format!("dim {dim} has size {size}, which does not divide into {counts:?} heads"));
                }
                let groups = heads.unwrap_or(counts.iter().fold(0, |a, &b| gcd(a, b)));
                Cut::of_sections(dim, counts, groups).ok_or_else(|| {
                    format!("fused_heads({counts:?}) takes four unequal parts at most, of 65,535 heads each")
                })?
            }
        };
        // One head cannot be split. On one rank it would take as long as on all, and the others would have to fetch it.
        let is_one_head = cut.extent == 1 && (self.heads.is_some() || matches!(self.parts, Some(Parts::Heads(_))));
        Ok(if is_one_head && cut.fits(size) { Placement::Replicate } else { cut.into() })
    }
}
