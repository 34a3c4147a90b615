//! Expert parallelism: sends each token to the experts that it has chosen, and sums their results.

mod closure;
mod grouped;
mod placing;
mod route;
mod stand_in;

use tch::{Device, Kind, Tensor};

use self::closure::{Closure, Expert};
use self::grouped::LinearExpert;
use self::placing::ExpertLayouts;
use self::route::{OP, Route};
use self::stand_in::StandIn;
use super::{call_function, recompute, record_function};
use crate::ffi::Meter;
use crate::parallel::fsdp::Temporaries;
use crate::rules::refusal::Refusal;
use crate::scopes::{self, Move};
use crate::trace::Label;
use crate::{Error, Mesh, Reduce, Result, ffi};

/// Per token, the sum of its chosen experts' results, each times its gate. It is differentiable, and drops no token.
///
/// `tokens` is `[T, H]`, `chosen` holds indices of experts as `[T, k]`, and `gates` is `[T, k]`. Each of the `stacks` is `[E, ..]`,
/// with one weight for each expert. `expert` gets some rows `[n, H]` and one expert's weights, all plain, and returns `[n, W]`.
///
/// Shard the stacks along dim 0, and each rank runs only its own experts. Any operand may be plain. `expert` is not called for an
/// expert without tokens; a rank that has no rows at all calls it once on zeros, to learn `W`. An expert's rows come in any
/// number of calls, on any ranks, and what it draws at random depends on the mesh. On a mesh it is an error for `expert` to write to
/// its weights, or to capture a DTensor or a tensor that needs a gradient.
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
    call([tokens, chosen, gates], stacks, &expert, None)
}

/// [`mixture_of_experts`] for experts whose weights are all matrices of linear layers.
///
/// Each stack is `[E, outputs, inputs]`. `expert` gets some rows, and a function `linear(x, i)` that applies the layer in stack `i`.
/// The rows may be of several experts, so `x` must keep them in their order. On a GPU in bf16, each call of `linear` is one grouped
/// product for all of the rank's experts, if the matrices' sides are multiples of 8.
///
/// ```
/// use tch::{Tensor, kind::FLOAT_CPU};
/// use tch_dtensor::mixture_of_linear_experts;
///
/// let (up, down) = (Tensor::ones([4, 16, 8], FLOAT_CPU), Tensor::ones([4, 8, 16], FLOAT_CPU));
/// let (tokens, gates) = (Tensor::ones([2, 8], FLOAT_CPU), Tensor::ones([2, 1], FLOAT_CPU));
/// let chosen = Tensor::from_slice2(&[[3i64], [0]]);
/// let mixed = mixture_of_linear_experts(&tokens, &chosen, &gates, &[&up, &down], |rows, linear| {
///     linear(&linear(rows, 0).relu(), 1)
/// })?;
/// assert_eq!(mixed.double_value(&[0, 0]), 128.0);
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn mixture_of_linear_experts(
    tokens: &Tensor,
    chosen: &Tensor,
    gates: &Tensor,
    stacks: &[&Tensor],
    expert: impl Fn(&Tensor, &dyn Fn(&Tensor, usize) -> Tensor) -> Tensor,
) -> Result<Tensor> {
    let one: Expert = &|rows, weights| expert(rows, &|x, index| x.linear(&weights[index], None::<Tensor>));
    call([tokens, chosen, gates], stacks, one, Some(&expert))
}

/// `grouped` is the same expert in a form that takes the rows of several.
fn call(per_token: [&Tensor; 3], stacks: &[&Tensor], expert: Expert, grouped: Option<LinearExpert>) -> Result<Tensor> {
    check_shapes(per_token, stacks)?;
    let operands = [&per_token, stacks].concat();
    if ffi::is_tracing() {
        let stand_in = StandIn::of(expert, per_token[0], stacks)?;
        let again = move |all: &[Option<Tensor>]| {
            let all = Vec::from_iter(all.iter().flatten());
            call([all[0], all[1], all[2]], &all[3..], &|rows, weights| stand_in.apply(rows, weights), None)
        };
        if let Some(result) = record_function(OP, &Vec::from_iter(operands.iter().copied().map(Some)), again)? {
            return Ok(result);
        }
    }
    call_function(OP, (&operands, &[]), (0, &[]), |operands, label| mix(operands, label, expert, grouped))
}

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
fn mix(operands: &[Tensor], label: &Label, expert: Expert, grouped: Option<LinearExpert>) -> Result<Tensor> {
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
    let (closure, inputs) =
        (Closure { expert, grouped, placing: &placing, label }, Vec::from_iter([&rows].into_iter().chain(&own)));
    let run = || closure.on_rows(&rows, &counts, &own);
    let results = closure.with_draws(&rows, || match counts.iter().sum::<i64>() {
        0 => closure.on_no_rows(inputs.iter().copied().zip(per_token[..1].iter().chain(stacks))),
        // A region sees ops on plain tensors only if it is told to. A replay could not count on temporaries.
        _ if recompute::is_recording() && temporaries.is_empty() => ffi::intercept_all(run),
        _ => run(),
    })?;
    let results = temporaries.refill_before(closure.tied_to(results, &inputs)?)?;
    temporaries.free();
    placing.result(label, route.combine(results, &gates, per_row)?)
}

/// The experts that this rank's tokens have chosen. All ranks that hold tokens learn of an index that is out of range.
fn choices(label: &Label, placing: &ExpertLayouts, chosen: &Tensor) -> Result<Vec<i64>> {
    let local = placing.of_tokens(chosen)?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Int64)?;
    let experts = placing.experts.shape[0];
    let chosen = match Meter::current() {
        // Fake tokens have no choices, so they take the experts in turn.
        Some(meter) => {
            meter.usage().has_experts = true;
            Vec::from_iter((0..experts).cycle().take(local.numel()))
        }
        None => Vec::<i64>::try_from(local.f_flatten(0, 1)?)?,
    };
    // The complement reverses the order, so one reduction finds both ends.
    let ends = Tensor::f_from_slice(&[!chosen.iter().min().unwrap_or(&0), *chosen.iter().max().unwrap_or(&0)])?;
    if let Some(mesh) = placing.mesh.as_ref().filter(|it| !placing.tokens.is_absent(it.coords())) {
        for (axis, _) in placing.tokens.cuts() {
            mesh.group(axis).all_reduce(label, &ends, Reduce::Max)?;
        }
    }
    let ends = [!ends.f_int64_value(&[0])?, ends.f_int64_value(&[1])?];
    let Some(index) = ends.into_iter().find(|end| !(0..experts).contains(end)) else { return Ok(chosen) };
    let error = Error::invalid(OP, format!("the expert index {index} is out of range for {experts} experts"));
    // Other stages do not see the indices, and learn of it as the job's failure.
    match placing.mesh.as_ref().filter(|_| placing.tokens.owners().next().is_some()).map(Mesh::world) {
        Some(world) => Err(world.fail(Error::Rank { rank: world.rank(), cause: format!("failed: {error}") })),
        None => Err(error),
    }
}
