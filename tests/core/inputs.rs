//! Every element of a plain operand is compared, and rounding hides no later difference.

use anyhow::Result;
use tch::nn::{self, Module};
use tch::{Device, Kind, Tensor};
use tch_dtensor::Placement::{At, Shard as S};
use tch_dtensor::checkpoint::Weights;
use tch_dtensor::{DTensor, Mesh, Plan, checkpoint, simulate, variables};

use crate::divergence::{assert_all_fail, batch, model, planned, rank, shuffled, tensor_parallel, train};
use crate::support::{P, R, assert_fails, assert_same, on_mesh, place, values};

/// `x`, with every last bit changed on rank 1.
fn nudged(mesh: &Mesh, x: &Tensor) -> Tensor {
    if rank(mesh) == 1 { x.nextafter(&(x * 2)) } else { x.copy() }
}

/// Lets the ranks find out that they round differently.
fn round_differently(mesh: &Mesh) -> Result<Tensor> {
    let scaled = place(&values(&[6], 1), mesh, &[S(0)]) * f64::from_bits(0.7f64.to_bits() + rank(mesh));
    assert_same(&scaled, &(values(&[6], 1) * 0.7), "a number that differs in its last bit");
    Ok(scaled)
}

/// The error of a job on two ranks.
fn error_of<T>(f: impl Fn(&Mesh) -> Result<T> + Sync) -> String {
    simulate(2, |world| f(&world.mesh(&[("a", 2)])?).map(drop)).unwrap_err().to_string()
}

#[test]
fn padding_that_differs_in_any_one_row_is_noticed() {
    for row in 0..16 {
        let error = error_of(|mesh| {
            let labels = Tensor::ones([16, 512], tch::kind::INT64_CPU);
            drop(labels.get(row).narrow(0, 492, 20 * rank(mesh) as i64).fill_(-100));
            let logits = place(&values(&[16 * 512, 2], 1), mesh, &[S(1)]);
            Ok(f64::try_from(logits.f_cross_entropy_loss::<Tensor>(
                &labels.view(-1),
                None,
                tch::Reduction::Mean,
                -100,
                0.,
            )?)?)
        });
        assert!(error.contains("different plain tensors of shape [8192]") && !error.contains("HashMap"), "{error}");
    }
}

#[test]
fn one_element_is_noticed_in_any_dtype_and_strides() {
    type Arrange = fn(Tensor) -> Tensor;
    let arrangements: [Arrange; 4] =
        [|it| it, |it| it.tr(), |it| it.slice(1, 1, None, 2), |it| it.unsqueeze(1).expand([-1, 3, -1], false)];
    for kind in [Kind::Float, Kind::BFloat16, Kind::Half, Kind::Int, Kind::Bool, Kind::ComplexFloat] {
        for (arrange, rounds) in arrangements.into_iter().zip([false, true, true, false]) {
            let error = error_of(|mesh| {
                drop(rounds.then(|| round_differently(mesh)).transpose()?);
                let plain = values(&[200, 300], 1).to_kind(kind);
                drop(plain.get(123).get(45).fill_(rank(mesh) as i64));
                let plain = arrange(plain);
                let ones = Tensor::ones(plain.size(), (kind, Device::Cpu)).distribute(mesh, &[S(0)])?;
                Ok(ones.f_mul(&plain)?.full_tensor()?)
            });
            assert!(error.contains("gave mul different plain tensors"), "{kind:?}: {error}");
        }
    }
}

#[test]
fn a_mask_hides_no_difference_beside_it() {
    for masked in [-1e9, f32::MIN.into(), f64::NEG_INFINITY] {
        assert_all_fail(&["different plain tensors of shape [16, 16]"], |mesh| {
            let bias = values(&[16, 16], rank(mesh)).to_kind(Kind::Float) / 100
                + Tensor::full([16, 16], masked, tch::kind::FLOAT_CPU).triu(1);
            let scores = place(&values(&[4, 16, 16], 9).to_kind(Kind::Float), mesh, &[S(0)]);
            Ok(scores.f_add(&bias)?.f_softmax(-1, None)?.full_tensor()?)
        });
    }
}

