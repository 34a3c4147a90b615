//! Inputs, the ways to lay them out, and the comparison of results.

use anyhow::{Result, ensure};
use fastrand::Rng;
use tch::{Kind, Tensor};

use super::{DEVICE, EXHAUSTIVE};
use crate::ffi::{self, Geometry, Info};
use crate::layout::{Axes, Layout, Owner, Part, strides};
use crate::tensor::{Sharded, copy_as};
use crate::{DTensor, Mesh, Placement, Reduce};

/// One placement per axis, or `None` for a plain tensor.
pub(super) type InputPlacements = Option<Vec<Placement>>;

/// An input as a sample spells it: `kind:sizes`, such as `i7:5@,3`. `@` marks a dim that must stay sharded.
///
/// | Kind | Values |
/// |---|---|
/// | none, `f32`, `bf16`, `c` | distinct, of either sign; f64 by default, `c` is complex |
/// | `p`, `k` | between 0 and 1; `k` takes no gradient |
/// | `t`, `n` | with ties; `n` with NaN and infinities too, and no gradient |
/// | `b` | booleans |
/// | `i7`, `u7` | integers below 7; `u` repeats none within 7 elements |
pub(super) struct Input {
    pub values: Tensor,
    pub differentiable: bool,
    pub marked: Option<i64>,
}

impl Input {
    pub(super) fn new(spelling: &str, rng: &mut Rng) -> Self {
        let (kind, sizes) = spelling.split_once(':').unwrap_or(("", spelling));
        let sizes = || sizes.split_terminator(',');
        let shape: Vec<i64> = sizes().map(|size| size.trim_end_matches('@').parse().unwrap()).collect();
        let count = shape.iter().product::<i64>();
        let shuffled = |count: i64, rng: &mut Rng| {
            let mut numbers: Vec<i64> = (0..count).collect();
            rng.shuffle(&mut numbers);
            Tensor::from_slice(&numbers)
        };
        let ranks = shuffled(count, rng);
        let unit = (ranks.to_kind(Kind::Double) + 0.37) / count as f64;
        let values = match kind {
            "" => unit * 4.0 - 2.0,
            "f32" => (unit * 4.0 - 2.0).to_kind(Kind::Float),
            "bf16" => (unit * 4.0 - 2.0).to_kind(Kind::BFloat16),
            "c" => Tensor::complex(&(&unit - 0.5), &(unit * 9.0).sin()),
            "p" | "k" => unit * 0.8 + 0.1,
            "t" => (unit * 3.0).floor(),
            "n" => Tensor::from_slice(&[f64::NAN, f64::INFINITY, -f64::INFINITY, 0., 1., 1., 2., -3., -3., 4., 5.])
                .take(&ranks.remainder(11)),
            "b" => unit.lt(0.5),
            _ => {
                let bound: i64 = kind[1..].parse().unwrap();
                let index =
                    if kind.starts_with('u') { ranks.sort(0, false).0 } else { (unit * 1e4).to_kind(Kind::Int64) };
                shuffled(bound, rng).take(&index.remainder(bound))
            }
        };
        Self {
            differentiable: (values.is_floating_point() || values.is_complex()) && !["k", "n"].contains(&kind),
            values: values.reshape(shape).to_device(*DEVICE),
            marked: sizes().position(|size| size.ends_with('@')).map(|dim| dim as i64),
        }
    }
}

/// How a tensor is laid out in memory.
#[derive(Clone, Debug)]
pub(super) struct MemoryFormat {
    order: Vec<i64>,
    /// Whether the tensor is every second element of a larger tensor.
    gaps: bool,
}

impl MemoryFormat {
    pub(super) fn of(tensor: &Tensor) -> Self {
        Self { order: strides::order(&tensor.size(), &tensor.stride()).to_vec(), gaps: false }
    }

    pub(super) fn random(tensor: &Tensor, rng: &mut Rng) -> Self {
        let mut format = Self::of(tensor);
        match rng.u8(..4) {
            0 => rng.shuffle(&mut format.order),
            1 if tensor.dim() > 2 => format.order[1..].rotate_left(1),
            2 => format.gaps = true,
            _ => {}
        }
        format
    }

