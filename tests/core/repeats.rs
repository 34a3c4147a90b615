//! What one call leaves behind, in the cache and among the spare wrappers, must not show in the next.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tch::{Kind, Tensor};
use tch_dtensor::Placement::Shard as S;
use tch_dtensor::{DTensor, strict, trace};

use crate::support::{P, R, all_placements, arange, assert_fails, assert_same, on_mesh, place, values};

/// Where an op that takes a scalar fails, tch panics even in its `f_` method.
fn caught(op: impl FnOnce() -> Tensor) -> Result<Tensor, String> {
    catch_unwind(AssertUnwindSafe(op)).map_err(|panic| *panic.downcast().unwrap())
}

#[test]
fn calls_that_differ_in_one_fact_do_not_share_a_decision() {
    let calls: [fn(&Tensor, &Tensor) -> Tensor; 14] = [
        |x, y| x + y,
        |x, y| y + x,
        |x, y| x + y.tr(),
        |x, y| x + y.to_kind(Kind::Float),
        |x, y| x.narrow(1, 0, 2) + y.narrow(1, 2, 2),
        |x, y| x.narrow(1, 2, 2) + y.narrow(1, 0, 2),
        |x, _| x * 2.0,
        |x, _| x * f64::INFINITY,
        |x, _| x / 0.5,
        |x, _| x / 0.0,
        |x, _| x.view([2, 8]),
        |x, _| x.view([8, 2]),
        |x, _| x.sum_dim_intlist(0, true, None),
        |x, _| x.sum_dim_intlist(0, false, None),
    ];
    on_mesh(&[2], |mesh| {
        let (x, y, layouts) = (values(&[4, 4], 1), values(&[4, 4], 2), all_placements(&[4, 4], 1));
        for (first, second) in layouts.iter().flat_map(|first| layouts.iter().map(move |second| (first, second))) {
            for (index, call) in calls.iter().enumerate() {
                let what = format!("call {index} on {first:?} and {second:?}");
                assert_same(&call(&place(&x, mesh, first), &place(&y, mesh, second)), &call(&x, &y), &what);
                assert_same(&call(&place(&x, mesh, first), &y), &call(&x, &y), &what);
                assert_same(&call(&x, &place(&y, mesh, second)), &call(&x, &y), &what);
            }
        }
    });
}

#[test]
fn small_results_of_every_size_keep_their_own_memory() {
    on_mesh(&[2], |mesh| {
        let sizes = [1, 8, 9, 16, 17, 1024, 2047, 2048, 2049];
        let wholes = sizes.map(|size| values(&[2 * size], size as u64));
        let mut kept = Vec::new();
        for round in 0..40 {
            kept.extend(wholes.iter().map(|whole| (place(whole, mesh, &[S(0)]) + round, whole + round)));
            kept.retain(|(ours, _)| (ours.numel() as i64 + round) % 7 != 0);
        }
        for (ours, expected) in &kept {
            assert_same(ours, expected, "a kept result");
        }
    });
}

#[test]
fn a_call_with_too_many_facts_for_a_short_key_is_still_right() {
    on_mesh(&[2], |mesh| {
        for last in [2, 3] {
            let full = values(&[vec![4], vec![1; 28], vec![last]].concat(), 1);
            let x = place(&full, mesh, &[S(0)]);
            assert_same(&x.copy().addcmul_(&x, &x), &full.copy().addcmul_(&full, &full), "thirty dims");
        }
    });
}

#[test]
fn a_call_that_ran_before_is_still_judged() {
    on_mesh(&[2], |mesh| {
        let full = values(&[4, 4], 1);
        assert_same(&place(&full, mesh, &[P]).relu(), &full.relu(), "outside");
        let partial = place(&full, mesh, &[P]);
        assert_fails(strict(|| partial.f_relu()), &["relu", "is Partial over"]);
    });
}

