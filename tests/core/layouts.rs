//! Into, between and out of layouts.

use tch::{Kind, Tensor};
use tch_dtensor::Placement::{Blocks, Partial, Shard as S};
use tch_dtensor::{CollectiveKind, DTensor, Reduce, trace};

use crate::support::{P, R, all_placements, arange, assert_fails, assert_same, flat, on_mesh, place, values};

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn redistribution_between_any_two_layouts_keeps_values_and_gradients() {
    for sizes in [&[3][..], &[2, 2], &[1, 2]] {
        on_mesh(sizes, |mesh| {
            let (full, weights) = (values(&[3, 6], 1), values(&[3, 6], 2));
            let mut layouts = all_placements(&[3, 6], sizes.len());
            layouts.extend([Reduce::Max, Reduce::Min].map(|op| [Partial(op), P][..sizes.len()].to_vec()));
            for (from, to) in layouts.iter().flat_map(|from| layouts.iter().map(move |to| (from, to))) {
                let what = format!("{from:?} to {to:?}");
                let x = place(&full, mesh, from).set_requires_grad(true);
                let before = x.placements();
                let y = x.tr().contiguous().tr().redistribute(from).unwrap().redistribute(to).unwrap();
                assert_same(
                    &y.to_local().unwrap().zeros_like(),
                    &place(&full, mesh, to).to_local().unwrap().zeros_like(),
                    &what,
                );
                assert_same(&y, &full, &what);
                (y * &weights).sum(None).backward();
                assert_same(&x.grad(), &weights, &what);
                let x = place(&full, mesh, from);
                assert_same(&x.redistribute(to).unwrap(), &full, &what);
                assert_eq!(x.placements(), before, "the source of {what}");
            }
        });
    }
}

#[test]
fn each_change_of_one_axis_takes_its_one_collective() {
    use CollectiveKind::*;
    on_mesh(&[2], |mesh| {
        for (from, to, expected) in [
            (R, S(0), None),
            (R, P, None),
            (S(0), R, Some(AllGather)),
            (S(0), S(1), Some(AllToAll)),
            (P, R, Some(AllReduce)),
            (P, S(1), Some(ReduceScatter)),
        ] {
            let x = place(&values(&[4, 4], 1), mesh, &[from]);
            let (y, record) = trace(|| x.redistribute(&[to]).unwrap());
            assert_eq!(record.collectives().iter().map(|it| it.kind).collect::<Vec<_>>(), Vec::from_iter(expected));
            assert_eq!(y.placements().unwrap(), [to]);
        }
    });
}

#[test]
fn shards_hold_the_elements_that_their_placements_name() {
    let held = |sizes: &[usize], size, placements: &[_]| {
        on_mesh(sizes, |mesh| flat(&place(&arange(&[size]), mesh, placements).to_local().unwrap()))
    };
    assert_eq!(held(&[4], 5, &[S(0)]), [&[0., 1.][..], &[2., 3.], &[4.], &[]]);
    assert_eq!(held(&[2, 2], 7, &[S(0), S(-1)]), [&[0., 1.][..], &[2., 3.], &[4., 5.], &[6.]]);
    assert_eq!(held(&[2], 6, &[Blocks { dim: 0, outer: 1, extent: 3 }]), [&[0., 1., 2., 3.][..], &[4., 5.]]);
    assert_eq!(held(&[2], 6, &[Blocks { dim: 0, outer: 3, extent: 2 }]), [[0., 2., 4.], [1., 3., 5.]]);
    assert_eq!(
        held(&[2, 2], 6, &[Blocks { dim: 0, outer: 3, extent: 2 }, S(0)]),
        [&[0., 2.][..], &[4.], &[1., 3.], &[5.]]
    );
}

#[test]
fn heads_fused_parts_and_flattened_sequences_move_no_data() {
    on_mesh(&[2, 2], |mesh| {
        let full = values(&[3, 4, 18], 1);
        let heads = |x: &Tensor| {
            let parts: Vec<_> =
                x.split(6, 2).iter().map(|part| part.view([3, 4, 3, 2]).transpose(1, 2).flatten(0, 1)).collect();
            Tensor::cat(&[&parts[0] * &parts[1], parts[2].shallow_clone()], 0).narrow(0, 9, 9)
        };
        let x = place(&full, mesh, &[S(1), Blocks { dim: 2, outer: 3, extent: 3 }]);
        let uneven = place(&full, mesh, &[S(0), S(1)]);
        let ((y, rows), record) = trace(|| (heads(&x), uneven.flatten(0, 1)));
        assert!(record.collectives().is_empty(), "{record}");
        assert_same(&y, &heads(&full), "heads");
        assert_same(&rows, &full.flatten(0, 1), "rows");
    });
}

#[test]
fn distribute_takes_rank_zeros_values_and_makes_a_leaf() {
    on_mesh(&[3], |mesh| {
        let own = (arange(&[4]) + mesh.coordinate("a").unwrap() as i64).set_requires_grad(true);
        let x = own.distribute(mesh, &[S(0)]).unwrap();
        assert!(x.is_leaf() && x.requires_grad() && x.mesh().as_ref() == Some(mesh));
        assert_eq!(flat(&x), [0.0, 1.0, 2.0, 3.0]);
        x.full_tensor().unwrap().square().sum(None).backward();
        assert_eq!((x.grad().placements().unwrap(), flat(&x.grad())), (vec![S(0)], vec![0.0, 2.0, 4.0, 6.0]));
    });
}

