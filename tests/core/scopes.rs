//! `strict`, `loss_parallel`, `no_fallback`, the registry and rules of the user's own.

use std::panic::catch_unwind;

use tch::{Kind, Reduction, Tensor};
use tch_dtensor::Placement::Shard as S;
use tch_dtensor::by_name::call;
use tch_dtensor::registry::*;
use tch_dtensor::{
    DTensor, Rule, is_loss_parallel_active, loss_parallel, no_fallback, register_rule, simulate, strict, trace,
};

use crate::support::{P, R, assert_fails, assert_same, on_mesh, place, values};

#[test]
fn a_refusal_names_the_op_the_dim_the_layout_and_the_remedy_and_nothing_else() {
    simulate(4, |world| {
        let x = values(&[8, 16], 1)
            .to_kind(Kind::Float)
            .distribute(&world.mesh(&[("dp", 2), ("tp", 2)])?, &[S(0), S(1)])?;
        let tch::TchError::Torch(message) = strict(|| x.f_cumsum(1, None)).unwrap_err() else {
            panic!("another error")
        };
        let expected = "cumsum: dim 1 of f32[8@dp, 16@tp] is split over \"tp\", and strict mode moves no data.\n\
                        Call redistribute(&[Shard(0), Replicate]) first.";
        assert_eq!(message, expected);
        strict(|| x.redistribute(&[S(0), R])?.f_cumsum(1, None).map_err(anyhow::Error::from)).map(drop)
    })
    .unwrap();
}

#[test]
fn unwrapping_an_error_shows_its_message() {
    let error = simulate(1, |_| -> anyhow::Result<()> { anyhow::bail!("no \"data\"") }).unwrap_err();
    assert_eq!(format!("{error:?}"), "rank 0 failed: no \"data\"");
}

#[test]
fn strict_refuses_every_hidden_move_and_allows_scalars_and_backward() {
    on_mesh(&[2], |mesh| {
        let full = values(&[4, 4], 1);
        let [rows, columns, partial] =
            [S(0), S(1), P].map(|placement| place(&full, mesh, &[placement]).set_requires_grad(true));
        strict(|| {
            assert_fails(rows.f_add(&columns), &["add", "is split over", "redistribute"]);
            assert_fails(partial.f_relu(), &["relu", "is Partial over", "redistribute(&[Replicate])"]);
            assert_fails(rows.f_narrow(0, 1, 2), &["slice", "dim 0"]);
            assert_fails(rows.f_inverse(), &["no sharding rule"]);
            assert_fails(rows.f_var_dim(0, true, false), &["var", "dim 0"]);
            for scalar in [Tensor::norm, |x: &Tensor| x.mean(None), |x: &Tensor| x.var(true), Tensor::max] {
                assert_same(&scalar(&rows), &scalar(&full), "a scalar");
            }
            assert_same(&(&rows + &full), &(&full * 2), "a plain operand");
            // The gradient is Partial where relu's backward needs it whole.
            place(&full, mesh, &[R]).set_requires_grad(true).relu().mm(&columns).sum(None).backward();
        });
        assert_eq!(partial.placements().unwrap(), [P]);
    });
}

#[test]
fn strict_never_gathers_the_state_of_a_recurrent_layer() {
    on_mesh(&[2], |mesh| {
        let weights = [values(&[6, 3], 1), values(&[6, 2], 2)];
        let (x, state) = (values(&[2, 4, 3], 3), values(&[1, 4, 2], 4));
        let gru = |state: &Tensor| x.f_gru(state, &weights, false, 1, 0.0, false, false, false);
        let sharded = place(&state, mesh, &[S(1)]);
        let (result, log) = trace(|| strict(|| gru(&sharded)));
        assert!(log.collectives().is_empty(), "{log}");
        assert_same(&result.unwrap().0, &gru(&state).unwrap().0, "the outputs");
    });
}

#[test]
fn loss_parallel_refuses_only_decomposed_ops_along_a_sharded_dim() {
    on_mesh(&[2], |mesh| {
        let (full, target) = (values(&[3, 4], 1), Tensor::from_slice(&[0i64, 3, 1]));
        let (classes, batch) = (place(&full, mesh, &[S(1)]), place(&full, mesh, &[S(0)]));
        // Cached outside the scope first.
        assert_same(&classes.softmax(1, None), &full.softmax(1, None), "softmax");
        loss_parallel(|| {
            for name in get_decomposed_ce_op_names().iter().map(String::as_str) {
                let one = Tensor::from(1.0);
                let tensors = |x| match name {
                    "nll_loss_backward" => vec![&one, x, &target, &one],
                    _ if name.to_lowercase().contains("nll") => vec![x, &target],
                    _ if name.ends_with("backward") => vec![x, x],
                    _ => vec![x],
                };
                assert_fails(call(name, &tensors(&classes), &[]), &["dim 1", "f64[3, 4@a]", "cross_entropy_loss"]);
                assert_same(
                    &call(name, &tensors(&batch), &[]).unwrap()[0],
                    &call(name, &tensors(&full), &[]).unwrap()[0],
                    name,
                );
            }
            assert_fails(call("softmax", &[&classes], &[("dim", vec![0, 1].into())]), &["cross_entropy_loss"]);
            assert_same(&classes.softmax(0, None), &full.softmax(0, None), "along the other dim");
            assert_same(&classes.cumsum(1, None), &full.cumsum(1, None), "another op");
        });
    });
}

