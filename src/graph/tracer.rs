//! Records a thread's outermost calls. Those that follow from variables, random ops or sharded tensors run on fake tensors.
//!
//! Any other call really runs, because a model may keep its result, as it does a table of positions.

use std::cell::RefCell;
use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rustc_hash::FxHashMap;
use tch::Tensor;

use super::calls::{CallModes, Graph, Input, Node, Source, TensorMeta, storage};
use super::values::RealValues;
use crate::context::{self, Mode};
use crate::ffi::autograd::with_unusable_history;
use crate::ffi::{self, Info, Meter, Value, Values, View, WeakStorage};
use crate::tensor::convert::placed;
use crate::tensor::{Callee, RecordedCall, Shard, flatten};
use crate::{Error, Result};

const NO_VALUES: &CStr =
    c"this tensor was made while a step was traced for a plan, and has no values; do not keep it or \
    call backward, and read only single numbers that follow neither from a deferred variable nor from experts";

struct Tracing(RefCell<Tracer>);

impl Mode for Tracing {}

#[derive(Default)]
struct Tracer {
    meter: Meter,
    /// By a tensor's identity.
    known: FxHashMap<usize, Known>,
    /// By its identity, each storage that no call may really touch, with the identity of the result that was made in it.
    protected: FxHashMap<usize, (WeakStorage, Option<usize>)>,
    /// By its identity, each storage that a call has really made.
    real: FxHashMap<usize, WeakStorage>,
    /// The earlier values of each tensor from before the step that a call has really written, with that tensor.
    overwritten: Vec<(Tensor, Tensor)>,
    inputs: Vec<Input>,
    nodes: Vec<Node>,
    /// `None` in a simulation, whose model has no values and is dropped with all that it has read.
    values: Option<RealValues>,
    has_read_deferred: bool,
    /// By the identities of its storage and of its fake's, the index and the size of each trainable variable that no call has used yet.
    unused: FxHashMap<usize, (usize, usize)>,
    /// The op with which the step has initialised such a variable.
    initialiser: Option<&'static str>,
}

/// The ops that give a tensor values that do not depend on those it had.
const INITIALISERS: [&str; 5] = ["copy_", "fill_", "zero_", "normal_", "uniform_"];

struct Known {
    source: Source,
    fake: Tensor,
    /// Keeps the tensor's identity from being used again.
    _tensor: Tensor,
}

/// The calls by which `loss` follows from `variables`. `op` is the name for errors.
pub(crate) fn trace_step(op: &str, variables: &[&Tensor], loss: impl FnOnce() -> Result<Tensor>) -> Result<Graph> {
    if ffi::is_tracing() {
        return Err(Error::invalid(op, "it was called inside a step that is being traced"));
    }
    let mut tracer = Tracer { values: (!ffi::is_fake_mode()).then(RealValues::default), ..Tracer::default() };
    let (metas, mut fakes) = (variables.iter().map(|it| meta_of(op, it)).collect::<Result<Vec<_>>>()?, Vec::new());
    for (index, (&tensor, meta)) in variables.iter().zip(&metas).enumerate() {
        let fake = tracer.stand_in_for(tensor, meta, Source::Variable(index))?;
        for tensor in [tensor, &tensor.grad(), &fake] {
            tracer.protect(tensor, None);
        }
        for storage in [tensor, &fake].into_iter().filter_map(storage).filter(|_| tensor.requires_grad()) {
            tracer.unused.insert(storage.identity(), (index, tensor.numel()));
        }
        fakes.push(fake);
    }
    // `set_data` is no op, so it cannot be traced, only undone.
    let plain = variables.iter().filter(|it| Info::of(it).is_some_and(|info| !info.is_wrapper()));
    let plain = Vec::from_iter(plain.map(|it| (it.shallow_clone(), it.data())));
    let (loss, tracer) = {
        let mode = context::enter(Tracing(tracer.into()));
        let loss = tch::with_grad(|| catch_unwind(AssertUnwindSafe(|| ffi::tracing(true, loss))));
        (loss, mode.0.take())
    };
    tracer.forbid_fakes();
    tracer.undo_writes(variables)?;
    for (mut variable, before) in plain {
        if storage(&variable).map(|it| it.identity()) != storage(&before).map(|it| it.identity()) {
            variable.f_set_data(&before)?;
        }
    }
    // A panic may well have come of the shapes that zeros gave, so that error goes first.
    check_shapes_known(op, &tracer.meter)?;
    if tracer.has_read_deferred {
        return Err(reading_deferred(op));
    }
    // The write is lost, and the flag that keeps it from being made again is not. A simulation drops its model.
    if let Some(initialiser) = tracer.initialiser.filter(|_| tracer.values.is_some()) {
        let reason =
            format!("the step initialises a trainable variable with {initialiser}, and a traced step writes to none");
        return Err(Error::refused(op, reason, "Run the step that initialises it before this call"));
    }
    let loss = loss.unwrap_or_else(|panic| resume_unwind(panic))?;
    let reads_variables = tracer.nodes.iter().any(|it| it.variables().next().is_some());
    let Some(source) = tracer.find(&loss).filter(|_| reads_variables).map(|it| it.source) else {
        return Err(Error::invalid(op, "the loss does not follow from the variables"));
    };
    if loss.numel() != 1 {
        return Err(Error::invalid(op, format!("the loss must be one number, but has the shape {:?}", loss.size())));
    }
    let written = fakes.iter().map(|it| ffi::version(it) > 0).collect();
    Ok(Graph { variables: metas, written, inputs: tracer.inputs, nodes: tracer.nodes, loss: source })
}

