//! The blocks' linear layer, to which LoRA can add a low-rank adapter.

use tch::{Tensor, nn};

/// How a layer keeps its matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// As in `nn::Linear`.
    OutputsByInputs,
    /// As in GPT-2's files.
    InputsByOutputs,
}

impl Order {
    fn shape(self, inputs: i64, outputs: i64) -> [i64; 2] {
        match self {
            Self::OutputsByInputs => [outputs, inputs],
            Self::InputsByOutputs => [inputs, outputs],
        }
    }

    /// A matrix that is kept in this order as `[outputs, inputs]`, or the reverse.
    pub fn turn(self, matrix: &Tensor) -> Tensor {
        match self {
            Self::OutputsByInputs => matrix.shallow_clone(),
            Self::InputsByOutputs => matrix.tr(),
        }
    }
}

#[derive(Debug)]
pub struct Linear {
    /// The layer's path, such as `model.layers.0.mlp.up_proj`.
    pub name: String,
    pub inputs: i64,
    pub outputs: i64,
    pub order: Order,
    pub weight: Tensor,
    bias: Option<Tensor>,
    /// Without it, the layer is the pretrained one.
    pub adapter: Option<Adapter>,
}

/// Adds `scale * B A` to a layer's weight. Both matrices are kept in the layer's order, so one plan shards all three.
#[derive(Debug)]
pub struct Adapter {
    /// From the layer's inputs to the adapter's rank.
    pub a: Tensor,
    /// From the adapter's rank to the layer's outputs.
    pub b: Tensor,
    pub scale: f64,
}

impl Linear {
    pub fn new(path: nn::Path, inputs: i64, outputs: i64, bias: bool, order: Order) -> Self {
        Self {
            name: Vec::from_iter(path.components()).join("."),
            inputs,
            outputs,
            order,
            weight: path.randn("weight", &order.shape(inputs, outputs), 0.0, 0.02),
            bias: bias.then(|| path.zeros("bias", &[outputs])),
            adapter: None,
        }
    }

    /// Gives the layer an adapter of zeros, with the variable names of PEFT. `path` is the layer's own.
    pub fn add_adapter(&mut self, path: &nn::Path, rank: i64, scale: f64) {
        let a = (path / "lora_A").zeros("weight", &self.order.shape(self.inputs, rank));
        let b = (path / "lora_B").zeros("weight", &self.order.shape(rank, self.outputs));
        self.adapter = Some(Adapter { a, b, scale });
    }
}

impl nn::Module for Linear {
    fn forward(&self, x: &Tensor) -> Tensor {
        let product = |x: &Tensor, matrix: &Tensor, bias: Option<&Tensor>| x.linear(&self.order.turn(matrix), bias);
        let Some(Adapter { a, b, scale }) = &self.adapter else { return product(x, &self.weight, self.bias.as_ref()) };
        // Backward adds up the two gradients of the alias first, so ranks that split the layer reduce only their sum.
        let x = x.alias();
        // Scaling the narrow tensor between the two products costs least.
        product(&x, &self.weight, self.bias.as_ref()) + product(&(product(&x, a, None) * *scale), b, None)
    }
}