#[test]
fn local_tensors_pass_gradients_both_ways() {
    on_mesh(&[2], |mesh| {
        let rank = mesh.coordinate("a").unwrap() as f64;
        let local = Tensor::from_slice(&[1.0 + rank, 5.0, 3.0 - rank]).set_requires_grad(true);
        let grad = |placement| {
            let x = Tensor::from_local(&local, mesh, &[placement]).unwrap();
            flat(&Tensor::run_backward(&[(x * 2).sum(None)], &[&local], false, false)[0])
        };
        assert_eq!((grad(S(0)), grad(P)), (vec![2.0; 3], vec![2.0; 3]));
        assert_eq!(grad(Partial(Reduce::Max)), [2.0 * rank, 1.0, 2.0 - 2.0 * rank]);

        let w = place(&arange(&[2]), mesh, &[R]).set_requires_grad(true);
        (w.to_local_with_grad(&[P]).unwrap() * (rank + 1.0)).sum(None).backward();
        assert_eq!(flat(&w.grad()), [3.0, 3.0]);
    });
}

#[test]
fn a_closure_runs_on_local_shards_with_declared_layouts() {
    on_mesh(&[2], |mesh| {
        let (x, w) = (values(&[3, 4], 1), values(&[4], 2).set_requires_grad(true));
        let sharded = place(&w, mesh, &[S(0)]).set_requires_grad(true);
        let y = mesh.local_map(&[(&x, &[S(0)]), (&sharded, &[R])], &[S(0)], |it| Ok(it[0].mv(&it[1]).sin())).unwrap();
        assert_eq!(y.placements().unwrap(), [S(0)]);
        let expected = x.mv(&w).sin();
        (y.sum(None) + expected.sum(None)).backward();
        assert_same(&y, &expected, "the result");
        assert_same(&sharded.grad(), &w.grad().full_tensor().unwrap(), "the gradient");
    });
}

#[test]
fn bad_layouts_fail_on_every_rank() {
    on_mesh(&[2], |mesh| {
        let (x, rank) = (arange(&[4, 6]), mesh.coordinate("a").unwrap() as i64);
        assert_fails(x.distribute(mesh, &[S(2)]), &["dim 2 is out of range"]);
        assert_fails(x.distribute(mesh, &[R, R]), &["one placement for each"]);
        assert_fails(x.distribute(mesh, &[Blocks { dim: 1, outer: 4, extent: 1 }]), &["no multiple of 4 x 1"]);
        assert_fails(x.distribute(mesh, &[Blocks { dim: 1, outer: 0, extent: i64::MAX }]), &["no multiple"]);
        assert_fails(x.sum(None).distribute(mesh, &[S(0)]), &["0-dim"]);
        assert_fails(Tensor::new().distribute(mesh, &[R]), &["undefined"]);
        assert_fails(arange(&[2 + rank]).distribute(mesh, &[R]), &["rank 1 has [3]"]);
        assert_fails(Tensor::from_local(&arange(&[2, 1 + rank]), mesh, &[S(0)]), &["rank 1 has shape [2, 2]"]);
        assert_fails(
            Tensor::from_local(&x.to_kind([Kind::Float, Kind::Int][rank as usize]), mesh, &[S(0)]),
            &["dtypes"],
        );
        assert_fails(x.redistribute(&[R]), &["no DTensor"]);
        let sharded = place(&x, mesh, &[S(0)]);
        assert_fails(sharded.distribute(mesh, &[R]), &["already is a DTensor"]);
        assert_fails(sharded.to_local_with_grad(&[P]), &["must shard as"]);
        assert_fails(mesh.all_reduce(&sharded, "a", Reduce::Sum), &["DTensor"]);
    });
}

#[test]
fn a_layout_prints_in_one_line_and_draws_as_a_table() {
    on_mesh(&[2, 2], |mesh| {
        let x = arange(&[3, 12]).to_kind(Kind::Float);
        assert_eq!(x.describe(), "f32[3, 12] plain");
        assert_eq!(
            place(&x, mesh, &[P, Blocks { dim: 1, outer: 3, extent: 4 }]).describe(),
            "f32[3, 12@b(3x2)] Partial(Sum)@a"
        );
        let expected = "f32[3@a, 12@b]\n\
                        |             | dim 1: 0..6 | dim 1: 6..12 |\n\
                        | dim 0: 0..2 | rank 0      | rank 1       |\n\
                        | dim 0: 2..3 | rank 2      | rank 3       |";
        assert_eq!(place(&x, mesh, &[S(0), S(1)]).draw(), expected);
        assert_eq!(
            place(&arange(&[1]), mesh, &[S(0), R]).draw(),
            "f64[1@a]\n| dim 0: 0..1 | ranks 0,1 |\nnothing on ranks 2,3"
        );
    });
}

#[test]
fn a_mesh_has_32_axes_at_most() {
    let names: Vec<String> = (0..33).map(|axis| format!("a{axis}")).collect();
    let axes: Vec<(&str, usize)> = names.iter().map(|name| (name.as_str(), 1)).collect();
    tch_dtensor::simulate(1, |world| {
        assert_fails(world.mesh(&axes), &["32 axes at most"]);
        let batch = world.mesh(&axes[..32])?.shard_batch(&arange(&[3]), "a31")?;
        assert_eq!(flat(&batch), [0.0, 1.0, 2.0]);
        Ok(())
    })
    .unwrap();
}
