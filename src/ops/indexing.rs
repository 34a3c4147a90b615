//! Ops that read or write by index. Indices are global, so a cut of the indexed dim needs a kernel.

use tch::{Kind, Tensor};

use super::backward::with_sharded_scatter_backward;
use super::entry::{Table, one};
use super::locate::{Located, Negative, check_everywhere, check_without_waiting, locate_checked, lookup};
use super::masks::without_masks;
use super::shuffle::{Arrived, Shuffle, can_shuffle};
use super::site::KernelCall;
use crate::Result;
use crate::ffi::devices::upload;
use crate::ffi::{Op, Value, Values, is_fake_mode};
use crate::layout::Layout;
use crate::rules::patterns::{along, dims, without};
use crate::rules::{Call, DimLabel, KernelKind, Pattern, Rule, Token, When};
use crate::tensor::Sharded;
use crate::trace::Label;

/// The first label of the index tensors' dims. It is above the labels of the other operands' dims.
const INDICES: DimLabel = 1 << 10;
const INDEX: Token = Token::Label(INDICES);

pub(super) fn register(table: &mut Table) {
    table
        .ops("index_select")
        .rule(index_select_rule)
        .intercept(check_index)
        .kernel(index_select)
        .own_backward(index_select_override);
    table
        .ops("gather")
        .rule(gather_rule)
        .intercept(check_index)
        .kernel(|site| lookup(site, "index", site.dims()[0] as usize, |mask, _| Ok(mask)));
    table.ops("index_select_backward").redirect(index_select_backward);
    table.ops("gather_backward").redirect(gather_backward);
    table.ops("one_hot").redirect(one_hot);
    table.ops("scatter scatter_reduce").rule(scatter_rule).intercept(check_index).kernel(scatter);
    table.ops("scatter_add").rule(scatter_add_rule).intercept(check_index).kernel(scatter);
    table
        .ops("index_add")
        .rule(index_add_rule)
        .intercept(check_index)
        .kernel(|site| write_slices(site, Negative::Refused));
    table
        .ops("index_copy index_reduce")
        .intercept(check_index)
        .rule(|call| by_slices(call, Token::Unsplit))
        .kernel(|site| write_slices(site, Negative::Refused));
    table
        .ops("index_fill")
        .intercept(|op, arguments, _| check_along_dim(op, arguments, Negative::FromTheEnd))
        .rule(|call| by_slices(call, Token::Unsplit))
        .kernel(|site| write_slices(site, Negative::FromTheEnd));

    // These ops take a list with an index tensor or `None` for each leading dim, as `x[i, :, j]` does.
    table
        .ops("index")
        .rule(index_rule)
        .kernel(index)
        .intercept(check_indices)
        .rewrite(without_masks)
        .own_backward(index_override);
    table.ops("_unsafe_index").rule(index_rule).kernel(index);
    table
        .ops("index_put _index_put_impl")
        .rule(index_put_rule)
        .kernel(index_put)
        .intercept(check_indices)
        .rewrite(without_masks);
    table.ops("_unsafe_index_put").rule(index_put_rule).kernel(index_put);
}

fn check_index(op: &'static Op, arguments: &[Value], _: &Label) -> Result<Option<Values>> {
    check_along_dim(op, arguments, Negative::Refused)
}

/// For an op whose arguments begin with `self`, `dim` and `index`.
fn check_along_dim(op: &Op, arguments: &[Value], negative: Negative) -> Result<Option<Values>> {
    check_everywhere(op, &arguments[0], arguments[1].int().unwrap_or(0), &arguments[2], negative)?;
    Ok(None)
}

/// Checks the indices before the first mask. A mask may cover several dims, so a later index's position in the list is
/// not its dim. Those indices are checked once the mask has been rewritten.
fn check_indices(op: &'static Op, arguments: &[Value], _: &Label) -> Result<Option<Values>> {
    let is_mask = |index: &Value| index.tensor().is_some_and(|it| matches!(it.f_kind(), Ok(Kind::Bool | Kind::Uint8)));
    for (dim, index) in (0..).zip(arguments[1].items()).take_while(|(_, index)| !is_mask(index)) {
        check_everywhere(op, &arguments[0], dim, index, Negative::FromTheEnd)?;
    }
    Ok(None)
}

