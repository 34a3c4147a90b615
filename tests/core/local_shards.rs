//! Hand-written optimizers and kernels on local shards get one device's values and gradients, or an error.

use anyhow::Result;
use tch::nn::Module;
use tch::{Kind, Tensor};
use tch_dtensor::Placement::Shard as S;
use tch_dtensor::{DTensor, Mesh, Placement, Plan, Reduce, checkpoint, simulate, variables};

use crate::divergence::{assert_all_fail, batch, model, planned, rank, shuffled, tensor_parallel};
use crate::support::{P, R, assert_fails, assert_same, on_mesh, place, values};

fn leaf(full: &Tensor, mesh: &Mesh, placements: &[Placement]) -> Tensor {
    place(full, mesh, placements).set_requires_grad(true)
}

/// The error of a job on a mesh of 2 x 2.
fn error_of<T>(f: impl Fn(&Mesh) -> Result<T> + Sync) -> Result<Vec<()>, tch_dtensor::Error> {
    simulate(4, |world| f(&world.mesh(&[("a", 2), ("b", 2)])?).map(drop))
}

#[test]
fn an_optimizer_on_local_shards_takes_one_devices_steps() {
    for plan in [|| Plan::new("b"), || Plan::new("b").fully_shard("*"), tensor_parallel] {
        let folder = tempfile::tempdir().unwrap();
        on_mesh(&[2, 2], |mesh| {
            let ((plain_vs, plain), (vs, model)) = (model(), planned(plan(), mesh).unwrap());
            for step in 0..3 {
                model.forward(&mesh.shard_batch(&batch(step), "b").unwrap()).square().mean(None).backward();
                plain.forward(&batch(step)).square().mean(None).backward();
                for ((_, mut ours), (_, mut theirs)) in variables(&vs).into_iter().zip(variables(&plain_vs)) {
                    let _guard = tch::no_grad_guard();
                    let mut local = ours.to_local().unwrap();
                    local -= ours.grad().to_local().unwrap().tanh() * 0.5;
                    theirs -= theirs.grad().tanh() * 0.5;
                    ours.zero_grad();
                    theirs.zero_grad();
                }
            }
            assert_same(&model.forward(&batch(9)), &plain.forward(&batch(9)), "the trained model");
            checkpoint::save(folder.path(), &vs, None, 3).unwrap();
        });
    }
}

#[test]
fn only_a_partial_that_was_asked_for_gives_its_terms() {
    on_mesh(&[2], |mesh| {
        let (x, w) = (values(&[3, 4], 1), values(&[4, 2], 2));
        let product = || place(&x, mesh, &[S(1)]).mm(&place(&w, mesh, &[S(0)]));
        assert_same(&product().to_local().unwrap(), &x.mm(&w), "a product's");
        let own = 2 * rank(mesh) as i64;
        let term = x.narrow(1, own, 2).mm(&w.narrow(0, own, 2));
        assert_same(&product().redistribute(&[P]).unwrap().to_local().unwrap(), &term, "after redistribute");
        assert_same(&Tensor::from_local(&term, mesh, &[P]).unwrap().to_local().unwrap(), &term, "after from_local");

        let y = product();
        let again = Tensor::from_local(&y.to_local().unwrap().relu(), mesh, &y.placements().unwrap()).unwrap();
        assert_same(&again, &x.mm(&w).relu(), "placements that are read afterwards");
        let y = product();
        let before = y.placements().unwrap();
        assert_fails(
            Tensor::from_local(&y.to_local().unwrap().relu(), mesh, &before),
            &["to_local() has already reduced"],
        );
    });
}

#[test]
fn a_kernel_between_to_local_and_from_local_has_one_devices_gradients() {
    // The placements of x, of w and of their product.
    let cases = [
        [[S(0), R], [R, S(1)], [S(0), S(1)]],
        [[S(0), S(1)], [R, S(0)], [S(0), P]],
        [[S(0), R], [R, R], [S(0), R]],
        [[R, R], [R, S(1)], [R, S(1)]],
        [[R, R], [R, R], [R, R]],
    ];
    for [of_x, of_w, of_y] in cases {
        on_mesh(&[2, 2], |mesh| {
            let (plain_x, plain_w) =
                (values(&[6, 4], 1).set_requires_grad(true), values(&[4, 2], 2).set_requires_grad(true));
            let (x, w) = (leaf(&plain_x, mesh, &of_x), leaf(&plain_w, mesh, &of_w));
            let kernel = |x: &Tensor| Tensor::from_local(&x.to_local()?.sin().mm(&w.to_local()?), mesh, &of_y);
            for [y, x, w] in [[&kernel(&x).unwrap(), &x, &w], [&plain_x.sin().mm(&plain_w), &plain_x, &plain_w]] {
                // The penalty takes a second derivative through the kernel.
                let slope = Tensor::run_backward(&[y.square().sum(None)], &[x], true, true).remove(0);
                (y.cos().sum(None) + slope.square().mean(None) + w.square().sum(None)).backward();
            }
            assert_same(&x.grad(), &plain_x.grad(), &format!("x in {of_y:?}"));
            assert_same(&w.grad(), &plain_w.grad(), &format!("w in {of_y:?}"));
        });
    }
}