#[test]
fn scopes_nest_are_per_thread_and_survive_a_panic() {
    loss_parallel(|| {
        strict(|| loss_parallel(|| assert!(is_loss_parallel_active())));
        assert!(is_loss_parallel_active() && !std::thread::spawn(is_loss_parallel_active).join().unwrap());
    });
    on_mesh(&[2], |mesh| {
        assert!(catch_unwind(|| strict(|| loss_parallel(|| std::panic::resume_unwind(Box::new(()))))).is_err());
        assert!(!is_loss_parallel_active() && place(&values(&[4], 1), mesh, &[S(0)]).f_cumsum(0, None).is_ok());
    });
}

#[test]
fn an_op_without_a_rule_falls_back_until_it_is_forbidden_or_given_one() {
    let (a, b) = (|| values(&[5, 3], 1), || values(&[4, 3], 2));
    let op = |a: &Tensor, b: &Tensor| Tensor::f_internal_euclidean_dist(a, b);
    on_mesh(&[2], |mesh| {
        let x = place(&a(), mesh, &[S(0)]);
        let (y, record) = trace(|| op(&x, &b()).unwrap());
        assert_eq!(record.fallbacks().iter().map(|it| &it.op[..]).collect::<Vec<_>>(), ["_euclidean_dist"]);
        assert_same(&y, &op(&a(), &b()).unwrap(), "the fallback");
        assert_fails(no_fallback(|| op(&x, &b())), &["_euclidean_dist", "no_fallback", "register_rule"]);
        assert_same(&no_fallback(|| x.cumsum(0, None)), &a().cumsum(0, None), "other communication");

        x.full_tensor().map(drop).unwrap();
        register_rule("aten::_euclidean_dist", Rule::new("p _, r _ -> p r").unwrap()).unwrap();
        let y = strict(|| op(&x, &b())).unwrap();
        assert_eq!(y.placements().unwrap(), [S(0)]);
        assert_same(&y, &op(&a(), &b()).unwrap(), "the rule");
    });
    assert_fails(Rule::new("mk -> m"), &["\"mk\""]);
    assert_fails(Rule::new("* ~ -> *"), &["more than one"]);
    assert_fails(register_rule("no_such_op", Rule::new("* -> *").unwrap()), &["no op"]);
    assert_fails(register_rule("matmul", Rule::new("* -> *").unwrap()), &["apart"]);
}

#[test]
fn the_registry_adds_and_removes_names_and_calls_follow_it() {
    let built_in = [
        "CrossEntropy",
        "cross_entropy",
        "mint_nn_functional_cross_entropy",
        "torch_cross_entropy",
        "torch_nn_CrossEntropyLoss",
    ];
    let by_name = |name: &str| {
        on_mesh(&[2], |mesh| {
            let (full, target) = (values(&[3, 5], 1), Tensor::from_slice(&[0i64, 4, 1]));
            let x = place(&full, mesh, &[S(1)]);
            let (loss, record) =
                trace(|| loss_parallel(|| call(name, &[&x, &target], &[("label_smoothing", 0.1.into())])));
            let expected = full.cross_entropy_loss::<Tensor>(&target, None, Reduction::Mean, -100, 0.1);
            loss.ok().map(|loss| assert_same(&loss[0], &expected, name)).map(|()| record.collectives().len())
        })[0]
    };
    assert!(get_loss_parallel_op_names().iter().eq(built_in) && get_decomposed_ce_op_names().len() == 16);
    assert!(
        is_decomposed_ce_op("LogSoftmax") && !is_decomposed_ce_op("logsoftmax") && !is_loss_parallel_op("crossentropy")
    );
    assert_eq!((built_in.map(by_name), by_name("mine")), ([Some(1); 5], None));
    register_loss_parallel_op_names(&["mine", "yours"]);
    assert_eq!((by_name("mine"), get_loss_parallel_op_names().len()), (Some(1), 7));
    unregister_loss_parallel_op_names(&["mine", "cross_entropy", "unknown"]);
    assert!(by_name("mine").is_none() && is_loss_parallel_op("yours") && is_loss_parallel_op("cross_entropy"));
    clear_extended_op_names();
    assert!(get_loss_parallel_op_names().iter().eq(built_in));
}
