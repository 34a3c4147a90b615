//! Views, writes, Partial values, autograd, and reading a DTensor through tch.

use tch::{IndexOp, Kind, Tensor};
use tch_dtensor::Placement::Shard as S;
use tch_dtensor::{DTensor, Launcher, simulate, trace};

use crate::support::{P, R, all_placements, arange, assert_fails, assert_same, flat, on_mesh, place, values};

/// Runs `program` on every placement of a `[4, 6]` input and on a plain one, and compares all that it returns.
fn on_all_layouts(program: impl Fn(Tensor) -> Vec<Tensor> + Sync) {
    for sizes in [&[3][..], &[2, 2]] {
        on_mesh(sizes, |mesh| {
            for placements in all_placements(&[4, 6], sizes.len()) {
                let full = values(&[4, 6], 1);
                let results = program(place(&full, mesh, &placements));
                for (index, (ours, expected)) in results.iter().zip(program(full)).enumerate() {
                    let what = format!("result {index} on {placements:?}");
                    assert_same(ours, &expected, &what);
                    assert_eq!(ours.is_contiguous(), expected.is_contiguous(), "{what}");
                }
            }
        });
    }
}

#[test]
fn views_see_writes_to_their_base_and_to_each_other() {
    on_all_layouts(|mut x| {
        let (mut row, column, mut block) = (x.get(1), x.i((.., 4)), x.i((1..3, 2..5)).tr());
        let inner = block.get(0);
        x += 1;
        let _ = row.g_mul_(&x.get(2));
        let _ = block.neg_();
        vec![x, row, column, block, inner]
    });
}

#[test]
fn ops_that_reshape_in_place_update_every_handle() {
    on_all_layouts(|mut x| {
        let (handle, view) = (x.shallow_clone(), x.view([24]));
        let _ = x.t_().unsqueeze_(1).transpose_(0, 1).squeeze_().g_add_scalar_(2);
        let mut copy = handle.contiguous();
        let _ = copy.resize_([3, 4]);
        vec![handle, view, copy]
    });
}

/// A read of the freed layout shows only under a memory checker such as valgrind.
#[test]
fn a_fallback_may_replace_the_only_holder_of_a_layout() {
    on_mesh(&[2], |mesh| {
        let mut x = place(&arange(&[4, 6]), mesh, &[S(0)]);
        let (resized, record) = trace(|| x.resize_([3, 4]));
        assert_eq!(record.fallbacks().len(), 1);
        assert_same(&resized, &arange(&[3, 4]), "the first elements");
    });
}

#[test]
fn memory_that_tch_can_read_through_a_dtensor_is_never_moved() {
    on_mesh(&[2], |mesh| {
        let x = place(&arange(&[64]), mesh, &[P]);
        let _ = x.relu();
        assert_fails(x.to_local().unwrap().f_resize_([1 << 16]), &["not resizable"]);
        assert_eq!(Vec::<f64>::try_from(&x).unwrap(), flat(&arange(&[64])));
    });
}

#[test]
fn a_window_slides_over_itself_even_where_a_shard_is_one_row() {
    on_all_layouts(|x| {
        x.narrow(1, 0, 5).copy_(&x.narrow(1, 1, 5));
        let _ = x.narrow(1, 0, 4).g_sub_(&x.narrow(1, 2, 4));
        vec![x]
    });
}

#[test]
fn out_arguments_are_written_and_resized() {
    on_all_layouts(|x| {
        let options = (Kind::Double, x.device());
        let outs =
            [x.zeros_like(), x.new_empty([0], options), Tensor::empty([0], options), Tensor::zeros([4, 6], options)];
        outs.iter().for_each(|out| drop(x.mul_out(out, &x)));
        let (sums, narrow) = (x.new_empty([0], options), x.zeros_like().to_kind(Kind::Float));
        let _ = (x.sum_intlist_out(&sums, 0, false, None), x.add_out(&narrow, &x));
        outs.into_iter().chain([sums, narrow]).collect()
    });
}

#[test]
fn as_strided_and_writes_into_plain_tensors_gather() {
    on_all_layouts(|x| {
        let mut plain = arange(&[4, 6]);
        plain += &x;
        assert!(plain.placements().is_none());
        let _ = x.as_strided([3, 2], [7, 1], 2).fill_(9);
        vec![plain, x.as_strided([2, 2], [1, 6], 1), x]
    });
}

#[test]
fn gradients_flow_through_writes_to_views() {
    on_all_layouts(|x| {
        let x = x.set_requires_grad(true);
        let y = &x * 2;
        let _ = y.view([4, 2, 3]).g_mul_(&arange(&[2, 3]));
        let _ = y.narrow(1, 1, 3).g_mul_(&x.narrow(1, 2, 3));
        y.get(0).copy_(&x.get(3).sin());
        let mut plain = Tensor::zeros([2, 6], (Kind::Double, x.device()));
        plain.copy_(&y.narrow(0, 0, 2));
        (y.square().sum(None) + plain.sum(None)).backward();
        vec![y, x.grad()]
    });
}