#[test]
fn a_gathered_weight_and_a_loss_from_local_terms_have_one_devices_gradients() {
    on_mesh(&[3], |mesh| {
        let plain = values(&[4], 2).set_requires_grad(true);
        let (x, w) = (place(&values(&[5, 4], 1), mesh, &[S(0)]), leaf(&plain, mesh, &[S(0)]));
        let own = x.to_local().unwrap().mv(&w.full_tensor().unwrap()).square().sum(None);
        Tensor::from_local(&own, mesh, &[P]).unwrap().backward();
        values(&[5, 4], 1).mv(&plain).square().sum(None).backward();
        assert_same(&w.grad(), &plain.grad(), "the gradient");
    });
}

#[test]
fn one_local_copy_for_sharded_and_replicated_uses_is_refused() {
    assert_all_fail(&["to_local()", "once for each"], |mesh| {
        let (x, w) = (place(&values(&[6, 4], 1), mesh, &[S(0)]), leaf(&values(&[4], 2), mesh, &[R]).to_local()?);
        let y = Tensor::from_local(&x.to_local()?.mv(&w), mesh, &[S(0)])?;
        Ok((y.sum(None) + w.square().sum(None)).f_backward()?)
    });
}

#[test]
fn local_gradients_that_differ_where_they_should_be_equal_are_refused() {
    for of_w in [[R, R], [R, S(0)]] {
        let job = error_of(|mesh| {
            let w = leaf(&values(&[4], 2), mesh, &of_w);
            (w.to_local()? * (1 + rank(mesh) as i64)).sum(None).f_backward()?;
            Ok(w.grad().f_mul(&place(&values(&[4, 4], 1), mesh, &[S(0), R]))?.full_tensor()?)
        });
        assert_fails(job, &["the backward of to_local", "different plain tensors"]);
    }
}

#[test]
fn from_local_refuses_parts_that_differ_along_a_replicated_axis_but_not_by_rounding() {
    let job = error_of(|mesh| {
        drop(Tensor::from_local(&values(&[3, 2], rank(mesh)), mesh, &[R, S(0)])?);
        Err::<(), _>(anyhow::anyhow!("the call succeeded"))
    });
    assert_fails(job, &["gave from_local different plain tensors", "Along an axis that replicates"]);
    on_mesh(&[2, 2], |mesh| {
        let rows = values(&[6, 2], 1).to_kind(Kind::Float);
        let own = rows.narrow(0, 3 * mesh.coordinate("b").unwrap() as i64, 3) * (1.0 + 2e-7 * rank(mesh) as f64);
        assert_same(&mesh.join_batch(&own, "b", 0.0).unwrap().relu().sum(None), &rows.relu().sum(None), "rounding");
    });
}

#[test]
fn writes_that_part_replicas_are_refused() {
    for (of_w, is_from_local) in [([R, R], false), ([R, S(0)], false), ([R, R], true), ([R, S(0)], true)] {
        let job = error_of(|mesh| {
            let w = place(&values(&[4], 2), mesh, &of_w);
            let mut local = w.to_local()?;
            let w = if is_from_local { Tensor::from_local(&local, mesh, &of_w)? } else { w };
            drop(&w + 1);
            local += rank(mesh) as i64;
            Ok(place(&values(&[4, 4], 1), mesh, &[S(0), R]).f_mv(&w)?.full_tensor()?)
        });
        assert_fails(job, &["a write to local values"]);
    }
}

#[test]
fn norms_of_different_variables_shards_are_never_added() {
    type Total = fn(&Mesh, Tensor) -> Result<Tensor>;
    let totals: [Total; 2] = [
        |mesh, term| Ok(Tensor::from_local(&term, mesh, &[P])?.full_tensor()?),
        |mesh, term| Ok(mesh.all_reduce(&term, "a", Reduce::Sum).map(|()| term)?),
    ];
    let term = |v: &Tensor| v.data().to_local().unwrap().square().sum(None);
    for total in totals {
        assert_all_fail(&["values from different DTensors", "variables(&vs)"], |mesh| {
            let (vs, _) = planned(tensor_parallel(), mesh)?;
            total(mesh, term(&shuffled(mesh, variables(&vs))[0].1))
        });
        on_mesh(&[2], |mesh| {
            let ((plain, _), (vs, _)) = (model(), planned(tensor_parallel(), mesh).unwrap());
            let squares = Vec::from_iter(variables(&plain).iter().map(|(_, v)| v.square().sum(None)));
            let own = shuffled(mesh, variables(&vs)).iter().map(|(_, v)| term(v)).sum();
            assert_same(&total(mesh, own).unwrap(), &squares.iter().sum(), "one total of terms in any order");
            let own = term(&variables(&vs)[0].1);
            drop((rank(mesh) == 0).then(|| term(&variables(&vs)[1].1)));
            assert_same(&total(mesh, own).unwrap(), &squares[0], "after one rank has looked at another shard");
        });
    }
}

