//! LSTM and GRU on a sharded batch. Each rank runs libtorch's own fused kernel on its rows, under autograd, because
//! the kernels' workspaces have no layout.

use tch::{Device, Kind, Tensor};

use super::cpu::CPU;
use super::entry::{Table, one};
use super::faster::lstm_layer;
use crate::ffi::devices::{autocast_kind, autocast_operand};
use crate::ffi::{Op, Value, Values, View};
use crate::layout::{Cut, Layout, Part, Reduce};
use crate::parallel::fsdp::Temporaries;
use crate::rules::sig;
use crate::scopes::{self, Move};
use crate::tensor::convert::{from_local, redistribute, to_local};
use crate::tensor::{Sharded, label_of};
use crate::trace::Label;
use crate::{Error, Mesh, Result};

/// The positions in the schema that `lstm.input` and `gru.input` share.
const STATE: usize = 1;
const WEIGHTS: usize = 2;
const HAS_BIASES: usize = 3;
const LAYERS: usize = 4;
const DROPOUT: usize = 5;
const TRAIN: usize = 6;
const BATCH_FIRST: usize = 8;

pub(super) fn register(table: &mut Table) {
    table.ops("lstm.input gru.input").above_autograd(on_local_rows);
    table.ops("mkldnn_rnn_layer mkldnn_rnn_layer_backward").faster(lstm_layer);
    table.ops("_cudnn_rnn_flatten_weight").redirect(leave_apart);
    // On CUDA a single time step uses these ops. Their workspaces do have a row for each row of the batch.
    table.ops("_thnn_fused_lstm_cell _thnn_fused_gru_cell").rule(|_| sig("b _ -> b _"));
    table.ops("_thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward").rule(|_| sig("b _ -> b _"));
}

/// tch moves a new layer's weights into one buffer, to spare cuDNN a copy. That would make deferred weights whole on every rank.
fn leave_apart(_: &'static Op, _: &[Value]) -> Result<Option<Values>> {
    one(Tensor::f_empty([0], (Kind::Float, Device::Cpu))?)
}

/// `None` leaves the call to libtorch's decomposition. libtorch then raises its error for an invalid call, and a scope
/// that forbids moving the data checks each op of the decomposition.
fn on_local_rows(op: &'static Op, arguments: &[Value], label: &Label) -> Result<Option<Values>> {
    let tensors = |index: usize| arguments[index].items().iter().filter_map(Value::to_tensor).collect::<Vec<_>>();
    let (mut x, states, weights) = (tensors(0).pop().unwrap_or_default(), tensors(STATE), tensors(WEIGHTS));
    let layers = arguments[LAYERS].int().unwrap_or(0);
    let batch_dim = usize::from(arguments[BATCH_FIRST].int() == Some(0));
    let batch =
        |state: &Tensor| state.dim() == 3 && state.size()[1] == x.size()[batch_dim] && state.size()[0] % layers == 0;
    if x.dim() != 3 || layers < 1 || weights.len() < layers as usize || !states.iter().all(batch) {
        return Ok(None);
    }
    // Each operand with the dim that may stay cut.
    let operands = [(&x, Some(batch_dim))]
        .into_iter()
        .chain(states.iter().map(|it| (it, Some(1))))
        .chain(weights.iter().map(|it| (it, None)));
    let operands = operands.map(|(tensor, dim)| Ok(Sharded::of(tensor)?.zip(Some(dim)))).collect::<Result<Vec<_>>>()?;
    let Some(mesh) = operands.iter().flatten().map(|(it, _)| it.mesh()).next() else { return Ok(None) };
    let layout = Sharded::on(&x, mesh, &op.name)?.layout();
    let rows =
        layout.map(|_, part| if part.cut().is_some_and(|cut| cut.dim == batch_dim) { part } else { part.gathered() });
    let on_mesh = operands.iter().flatten().filter(|(it, _)| it.mesh() == mesh);
    let rows = on_mesh.fold(rows, |rows, (it, _)| rows.or_owned_as(&it.layout()));
    let moves = |(it, dim): &(Sharded, Option<usize>)| {
        let stays = |axis: usize, part: Part| {
            let as_rows =
                |cut: Cut| Some(cut.dim) == *dim && rows.parts[axis] == Part::Cut(Cut { dim: batch_dim, ..cut });
            it.shard.sharding.fsdp_axes.contains(axis) || part.cut().is_some_and(as_rows) || part.owner().is_some()
        };
        !it.layout().map(|axis, part| if stays(axis, part) { Part::Replicate } else { part }).is_whole()
    };
    if !scopes::allows(&op.name, Move::Operand) && operands.iter().flatten().any(moves) {
        return Ok(None);
    }
    let all = Rows { label, mesh, rows: &rows, batch_dim };
    for (operand, dim) in operands.iter().flatten() {
        let shape = &operand.geometry.shape;
        let target = dim.map_or_else(|| rows.whole_with_owners(shape), |dim| all.layout(shape.to_vec(), dim));
        scopes::check_change(
            &op.name,
            operand,
            &target,
            ["because only the batch can be split", "Shard only the batch"],
        )?;
    }
    let run = |x: &Tensor, states: &[Tensor], weights: &[Tensor], layers: i64| {
        let mut arguments: Values = arguments.iter().cloned().collect();
        (arguments[LAYERS], arguments[DROPOUT]) = (layers.into(), 0.0.into());
        all.run(op, arguments, x, states, weights)
    };
    let dropout = arguments[DROPOUT].float().filter(|&chance| chance != 0.0 && arguments[TRAIN].int() == Some(1));
    let Some(chance) = dropout else {
        return Ok(Some(run(&x, &states, &weights, layers)?.iter().map(Value::from).collect()));
    };

    // The dropout between layers must run on the DTensor, so that its mask does not depend on the layout.
    let mut finals: Vec<Vec<Tensor>> = states.iter().map(|_| vec![]).collect();
    for (layer, weights) in (0..).zip(weights.chunks(weights.len() / layers as usize)) {
        let share = |state: &Tensor| state.f_narrow(0, layer * state.size()[0] / layers, state.size()[0] / layers);
        let input = if layer == 0 { x } else { x.f_dropout(chance, true)? };
        let mut results = run(&input, &states.iter().map(share).collect::<Result<Vec<_>, _>>()?, weights, 1)?;
        x = results.remove(0);
        for (finals, state) in finals.iter_mut().zip(results) {
            finals.push(state);
        }
    }
    let finals = finals.iter().map(|layers| Ok(Tensor::f_cat(layers, 0)?.into()));
    std::iter::once(Ok(x.into())).chain(finals).collect::<Result<_>>().map(Some)
}