/// For a tensor subclass, libtorch's `one_hot` compares the input with a range of classes. That does not check the
/// classes' bounds, and gives a result that follows the input's strides. This override adds the check, and makes the
/// result contiguous.
fn one_hot(op: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let (input, classes) = (op.tensor(arguments, "self")?, arguments[1].int().unwrap_or(-1));
    let result = op.decompose(arguments)?[0].to_tensor().unwrap_or_default();
    let Some(sharded) = Sharded::of(&input)? else { return one(result) };
    let classes = if classes == -1 { i64::MAX } else { classes };
    if sharded.shard.memory.range().is_none_or(|[least, most]| least < 0 || most >= classes) {
        let classes = classes.min(result.size()[input.dim()]);
        check_without_waiting(sharded.mesh(), &op.name, &input, input.dim(), classes, Negative::Refused)?;
    }
    one(result.f_contiguous()?)
}

fn with(mut pattern: Pattern, dim: usize, token: Token) -> Option<Pattern> {
    *pattern.get_mut(dim)? = token;
    Some(pattern)
}

/// The pattern for gather and scatter. The index may be shorter than the other operands in a dim, which must then not
/// be split.
fn matching(call: &Call, dim: usize) -> Pattern {
    let shapes = || call.operands.iter().map(|operand| &operand.layout.shape);
    let differs = |&other: &usize| other != dim && shapes().any(|shape| shape.get(other) != call.shape().get(other));
    dims(call.ndim(), &(0..call.ndim()).filter(differs).collect::<Vec<_>>())
}

fn index_select_rule(call: &Call) -> Option<Rule> {
    let (dim, all) = (call.dim("dim")?, dims(call.ndim(), &[]));
    let rule = Rule::of(vec![all.clone(), vec![INDEX]], vec![with(all, dim, INDEX)?]);
    Some(rule.linear_in(0).kernel(KernelKind::Everywhere, When::Cut(vec![dim])))
}

fn index_select(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let dim = site.dims()[0] as usize;
    lookup(site, "index", dim, |mask, ndim| {
        Ok(mask.f_reshape([vec![mask.numel() as i64], vec![1; ndim - dim - 1]].concat())?)
    })
}

fn index_select_override(op: &'static Op, arguments: &[Value], label: &Label) -> Result<Option<Values>> {
    let dim = arguments[1].int().unwrap_or(0);
    with_sharded_scatter_backward(
        op,
        arguments,
        label,
        |_| Vec::from_iter(arguments[2].to_tensor()),
        move |zeros, grad, index| Ok(zeros.f_index_add(dim, &index[0].f_reshape([index[0].numel() as i64])?, grad)?),
    )
}

/// libtorch adds to its zeros in place, and so would have to reduce a `Partial` gradient first.
fn index_select_backward(_: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let [grad, sizes, dim, index] = arguments else { return Ok(None) };
    let (Some(grad), Some(dim), Some(index)) = (grad.tensor(), dim.int(), index.tensor()) else { return Ok(None) };
    let sizes = Vec::from_iter(sizes.items().iter().filter_map(Value::int));
    one(grad.f_new_zeros(sizes, (grad.f_kind()?, grad.device()))?.f_index_add(dim, &index, &grad)?)
}

fn gather_rule(call: &Call) -> Option<Rule> {
    let dim = call.dim("dim")?;
    let picked = with(matching(call, dim), dim, INDEX)?;
    let rule = Rule::of(vec![matching(call, dim), picked.clone()], vec![picked]);
    Some(rule.linear_in(0).kernel(KernelKind::Everywhere, When::Cut(vec![dim])))
}

