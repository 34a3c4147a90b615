//! Kernels at the edges of their dtypes and shapes.

use tch::{Device, Kind, Reduction, Tensor, nn};
use tch_dtensor::Placement::Shard as S;
use tch_dtensor::optim::AdamW;
use tch_dtensor::{DTensor, LossOptions, Mesh, Plan, autocast, linear_cross_entropy, no_fallback};

use crate::support::{R, assert_same, flat, on_mesh, place, tensor, values};

#[test]
fn binary_cross_entropy_pairs_dims_as_if_those_of_size_one_were_gone() {
    let shapes: [[&[i64]; 2]; 6] = [
        [&[5, 1], &[5]],
        [&[5], &[5, 1]],
        [&[5, 1, 3], &[1, 5, 3]],
        [&[5, 3], &[3]],
        [&[5, 3], &[1, 3]],
        [&[3, 3], &[3, 1]],
    ];
    on_mesh(&[3], |mesh| {
        for (index, [of_input, of_target]) in shapes.into_iter().enumerate() {
            let (full, target) = (values(of_input, 1).sigmoid(), values(of_target, 2).sigmoid());
            for reduction in [Reduction::None, Reduction::Mean, Reduction::Sum] {
                let [ours, expected] = [place(&full, mesh, &[S(0)]), full.copy()].map(|x| {
                    let x = x.set_requires_grad(true);
                    let run = || {
                        let loss = x.binary_cross_entropy(&target, Some(values(of_input, 3)), reduction);
                        loss.square().sum(None).backward();
                        [loss, x.grad()]
                    };
                    // The last target is spread along the rows, which no rule describes.
                    if index + 1 < shapes.len() { no_fallback(run) } else { run() }
                });
                let what = format!("{of_input:?} and {of_target:?}, {reduction:?}");
                ours.iter().zip(&expected).for_each(|(ours, expected)| assert_same(ours, expected, &what));
            }
        }
    });
}

#[test]
fn a_half_precision_head_divides_its_gradient_before_it_can_overflow() {
    on_mesh(&[2], |mesh| {
        let half = (Kind::Half, Device::Cpu);
        let (hidden, target) = (Tensor::full([2048, 1], 100.0, half), Tensor::zeros([2048], tch::kind::INT64_CPU));
        let plain = Tensor::zeros([2, 1], half).set_requires_grad(true);
        let weight = plain.distribute(mesh, &[S(0)]).unwrap();
        linear_cross_entropy(&hidden, &weight, None, &target, &LossOptions::default()).unwrap().backward();
        hidden.mm(&plain.tr()).cross_entropy_loss::<Tensor>(&target, None, Reduction::Mean, -100, 0.0).backward();
        assert_same(&weight.grad(), &plain.grad(), "the weight's gradient");
    });
}

#[test]
fn batch_norm_keeps_a_small_variance_about_a_large_mean() {
    on_mesh(&[3], |mesh| {
        let full = values(&[4, 2], 1) + 1e9;
        let norm = |x: &Tensor| x.batch_norm::<Tensor>(None, None, None, None, true, 0.1, 1e-5, false);
        assert!(norm(&place(&full, mesh, &[S(0)])).allclose(&norm(&full), 1e-5, 1e-5, false));
    });
}

#[test]
fn a_deviation_is_right_where_its_square_leaves_the_dtype() {
    on_mesh(&[2], |mesh| {
        for scale in [1e20, 1e-25] {
            let full = (values(&[6], 1) * scale).to_kind(Kind::Float);
            assert_same(&(place(&full, mesh, &[S(0)]).std(true) / scale), &(full.std(true) / scale), "the deviation");
        }
    });
}

#[test]
fn random_integers_stay_in_their_range_in_a_dtype_that_rounds_them() {
    on_mesh(&[2], |mesh| {
        let x = place(&Tensor::zeros([20_000], (Kind::BFloat16, Device::Cpu)), mesh, &[S(0)]);
        for (from, to, least, most) in [(0, 1000, 0.0, 996.0), (-1001, -500, -1000.0, -502.0), (257, 512, 258.0, 510.0)]
        {
            let drawn = flat(&x.randint_like_low_dtype(from, to));
            let ends = drawn.iter().fold((f64::MAX, f64::MIN), |(low, high), &it| (low.min(it), high.max(it)));
            assert_eq!(ends, (least, most));
        }
    });
}

#[test]
fn log_softmax_backward_takes_one_tensor_for_both_operands() {
    on_mesh(&[2], |mesh| {
        let (full, one, target) = (values(&[2, 4], 1), Tensor::from(1f64), Tensor::from_slice(&[0i64, 3]));
        let twice = |x: &Tensor| {
            let grad = x.nll_loss_backward::<Tensor>(&one, &target, None, Reduction::Sum, -100, &one);
            Tensor::internal_log_softmax_backward_data(&grad, &grad, 1, Kind::Double)
        };
        assert_same(&twice(&place(&full, mesh, &[S(1)])), &twice(&full), "the gradient");
    });
}