/// Fails if a run in fake mode has met an op whose shapes depend on values.
pub(crate) fn check_shapes_known(op: &str, meter: &Meter) -> Result<()> {
    let Some(cause) = meter.usage().needs_values else { return Ok(()) };
    let reason = format!("the step calls {cause}, whose shapes depend on values, and planning runs no kernels");
    Err(Error::refused(op, reason, "Plan a step that does without it, or write the plan by hand"))
}

fn reading_deferred(op: &str) -> Error {
    let reason =
        "the step reads a number that follows from a deferred variable or from experts, and might keep a wrong one";
    Error::refused(op, reason, "Call Workload::plan, which traces a model of its own, or plan a step without that read")
}

fn meta_of(op: &str, tensor: &Tensor) -> Result<TensorMeta> {
    let info = Info::of(tensor).filter(Info::is_strided);
    Ok(TensorMeta::of(&info.ok_or_else(|| Error::invalid(op, "a step can be planned only if its tensors are dense"))?))
}

/// The results of a call, if this thread is being traced. The calls that make it up are not traced.
pub(crate) fn trace_call(callee: &Callee, arguments: &[Value]) -> Option<Result<Values>> {
    if !ffi::is_tracing() {
        return None;
    }
    let mode = context::current::<Tracing>()?;
    Some(ffi::tracing(false, || mode.0.borrow_mut().call(callee.clone(), arguments)))
}

impl Tracer {
    fn learn(&mut self, tensor: &Tensor, source: Source, fake: &Tensor) {
        let known = Known { source, fake: fake.shallow_clone(), _tensor: tensor.shallow_clone() };
        self.known.extend(Info::of(tensor).map(|info| (info.identity(), known)));
    }

    /// A new fake for a variable or an input.
    ///
    /// It needs a gradient if the tensor does. A step may ask that of its results, and TorchScript's executor specialises a module to
    /// what it sees in its first run.
    fn stand_in_for(&mut self, tensor: &Tensor, meta: &TensorMeta, source: Source) -> Result<Tensor> {
        let mut fake = self.meter.run(|| meta.make())?;
        if tensor.requires_grad() {
            fake = with_unusable_history(fake, "the step is being traced for a plan")?;
        }
        self.learn(tensor, source, &fake);
        if let Some(values) = &mut self.values {
            values.add_original(source, tensor);
        }
        Ok(fake)
    }