/// libtorch scatters into new zeros, which would be whole on every rank. Here the zeros are placed as the input is, and
/// are never sparse.
fn gather_backward(_: &'static Op, arguments: &[Value]) -> Result<Option<Values>> {
    let [grad, input, dim, index, _sparse] = arguments else { return Ok(None) };
    let (Some(grad), Some(input), Some(dim), Some(index)) = (grad.tensor(), input.tensor(), dim.int(), index.tensor())
    else {
        return Ok(None);
    };
    one(input.f_zeros_like()?.f_to_kind(grad.f_kind()?)?.f_scatter_add(dim, &index, &grad)?)
}

fn scatter_rule(call: &Call) -> Option<Rule> {
    let (dim, index) = (call.dim("dim")?, &call.operands.get(1)?.layout);
    let follows_index = |layout: &Layout| {
        layout.shape == index.shape && layout.axes_cutting(dim).all(|axis| layout.parts[axis] == index.parts[axis])
    };
    if can_shuffle(index, dim) && call.operands.iter().all(|it| follows_index(&it.layout)) {
        return Some(along(call.ndim(), &[]).exchanging(KernelKind::Exchanging, &[dim]));
    }
    let rule =
        Rule::of(vec![matching(call, dim), with(matching(call, dim), dim, Token::Unsplit)?], vec![matching(call, dim)]);
    Some(rule.kernel(KernelKind::Everywhere, When::Cut(vec![dim])))
}

/// A sum has no order, so each rank may add its own elements, or its own terms of them.
fn scatter_add_rule(call: &Call) -> Option<Rule> {
    let dim = call.dim("dim")?;
    let size = |slot| call.shape_of(slot).and_then(|shape| shape.get(dim));
    let picked = with(matching(call, dim), dim, if size(1) == size(2) { INDEX } else { Token::Unsplit })?;
    let rule = Rule::of(vec![matching(call, dim), picked], vec![matching(call, dim)]);
    Some(rule.addend(0).linear_in(2).kernel(KernelKind::Everywhere, When::Cut(vec![dim])))
}

/// `x` with one more slice at the end of `dim`, for the writes that belong to other ranks.
fn with_spare_slice(x: &Tensor, dim: i64) -> Result<Tensor> {
    let mut spare = x.size();
    spare[dim as usize] = 1;
    Ok(Tensor::f_cat(&[x, &x.f_new_zeros(spare, (x.f_kind()?, x.device()))?], dim)?)
}

/// Runs an op that writes along `dim` of `self` by `index`, with the other ranks' writes sent to a spare slice.
fn write_with_spare_slice(
    site: &mut KernelCall,
    dim: i64,
    Located { position, remote }: Located,
) -> Result<Vec<Tensor>> {
    let x = site.first();
    let size = x.size()[dim as usize];
    site.set("self", with_spare_slice(&x, dim)?);
    site.set("index", position.f_masked_fill(&remote, size)?);
    Ok(vec![site.call_one()?.f_narrow(dim, 0, size)?])
}

/// The elements for other ranks cannot be dropped from a scatter's index, so they write to a spare slice.
fn scatter(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    if site.choice.kernel == Some(KernelKind::Exchanging) && !is_fake_mode() {
        return scatter_by_shuffle(site);
    }
    let dim = site.dims()[0];
    let located = locate_checked(site, &site.tensor("index")?, dim as usize, Negative::Refused)?;
    write_with_spare_slice(site, dim, located)
}

/// For an index that is split along the dim as the target is, such as a sort's: each element goes to the rank that it writes to.
fn scatter_by_shuffle(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let (shuffle, target, dim) = (Shuffle::of(site), site.first(), site.dims()[0] as usize);
    let index = shuffle.matrix(&site.tensor("index")?)?.f_to_kind(Kind::Int64)?.f_contiguous()?;
    check_without_waiting(site.mesh, &site.op.name, &index, dim, shuffle.global_width, Negative::Refused)?;
    let source = site.optional("src").map(|it| shuffle.matrix(&it)).transpose()?;
    let receivers = index.f_bucketize(&shuffle.boundaries()?, false, true)?;
    let Arrived { rows, columns, values } = shuffle.send(&receivers, &index, source.as_ref())?;
    let positions = rows.f_mul_scalar(shuffle.width)?.f_add(&columns)?.f_sub_scalar(shuffle.start())?;
    site.set("self", target.f_flatten(0, -1)?);
    site.set("dim", 0i64);
    site.set("index", positions);
    site.set("src", values);
    Ok(vec![site.call_one()?.f_view(&target.size()[..])?])
}

