//! The head and the loss in one call, against `linear` and `cross_entropy_loss` on one device.

use fastrand::Rng;
use tch::{Kind, Reduction, Tensor, nn};
use tch_dtensor::{DTensor, LossOptions, Mesh, Placement, Plan, linear_cross_entropy, loss_parallel, strict, trace};

use crate::support::*;

/// Operands are hidden states, weight, bias, target and class weights.
fn fused(form: Form, x: &[Tensor]) -> Tensor {
    linear_cross_entropy(&x[0], &x[1], Some(&x[2]), &x[3], &form.options(&x[3..])).unwrap()
}

fn separate(form: Form, x: &[Tensor]) -> Tensor {
    let classes_second = |tensor: &Tensor| tensor.movedim(-1, i64::from(tensor.dim() > 1));
    let mut labels: Vec<_> = x[3..].iter().map(Tensor::shallow_clone).collect();
    if form.soft {
        labels[0] = classes_second(&labels[0]);
    }
    form.loss(&classes_second(&x[0].linear(&x[1], Some(&x[2]))), &labels)
}

/// For `rows` of three features. The bias and the labels lie anywhere.
fn operands(rng: &mut Rng, form: Form, rows: &[i64], classes: i64, at: [&[Placement]; 2]) -> Vec<Operand> {
    let (hidden, weight) = (values(rng, &[rows, &[3]].concat()) / 4, values(rng, &[classes, 3]) / 4);
    let mut operands = vec![Operand::new(hidden, at[0], true), Operand::new(weight, at[1], true)];
    let (bias, labels) = (values(rng, &[classes]) / 4, form.labels(rng, &[rows, &[classes]].concat(), rows.len()));
    for (index, other) in [bias].into_iter().chain(labels).enumerate() {
        let differentiate = index == 0 || form.soft && rng.u8(..4) == 0;
        operands.push(Operand::anywhere(rng, other, at[1].len(), differentiate));
    }
    operands
}

fn check(mesh: &Mesh, kind: Kind, form: Form, operands: &[Operand]) {
    compare_two(mesh, kind, operands, &format!("{form:?}"), |x| fused(form, x), |x| separate(form, x));
}

#[test]
fn hidden_states_and_weight_may_lie_anywhere() {
    let forms: Vec<_> = Form::all().collect();
    for sizes in MESHES {
        on_mesh(sizes, |mesh, rng| {
            for of_hidden in layouts(&[2, 4, 3], sizes.len()) {
                for of_weight in rng.choose_multiple(layouts(&[10, 3], sizes.len()), 5) {
                    let form = forms[rng.usize(..forms.len())];
                    check(mesh, Kind::Double, form, &operands(rng, form, &[2, 4], 10, [&of_hidden, &of_weight]));
                }
            }
            Ok(())
        });
    }
}

#[test]
fn every_form_matches_one_device_with_few_rows_or_classes() {
    on_mesh(&[2, 2], |mesh, rng| {
        for form in Form::all() {
            let (rows, classes) = [(5, 7), (1, 2), (0, 3)][rng.usize(..3)];
            check(mesh, Kind::Float, form, &operands(rng, form, &[rows], classes, [&[S(0), R], &[R, S(0)]]));
            check(mesh, Kind::Float, form, &operands(rng, form, &[], 2, [&[], &[S(0), S(0)]]));
        }
        Ok(())
    });
}

#[test]
fn plain_tensors_give_a_plain_loss() {
    on_mesh(&[1], |mesh, rng| {
        for form in Form::all() {
            let operands = operands(rng, form, &[2, 3], 7, [&[], &[]]);
            check(mesh, Kind::Float, form, &operands);
            assert!(
                fused(form, &operands.into_iter().map(|operand| operand.values).collect::<Vec<_>>())
                    .placements()
                    .is_none()
            );
        }
        Ok(())
    });
}

#[test]
fn many_chunks_of_rows_add_up_in_every_dtype() {
    on_mesh(&[2, 2], |mesh, rng| {
        let kinds = [Kind::Half, Kind::BFloat16, Kind::Float, Kind::Double];
        for (form, kind) in Form::all().step_by(11).zip(kinds) {
            // 129 and 128 rows make three chunks on some ranks and two on the others.
            check(mesh, kind, form, &operands(rng, form, &[257], 8201, [&[S(0), R], &[R, S(0)]]));
        }
        Ok(())
    });
}