    /// A factory hands out an alias of its result, which counts as that result.
    fn find(&self, tensor: &Tensor) -> Option<&Known> {
        let info = Info::of(tensor)?;
        let aliased = || self.known.get(&self.protected.get(&storage(tensor)?.identity())?.1?);
        let is_alike = |it: &&Known| Info::of(&it.fake).is_some_and(|it| it.geometry() == info.geometry());
        self.known.get(&info.identity()).or_else(|| aliased().filter(is_alike))
    }

    fn protect(&mut self, tensor: &Tensor, result: Option<usize>) {
        if let Some(storage) = storage(tensor) {
            self.protected.entry(storage.identity()).or_insert((storage, result));
        }
    }

    fn needs_fake(&self, tensor: &Tensor) -> bool {
        storage(tensor).is_some_and(|it| self.protected.contains_key(&it.identity()))
            || placed(tensor).is_some_and(|(_, layout, _)| !layout.is_whole())
    }

    /// Makes it an error to use any tensor that was made in the step and lacks its values.
    fn forbid_fakes(&self) {
        for storage in self.known.values().filter_map(|it| storage(&it.fake)) {
            storage.forbid(NO_VALUES);
        }
        for (identity, storage) in &self.real {
            if self.protected.contains_key(identity) {
                storage.forbid(NO_VALUES);
            }
        }
    }

    /// Restores the tensors that have missed a write of fake values, as a running average has after its decay, and the variables' shards.
    fn undo_writes(&self, variables: &[&Tensor]) -> Result<()> {
        let local_storage = |tensor: &Tensor| storage(&Info::of(tensor)?.payload::<Shard>()?.local());
        let shards =
            Vec::from_iter(variables.iter().flat_map(|it| [local_storage(it), local_storage(&it.grad())]).flatten());
        for (before, tensor) in self.overwritten.iter().rev() {
            let identity = WeakStorage::of(tensor).identity();
            if self.protected.contains_key(&identity) || shards.iter().any(|it| it.identity() == identity) {
                tensor.shallow_clone().f_copy_(before)?;
            }
        }
        Ok(())
    }

    fn call(&mut self, callee: Callee, arguments: &[Value]) -> Result<Values> {
        let operands =
            || arguments.iter().flat_map(Value::items).filter_map(Value::tensor).filter(|it| !it.info().is_number());
        if callee.op().is_none_or(|op| op.random) || operands().any(|it| self.needs_fake(&it)) {
            let results = self.call_on_fakes(callee, arguments)?;
            return Ok(self.real_result(arguments, &results)?.map_or(results, |it| ffi::values([it])));
        }
        let parameters = callee.op().into_iter().flat_map(|op| &op.arguments);
        for (argument, _) in arguments.iter().zip(parameters).filter(|(_, parameter)| parameter.written) {
            for written in argument.items().iter().filter_map(Value::tensor) {
                self.before_write(&written)?;
            }
        }
        let results = callee.call(arguments.iter().cloned().collect())?;
        let read = Vec::from_iter(operands().filter_map(|it| Some(storage(&it)?.identity())));
        let made = flatten(&results).into_iter().filter_map(|it| storage(&*it.tensor()?));
        self.real.extend(made.map(|it| (it.identity(), it)).filter(|(identity, _)| !read.contains(identity)));
        Ok(results)
    }

    /// Call it before a tensor is really written. The inputs in its storage are new inputs to later calls.
    fn before_write(&mut self, tensor: &Tensor) -> Result<()> {
        let Some((values, written)) = self.values.as_mut().zip(storage(tensor)) else { return Ok(()) };
        if !self.real.contains_key(&written.identity()) && ffi::placeholder(tensor).is_none() {
            let alias = ffi::alias(tensor, None)?;
            self.overwritten.push((ffi::eagerly(|| alias.copy()), alias));
        }
        for input in values.before_write(&written)? {
            self.known.remove(&Info::of(&input).map_or(0, |it| it.identity()));
        }
        Ok(())
    }

