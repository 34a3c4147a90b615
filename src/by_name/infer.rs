//! Layout inference as a pure function.

use super::request::{Argument, Family, Request};
use crate::layout::{Axes, Dims, Layout};
use crate::rules::engine::Engine;
use crate::rules::refusal::Names;
use crate::rules::{Arg, Call, OperandFacts, OutputFacts};
use crate::scopes::{self, Move};
use crate::{Error, Placement, Result, ops};

/// A tensor's global shape and its placement on each mesh axis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorLayout {
    /// The global shape.
    pub shape: Vec<i64>,
    /// One per mesh axis.
    pub placements: Vec<Placement>,
}

impl TensorLayout {
    /// A tensor of this shape with these placements.
    pub fn new(shape: &[i64], placements: &[Placement]) -> Self {
        Self { shape: shape.into(), placements: placements.into() }
    }
}

/// The layouts of an op's results under [`strict`](crate::strict), or its refusal, with no ranks and no data.
///
/// This covers the softmax, cumsum, histc and max-with-index names, with the same rules and engine as real calls.
/// `mesh` gives each axis's size; messages name the axes by their numbers.
///
/// ```
/// use tch_dtensor::Placement::{Replicate, Shard};
/// use tch_dtensor::by_name::{TensorLayout, infer_layouts};
///
/// let x = TensorLayout::new(&[8, 6, 4], &[Replicate, Shard(2)]);
/// let results = infer_layouts("argmax", &[2, 2], &[x], &[("dim", 0.into())])?;
/// assert_eq!(results, [TensorLayout::new(&[6, 4], &[Replicate, Shard(1)])]);
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn infer_layouts(
    name: &str,
    mesh: &[usize],
    inputs: &[TensorLayout],
    arguments: &[(&str, Argument)],
) -> Result<Vec<TensorLayout>> {
    let request = Request::new(name, inputs.len(), inputs.first().map_or(0, |first| first.shape.len()), arguments)?;
    if mesh.contains(&0)
        || mesh.len() > Axes::LIMIT
        || inputs.iter().any(|input| input.shape != inputs[0].shape || input.shape.iter().any(|&size| size < 0))
    {
        return Err(Error::invalid(
            name,
            "a mesh has up to 32 axes of 1 rank or more, and the inputs have one shape with no negative size",
        ));
    }
    let layout = |input: &TensorLayout| {
        Layout::from_placements(&input.shape, mesh, &input.placements).map_err(|problem| Error::invalid(name, problem))
    };
    let layouts = inputs.iter().map(layout).collect::<Result<Vec<_>>>()?;
    let axes: Vec<String> = (0..mesh.len()).map(|axis| axis.to_string()).collect();
    let names =
        Names { operands: layouts.iter().map(|layout| layout.describe("tensor", &axes)).collect(), axes: &axes };
    let results = scopes::suspended(|| scopes::strict(|| checked_layouts(name, &request, layouts, &names)))?;
    Ok(results.iter().map(|layout| TensorLayout::new(&layout.shape, &layout.placements())).collect())
}

/// The results' layouts by the table's rule, if the active scopes allow the call.
pub(super) fn checked_layouts(
    name: &str,
    request: &Request,
    layouts: Vec<Layout>,
    names: &Names,
) -> Result<Vec<Layout>> {
    let shape = layouts[0].shape.clone();
    let reduced = || {
        let size = |(dim, &size): (usize, &i64)| {
            if request.dims.contains(&dim) { request.keepdim.then_some(1) } else { Some(size) }
        };
        shape.iter().enumerate().filter_map(size).collect::<Dims>()
    };
    let shapes = match request.family {
        Family::Softmax { .. } | Family::SoftmaxBackward { .. } | Family::Cumsum => vec![shape.clone()],
        Family::Histc => vec![Dims::from_slice(&[request.bins])],
        Family::Best { values, .. } => vec![reduced(); 1 + usize::from(values)],
        _ => {
            return Err(Error::invalid(
                name,
                "layouts are inferred for softmax, cumsum, histc and max-with-index only",
            ));
        }
    };
    let dim = match request.dims[..] {
        [dim] => Arg::Int(dim as i64),
        _ => Arg::Ints(request.dims.iter().map(|&dim| dim as i64).collect()),
    };
    let operands = layouts.into_iter().enumerate().map(|(slot, layout)| OperandFacts::new(slot, layout)).collect();
    let call = Call {
        args: vec![("dim", dim), ("keepdim", Arg::Int(request.keepdim.into()))],
        operands,
        joins_in_backward: false,
        view: false,
        in_place: false,
    };
    let outputs: Vec<OutputFacts> = shapes
        .into_iter()
        .enumerate()
        .map(|(slot, shape)| OutputFacts { slot, shape, dtype: 0, itemsize: 1, float: false })
        .collect();
    let unfit = || Error::invalid(name, "no rule fits these shapes");
    let rule = ops::rule_of(request.family.op()).and_then(|rule| rule(&call)).ok_or_else(unfit)?;
    let engine = Engine::new(&rule, &call, &outputs).ok_or_else(unfit)?;
    let choice = engine.best(|_| true).ok_or_else(unfit)?;
    if let Some(refusal) = engine.refusal(&choice, names) {
        scopes::check(name, Move::Operand, &refusal)?;
    }
    Ok(choice.outputs)
}