#[test]
fn zeros_that_have_no_memory_can_be_a_target() {
    let (hidden, weight, options) = (values(&[3, 2], 1), values(&[4, 2], 2), LossOptions::default());
    let target = Tensor::internal_efficientzerotensor([3, 4], tch::kind::DOUBLE_CPU);
    let expected = hidden.mm(&weight.tr()).cross_entropy_loss::<Tensor>(&target, None, Reduction::Mean, -100, 0.0);
    assert_same(&linear_cross_entropy(&hidden, &weight, None, &target, &options).unwrap(), &expected, "the loss");
}

#[test]
fn a_rank_that_holds_nothing_marks_a_conjugate_view_as_the_others_do() {
    on_mesh(&[3], |mesh| {
        let full = Tensor::complex(&values(&[2, 4], 1), &values(&[2, 4], 2));
        let views = |x: &Tensor| [x.conj().tr(), x.conj().conj(), x.conj().imag(), x.conj().imag().unsqueeze(1)];
        for (ours, expected) in views(&place(&full, mesh, &[S(0)])).iter().zip(views(&full)) {
            assert_eq!((ours.is_conj(), ours.is_neg()), (expected.is_conj(), expected.is_neg()));
            assert!(ours.get(1).equal(&expected.get(1)));
        }
    });
}

fn half(data: &[f64], shape: &[i64]) -> Tensor {
    tensor(data, shape).to_kind(Kind::Half)
}

#[test]
fn terms_in_f16_do_not_overflow_where_their_sum_fits() {
    type Case = fn(&Tensor, &Tensor) -> Tensor;
    let cases: [Case; 10] = [
        |x, w| x.mm(w),
        |x, w| x.mm(w).relu(),
        |x, w| x.mm(w).get(1),
        |x, w| (x.mm(w) * 2 - x.mm(w)).tr(),
        |x, w| x.mm(w).to_kind(Kind::Float),
        |x, w| x.mm(w).g_add_(&x.mm(w)).sum(None),
        |x, w| x.linear(&w.tr(), Some(half(&[8.0], &[1]))),
        |x, w| autocast(Kind::Half, || x.to_kind(Kind::Float).matmul(w)),
        |_, w| (w * 256).sum(None),
        |_, w| (w * 256).to_kind(Kind::Float).sum_dim_intlist(0, true, Kind::Half),
    ];
    let operands = || (half(&[200.0; 8], &[2, 4]), half(&[200.0, 200.0, -200.0, -199.0], &[4, 1]));
    for (sizes, of_x, of_w) in
        [(&[2][..], &[R][..], &[S(0)][..]), (&[2, 2], &[R, S(0)], &[S(0), R]), (&[2, 2], &[R, R], &[S(0), S(0)])]
    {
        on_mesh(sizes, |mesh| {
            let (x, w) = operands();
            let ours = (place(&x, mesh, of_x), place(&w, mesh, of_w));
            for (index, case) in cases.iter().enumerate() {
                assert!(flat(&case(&x, &w)).iter().all(|it| it.is_finite()), "case {index}");
                assert_same(&case(&ours.0, &ours.1), &case(&x, &w), &format!("case {index}"));
            }
            let mut moved = ours.0.mm(&ours.1);
            for axis in (0..sizes.len()).rev() {
                let mut placements = moved.placements().unwrap();
                placements[axis] = S(1 - axis as i64);
                moved = moved.redistribute(&placements).unwrap();
            }
            assert_same(&moved, &x.mm(&w), "the scattered product");
        });
    }
}

#[test]
fn factors_in_f16_do_not_overflow_where_their_product_fits() {
    on_mesh(&[2], |mesh| {
        let x = half(&[512.0, 512.0, 1.0 / 512.0, 1.0 / 256.0], &[4]);
        // Some CPU kernels multiply in f16, so the reference is computed in f32.
        assert_same(&place(&x, mesh, &[S(0)]).prod(None), &x.prod(Kind::Float).to_kind(Kind::Half), "the product");
    });
}

#[test]
fn the_ranks_gradients_in_f16_do_not_overflow_where_their_sum_fits() {
    let train = |mesh: Option<(&Mesh, &Plan)>, kind: Kind, is_transposed: bool| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let w = vs.root().add("w", Tensor::ones([2, 2], (kind, Device::Cpu)), true);
        let mut batch = half(&[200.0, 200.0, -200.0, -199.0], &[4, 1]).repeat([1, 2]);
        if let Some((mesh, plan)) = mesh {
            plan.apply(&mut vs, mesh).unwrap();
            batch = mesh.shard_batch(&batch, "a").unwrap();
        }
        for _ in 0..2 {
            let w = if is_transposed { w.tr().contiguous() } else { w.shallow_clone() };
            (autocast(Kind::Half, || batch.mm(&w)).to_kind(Kind::Float).sum(None) * 200).backward();
        }
        AdamW::new(&vs, Default::default(), 0.1).unwrap().clip_grad_norm(1e4).unwrap();
        w.grad()
    };
    on_mesh(&[2], |mesh| {
        for plan in [Plan::new("a"), Plan::new("a").fully_shard("*")] {
            for (kind, is_transposed) in [(Kind::Half, false), (Kind::Half, true), (Kind::Float, false)] {
                let [ours, expected] = [Some((mesh, &plan)), None].map(|it| train(it, kind, is_transposed));
                assert_same(&ours, &expected, &format!("{kind:?}"));
            }
        }
    });
}