    /// The true value of the last call's result, if the program is about to read it.
    fn real_result(&mut self, arguments: &[Value], fakes: &[Value]) -> Result<Option<Value>> {
        let Some(values) = self.values.as_mut().filter(|it| it.is_read(&self.nodes, arguments)) else {
            return Ok(None);
        };
        let value = values.of_last(&self.nodes)?;
        match (value.as_ref().and_then(Value::to_tensor), fakes[0].to_tensor()) {
            (Some(real), Some(fake)) => {
                self.learn(&real, Source::Result(self.nodes.len() - 1, 0), &fake);
                self.protect(&real, None);
            }
            (_, None) if value.is_none() => {
                self.has_read_deferred = true;
                return Err(reading_deferred(self.nodes[self.nodes.len() - 1].call.callee.name()));
            }
            _ => {}
        }
        Ok(value)
    }

    fn call_on_fakes(&mut self, callee: Callee, arguments: &[Value]) -> Result<Values> {
        let on_cpu = |it: &Value| if let View::Device(_) = it.view() { Value::cpu_device() } else { it.clone() };
        let (name, op, mut fakes) = (callee.name(), callee.op(), Vec::new());
        let mut written = Vec::new();
        let call = RecordedCall::new(callee, &Vec::from_iter(arguments.iter().map(on_cpu)), |index, operand| {
            let is_written = op.is_some_and(|op| op.arguments[index].written);
            if is_written {
                self.protect(operand, None);
            }
            if op.is_none_or(|op| !op.view) {
                self.note_use(name, operand, is_written);
            }
            let known = self.known_or_input(name, operand)?;
            written.extend(is_written.then_some(known.source));
            fakes.push((known.source, Value::from(&known.fake)));
            Ok(known.source)
        })?;
        let mut node = Node { call, shapes: Vec::new(), written, modes: CallModes::current() };
        let fake = |source| fakes.iter().find(|(other, _)| *other == source).map(|(_, it)| it.clone()).into();
        // tch reads a tensor through its pointer, so only the kernels may have a fake's.
        let operands = Vec::from_iter(fakes.iter().filter_map(|(_, it)| storage(&*it.tensor()?)));
        operands.iter().for_each(WeakStorage::allow);
        let results = ffi::with_cpu_generator(0, || self.meter.run(|| node.run(fake)));
        if self.values.is_some() {
            let made = results.iter().flat_map(|all| flatten(all)).filter_map(|it| storage(&*it.tensor()?));
            for storage in made.chain(operands) {
                storage.forbid(NO_VALUES);
            }
        }
        let results = results?;
        for (index, result) in flatten(&results).iter().enumerate() {
            let Some(tensor) = result.to_tensor() else { continue };
            node.shapes.push(tensor.size().into());
            self.learn(&tensor, Source::Result(self.nodes.len(), index), &tensor);
            self.protect(&tensor, Info::of(&tensor).map(|it| it.identity()));
        }
        self.nodes.push(node);
        Ok(results)
    }

    fn note_use(&mut self, op: &'static str, operand: &Tensor, is_written: bool) {
        let Some(&(variable, size)) = storage(operand).and_then(|it| self.unused.get(&it.identity())) else { return };
        self.unused.retain(|_, (other, _)| *other != variable);
        if is_written && INITIALISERS.contains(&op) && operand.numel() == size {
            self.initialiser = Some(op);
        }
    }

    fn known_or_input(&mut self, op: &str, tensor: &Tensor) -> Result<&Known> {
        if self.find(tensor).is_none() {
            let (meta, placed) = (meta_of(op, tensor)?, placed(tensor));
            let cuts = placed
                .iter()
                .flat_map(|(mesh, layout, _)| layout.cuts().map(|(axis, cut)| (mesh.names()[axis].clone(), cut)));
            drop(self.stand_in_for(tensor, &meta, Source::Input(self.inputs.len()))?);
            self.inputs.push(Input { meta, cuts: cuts.collect() });
        }
        Ok(self.find(tensor).expect("it has just been learnt"))
    }
}