#[test]
fn a_bad_number_fails_on_an_empty_rank_after_a_good_one() {
    on_mesh(&[3], |mesh| {
        let (full, mask) = (arange(&[2, 4]), arange(&[2, 4]).gt(3));
        let [integers, halves] = [Kind::Int64, Kind::Half].map(|kind| place(&full.to_kind(kind), mesh, &[S(0)]));
        assert_same(&integers.pow_tensor_scalar(2), &full.to_kind(Kind::Int64).square(), "a good power");
        assert_fails(caught(|| integers.pow_tensor_scalar(-1)), &["negative integer powers"]);
        assert_same(
            &halves.masked_fill(&mask, -8.0),
            &full.to_kind(Kind::Half).masked_fill(&mask, -8.0),
            "a good fill",
        );
        assert_fails(caught(|| halves.masked_fill(&mask, -1e9)), &["overflow"]);
        assert!(halves.copy().f_uniform_(1.0, 2.0).is_ok());
        assert_fails(halves.copy().f_uniform_(2.0, 1.0), &["from"]);
    });
}

#[test]
fn a_good_number_stays_sharded_after_a_bad_one() {
    on_mesh(&[3], |mesh| {
        let (full, mask) = (arange(&[2, 4]).to_kind(Kind::Half), arange(&[2, 4]).gt(3));
        let x = place(&full, mesh, &[S(0)]);
        assert_fails(caught(|| x.masked_fill(&mask, -1e9)), &["overflow"]);
        let filled = strict(|| x.masked_fill(&mask, -8.0));
        assert_eq!(filled.placements().unwrap(), [S(0)]);
        assert_same(&filled, &full.masked_fill(&mask, -8.0), "a good fill");
    });
}

#[test]
fn a_result_inherits_nothing_from_a_dropped_one() {
    let traits = |it: &Tensor| {
        let layout = (it.size(), it.stride(), it.is_contiguous(), it.zeros_like().stride());
        (layout, it.kind(), it.is_conj(), it.requires_grad(), it.is_leaf(), it.internal_version())
    };
    let leavings: [fn(&Tensor) -> Tensor; 6] = [
        |x| (x * 2).relu_().relu_(),
        |x| (x * 2).set_requires_grad(true).sin(),
        |x| (x * 2).permute([0, 3, 1, 2]) * 2,
        |x| x.to_kind(Kind::ComplexDouble).conj(),
        |x| x.reshape([2, 1, 1, 1, 2, 3, 4]).transpose(4, 6),
        |x| {
            let mut replaced = x * 2;
            replaced.set_data(&Tensor::from(1.0));
            replaced
        },
    ];
    on_mesh(&[2], |mesh| {
        let full = values(&[2, 2, 3, 4], 1);
        for x in [S(0), R].map(|placement| place(&full, mesh, &[placement])) {
            for (dropped, next) in leavings.iter().flat_map(|it| leavings.iter().map(move |next| (it, next))) {
                drop([dropped(&x), dropped(&x), dropped(&x)]);
                assert_eq!(traits(&x.neg()), traits(&full.neg()));
                assert_eq!(traits(&next(&x)), traits(&next(&full)));
            }
        }
    });
}

#[test]
fn a_result_outlives_its_thread_and_a_copy_of_its_metadata_outlives_it() {
    let kept = on_mesh(&[2], |mesh| {
        let x = place(&values(&[4, 4], 1), mesh, &[S(0)]);
        let mut copy = Tensor::from(0.0);
        copy.set_data(&(&x * 2));
        drop([&x * 3, &x * 3]);
        [copy, &x * 2]
    });
    for (rank, tensors) in (0..).zip(kept) {
        for tensor in tensors {
            assert_eq!(tensor.neg().to_local().unwrap(), values(&[4, 4], 1).narrow(0, 2 * rank, 2) * -2);
        }
    }
}

#[test]
fn a_write_through_a_gathered_views_data_leaves_the_view_current() {
    on_mesh(&[2], |mesh| {
        let (plain, base) = (values(&[4, 3], 0), place(&values(&[4, 3], 0), mesh, &[S(0)]));
        let [expected, view] = [&plain, &base].map(|it| it.narrow(0, 1, 2));
        for view in [&expected, &view] {
            let _ = view.data().fill_(5.0);
        }
        let (sum, record) = trace(|| view.sum(None));
        assert_eq!(record.collectives().len(), 0);
        assert_same(&sum, &expected.sum(None), "the view");
        assert_same(&base, &plain, "the base");
    });
}
