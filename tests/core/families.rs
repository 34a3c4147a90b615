//! Softmax, cumsum, histc and max-with-index on every placement.

use tch::{Kind, Tensor};
use tch_dtensor::Placement::{Blocks, Shard};
use tch_dtensor::by_name::call;
use tch_dtensor::{CollectiveKind, DTensor, Mesh, Placement, trace};

use crate::support::{all_placements, assert_fails, assert_same, on_mesh, place, values};

type Op = fn(&Tensor, i64) -> Vec<Tensor>;

/// Compares values, and the gradient of the first result, on even, uneven, empty and strided shards.
fn sweep(input: impl Fn(&[i64]) -> Tensor + Sync, ops: &[Op]) {
    for sizes in [&[2][..], &[3], &[2, 2]] {
        on_mesh(sizes, |mesh| {
            for shape in [&[5, 6][..], &[1, 2, 4]] {
                for placements in all_placements(shape, sizes.len()) {
                    for (op, dim) in ops.iter().flat_map(|op| (0..shape.len() as i64).map(move |dim| (op, dim))) {
                        compare(
                            &input(shape),
                            mesh,
                            &placements,
                            &|x| op(x, dim),
                            &format!("dim {dim} of {placements:?}"),
                        );
                    }
                }
            }
        });
    }
}

fn compare(full: &Tensor, mesh: &Mesh, placements: &[Placement], op: &dyn Fn(&Tensor) -> Vec<Tensor>, what: &str) {
    let grad = full.is_floating_point();
    let (x, plain) = (place(full, mesh, placements).set_requires_grad(grad), full.copy().set_requires_grad(grad));
    let run = |x: &Tensor| {
        let results = op(x);
        if results[0].requires_grad() {
            (&results[0] * values(&results[0].size(), 9)).sum(None).backward();
        }
        results
    };
    let (ours, record) = trace(|| run(&x));
    assert!(record.fallbacks().is_empty(), "{what}: {record}");
    ours.iter().zip(run(&plain)).for_each(|(ours, expected)| assert_same(ours, &expected, what));
    if plain.grad().defined() {
        assert_same(&x.grad(), &plain.grad(), &format!("the gradient for {what}"));
    }
}

fn with_specials(shape: &[i64], special: f64) -> Tensor {
    values(shape, 1).masked_fill(&values(shape, 2).gt(0.0), special)
}

const SOFTMAX: [Op; 2] = [|x, dim| vec![x.softmax(dim, None)], |x, dim| vec![x.log_softmax(dim, None)]];
const BEST: [Op; 5] = [
    |x, dim| <[Tensor; 2]>::from(x.max_dim(dim, false)).into(),
    |x, dim| <[Tensor; 2]>::from(x.min_dim(dim - x.dim() as i64, true)).into(),
    |x, dim| vec![x.argmax(dim, true)],
    |x, dim| vec![x.argmin(dim, false)],
    |x, dim| vec![x.argmax(None, dim == 0)],
];

#[test]
fn softmax_matches_one_device() {
    sweep(|shape| values(shape, 1) * 50, &SOFTMAX);
    sweep(|shape| with_specials(shape, f64::NEG_INFINITY), &SOFTMAX);
}

#[test]
fn softmax_by_name_takes_several_dims() {
    on_mesh(&[2, 2], |mesh| {
        let full = values(&[3, 4, 2], 1);
        for placements in all_placements(&full.size(), 2) {
            let op = |x: &Tensor| match x.placements() {
                Some(_) => call("Softmax", &[x], &[("dim", vec![1, -1].into())]).unwrap(),
                None => vec![x.flatten(1, 2).softmax(1, None).view_as(x)],
            };
            compare(&full, mesh, &placements, &op, &format!("{placements:?}"));
        }
    });
}

#[test]
fn softmax_over_several_dims_takes_a_masked_block_and_refuses_integers() {
    on_mesh(&[2], |mesh| {
        let softmax =
            |full: &Tensor| call("Softmax", &[&place(full, mesh, &[Shard(1)])], &[("dim", vec![0, 1].into())]);
        let masked = Tensor::full([2, 4], -1e9, tch::kind::FLOAT_CPU);
        assert_same(&softmax(&masked).unwrap()[0], &masked.view(-1).softmax(0, None).view_as(&masked), "masked");
        assert_fails(softmax(&masked.to_kind(Kind::Int64)), &["Softmax", "floating-point", "Int64"]);
    });
}