#[test]
fn second_derivatives_and_repeated_backward_match_one_device() {
    on_mesh(&[2, 2], |mesh, rng| {
        for form in Form::all().step_by(5) {
            let operands = operands(rng, form, &[2, 3], 7, [&[S(0), R], &[R, S(0)]]);
            let twice = |loss: Tensor, x: &[Tensor]| {
                let first = Tensor::run_backward(&[loss.sum(None) * 3], &x[..2], true, false);
                loss * (first[0].square().sum(None) + first[1].square().sum(None))
            };
            for f in [twice, |loss: Tensor, x: &[Tensor]| gradient_penalty(&loss, x)] {
                let what = format!("{form:?}");
                compare_two(
                    mesh,
                    Kind::Double,
                    &operands,
                    &what,
                    |x| f(fused(form, x), x),
                    |x| f(separate(form, x), x),
                );
            }
        }
        Ok(())
    });
}

#[test]
fn a_weight_tied_to_the_embedding_gets_both_gradients() {
    on_mesh(&[3], |mesh, rng| {
        let (ids, target) = (integers(rng, &[2, 4], 7), integers(rng, &[2, 4], 7));
        let embed = |weight: &Tensor| Tensor::embedding(weight, &ids, -1, false, false).tanh();
        compare_two(
            mesh,
            Kind::Float,
            &[Operand::new(values(rng, &[7, 3]), &[S(0)], true)],
            "a tied head",
            |x| linear_cross_entropy(&embed(&x[0]), &x[0], None, &target, &LossOptions::default()).unwrap(),
            |x| {
                embed(&x[0]).matmul(&x[0].tr()).view([8, 7]).cross_entropy_loss::<Tensor>(
                    &target.view([8]),
                    None,
                    Reduction::Mean,
                    -100,
                    0.0,
                )
            },
        );
        Ok(())
    });
}

#[test]
fn a_fully_sharded_weight_is_gathered_and_the_rows_stay_where_they_are() {
    on_mesh(&[2, 2], |mesh, rng| {
        let (hidden, target) = (values(rng, &[6, 3]).to_kind(Kind::Float), integers(rng, &[6], 9));
        let plain = values(rng, &[9, 3]).to_kind(Kind::Float).set_requires_grad(true);
        let mut store = nn::VarStore::new(mesh.device());
        let weight = store.root().sub("head").var_copy("weight", &plain);
        Plan::new("b").vocab("head").apply(&mut store, mesh)?;
        Plan::new("a").fully_shard("*").apply(&mut store, mesh)?;

        let (rows, options) = (lay(&hidden, mesh, &[S(0), R]), LossOptions::default().reduction(Reduction::None));
        let losses = strict(|| loss_parallel(|| linear_cross_entropy(&rows, &weight, None, &target, &options)))?;
        let expected = Form { reduction: Reduction::None, ..Form::PLAIN }.loss(&hidden.matmul(&plain.tr()), &[target]);
        assert_eq!(losses.placements(), Some(vec![S(0), R]));
        assert_close(&losses, &expected, "the losses");
        losses.sum(None).backward();
        expected.sum(None).backward();
        assert_eq!(weight.grad().placements(), weight.placements());
        assert_close(&weight.grad(), &plain.grad(), "the gradient");
        Ok(())
    });
}

#[test]
fn with_every_target_ignored_the_gradients_are_zero() {
    on_mesh(&[2], |mesh, rng| {
        let mut operands = operands(rng, Form::PLAIN, &[4], 5, [&[R], &[S(0)]]);
        let _ = operands[3].values.fill_(-100);
        check(mesh, Kind::Float, Form::PLAIN, &operands);
        Ok(())
    });
}

#[test]
fn only_row_statistics_are_sent_and_backward_sends_nothing() {
    on_mesh(&[2], |mesh, rng| {
        let (hidden, target) =
            (lay(&values(rng, &[130, 3]), mesh, &[R]).set_requires_grad(true), integers(rng, &[130], 9));
        let [few, many] = [9, 9000].map(|classes| {
            let weight = lay(&values(rng, &[classes, 3]), mesh, &[S(0)]).set_requires_grad(true);
            let loss = || linear_cross_entropy(&hidden, &weight, None, &target, &LossOptions::default()).unwrap();
            let ((), trace) = trace(|| loss().backward());
            assert_eq!(weight.grad().placements(), Some(vec![S(0)]));
            assert!(trace.fallbacks().is_empty() && trace.collectives().iter().all(|collective| !collective.backward));
            trace.collectives().iter().map(|collective| collective.bytes).sum::<usize>()
        });
        assert_eq!(few, many);
        Ok(())
    });
}
