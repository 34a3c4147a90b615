//! The samples, by family. [`Input`](super::inputs::Input) explains how their inputs are spelled.

use tch::Tensor;

use super::programs::Sample;
use crate::ffi::{Op, Value, Values};

/// Lines of `"inputs" => |names| results;`.
macro_rules! samples {
    ($($inputs:literal => |$($name:ident),+| $body:expr;)*) => {
        vec![$(Sample {
            label: format!("{} => {}", $inputs, stringify!($body).replace('\n', " ")),
            inputs: $inputs.into(),
            body: Box::new(|inputs| {
                let [$($name),+] = inputs else { panic!("one name for each input") };
                super::Results::list($body)
            }),
        }),*]
    };
}

/// An op that tch has no method for, or only reaches on some devices. Arguments left out are `None`.
macro_rules! op {
    ($name:literal $(, $argument:expr)*) => { super::call($name, [$(crate::ffi::Value::from($argument)),*]) };
}

mod arithmetic;
mod indexing;
mod layers;
mod refused;
mod views;

pub(super) use layers::on_gpu;
pub(super) use refused::refused;

pub(super) fn all() -> Vec<Sample> {
    [arithmetic::all(), indexing::all(), layers::all(), views::all()].into_iter().flatten().collect()
}

const NONE: Option<&Tensor> = None;

trait Results {
    fn list(self) -> Vec<Tensor>;
}

impl Results for Tensor {
    fn list(self) -> Vec<Tensor> {
        vec![self]
    }
}

impl Results for Vec<Tensor> {
    fn list(self) -> Vec<Tensor> {
        self
    }
}

impl<const N: usize> Results for [Tensor; N] {
    fn list(self) -> Vec<Tensor> {
        self.into()
    }
}

impl<A: Results, B: Results> Results for (A, B) {
    fn list(self) -> Vec<Tensor> {
        self.0.list().into_iter().chain(self.1.list()).collect()
    }
}

impl Results for (Tensor, Tensor, Tensor) {
    fn list(self) -> Vec<Tensor> {
        vec![self.0, self.1, self.2]
    }
}

impl Results for bool {
    fn list(self) -> Vec<Tensor> {
        vec![Tensor::from(self).to_device(*super::DEVICE)]
    }
}

fn call(name: &str, arguments: impl IntoIterator<Item = Value>) -> Vec<Tensor> {
    let op = Op::find(name).unwrap();
    let arguments: Values =
        arguments.into_iter().chain(std::iter::repeat_with(Value::none)).take(op.arguments.len()).collect();
    op.call(arguments).unwrap().iter().flat_map(Value::items).filter_map(Value::to_tensor).collect()
}

/// Marks a sample whose values are random, so that its expected values come from a mesh of one rank.
fn drawn<T>(results: T) -> T {
    results
}

/// A copy of `x` after `write`, which may go through views of it.
fn written<T>(x: &Tensor, write: impl FnOnce(&mut Tensor) -> T) -> Tensor {
    let mut copy = x.copy();
    write(&mut copy);
    copy
}