    /// A new tensor with these values in this format. `make` builds a dense tensor from values and a dim order.
    fn build(&self, values: &Tensor, make: impl FnOnce(&Tensor, &[i64]) -> Result<Tensor>) -> Result<Tensor> {
        let values = values.resolve_conj().resolve_neg();
        if !self.gaps {
            return make(&values, &self.order);
        }
        let order = [&self.order[..], &[values.dim() as i64]].concat();
        Ok(ffi::alias(&make(&Tensor::stack(&[values.ones_like(), values], -1), &order)?.select(-1, 1), None)?)
    }

    pub(super) fn plain(&self, values: &Tensor) -> Result<Tensor> {
        self.build(values, |values, order| Ok(copy_as(values, &Geometry::dense(&values.size(), order))?))
    }

    pub(super) fn distribute(&self, values: &Tensor, mesh: &Mesh, placements: &InputPlacements) -> Result<Tensor> {
        let Some(placements) = placements else { return self.plain(values) };
        self.build(values, |values, order| {
            let layout = Layout::from_placements(&values.size(), mesh.sizes(), placements).unwrap();
            // No `Placement` gives an owner that is not a stage, as a selected row has. So some inputs are marked as
            // such here.
            let is_stage = !(values.numel() + mesh.sizes()[0]).is_multiple_of(3);
            let layout = layout.map(|_, part| part.owner().map_or(part, |it| Part::At(Owner { is_stage, ..it })));
            let terms = layout.partials().collect::<Vec<_>>().into_iter().rev();
            let term = terms.fold(values.shallow_clone(), |whole, (axis, op)| term(&whole, mesh, axis, op));
            let local = Sharded::on(&term, mesh, "distribute")?.local_as("validate", &layout.reduced())?;
            let local = copy_as(&local, &Geometry::dense(&local.size(), order))?;
            Ok(Sharded::new(&local, mesh, &layout, order, Axes::NONE, &crate::trace::Label::unchecked(""))?
                .into_tensor())
        })
    }
}

/// This rank's term of `whole`. The terms of a sum are `2x`, `-x` and zeros, which add up exactly in any order.
fn term(whole: &Tensor, mesh: &Mesh, axis: usize, op: Reduce) -> Tensor {
    let positions = Tensor::arange(whole.numel() as i64, (Kind::Int64, whole.device())).view(&whole.size()[..]);
    let turn = (positions + mesh.coords()[axis] as i64).remainder(mesh.sizes()[axis] as i64);
    if op == Reduce::Max {
        return whole.where_self(&turn.eq(0), &(whole - 1i64));
    }
    let second = whole.neg().masked_fill(&turn.ne(1).logical_or(&(whole + whole).isfinite().logical_not()), 0);
    (whole + whole).where_self(&(whole + whole).isfinite(), whole).where_self(&turn.eq(0), &second)
}

fn placements(tensor: &Tensor) -> Vec<Placement> {
    let mut all = vec![Placement::Replicate, Placement::At(0), Placement::At(1)];
    if !matches!(tensor.kind(), Kind::Bool | Kind::Uint8) {
        all.push(Placement::Partial(Reduce::Sum));
        if !tensor.is_complex() {
            all.push(Placement::Partial(Reduce::Max));
        }
    }
    for (dim, size) in (0..).zip(tensor.size()) {
        all.push(Placement::Shard(dim));
        for part in (2..size).filter(|part| size % part == 0).take(2) {
            all.push(Placement::Blocks { dim, outer: part, extent: size / part });
            all.push(Placement::Blocks { dim, outer: 1, extent: part });
        }
        if size % 3 == 0 && size > 3 {
            all.push(Placement::Fused { dim, shares: [2, 1, 0, 0], extent: size / 3 });
        }
    }
    all
}