/// Whether an LSTM with these states may run in oneDNN, which has no projections and no f64.
fn runs_in_onednn(states: &[Tensor]) -> Result<bool> {
    let [hidden, cell] = states else { return Ok(false) };
    Ok(hidden.device() == Device::Cpu && hidden.size() == cell.size() && hidden.f_kind()? != Kind::Double)
}

/// Each pair of an LSTM's matrices, followed by two biases of zeros. Without biases, libtorch gives oneDNN zeros as large as the
/// matrices, and keeps those for backward.
fn with_zero_biases(matrices: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut all = Vec::new();
    for pair in matrices.chunks(2) {
        let zeros = Tensor::f_zeros([pair[0].size2()?.0], (pair[0].f_kind()?, Device::Cpu))?;
        all.extend(pair.iter().chain([&zeros, &zeros]).map(Tensor::shallow_clone));
    }
    Ok(all)
}

struct Rows<'a> {
    label: &'a Label,
    mesh: &'a Mesh,
    /// The input's layout, with its owners and the cuts of the batch.
    rows: &'a Layout,
    batch_dim: usize,
}

impl Rows<'_> {
    /// The layout of a tensor of `shape` whose batch is in `dim`. The size that `shape` has for that dim is ignored.
    fn layout(&self, mut shape: Vec<i64>, dim: usize) -> Layout {
        shape[dim] = self.rows.shape[self.batch_dim];
        let parts =
            self.rows.parts.iter().map(|part| part.cut().map_or(part.gathered(), |cut| Part::Cut(Cut { dim, ..cut })));
        Layout::new(&shape, self.mesh.sizes(), parts)
    }

    fn run(
        &self,
        op: &Op,
        arguments: Values,
        x: &Tensor,
        states: &[Tensor],
        weights: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        // With dropout the layers run one by one, each on other operands than the whole call, so each needs its own
        // label.
        let read: Vec<&Tensor> = [x].into_iter().chain(states).chain(weights).collect();
        let label = label_of(self.mesh, self.label.op, self.label.fingerprint.calls, &read, &[])?;
        let held = self.rows.local_shape(self.mesh.coords())[self.batch_dim];
        let local_rows = |tensor: &Tensor, dim: usize| {
            let layout = self.layout(tensor.size(), dim);
            let local = to_local(&redistribute(tensor, self.mesh, &layout)?, &layout, false)?;
            // The kernels refuse an empty batch, so a rank without rows runs one row of zeros and drops the result.
            Ok(if held == 0 { local.f_sum_dim_intlist(dim as i64, true, None)? } else { local })
        };
        let mut temporaries = Temporaries::default();
        // Autocast would cast each gathered matrix, and backward would keep that. Only a fused kernel reads a matrix
        // once; the others must go on adding its gradients in f32.
        let is_fused = runs_in_onednn(states)?
            && (x.f_kind()? == Kind::Float || x.f_kind()? == Kind::BFloat16 && CPU.has_bf16_lstm);
        let local_weight = |weight: &Tensor| {
            let weight =
                &if is_fused && weight.dim() == 2 { autocast_operand(weight)? } else { weight.shallow_clone() };
            let whole = self.rows.whole_with_owners(&weight.size());
            let grad =
                whole.map(|axis, part| if self.rows.parts[axis] == part { part } else { Part::Partial(Reduce::Sum) });
            to_local(&temporaries.gather(label.op, weight, self.mesh, whole)?, &grad, false)
        };
        // libtorch computes with time first, and a batch-first output is a transposed view of that.
        let (state, layers) = (states[0].size(), arguments[LAYERS].int().unwrap_or(1));
        let of_output = vec![x.size()[1 - self.batch_dim], state[1], state[0] / layers * state[2]];
        let shapes = Vec::from_iter([of_output].into_iter().chain(states.iter().map(Tensor::size)));
        let mut locals = vec![local_rows(x, self.batch_dim)?];
        let of_states = 1..1 + states.len();
        locals.extend(states.iter().map(|state| local_rows(state, 1)).collect::<Result<Vec<_>>>()?);
        locals.extend(weights.iter().map(local_weight).collect::<Result<Vec<_>>>()?);
        let call = |operands: &[Tensor]| {
            let (mut arguments, states) = (arguments.clone(), &operands[of_states.clone()]);
            let is_list = matches!(arguments[STATE].view(), View::List(_));
            arguments[0] = (&operands[0]).into();
            arguments[WEIGHTS] = Value::tensor_list(&operands[of_states.end..]);
            if is_list && arguments[HAS_BIASES].int() == Some(0) && runs_in_onednn(states)? {
                arguments[WEIGHTS] = Value::tensor_list(&with_zero_biases(&operands[of_states.end..])?);
                arguments[HAS_BIASES] = true.into();
            }
            arguments[STATE] = if is_list { Value::tensor_list(states) } else { (&states[0]).into() };
            let result = |it: &Value| it.to_tensor().ok_or_else(|| Error::invalid(&op.name, "a result is undefined"));
            op.call(arguments)?.iter().map(result).collect::<Result<Vec<_>>>()
        };
        let results = if self.rows.is_absent(self.mesh.coords()) {
            self.empty_results(&read, &locals, states.len(), call)?
        } else {
            call(&locals)?
        };
        let global = |(index, (local, shape)): (usize, (Tensor, Vec<i64>))| {
            let swapped = |it: Tensor| if index == 0 && self.batch_dim == 0 { it.f_transpose(0, 1) } else { Ok(it) };
            let local = swapped(temporaries.refill_before(local)?)?.f_narrow(1, 0, held)?;
            Ok(swapped(from_local(&local, self.mesh, &self.layout(shape, 1), false, &label.nth(index))?)?)
        };
        let results = results.into_iter().zip(shapes).enumerate().map(global).collect();
        temporaries.free();
        results
    }

    /// The results of an absent rank, which still take part in backward. The operands are the input, the states and the weights.
    fn empty_results(
        &self,
        operands: &[&Tensor],
        locals: &[Tensor],
        states: usize,
        call: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let device = operands[0].device();
        // Under autocast only the kernel knows the results' dtypes, so it runs one time step on one row of zeros.
        let probe = |(index, it): (usize, &&Tensor)| {
            let mut shape = it.size();
            if index == 0 {
                shape[..2].fill(1);
            } else if index <= states {
                shape[1] = 1;
            }
            Ok(Tensor::f_zeros(shape, (it.f_kind()?, device))?)
        };
        let kinds = match autocast_kind(device) {
            Some(_) => call(&operands.iter().enumerate().map(probe).collect::<Result<Vec<_>>>()?)?
                .iter()
                .map(Tensor::kind)
                .collect(),
            None => vec![operands[0].f_kind()?; 1 + states],
        };
        let empty = |kind| {
            locals.iter().try_fold(Tensor::f_zeros([0; 3], (kind, device))?, |empty, it| empty.f_add(&it.f_sum(kind)?))
        };
        Ok(kinds.into_iter().map(empty).collect::<Result<_, _>>()?)
    }
}