#[test]
fn data_sets_in_another_order_are_noticed_after_rounding() {
    for (is_sharded_first, is_nudged) in [(false, false), (false, true), (true, false), (true, true)] {
        assert_all_fail(&["must"], |mesh| {
            let (_, model) = planned(Plan::new("a"), mesh)?;
            let sets = [1, 2].map(|seed| if is_nudged { nudged(mesh, &batch(seed)) } else { batch(seed) });
            let sets = sets.map(|it| if is_sharded_first { mesh.shard_batch(&it, "a").unwrap() } else { it });
            drop(round_differently(mesh)?);
            let first = mesh.shard_batch(&shuffled(mesh, sets)[0], "a")?;
            Ok(f64::try_from(model.forward(&first).square().f_mean(None)?)?)
        });
    }
}

#[test]
fn an_old_difference_is_not_taken_for_rounding() {
    assert_all_fail(&["gave shard_batch different plain tensors"], |mesh| {
        let own = mesh.shard_batch(&batch(rank(mesh)), "a")?;
        let x = place(&values(&[2], 1), mesh, &[S(0)]);
        for step in 0..40 {
            (0..1000).for_each(|index| drop(&x * (step * 1000 + index)));
            drop(x.full_tensor()?);
        }
        Ok((own * f64::from_bits(0.7f64.to_bits() + rank(mesh))).full_tensor()?)
    });
}

#[test]
fn ranks_that_round_differently_may_still_load_update_and_add_up_in_any_order_and_log_alone() {
    on_mesh(&[2], |mesh| {
        let ((plain_vs, plain), (mut vs, model)) = (model(), planned(tensor_parallel(), mesh).unwrap());
        drop(round_differently(mesh).unwrap());
        for (name, mut v) in shuffled(mesh, variables(&vs)) {
            tch::no_grad(|| v.copy_(&plain_vs.variables()[&name]));
        }
        vs.unfreeze();
        for step in 0..3 {
            let losses = [(&vs, &model as &dyn Module), (&plain_vs, &plain)].map(|(vs, model)| {
                let penalties = shuffled(mesh, variables(vs)).into_iter().map(|(_, v)| v.square().sum(None));
                let penalty = penalties.fold(Tensor::from(0f32), |total, term| total + term);
                let loss = model.forward(&nudged(mesh, &batch(step))).square().mean(None) + penalty * 0.01;
                loss.backward();
                for (name, mut v) in shuffled(mesh, variables(vs)) {
                    let noise = values(&v.size(), name.len() as u64).to_kind(Kind::Float) * 0.01;
                    tch::no_grad(|| v -= v.grad() / (v.grad().abs() + 1.5) * 0.1 + noise);
                    v.zero_grad();
                }
                loss
            });
            if rank(mesh) == 0 {
                assert_same(&(&losses[0] * 100).exp().log1p().isnan(), &Tensor::from(false), "a rank's own");
            }
            assert_same(&losses[0], &losses[1], "the loss");
        }
    });
}

#[test]
fn one_of_the_ranks_that_round_differently_may_validate_alone() {
    on_mesh(&[2], |mesh| {
        let ((plain_vs, plain), (vs, model)) = (model(), planned(Plan::new("a"), mesh).unwrap());
        for step in 0..3 {
            drop((rank(mesh) == 0).then(|| tch::no_grad(|| model.forward(&batch(50)))));
            train(&vs, &model, &nudged(mesh, &batch(step)), 1).unwrap();
            train(&plain_vs, &plain, &batch(step), 1).unwrap();
        }
        assert_same(&model.forward(&mesh.shard_batch(&batch(9), "a").unwrap()), &plain.forward(&batch(9)), "the model");
    });
}

#[test]
fn a_stage_takes_rounding_and_refuses_a_real_difference() {
    let received = |mesh: &Mesh, scale: f64| {
        let sent = place(&values(&[3], 1), mesh, &[At(0)]) * scale;
        Ok::<_, anyhow::Error>(sent.redistribute(&[At(1)])?.to_local()?)
    };
    on_mesh(&[2], |mesh| {
        let local = received(mesh, f64::from_bits(0.7f64.to_bits() + rank(mesh))).unwrap();
        assert!(rank(mesh) == 0 || local.allclose(&(values(&[3], 1) * 0.7), 1e-12, 0.0, false));
    });
    let error = error_of(|mesh| {
        let local = received(mesh, 0.5 + rank(mesh) as f64)?;
        assert!(rank(mesh) == 0, "received {local}");
        Ok(())
    });
    assert!(error.contains("the numbers 1.5 and 0.5"), "{error}");
}