/// The rule for an op on `self`, `index` and `source` that writes slices of `source` along a dim of `self`.
fn by_slices(call: &Call, index: Token) -> Option<Rule> {
    let (dim, all) = (call.dim("dim")?, dims(call.ndim(), &[]));
    let rule = Rule::of(vec![all.clone(), vec![index], with(all.clone(), dim, index)?], vec![all]);
    Some(rule.kernel(KernelKind::Everywhere, When::Cut(vec![dim])))
}

fn index_add_rule(call: &Call) -> Option<Rule> {
    Some(by_slices(call, if call.shape_of(1)?.is_empty() { Token::Unsplit } else { INDEX })?.addend(0).linear_in(2))
}

/// Drops the slices that belong to other ranks, and writes the rest. On a GPU the host would have to wait for the
/// number of those slices, so there they go to a spare slice.
fn write_slices(site: &mut KernelCall, negative: Negative) -> Result<Vec<Tensor>> {
    let dim = site.dims()[0];
    let Located { position, remote } = locate_checked(site, &site.tensor("index")?, dim as usize, negative)?;
    if position.device().is_cuda() {
        return write_with_spare_slice(site, dim, Located { position, remote });
    }
    let mine = remote.f_flatten(0, -1)?.f_logical_not()?.f_nonzero()?.f_squeeze_dim(1)?;
    site.set("index", position.f_take(&mine)?);
    if let Some(source) = site.optional("source") {
        site.set("source", source.f_atleast_1d()?.f_index_select(dim, &mine)?);
    }
    site.call()
}

/// The first result dim that comes from the indices: the first `indexed` dim if those are adjacent, else dim 0.
fn place_of_indices(indexed: &[usize]) -> usize {
    if indexed.windows(2).all(|pair| pair[1] == pair[0] + 1) { indexed[0] } else { 0 }
}

/// The patterns of `self`, of the indices and of the indexed values, where the indices are integers.
fn advanced(call: &Call, cut_indices: bool) -> Option<[Pattern; 3]> {
    let indexed: Vec<usize> = call.slot(1).map(|index| index.item).collect();
    let ndim =
        call.slot(1).map(|index| (!index.mask).then_some(index.layout.shape.len())).collect::<Option<Vec<_>>>()?;
    let token = |dim| if cut_indices { Token::Label(INDICES + dim) } else { Token::Unsplit };
    let indices: Pattern = (0..*ndim.iter().max()?).map(token).collect();
    let at = place_of_indices(&indexed);
    let rest = without(&dims(call.ndim(), &[]), &indexed);
    let values = [rest.get(..at)?, &indices, &rest[at..]].concat();
    Some([dims(call.ndim(), &[]), indices, values])
}

fn indexed_dims(call: &Call) -> When {
    When::Cut(call.slot(1).map(|index| index.item).collect())
}

fn index_put_rule(call: &Call) -> Option<Rule> {
    let indices: Vec<_> = call.slot(1).collect();
    if let [mask] = indices[..]
        && mask.mask
        && call.shape_of(2)?.iter().all(|&size| size == 1)
    {
        // Writing one value wherever one mask is set is a masked fill.
        let all = dims(call.ndim(), &[]);
        let covered = all.get(mask.item..mask.item + mask.layout.shape.len())?.to_vec();
        return Some(Rule::of(vec![all.clone(), covered, vec![Token::UnsplitRun]], vec![all]));
    }
    let patterns = advanced(call, call.flag("accumulate"))?;
    let rule = Rule::of(patterns.to_vec(), vec![patterns[0].clone()]).addend(0);
    let rule = if call.flag("accumulate") { rule.linear_in(2) } else { rule };
    Some(rule.kernel(KernelKind::Everywhere, indexed_dims(call)))
}

