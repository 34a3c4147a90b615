//! Expert parallelism: sends each token to the experts that it has chosen, and sums their results.

mod placing;
mod route;

use tch::{Device, Kind, Tensor};

use self::placing::ExpertLayouts;
use self::route::{OP, Route};
use super::{call_function, recompute};
use crate::ffi::autograd::attach;
use crate::ffi::{self, Info};
use crate::parallel::fsdp::Temporaries;
use crate::rules::refusal::Refusal;
use crate::scopes::{self, Move};
use crate::trace::Label;
use crate::{Error, Mesh, Reduce, Result, graph};

/// Per token, the sum of its chosen experts' results, each times its gate. It is differentiable, and drops no token.
///
/// `tokens` is `[T, H]`, `chosen` holds indices of experts as `[T, k]`, and `gates` is `[T, k]`. Each of the `stacks` is `[E, ..]`,
/// with one weight for each expert. `expert` gets some rows `[n, H]` and one expert's weights, all plain, and returns `[n, W]`.
///
/// Shard the stacks along dim 0, and each rank runs only its own experts. Any operand may be plain. `expert` is not called for an
/// expert without tokens; a rank that has no rows at all calls it once on zeros, to learn `W`. It must read no tensor but its
/// arguments, and what it draws at random depends on the mesh.
///
/// ```
/// use tch::Tensor;
/// use tch_dtensor::{DTensor, Placement, mixture_of_experts, simulate};
///
/// simulate(2, |world| {
///     let mesh = world.mesh(&[("ep", 2)])?;
///     let factors = Tensor::from_slice(&[1.0, 10.0, 100.0]).distribute(&mesh, &[Placement::Shard(0)])?;
///     let tokens = mesh.shard_batch(&Tensor::from_slice2(&[[1.0], [2.0]]), "ep")?;
///     let (chosen, gates) = (Tensor::from_slice2(&[[2i64, 0], [1, 0]]), Tensor::from_slice2(&[[1.0, 0.5], [1.0, 0.0]]));
///     let mixed = mixture_of_experts(&tokens, &chosen, &gates, &[&factors], |rows, weights| rows * &weights[0])?;
///     assert_eq!(mixed.full_tensor()?, Tensor::from_slice2(&[[100.5], [20.0]]));
///     Ok(())
/// })?;
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn mixture_of_experts(
    tokens: &Tensor,
    chosen: &Tensor,
    gates: &Tensor,
    stacks: &[&Tensor],
    expert: impl Fn(&Tensor, &[Tensor]) -> Tensor,
) -> Result<Tensor> {
    check_shapes([tokens, chosen, gates], stacks)?;
    graph::need_values(OP)?;
    let operands = [&[tokens, chosen, gates], stacks].concat();
    call_function(OP, (&operands, &[]), (0, &[]), |operands, label| mix(operands, label, &expert))
}

type Expert<'a> = &'a dyn Fn(&Tensor, &[Tensor]) -> Tensor;

fn check_shapes(per_token: [&Tensor; 3], stacks: &[&Tensor]) -> Result<()> {
    let invalid = |problem: String| Err(Error::invalid(OP, problem));
    if !per_token.iter().chain(stacks).all(|it| it.defined()) {
        return invalid("an operand is undefined".into());
    }
    let [tokens, chosen, gates] = per_token.map(Tensor::size);
    if !matches!((&tokens[..], &chosen[..]), ([rows, _], [same, _]) if rows == same) || gates != chosen {
        return invalid(format!(
            "it takes tokens [T, H], choices [T, k] and gates [T, k], not {tokens:?}, {chosen:?} and {gates:?}"
        ));
    }
    let kind = per_token[1].f_kind()?;
    if !matches!(kind, Kind::Int64 | Kind::Int | Kind::Int16 | Kind::Int8 | Kind::Uint8) {
        return invalid(format!("the chosen experts must be integers, not {kind:?}"));
    }
    let shapes = Vec::from_iter(stacks.iter().map(|it| it.size()));
    let experts = shapes.first().and_then(|it| it.first()).filter(|&&experts| experts > 0);
    if experts.is_none() || shapes.iter().any(|it| it.first() != experts) {
        return invalid(format!("it takes one or more stacks [E, ..] with the same E > 0, not {shapes:?}"));
    }
    Ok(())
}

/// The operands are the tokens, their choices, their gates and the stacks.
fn mix(operands: &[Tensor], label: &Label, expert: Expert) -> Result<Tensor> {
    let (per_token, stacks) = operands.split_at(3);
    let placing = ExpertLayouts::of(per_token, stacks)?;
    if placing.experts.cuts().any(|(axis, _)| placing.tokens.parts[axis].cut().is_some()) {
        let (fact, remedy) = ("the tokens travel to their experts".into(), "Call it outside strict".into());
        scopes::check(OP, Move::Operand, &Refusal { fact, remedy })?;
    }

    let route = Route::new(
        label,
        &choices(label, &placing, &per_token[1])?,
        placing.mesh.as_ref(),
        &placing.tokens,
        &placing.experts,
    )?;
    let (mut temporaries, per_row) = (Temporaries::default(), per_token[1].size()[1]);
    let own = stacks.iter().map(|it| placing.of_experts(it, &mut temporaries)).collect::<Result<Vec<_>>>()?;
    let (tokens, gates) = (placing.of_tokens(&per_token[0])?, placing.of_tokens(&per_token[2])?);
    let rows = route.dispatch(&tokens, per_row)?;

    let held = placing.experts.owned(0, placing.coords());
    let counts = Vec::from_iter(held.into_iter().flatten().map(|expert| route.counts[expert as usize] as i64));
    let run = || run_experts(&rows, &counts, &own, expert);
    let results = match counts.iter().sum::<i64>() {
        0 => no_results(&per_token[0], stacks, expert)?,
        // A region sees ops on plain tensors only if it is told to. A replay could not count on temporaries.
        _ if recompute::is_recording() && temporaries.is_empty() => ffi::intercept_all(run)?,
        _ => run()?,
    };
    let results = temporaries.refill_before(tied_to(&results, &Vec::from_iter([&rows].into_iter().chain(&own)))?)?;
    temporaries.free();
    placing.result(label, route.combine(results, &gates, per_row)?)
}

