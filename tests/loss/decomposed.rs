//! `nll_loss`, alone and after `log_softmax`.

use tch::{Kind, Tensor};

use crate::support::*;

fn nll(form: Form, input: &Tensor, labels: &[Tensor]) -> Tensor {
    input.nll_loss_nd(&labels[0], labels.get(1), form.reduction, form.ignore_index)
}

fn sweep(shape: &[i64], f: fn(Form, &[Tensor]) -> Tensor) {
    let forms: Vec<_> = Form::all().filter(|form| !form.soft && form.smoothing == 0.0).collect();
    for sizes in MESHES {
        on_mesh(sizes, |mesh, rng| {
            for placements in layouts(shape, sizes.len()) {
                for form in rng.choose_multiple(forms.iter().copied(), if sizes.len() == 1 { 3 } else { 1 }) {
                    let mut operands = vec![Operand::new(values(rng, shape), &placements, true)];
                    for label in form.labels(rng, shape, usize::from(shape.len() > 1)) {
                        operands.push(Operand::anywhere(rng, label, sizes.len(), false));
                    }
                    compare(mesh, [Kind::Float, Kind::Double][rng.usize(..2)], &operands, &format!("{form:?}"), |x| {
                        f(form, x)
                    });
                }
            }
            Ok(())
        });
    }
}

#[test]
fn nll_loss_matches_one_device() {
    for shape in [&[6][..], &[5, 10], &[1, 2], &[2, 5, 3], &[1, 3, 2, 2]] {
        sweep(shape, |form, x| nll(form, &x[0], &x[1..]));
    }
}

#[test]
fn nll_loss_of_log_softmax_matches_one_device() {
    for shape in [&[5, 10][..], &[1, 2], &[2, 5, 3]] {
        sweep(shape, |form, x| nll(form, &x[0].log_softmax(1, None), &x[1..]));
    }
}

#[test]
fn second_derivatives_match_one_device() {
    sweep(&[3, 5], |form, x| gradient_penalty(&nll(form, &x[0].log_softmax(1, None), &x[1..]), x));
}

#[test]
fn narrow_logits_join_too() {
    on_mesh(&[3], |mesh, rng| {
        let operands =
            [Operand::new(values(rng, &[5, 40]), &[S(1)], true), Operand::new(integers(rng, &[5], 40), &[], false)];
        for kind in [Kind::BFloat16, Kind::Half] {
            compare(mesh, kind, &operands, "the loss", |x| x[0].log_softmax(1, None).nll_loss(&x[1]));
        }
        Ok(())
    });
}

/// Checks a program of square class-sharded logits and a target.
fn check(what: &str, f: fn(&Tensor, &Tensor) -> Tensor) {
    on_mesh(&[2], |mesh, rng| {
        let operands =
            [Operand::new(values(rng, &[5, 5]), &[S(1)], true), Operand::new(integers(rng, &[5], 5), &[], false)];
        compare(mesh, Kind::Float, &operands, what, |x| f(&x[0], &x[1]));
        Ok(())
    });
}

#[test]
fn log_probabilities_can_be_read_before_and_after_the_loss() {
    check("before", |logits, target| {
        let log_p = logits.log_softmax(1, None);
        log_p.square().mean(None) + log_p.nll_loss(target)
    });
    check("after", |logits, target| {
        let log_p = logits.log_softmax(1, None);
        log_p.nll_loss(target) + log_p.square().mean(None)
    });
    check("outside the graph", |logits, target| {
        let log_p = logits.log_softmax(1, None);
        log_p.nll_loss(target) * log_p.detach().square().mean(None)
    });
    check("two losses", |logits, target| {
        let log_p = logits.log_softmax(1, None);
        log_p.nll_loss(target) + log_p.nll_loss(&target.flip(0))
    });
}

#[test]
fn the_logits_may_be_overwritten_before_the_loss() {
    check("overwritten", |logits, target| {
        let mut logits = logits * 2;
        let log_p = logits.log_softmax(1, None);
        let _ = logits.g_mul_scalar_(-3);
        log_p.nll_loss(target)
    });
}

#[test]
fn changed_or_viewed_log_probabilities_do_not_pass_for_logits() {
    check("scaled in place", |logits, target| {
        logits.detach().log_softmax(1, None).g_mul_scalar_(2).nll_loss(target) * logits.sum(None)
    });
    check("transposed", |logits, target| logits.log_softmax(1, None).tr().nll_loss(target));
    check("narrowed", |logits, target| logits.log_softmax(1, None).narrow(0, 1, 3).nll_loss(&target.narrow(0, 0, 3)));
    check("over the rows", |logits, target| logits.log_softmax(0, None).nll_loss(target));
}

#[test]
fn log_probabilities_have_a_gradient_of_their_own() {
    check("run_backward", |logits, target| {
        let log_p = logits.log_softmax(1, None);
        let grads = Tensor::run_backward(&[log_p.nll_loss(target)], &[&log_p, logits], true, false);
        (&grads[0] + &grads[1] * 2) * logits
    });
}
