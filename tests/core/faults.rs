//! The smallest inputs for faults that other sharding systems have shipped.

use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Tensor};
use tch_dtensor::Placement::Shard as S;
use tch_dtensor::by_name::call;
use tch_dtensor::{DTensor, Mesh, Plan, simulate};

use crate::support::{P, R, arange, assert_fails, flat, on_mesh, place, tensor};

fn partial(mesh: &Mesh, terms: [&[f64]; 2]) -> Tensor {
    Tensor::from_local(&Tensor::from_slice(terms[mesh.coordinate("a").unwrap()]), mesh, &[P]).unwrap()
}

fn ones(shape: &[i64]) -> Tensor {
    Tensor::ones(shape, tch::kind::DOUBLE_CPU)
}

#[track_caller]
fn assert_near(ours: &Tensor, expected: &[f64]) {
    let ours = flat(ours);
    assert!(ours.len() == expected.len() && ours.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6), "{ours:?}");
}

#[test]
fn a_scalar_is_added_once() {
    on_mesh(&[2], |mesh| {
        assert_eq!(flat(&(place(&arange(&[10]), mesh, &[S(0)]).sum(None) + 10)), [55.0]);
        assert_eq!(flat(&(partial(mesh, [&[1.0, 2.0], &[3.0, 4.0]]) + 10)), [14.0, 16.0]);
    });
}

#[test]
fn a_nonlinear_op_sees_the_sum_and_not_its_terms() {
    on_mesh(&[2], |mesh| {
        let x = || partial(mesh, [&[2.0, -3.0], &[-1.0, 1.0]]);
        assert_eq!(flat(&x().max()), [1.0]);
        assert_eq!(flat(&x().relu()), [1.0, 0.0]);
        assert_eq!(flat(&(x() * x())), [1.0, 4.0]);
        assert_eq!(flat(&(x() * f64::INFINITY)), [f64::INFINITY, f64::NEG_INFINITY]);
    });
}

#[test]
fn terms_cancel_before_a_narrowing_cast() {
    on_mesh(&[2], |mesh| assert_eq!(flat(&partial(mesh, [&[1000.5], &[-1000.0]]).to_kind(Kind::BFloat16)), [0.5]));
}

#[test]
fn a_scalar_reads_whole_on_each_rank_and_on_one_alone() {
    let sums = on_mesh(&[2], |mesh| {
        let sum = place(&tensor(&[1.0, 2.0, 3.0, 4.0], &[4]), mesh, &[S(0)]).sum(None);
        if mesh.coordinate("a").unwrap() == 0 {
            assert_eq!((sum.double_value(&[]), format!("{sum:?}")), (10.0, "[10]".into()));
        }
        f64::try_from(&sum).unwrap()
    });
    assert_eq!(sums, [10.0, 10.0]);
}

#[test]
fn a_bias_is_added_once() {
    on_mesh(&[2], |mesh| {
        let bias = place(&tensor(&[100.0], &[1]), mesh, &[R]).set_requires_grad(true);
        let y = place(&ones(&[1, 2]), mesh, &[S(1)]).linear(&place(&ones(&[1, 2]), mesh, &[S(1)]), Some(&bias));
        y.sum(None).backward();
        assert_eq!((flat(&y), flat(&bias.grad())), (vec![102.0], vec![1.0]));
    });
}

#[test]
fn a_mean_divides_by_the_global_count() {
    on_mesh(&[2], |mesh| {
        assert_near(&place(&arange(&[3, 4]), mesh, &[S(0)]).mean(None), &[5.5]);
        assert_near(&place(&arange(&[1, 4]), mesh, &[S(0)]).mean(None), &[1.5]);
    });
}

#[test]
fn from_local_finds_the_global_shape_of_uneven_shards() {
    on_mesh(&[4], |mesh| {
        let rows = [3, 3, 3, 1][mesh.coordinate("a").unwrap()];
        assert_eq!(Tensor::from_local(&ones(&[rows, 2]), mesh, &[S(0)]).unwrap().size(), [10, 2]);
    });
}

#[test]
fn from_local_tells_every_rank_of_one_that_lacks_the_sharded_dim() {
    for lacking in 0..2 {
        on_mesh(&[2], |mesh| {
            let local = if mesh.coordinate("a").unwrap() == lacking { ones(&[0]) } else { ones(&[2, 1]) };
            assert_fails(Tensor::from_local(&local, mesh, &[S(1)]), &["from_local"]);
        });
    }
}

#[test]
fn indices_of_a_max_are_global() {
    on_mesh(&[2], |mesh| {
        let x = tensor(&[9., 1., 2., 7., 1., 2., 8., 3., 0., 5., 5., 0.], &[3, 4]);
        let (values, indices) = place(&x, mesh, &[S(1)]).max_dim(1, false);
        assert_eq!((flat(&values), flat(&indices)), (vec![9.0, 8.0, 5.0], vec![0.0, 2.0, 1.0]));
    });
}

#[test]
fn a_scan_carries_on_across_shards() {
    on_mesh(&[2], |mesh| {
        let x = place(&ones(&[2, 4]), mesh, &[S(1)]).set_requires_grad(true);
        let y = x.cumsum(1, None);
        y.sum(None).backward();
        assert_eq!(flat(&y), [1., 2., 3., 4., 1., 2., 3., 4.]);
        assert_eq!(flat(&x.grad()), [4., 3., 2., 1., 4., 3., 2., 1.]);
    });
}