/// `results` as a function of all these inputs, whatever the experts have read on this rank. Backward then makes the same
/// collectives on all ranks, and a rank whose experts had no rows gets gradients of zeros.
fn tied_to(results: &Tensor, inputs: &[&Tensor]) -> Result<Tensor> {
    let form = |it: &&Tensor| Ok((it.size(), (it.f_kind()?, it.device())));
    let unread = inputs.iter().filter(|_| !results.requires_grad()).map(form).collect::<Result<Vec<_>>>()?;
    attach(ffi::alias(results, Some(results))?, &[&[results], inputs].concat(), &[], move |grad, _, needed| {
        let zeros = |((shape, options), &needed): (&(Vec<i64>, _), &bool)| {
            needed.then(|| Tensor::f_zeros(shape, *options)).transpose()
        };
        let others = unread.iter().zip(&needed[1..]).map(zeros).collect::<Result<Vec<_>, _>>()?;
        Ok([Some(grad.shallow_clone())].into_iter().chain(others).collect())
    })
}

/// The experts that this rank's tokens have chosen. All ranks that hold tokens learn of an index that is out of range.
fn choices(label: &Label, placing: &ExpertLayouts, chosen: &Tensor) -> Result<Vec<i64>> {
    let local = placing.of_tokens(chosen)?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Int64)?;
    let chosen = Vec::<i64>::try_from(local.f_flatten(0, 1)?)?;
    // The complement reverses the order, so one reduction finds both ends.
    let ends = Tensor::f_from_slice(&[!chosen.iter().min().unwrap_or(&0), *chosen.iter().max().unwrap_or(&0)])?;
    if let Some(mesh) = placing.mesh.as_ref().filter(|it| !placing.tokens.is_absent(it.coords())) {
        for (axis, _) in placing.tokens.cuts() {
            mesh.group(axis).all_reduce(label, &ends, Reduce::Max)?;
        }
    }
    let (ends, experts) = ([!ends.f_int64_value(&[0])?, ends.f_int64_value(&[1])?], placing.experts.shape[0]);
    let Some(index) = ends.into_iter().find(|end| !(0..experts).contains(end)) else { return Ok(chosen) };
    let error = Error::invalid(OP, format!("the expert index {index} is out of range for {experts} experts"));
    // Other stages do not see the indices, and learn of it as the job's failure.
    match placing.mesh.as_ref().filter(|_| placing.tokens.owners().next().is_some()).map(Mesh::world) {
        Some(world) => Err(world.fail(Error::Rank { rank: world.rank(), cause: format!("failed: {error}") })),
        None => Err(error),
    }
}

/// `counts` says how many of the `rows` each expert in the `stacks` gets.
fn run_experts(rows: &Tensor, counts: &[i64], stacks: &[Tensor], expert: Expert) -> Result<Tensor> {
    // Taken apart at once, a stack gets its gradient in one piece.
    let weights = stacks.iter().map(|it| it.f_unbind(0)).collect::<Result<Vec<_>, _>>()?;
    let pieces = rows.f_split_with_sizes(counts, 0)?.into_iter().enumerate().filter(|(index, _)| counts[*index] > 0);
    let run = |(index, rows): (usize, Tensor)| {
        checked(&rows, &Vec::from_iter(weights.iter().map(|all| all[index].shallow_clone())), expert)
    };
    Ok(Tensor::f_cat(&pieces.map(run).collect::<Result<Vec<_>>>()?, 0)?)
}

/// No rows, with the width and the dtype of an expert's.
fn no_results(tokens: &Tensor, stacks: &[Tensor], expert: Expert) -> Result<Tensor> {
    let one_of = |all: &Tensor| Ok(Tensor::f_zeros(&all.size()[1..], (all.f_kind()?, all.device()))?);
    let (row, weights) = (one_of(tokens)?.f_unsqueeze(0)?, stacks.iter().map(one_of).collect::<Result<Vec<_>>>()?);
    Ok(tch::no_grad(|| checked(&row, &weights, expert))?.f_narrow(0, 0, 0)?.f_data()?)
}

fn checked(rows: &Tensor, weights: &[Tensor], expert: Expert) -> Result<Tensor> {
    let (result, count) = (expert(rows, weights), rows.size()[0]);
    let problem = match Info::of(&result) {
        None => "an undefined tensor".into(),
        Some(info) if info.is_wrapper() => "a DTensor; it must take all its weights from the stacks".into(),
        Some(info) if matches!(info.shape(), [rows, _] if *rows == count) => return Ok(result),
        Some(info) => format!("the shape {:?}, and not one row for each", info.shape()),
    };
    Err(Error::invalid(OP, format!("for {count} rows the expert returned {problem}")))
}