/// Test cases that each place all of `tensors`. A case fixes one placement of one tensor, the leader. Each other tensor
/// is plain, placed as the leader, or placed at random. Unless the run is exhaustive, only `few` cases are drawn.
pub(super) fn placement_cases(tensors: &[Tensor], axes: usize, few: usize, rng: &mut Rng) -> Vec<Vec<InputPlacements>> {
    let options: Vec<Vec<Placement>> = tensors.iter().map(placements).collect();
    let mut leads: Vec<(usize, Placement)> =
        options.iter().enumerate().flat_map(|(index, all)| all[1..].iter().map(move |&it| (index, it))).collect();
    rng.shuffle(&mut leads);
    leads.truncate(if *EXHAUSTIVE { usize::MAX } else { few });
    let case = |(leader, placement): (usize, Placement)| {
        let mut lead: Vec<Placement> = (0..axes).map(|_| *rng.choice(&options[leader]).unwrap()).collect();
        lead[rng.usize(..axes)] = placement;
        let follow = |(index, options): (usize, &Vec<Placement>)| match rng.u8(..6) {
            _ if index == leader => Some(lead.clone()),
            0 | 1 => None,
            2 | 3 => {
                Some(lead.iter().map(|it| if options.contains(it) { *it } else { Placement::Replicate }).collect())
            }
            _ => Some((0..axes).map(|_| *rng.choice(options).unwrap()).collect()),
        };
        options.iter().enumerate().map(follow).collect()
    };
    leads.into_iter().map(case).collect()
}

pub(super) fn describe(tensors: &[Tensor]) -> String {
    let one = |tensor: &Tensor| format!("{} strides {:?}", tensor.describe(), tensor.stride());
    tensors.iter().map(one).collect::<Vec<_>>().join("; ")
}

/// The rounding error that a reordered sum may show in the coarsest dtype among `tensors`.
pub(super) fn tolerance<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> f64 {
    let of = |tensor: &Tensor| match tensor.kind() {
        Kind::BFloat16 | Kind::Half => 4e-2,
        Kind::Float | Kind::ComplexFloat => 1e-4,
        _ => 1e-9,
    };
    tensors.into_iter().filter(|tensor| tensor.defined()).map(of).fold(1e-9, f64::max)
}

pub(super) fn same_metadata(ours: &Tensor, expected: &Tensor, with_strides: bool) -> Result<()> {
    let form = |tensor: &Tensor| tensor.defined().then(|| (tensor.size(), tensor.kind()));
    ensure!(form(ours) == form(expected), "{:?} for {:?}", form(ours), form(expected));
    if let (Some(ours), Some(expected), true) = (Info::of(ours), Info::of(expected), with_strides) {
        let same = strides::equivalent(ours.shape(), ours.strides(), expected.strides());
        ensure!(same, "strides {:?} for {:?}", ours.strides(), expected.strides());
    }
    Ok(())
}

/// Each rank compares the part that it holds, so replicas must agree too.
pub(super) fn same_values(ours: &Tensor, expected: &Tensor, mesh: &Mesh, tolerance: f64) -> Result<()> {
    if !expected.defined() {
        return Ok(());
    }
    let sharded = Sharded::on(ours, mesh, "compare")?;
    let layout = sharded.layout().reduced();
    let (local, part) = (
        sharded.local_as("validate", &layout)?,
        Sharded::on(expected, mesh, "compare")?.local_as("validate", &layout)?,
    );
    ensure!(local.size() == part.size(), "{} holds {:?}", ours.describe(), local.size());
    let finite = || expected.abs().nan_to_num(0.0, 0.0, 0.0).max().double_value(&[]);
    let scale = if expected.is_floating_point() && expected.numel() > 0 { finite().max(1.0) } else { 1.0 };
    let tolerance = if expected.is_floating_point() || expected.is_complex() { tolerance * scale } else { 0.0 };
    let head = |it: &Tensor| Vec::<f64>::try_from(it.flatten(0, -1).slice(0, 0, 8, 1).to_kind(Kind::Double));
    let close = layout.is_absent(mesh.coords()) || local.allclose(&part, 0.0, tolerance, true);
    ensure!(close, "values differ in {}: {:.4?} for {:.4?}", ours.describe(), head(&local)?, head(&part)?);
    Ok(())
}
