//! Losses that compare element by element.

use std::slice::SliceIndex;

use tch::Tensor;

use crate::Result;
use crate::layout::Layout;
use crate::ops::entry::Table;
use crate::ops::site::KernelCall;
use crate::rules::patterns::dims;
use crate::rules::{Call, KernelKind, Rule, Token, When, sig};

/// libtorch's number for the `reduction` argument's mean; none is 0 and sum is 2.
const MEAN: i64 = 1;

pub(super) fn register(table: &mut Table) {
    for name in ["mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"] {
        table.ops(name).rule(loss).kernel(|site| mean(site, ..));
        table.ops(&format!("{name}_backward")).rule(loss).kernel(|site| mean(site, 1..2));
    }
    table.ops("binary_cross_entropy").rule(|call| binary_loss(call, 0)).kernel(|site| mean(site, 0..1));
    table.ops("binary_cross_entropy_backward").rule(|call| binary_loss(call, 1)).kernel(|site| mean(site, 1..2));
    table.ops("binary_cross_entropy_with_logits").rule(loss).kernel(|site| mean(site, ..));
}

fn loss(call: &Call) -> Rule {
    if call.int("reduction") == Some(MEAN) {
        sig("* -> *").kernel(KernelKind::Local, When::AnyCut)
    } else {
        sig("* -> *")
    }
}

/// libtorch drops the dims of size 1 from the input and the target before it broadcasts them, so `[N, 1]` fits `[N]`.
/// `slot` is the input's position among the tensor parameters.
fn binary_loss(call: &Call, slot: usize) -> Option<Rule> {
    let (input, target) = (call.shape_of(slot)?, call.shape_of(slot + 1)?);
    if input.ends_with(&target[target.iter().take_while(|&&size| size == 1).count()..]) {
        return Some(loss(call));
    }
    let mut long = (0..input.len()).filter(|&dim| input[dim] != 1);
    let partner = |&size: &i64| match size {
        1 => Some(Token::Unsplit),
        _ => long.next().filter(|&dim| input[dim] == size).map(Token::Label),
    };
    let (all, paired) = (dims(input.len(), &[]), target.iter().map(partner).collect::<Option<_>>()?);
    let inputs = [vec![all.clone(); slot + 1], vec![paired, all.clone()]].concat();
    long.next().is_none().then(|| Rule { inputs, outputs: vec![all], ..loss(call) })
}

/// The local mean, or its gradient, weighted by this rank's share of the elements.
///
/// The op divides by the broadcast size of the `counted` operands. A dim may be cut in only some of those operands.
fn mean(site: &KernelCall, counted: impl SliceIndex<[Layout], Output = [Layout]>) -> Result<Vec<Tensor>> {
    let mut shares = vec![1.0; site.choice.inputs.iter().map(|layout| layout.shape.len()).max().unwrap_or(0)];
    for layout in &site.choice.inputs[counted] {
        let sizes = layout.shape.iter().zip(layout.local_shape(site.mesh.coords()));
        for (share, (&global, local)) in shares.iter_mut().zip(sizes.rev()) {
            *share = f64::min(*share, local as f64 / global as f64);
        }
    }
    Ok(vec![site.call_one()?.f_mul_scalar(shares.iter().product::<f64>())?])
}