#[test]
fn gradients_flow_through_views_that_were_taken_before_a_reshape_in_place() {
    let programs: [fn(&Tensor) -> Tensor; 4] = [
        |x| {
            let mut base = x * 1;
            let row = base.select(0, 1);
            let _ = base.t_();
            row * 3
        },
        |x| {
            let mut base = x * 1;
            let mut column = base.tr().select(0, 1);
            let _ = base.t_().unsqueeze_(0);
            let _ = column.g_mul_scalar_(3);
            base
        },
        |x| {
            let mut base = x * 1;
            let diagonal = base.diagonal(1, 0, 1);
            let _ = base.t_();
            diagonal * 3
        },
        |x| {
            let base = x.detach().zeros_like();
            base.alias().t_().copy_(x);
            base
        },
    ];
    on_mesh(&[2], |mesh| {
        let full = values(&[4, 4], 1);
        for (index, program) in programs.iter().enumerate() {
            for placement in [R, S(0), S(1)] {
                let twins = [place(&full, mesh, &[placement]), full.copy()].map(|leaf| leaf.set_requires_grad(true));
                for result in twins.each_ref().map(program) {
                    (&result * values(&result.size(), 2)).sum(None).backward();
                }
                assert_same(&twins[0].grad(), &twins[1].grad(), &format!("program {index} on {placement:?}"));
            }
        }
    });
}

#[test]
fn a_gradient_that_two_paths_share_is_not_added_to_in_place() {
    on_all_layouts(|x| {
        let (u, v) = (x.tr().contiguous().set_requires_grad(true), x.copy().set_requires_grad(true));
        for _ in 0..2 {
            let shared = &u * 1;
            ((shared.tr() + &v) * 3 + shared.tr().full_tensor().unwrap() * 10).sum(None).backward();
        }
        vec![u.grad(), v.grad()]
    });
}

#[test]
fn double_backward_and_run_backward_match_one_device() {
    on_all_layouts(|x| {
        let x = x.set_requires_grad(true);
        let rows = Tensor::embedding(&x, &Tensor::from_slice(&[3i64, 0, 3]), -1, false, false);
        let y = rows.mm(&x.tr()).softmax(1, None).mm(&x.cumsum(1, None)).full_tensor().unwrap().tanh().sum(None);
        let first = Tensor::run_backward(&[y], &[&x], true, true).remove(0);
        first.square().sum(None).backward();
        vec![first.contiguous(), x.grad()]
    });
}

#[test]
fn two_readers_of_a_partial_cost_one_all_reduce_and_linear_ops_none() {
    on_mesh(&[2], |mesh| {
        let full = values(&[4, 6], 1);
        let x = place(&full, mesh, &[P]).set_requires_grad(true);
        let saved = x.mm(&values(&[6, 2], 2).set_requires_grad(true));
        let local = x.to_local().unwrap();
        let terms = flat(&local);
        let (linear, record) = trace(|| (&x * 2.0 - x.tr().tr()).sum_dim_intlist(0, false, None));
        assert!(record.collectives().is_empty() && linear.placements().unwrap() == [P]);
        let (_, record) = trace(|| (x.get(0).relu(), x.tr().exp()));
        assert_eq!((record.collectives().len(), x.placements().unwrap()), (1, vec![R]));
        assert_eq!(Vec::<f64>::try_from(x.view([-1])).unwrap(), flat(&full));
        assert_eq!(flat(&local), terms);
        // Settling is no write, so what autograd saved before it is still good.
        saved.sum(None).backward();
    });
}

#[test]
fn a_write_to_the_local_tensor_is_seen_by_views_and_by_autograd() {
    on_mesh(&[2], |mesh| {
        let x = place(&arange(&[4]), mesh, &[S(0)]);
        let (view, w) = (x.narrow(0, 1, 2), arange(&[4]).set_requires_grad(true));
        let y = (&x * &w).sum(None);
        let _ = x.to_local().unwrap().neg_();
        assert_eq!(flat(&view), [-1.0, -2.0]);
        assert_fails(y.f_backward(), &["modified by an inplace operation"]);
    });
}

#[test]
fn from_local_shares_the_memory_of_a_contiguous_slice() {
    on_mesh(&[2], |mesh| {
        for placement in [S(0), R] {
            let full = arange(&[6]);
            let start = if placement == R { 2 } else { 2 * mesh.coordinate("a").unwrap() as i64 };
            let x = Tensor::from_local(&full.narrow(0, start, 2), mesh, &[placement]).unwrap();
            let _ = x.view([-1, 1]).neg_();
            assert_eq!(flat(&full.narrow(0, start, 2)), [-start as f64, -1.0 - start as f64]);
            assert_eq!(x.double_value(&[1]), if placement == R { -3.0 } else { -1.0 });
        }
    });
}