fn index_rule(call: &Call) -> Option<Rule> {
    let [base, indices, values] = advanced(call, true)?;
    Some(Rule::of(vec![base, indices], vec![values]).linear_in(0).kernel(KernelKind::Everywhere, indexed_dims(call)))
}

/// The indexed dims, the local positions along each (0 where remote), and which elements of the indices are remote.
fn locate_advanced(site: &KernelCall) -> Result<(Vec<usize>, Vec<Option<Tensor>>, Tensor)> {
    let (mut dims, mut positions) = (vec![], vec![]);
    let mut any_remote = Tensor::f_zeros([0i64; 0], (Kind::Bool, site.first().device()))?;
    for (dim, index) in site.arguments[1].items().iter().map(Value::to_tensor).enumerate() {
        positions.push(None);
        if let Some(index) = index {
            let Located { position, remote } =
                locate_checked(site, &upload(&index, any_remote.device())?, dim, Negative::FromTheEnd)?;
            positions[dim] = Some(position.f_masked_fill(&remote, 0)?);
            any_remote = any_remote.f_logical_or(&remote)?;
            dims.push(dim);
        }
    }
    Ok((dims, positions, any_remote))
}

fn index(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let x = site.first();
    let (dims, positions, remote) = locate_advanced(site)?;
    if x.numel() == 0 {
        return Ok(vec![site.filled(0.0)?]);
    }
    let mut result = x.f_index(&positions)?;
    let at = place_of_indices(&dims);
    let shape = [remote.size(), vec![1; result.dim() - at - remote.dim()]].concat();
    Ok(vec![result.f_masked_fill_(&remote.f_reshape(shape)?, 0)?])
}

fn index_put(site: &mut KernelCall) -> Result<Vec<Tensor>> {
    let mut x = site.first();
    let (dims, mut positions, remote) = locate_advanced(site)?;
    if x.numel() == 0 {
        return Ok(vec![x.copy()]);
    }
    let accumulate = site.int("accumulate") == Some(1);
    if x.device().is_cuda() {
        let (dim, size) = (dims[0], x.size()[dims[0]]);
        let values = upload(&site.tensor("values")?, x.device())?;
        if let Some(position) = &mut positions[dim] {
            *position = position.f_masked_fill(&remote, size)?;
        }
        let written = with_spare_slice(&x, dim as i64)?.f_index_put_(&positions, &values, accumulate)?;
        return Ok(vec![written.f_narrow(dim as i64, 0, size)?]);
    }
    let (mine, at) = (remote.f_logical_not()?, place_of_indices(&dims));
    let positions = positions.iter().map(|it| it.as_ref().map(|it| it.f_masked_select(&mine)).transpose());
    let positions = positions.collect::<Result<Vec<_>, _>>()?;
    let mut shape: Vec<i64> = (0..).zip(x.size()).filter(|(dim, _)| !dims.contains(dim)).map(|(_, it)| it).collect();
    shape.splice(at..at, mine.size());
    let values = site.tensor("values")?.f_expand(shape, false)?;
    // Indexing by a mask needs at least one dim.
    let values =
        values.f_unsqueeze(at as i64)?.f_index(&[vec![None; at], vec![Some(&mine.f_unsqueeze(0)?)]].concat())?;
    let written = if site.op.arguments[0].written {
        x.f_index_put_(&positions, &values, accumulate)?
    } else {
        x.f_index_put(&positions, &values, accumulate)?
    };
    Ok(vec![written])
}

fn index_override(op: &'static Op, arguments: &[Value], label: &Label) -> Result<Option<Values>> {
    let indices = arguments[1].items();
    let present: Vec<bool> = indices.iter().map(|index| index.tensor().is_some()).collect();
    with_sharded_scatter_backward(
        op,
        arguments,
        label,
        |_| indices.iter().filter_map(Value::to_tensor).collect(),
        move |zeros, grad, indices| {
            let mut indices = indices.iter();
            let indices: Vec<_> = present.iter().map(|&it| if it { indices.next() } else { None }).collect();
            Ok(zeros.f_index_put(&indices, grad, true)?)
        },
    )
}