#[test]
fn cumsum_matches_one_device() {
    sweep(|shape| values(shape, 1), &[|x, dim| vec![x.cumsum(dim, None)], |x, dim| vec![x.cumsum(dim, Kind::Float)]]);
    sweep(|shape| with_specials(shape, f64::INFINITY), &[|x, dim| vec![x.cumsum(dim, None)]]);
    sweep(|shape| (values(shape, 1) * 8).to_kind(Kind::Int), &[|x, dim| vec![x.cumsum(dim, None)]]);
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn max_with_index_breaks_ties_and_picks_nans_as_one_device_does() {
    sweep(|shape| values(shape, 1).round(), &BEST);
    sweep(|shape| with_specials(shape, f64::NAN), &BEST);
    sweep(|shape| values(shape, 1).fill(f64::NEG_INFINITY), &BEST[..1]);
    sweep(|shape| (values(shape, 1) * 8).to_kind(Kind::Int64) + (1i64 << 60), &BEST[..2]);
}

#[test]
fn histc_matches_one_device() {
    let ranged: Op = |x, dim| {
        call("histc", &[&x.detach()], &[("bins", 5.into()), ("min", (-1).into()), ("max", dim.into())]).unwrap()
    };
    let automatic: Op = |x, dim| vec![x.detach().histc(3 + dim)];
    sweep(|shape| values(shape, 1), &[ranged, automatic]);
    sweep(|shape| values(shape, 1).fill(2.5), &[automatic]);
}

#[test]
fn bad_arguments_fail_on_every_rank_and_the_job_goes_on() {
    on_mesh(&[3], |mesh| {
        let x = place(&values(&[2, 2], 1), mesh, &[Shard(0)]);
        assert_fails(x.f_histc(0), &["bins"]);
        assert_fails((&x / 0.0).f_histc(4), &["finite"]);
        assert_fails(x.f_softmax(2, None), &["out of range"]);
        assert_fails(x.f_cumsum(-3, None), &["out of range"]);
        assert_fails(x.f_max_dim(2, false), &["out of range"]);
        assert_fails(x.to_kind(Kind::Int64).f_softmax(0, None), &["Long"]);
        assert_same(&x.sum(None), &values(&[2, 2], 1).sum(None), "a later op");
    });
}

/// The collectives of `op` and of its backward, on `[3, width]` cut along the width.
fn traffic(op: Op, placement: Placement, width: i64) -> Vec<(CollectiveKind, usize, bool)> {
    on_mesh(&[2], |mesh| {
        let x = place(&values(&[3, width], 1), mesh, &[placement]).set_requires_grad(true);
        let weights = op(&x, 1)[0].detach().ones_like();
        let ((), record) = trace(|| {
            let result = op(&x, 1).remove(0);
            if result.requires_grad() {
                (result * weights).sum(None).backward();
            }
        });
        // Leaves out the one number of the sum above.
        let own = record.collectives().iter().filter(|it| it.op != "sum");
        own.map(|it| (it.kind, it.bytes, it.backward)).collect()
    })
    .remove(0)
}

#[test]
fn ranks_exchange_statistics_whose_size_does_not_grow_with_the_sharded_dim() {
    let cumsum: Op = |x, dim| vec![x.cumsum(dim, None)];
    let histc: Op = |x, _| vec![x.detach().histc(4)];
    for (op, forward, backward) in
        [(SOFTMAX[0], 1, 1), (SOFTMAX[1], 1, 1), (cumsum, 1, 1), (BEST[0], 1, 0), (BEST[2], 1, 0), (histc, 1, 0)]
    {
        for placement in
            [|_| Shard(1), |width| Blocks { dim: 1, outer: 2, extent: width / 2 }] as [fn(i64) -> Placement; 2]
        {
            let small = traffic(op, placement(8), 8);
            assert_eq!(small, traffic(op, placement(8000), 8000));
            let count = |backward| small.iter().filter(|(_, _, it)| *it == backward).count();
            assert_eq!((count(false), count(true)), (forward, backward), "{small:?}");
        }
    }
}