#[test]
fn reading_through_the_data_pointer_is_right_or_names_full_tensor() {
    let folder = tempfile::tempdir().unwrap();
    on_mesh(&[2], |mesh| {
        let path = |name: &str| folder.path().join(format!("{}{name}", mesh.coordinate("a").unwrap()));
        let full = arange(&[4]);
        for x in [S(0), P].map(|placement| place(&full, mesh, &[placement])) {
            assert_fails(Vec::<f64>::try_from(&x), &["full_tensor()"]);
            assert_fails(x.save(path(".ot")), &["full_tensor()"]);
            assert_fails(x.write_npy(path(".npy")), &["full_tensor()"]);
            assert_eq!(x.double_value(&[3]), 3.0);
        }
        let replicated = place(&full, mesh, &[R]);
        replicated.save(path(".ot")).unwrap();
        assert_eq!((Tensor::load(path(".ot")).unwrap(), format!("{replicated}")), (full.copy(), format!("{full}")));

        let mut x = place(&full, mesh, &[S(0)]);
        let last = x.get(3);
        assert_eq!(f64::try_from(&last).unwrap(), 3.0);
        x *= 2;
        assert_fails(f64::try_from(&last), &["has changed", "full_tensor()"]);
        assert_eq!(flat(&last), [6.0]);
        assert_fails(
            x.narrow(0, 0, 4).view([2, 2]).select(1, 0).f_as_strided([4], [1], 0),
            &["storage", "full_tensor()"],
        );
    });
}

#[test]
fn libtorch_does_not_take_a_dtensor_for_one_of_its_fake_tensors() {
    let calls: [fn(&Tensor) -> Tensor; 7] = [
        |x| x.data(),
        |x| x.detach(),
        |x| x.to_dense(None, false),
        |x| x.alias().internal_unsafe_view([2, 2, 6]),
        |x| x.as_strided([4, 6], [6, 1], 0).reshape([24]),
        |x| {
            let mut other = arange(&[1]);
            other.set_data(x);
            other
        },
        |x| {
            let mut other = x.copy();
            other.set_data(&arange(&[3]));
            other
        },
    ];
    on_mesh(&[2], |mesh| {
        let full = arange(&[4, 6]);
        for placement in [R, S(0), P] {
            for (index, call) in calls.iter().enumerate() {
                let result = call(&place(&full, mesh, &[placement]));
                assert_eq!(result.device(), full.device());
                assert_eq!(flat(&(result + 1)), flat(&(call(&full) + 1)), "call {index} on {placement:?}");
            }
        }
    });
}

#[test]
fn operands_on_different_meshes_are_an_error() {
    simulate(2, |world| {
        let [a, b, same] =
            ["a", "b", "a"].map(|name| arange(&[4]).distribute(&world.mesh(&[(name, 2)]).unwrap(), &[S(0)]).unwrap());
        assert_fails(a.f_add(&b), &["add", "different meshes", "full_tensor()"]);
        assert_eq!(flat(&(a + same)), [0.0, 2.0, 4.0, 6.0]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn one_devices_errors_arrive_on_every_rank_even_an_empty_one() {
    on_mesh(&[3], |mesh| {
        let x = place(&arange(&[2, 4]), mesh, &[S(0)]);
        // From libtorch 2.16 on, the meta kernel has words of its own for this.
        let mismatch = x.f_add(&arange(&[3, 4])).unwrap_err().to_string();
        assert!(mismatch.contains("must match") || mismatch.contains("should be broadcastable"), "{mismatch}");
        assert_fails(x.f_view([3, 3]), &["invalid for input of size 8"]);
        assert_fails(x.f_mm(&arange(&[4, 4]).to_kind(Kind::Float)), &["dtype"]);
        assert_fails(x.f_index_select(0, &Tensor::from_slice(&[2i64])), &["index 2 is out of range"]);
        assert_fails(x.copy().f_uniform_(1.0, 0.0), &["from"]);
    });
}

#[test]
fn other_random_ops_agree_across_ranks() {
    let draws = on_mesh(&[3], |mesh| {
        let x = place(&(arange(&[4, 50]) + 1), mesh, &[S(1)]);
        [x.multinomial(5, false), x.multinomial(5, false), x.copy().exponential_(1.0)].map(|draw| flat(&draw))
    });
    assert!(draws[0] == draws[1] && draws[0] == draws[2] && draws[0][0] != draws[0][1]);
}

#[test]
fn check_mode_names_an_operand_that_differs_across_ranks() {
    let result = Launcher::new().check(true).simulate(2, |world| {
        let x = arange(&[4]).distribute(&world.mesh(&[("a", 2)])?, &[S(0)])?;
        assert_eq!(flat(&(&x + arange(&[4]))), [0.0, 2.0, 4.0, 6.0]);
        Ok(x.f_mul(&(arange(&[4]) + world.rank() as i64)).map(drop)?)
    });
    assert_fails(result, &["plain operand `other` of mul"]);
}