#[test]
fn bin_edges_are_the_same_on_every_rank() {
    on_mesh(&[2], |mesh| {
        let x = place(&tensor(&[0.0, 1.0, 2.0, 10.0], &[4]), mesh, &[S(0)]);
        assert_eq!(flat(&x.histc(2)), [3.0, 1.0]);
        assert_eq!(flat(&call("histc", &[&x], &[("bins", 2.into()), ("max", 2.into())]).unwrap()[0]), [1.0, 2.0]);
    });
}

#[test]
fn views_keep_the_order_of_elements() {
    on_mesh(&[4], |mesh| {
        assert_eq!(flat(&place(&arange(&[12, 8]), mesh, &[S(1)]).view([16, 6])), flat(&arange(&[96])));
        assert_eq!(flat(&place(&arange(&[6, 256]), mesh, &[S(0)]).view([-1])), flat(&arange(&[1536])));
    });
}

#[test]
fn a_write_to_a_partial_reaches_its_earlier_views() {
    on_mesh(&[2], |mesh| {
        let mut sums = place(&ones(&[12, 12]), mesh, &[S(0)]).sum_dim_intlist(0, false, None);
        let view = sums.view([3, 4]);
        let _ = sums.clamp_max_(2);
        assert_eq!((flat(&sums), flat(&view)), (vec![2.0; 12], vec![2.0; 12]));
    });
}

#[test]
fn a_write_through_a_gathered_view_reaches_its_base() {
    on_mesh(&[2], |mesh| {
        let x = place(&ones(&[4, 2]), mesh, &[S(0)]);
        let _ = x.narrow(0, 0, 2).zero_();
        assert_eq!(flat(&x.sum(None)), [4.0]);
    });
}

#[test]
fn a_cached_call_holds_no_scalar() {
    on_mesh(&[2], |mesh| {
        let x = place(&ones(&[2]), mesh, &[S(0)]);
        assert_eq!([1.0, 2.0, 3.0].map(|factor| flat(&(&x * factor))[1]), [1.0, 2.0, 3.0]);
    });
}

#[test]
fn random_values_depend_on_the_seed_alone() {
    let draw = |ranks: usize, placement, seed| {
        let draws = simulate(ranks, |world| {
            let x = place(&ones(&[5, 6]), &world.mesh(&[("a", ranks)])?, &[placement]);
            world.manual_seed(seed);
            Ok([flat(&x.dropout(0.5, true)), flat(&x.copy().uniform_(0.0, 1.0)), flat(&x.copy().uniform_(0.0, 1.0))])
        });
        draws.unwrap().pop().unwrap()
    };
    let expected = draw(1, R, 7);
    assert!(
        expected[0].contains(&0.0)
            && expected[0].contains(&2.0)
            && expected[1] != expected[2]
            && expected != draw(1, R, 8)
    );
    for (ranks, placement) in
        [1, 2, 4].into_iter().flat_map(|ranks| [R, S(0), S(1)].map(|placement| (ranks, placement)))
    {
        assert_eq!(draw(ranks, placement, 7), expected, "{placement:?} on {ranks}");
    }
}

#[test]
fn padding_idx_is_a_global_row() {
    on_mesh(&[2], |mesh| {
        let table = place(&ones(&[4, 1]), mesh, &[S(0)]).set_requires_grad(true);
        Tensor::embedding(&table, &Tensor::from_slice(&[0i64, 1, 2, 3]), 1, false, false).sum(None).backward();
        assert_eq!(flat(&table.grad()), [1.0, 0.0, 1.0, 1.0]);
    });
}

#[test]
fn tied_weights_get_both_gradients() {
    on_mesh(&[2], |mesh| {
        let w = place(&tensor(&[1.0, 2.0, 3.0, 4.0], &[4, 1]), mesh, &[S(0)]).set_requires_grad(true);
        let y = Tensor::embedding(&w, &Tensor::from_slice(&[1i64]), -1, false, false).matmul(&w.tr()).sum(None);
        y.backward();
        assert_eq!((flat(&y), flat(&w.grad())), (vec![20.0], vec![2.0, 12.0, 2.0, 2.0]));
    });
}

#[test]
fn replicas_count_once_in_a_gradient_norm() {
    on_mesh(&[2], |mesh| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let (a, b) = (vs.root().zeros("a", &[2]), vs.root().zeros("b", &[1]));
        Plan::new("a").place("a", S(0)).apply(&mut vs, mesh).unwrap();
        ((&a * Tensor::from_slice(&[3.0f32, 4.0])).sum(None) + (&b * 12).sum(None)).backward();
        assert_near(&Tensor::stack(&[a.grad().norm(), b.grad().norm()], 0).norm(), &[13.0]);
        nn::Sgd::default().build(&vs, 0.1).unwrap().clip_grad_norm(1.0);
        assert_near(&a.grad(), &[0.230769, 0.307692]);
        assert_near(&b.grad(), &[0.923077]);
    });
}

#[test]
fn a_lone_log_softmax_has_its_own_gradient() {
    on_mesh(&[2], |mesh| {
        let x = place(&arange(&[1, 4]), mesh, &[S(1)]).set_requires_grad(true);
        x.log_softmax(1, None).sum(None).backward();
        assert_near(&x.grad(), &[0.871766, 0.651423, 0.052469, -1.575657]);
    });
}