#[test]
fn replicas_that_have_drifted_are_saved_from_one_rank() {
    let folder = tempfile::tempdir().unwrap();
    let models = on_mesh(&[2], |mesh| {
        let (vs, model) = planned(Plan::new("a"), mesh).unwrap();
        for step in 0..40 {
            train(&vs, &model, &nudged(mesh, &batch(step)), 1).unwrap();
        }
        checkpoint::save(folder.path(), &vs, None, 0).unwrap();
        Vec::from_iter(variables(&vs).iter().map(|(_, v)| v.full_tensor().unwrap().detach()))
    });
    assert!(models[0].iter().zip(&models[1]).filter(|(a, b)| a != b).count() > 2, "the replicas should have drifted");
    let (mut vs, _) = model();
    checkpoint::load(folder.path(), &mut vs, None).unwrap();
    assert_eq!(Vec::from_iter(variables(&vs).into_iter().map(|(_, v)| v)), models[0]);
}

#[test]
fn terms_from_local_in_another_order_are_never_summed() {
    assert_all_fail(&["HashMap"], |mesh| {
        let counts = [1, 100].map(|count| Tensor::from_local(&Tensor::from_slice(&[count; 2]), mesh, &[P]).unwrap());
        Ok(shuffled(mesh, counts)[0].full_tensor()?)
    });
}

#[test]
fn hosts_must_have_the_same_weights_in_their_copies_of_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let stored = values(&[1001], 1);
    let changed = stored.index_fill(0, &Tensor::from(7i64), 9);
    for (name, tensor) in [("first", &stored), ("copy", &stored), ("changed", &changed)] {
        Tensor::write_safetensors(&[("w", tensor)], folder.path().join(name)).unwrap();
    }
    for other in ["copy", "changed"] {
        on_mesh(&[3], |mesh| {
            let mut vs = nn::VarStore::new(Device::Cpu);
            let w = vs.root().add("w", values(&[1001], 2), true);
            Plan::new("a").fully_shard("*").apply(&mut vs, mesh).unwrap();
            // Rank 2 would read nothing of what has changed.
            let loaded =
                Weights::open(folder.path().join(if rank(mesh) == 2 { other } else { "first" })).unwrap().load(&mut vs);
            if other == "changed" {
                assert_fails(loaded, &["other weights for rank 2"]);
                assert_same(&w, &values(&[1001], 2), "nothing is loaded");
            } else {
                loaded.unwrap();
                assert_same(&w, &values(&[1001], 1), "a copy");
            }
        });
    }
}

#[test]
fn errors_that_no_order_can_cause_do_not_blame_a_hash_map() {
    type Case = fn(&Mesh) -> Result<()>;
    let cases: [(Case, &str); 4] = [
        (
            |mesh| Ok(mesh.all_reduce(&values(&[2 + rank(mesh) as i64], 1), "a", tch_dtensor::Reduce::Sum)?),
            "same shapes",
        ),
        (
            |mesh| {
                Ok(mesh
                    .shard_batch(&values(&[4 + 2 * rank(mesh) as i64, 2], 1), "a")?
                    .f_mean(None)?
                    .full_tensor()
                    .map(drop)?)
            },
            "the shapes [6, 2] and [4, 2]",
        ),
        (
            |mesh| {
                let x = place(&values(&[4], 1), mesh, &[S(0)]);
                drop((rank(mesh) == 0).then(|| x.full_tensor()).transpose()?);
                Ok(mesh.all_reduce(&Tensor::from(1), "a", tch_dtensor::Reduce::Sum)?)
            },
            "must make the same calls",
        ),
        (
            |mesh| {
                Ok((place(&values(&[4], 1), mesh, &[R]) * (rank(mesh) as f64))
                    .redistribute(&[S(0)])?
                    .full_tensor()
                    .map(drop)?)
            },
            "the numbers 1 and 0",
        ),
    ];
    for (case, cause) in cases {
        let error = error_of(case);
        assert!(error.contains(cause) && !error.contains("HashMap"), "{error}");
    }
}
