//! A forward pass as a list of calls, which can be made again on other tensors.

use tch::{Device, Kind, Tensor};

use crate::Result;
use crate::ffi::autograd::grad_enabled;
use crate::ffi::devices::{autocast_kind, with_autocast};
use crate::ffi::{Geometry, Info, Op, Value, Values, WeakStorage};
use crate::layout::{Cut, Dims};
use crate::scopes::Scopes;
use crate::tensor::{RecordedCall, flatten};

/// The name of the node for a layer of experts. It has the layouts and the cost of the program's call, but not its values.
pub(crate) const EXPERTS: &str = "mixture_of_experts";

/// All of a tensor but its values.
#[derive(Clone)]
pub(crate) struct TensorMeta {
    pub geometry: Geometry,
    pub dtype: i8,
    pub itemsize: usize,
}

impl TensorMeta {
    pub(crate) fn of(info: &Info) -> Self {
        Self { geometry: info.geometry(), dtype: info.dtype(), itemsize: info.itemsize() }
    }

    pub(crate) fn bytes(&self) -> f64 {
        self.geometry.elements() as f64 * self.itemsize as f64
    }

    /// A new plain tensor on the CPU. In fake mode it holds zeros.
    pub(crate) fn make(&self) -> Result<Tensor> {
        let Geometry { shape, strides, .. } = &self.geometry;
        let form = [shape[..].into(), strides[..].into(), i64::from(self.dtype).into()];
        let arguments = form.into_iter().chain(std::iter::repeat_with(Value::none).take(3));
        Ok(Op::call_named("empty_strided", arguments)?[0].to_tensor().unwrap_or_default())
    }
}

/// `None` unless the tensor is dense.
pub(super) fn storage(tensor: &Tensor) -> Option<WeakStorage> {
    Info::of(tensor).filter(Info::is_strided).map(|_| WeakStorage::of(tensor))
}

/// Where an operand comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Variable(usize),
    Input(usize),
    /// A node, and an index among its flattened results.
    Result(usize, usize),
}

/// A tensor that follows from no variable, such as a batch or a mask.
#[derive(Clone)]
pub(crate) struct Input {
    pub meta: TensorMeta,
    /// By the name of the mesh axis.
    pub cuts: Vec<(String, Cut)>,
}

/// The modes that the program sets for its calls.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CallModes {
    grad_enabled: bool,
    autocast: Kind,
    scopes: Scopes,
}

impl CallModes {
    pub(crate) fn current() -> Self {
        let autocast = autocast_kind(Device::Cpu).or(autocast_kind(Device::Cuda(0))).unwrap_or(Kind::Float);
        Self { grad_enabled: grad_enabled(), autocast, scopes: Scopes::current() }
    }

    pub(crate) fn run<T>(self, f: impl FnOnce() -> T) -> T {
        let run = || self.scopes.enter(|| with_autocast(self.autocast, f));
        if self.grad_enabled { tch::with_grad(run) } else { tch::no_grad(run) }
    }
}

/// A call, with the modes that it ran in.
#[derive(Clone)]
pub(crate) struct Node {
    pub call: RecordedCall<Source>,
    /// The shapes of its results.
    pub shapes: Vec<Dims>,
    /// The operands that it writes.
    pub(super) written: Vec<Source>,
    pub(super) modes: CallModes,
}

impl Node {
    /// Its results, with the operands that `tensor` gives.
    pub(super) fn run(&self, tensor: impl Fn(Source) -> Value) -> Result<Values> {
        self.modes.run(|| self.call.replay(|&source| Ok(tensor(source))))
    }

    /// The variables among its operands.
    pub(crate) fn variables(&self) -> impl Iterator<Item = usize> {
        self.call.inputs.iter().filter_map(|it| if let Source::Variable(index) = *it { Some(index) } else { None })
    }
}

#[derive(Clone)]
pub(crate) struct Graph {
    pub variables: Vec<TensorMeta>,
    /// Per variable, whether a call writes to it.
    pub written: Vec<bool>,
    pub inputs: Vec<Input>,
    pub nodes: Vec<Node>,
    pub loss: Source,
}

impl Graph {
    /// The loss for these variables and inputs. `before` gets the index of each node that is about to run.
    pub(crate) fn replay(
        &self,
        variables: &[Tensor],
        inputs: &[Tensor],
        mut before: impl FnMut(usize) -> Result<()>,
    ) -> Result<Tensor> {
        let tensor = |results: &[Vec<Value>], source| match source {
            Source::Variable(index) => Value::from(&variables[index]),
            Source::Input(index) => Value::from(&inputs[index]),
            Source::Result(node, index) => results[node][index].clone(),
        };
        let mut results = Vec::new();
        for (index, node) in self.nodes.iter().enumerate() {
            before(index)?;
            results.push(flatten(&node.run(|source| tensor(&results, source))?));
        }
        Ok(tensor(&results, self.loss).to_tensor().unwrap_or_default())
    }

    /// For each layer of experts, the variables that are its stacks.
    pub(crate) fn stacks(&self) -> impl Iterator<Item = Vec<usize>> {
        let layers = self.nodes.iter().filter(|it| it.call.callee.name() == EXPERTS);
        // The tokens, their choices and their gates come first.
        layers.map(|node| node.call.inputs.iter().skip(3).filter_map(|&it| self.stack_behind(it)).collect())
    }

    /// The variable that an operand is, or is made of by calls that keep its dim 0, as casts and most views do.
    fn stack_behind(&self, source: Source) -> Option<usize> {
        let Source::Result(node, result) = source else {
            return if let Source::Variable(index) = source { Some(index) } else { None };
        };
        let Node { call, shapes, .. } = &self.nodes[node];
        let variable = self.stack_behind(*call.inputs.first()?)?;
        (self.variables[variable].geometry.shape.first() == shapes.get(result)?.first()).then_some(variable)
    }
}