#[test]
fn a_sum_that_to_local_has_done_is_not_done_again() {
    on_mesh(&[2], |mesh| {
        let (x, w) = (values(&[3, 4], 1), values(&[4, 4], 2));
        let product = || place(&x, mesh, &[S(1)]).mm(&place(&w, mesh, &[S(0)]));
        let local = || product().to_local().unwrap();
        assert_fails(mesh.all_reduce(&local(), "a", Reduce::Sum), &["has already reduced", "redistribute()"]);
        assert_fails(Tensor::from_local(&local().mv(&w.get(0)), mesh, &[P]), &["has already reduced"]);

        let own = 2 * rank(mesh) as i64;
        let term = local().narrow(1, own, 2).mm(&w.narrow(0, own, 2));
        let count = Tensor::from(3.0);
        mesh.all_reduce(&count, "a", Reduce::Sum).unwrap();
        assert_same(&(Tensor::from_local(&term, mesh, &[P]).unwrap() / count), &(x.mm(&w).mm(&w) / 6), "other terms");

        let y = product();
        let shown = y.placements().unwrap();
        assert_fails(mesh.local_map(&[(&y, &shown)], &shown, |it| Ok(it[0].relu())), &["would get terms"]);
        let y = product();
        assert_same(
            &mesh.local_map(&[(&y, &[P])], &[P], |it| Ok(&it[0] * 2)).unwrap(),
            &(x.mm(&w) * 2),
            "terms that are meant",
        );
        assert_same(&y.to_local().unwrap(), &x.mm(&w), "the input afterwards");
    });
}

#[test]
fn a_kernel_with_an_all_reduce_of_its_own_has_one_devices_gradients() {
    on_mesh(&[3], |mesh| {
        let plain = values(&[7], 1).set_requires_grad(true);
        let x = leaf(&plain, mesh, &[S(0)]);
        let squares = || {
            let own = x.to_local().unwrap().square().sum(None);
            mesh.all_reduce(&own, "a", Reduce::Sum).unwrap();
            own
        };
        let normed = Tensor::from_local(&(x.to_local().unwrap() / squares().sqrt()), mesh, &[S(0)]).unwrap();
        (normed.exp().sum(None) + squares().log()).backward();
        ((&plain / plain.norm()).exp().sum(None) + plain.square().sum(None).log()).backward();
        assert_same(&x.grad(), &plain.grad(), "the gradient");
        assert_fails(
            mesh.local_map(&[(&x, &[S(0)])], &[S(0)], |it| Ok(&it[0] * plain.get(0))),
            &["captures a plain tensor"],
        );
    });
}

#[test]
fn a_shard_that_one_replica_alone_has_written_is_refused() {
    let job = error_of(|mesh| {
        let w = place(&values(&[4], 2), mesh, &[R, S(0)]);
        let mut local = w.to_local()?;
        if rank(mesh) + mesh.coordinate("b")? as u64 == 0 {
            local += 1;
        }
        Ok(place(&values(&[4, 4], 1), mesh, &[S(0), R]).f_mv(&w)?.full_tensor()?)
    });
    assert_fails(job, &["rank 0 had a write to local values that another replica did not have"]);
}

#[test]
fn no_gradient_is_lost_to_distribute_or_spoilt_by_all_reduce() {
    on_mesh(&[2], |mesh| {
        let w = values(&[4], 1).set_requires_grad(true);
        assert_fails(w.exp().distribute(mesh, &[S(0)]), &["would get no gradient", "detach()"]);
        assert!(w.distribute(mesh, &[S(0)]).unwrap().requires_grad());
        let saved = w.exp();
        mesh.all_reduce(&saved, "a", Reduce::Sum).unwrap();
        assert_fails(saved.sum(None).f_backward(), &["modified by an inplace operation"]);
    });
}

#[test]
fn a_shard_that_one_replica_alone_has_written_is_not_saved() {
    let folder = tempfile::tempdir().unwrap();
    let job = error_of(|mesh| {
        let (vs, _) = planned(tensor_parallel(), mesh)?;
        let local = vs.variables()["up.weight"].data().to_local()?;
        if mesh.coordinate("b")? == 1 {
            // No version counter shows this write.
            drop(local.data().g_add_scalar_(1));
        }
        Ok(checkpoint::save(folder.path(), &vs, None, 0)?)
    });
    assert_fails(job, &["different replicas of \"up.weight\""]);
}
