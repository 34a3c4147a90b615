//! Calls that must fail, on every rank and with the job still usable.

use std::fmt::{Debug, Display};

use tch::{Device, Kind, Reduction::Mean, Tensor};
use tch_dtensor::{Launcher, LossOptions, linear_cross_entropy, loss_parallel, strict};

use crate::support::*;

#[track_caller]
fn assert_fails<T: Debug, E: Display>(result: Result<T, E>, words: &[&str]) {
    let Err(error) = result else { panic!("no error about {words:?}") };
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error} lacks one of {words:?}");
}

fn loss(logits: &Tensor, target: &Tensor) -> Result<Tensor, tch::TchError> {
    logits.f_cross_entropy_loss::<Tensor>(target, None, Mean, -100, 0.0)
}

#[test]
fn a_target_out_of_range_fails_on_every_rank() {
    // Outside check mode, a GPU finds it alone and ends the job.
    let job = Launcher::new().check(device().is_cuda()).simulate(4, |world| {
        let (mesh, rng) = (&world.mesh(&[("a", 2), ("b", 2)])?, &mut fastrand::Rng::with_seed(7));
        for placements in layouts(&[4, 5], 2) {
            let logits = lay(&values(rng, &[4, 5]), mesh, &placements);
            for (stray, reduction) in [5, -1, 1 << 40].into_iter().zip(REDUCTIONS) {
                let target = lay(&indices(&[0, 1, -100, stray]), mesh, &any_layout(rng, &[4], 2));
                let words = [&format!("arget {stray} is out of bounds")[..]];
                assert_fails(logits.f_cross_entropy_loss::<Tensor>(&target, None, reduction, -100, 0.0), &words);
                assert_fails(logits.log_softmax(1, None).f_nll_loss::<Tensor>(&target, None, reduction, -100), &words);
            }
        }
        Ok(())
    });
    job.unwrap();
}

#[test]
fn bad_operands_are_named() {
    on_mesh(&[2], |mesh, rng| {
        let (logits, target) = (lay(&values(rng, &[4, 5]), mesh, &[S(1)]), integers(rng, &[4], 5));
        let weighted = |weight: Tensor| logits.f_cross_entropy_loss(&target, Some(weight), Mean, -100, 0.0);
        assert_fails(loss(&logits, &integers(rng, &[3], 5)), &["[4, 5]", "[3]"]);
        assert_fails(loss(&logits, &integers(rng, &[4, 5], 5)), &["probabilities", "Int64"]);
        assert_fails(loss(&logits, &target.to_kind(Kind::Float)), &["Long"]);
        assert_fails(loss(&logits.to_kind(Kind::Int64), &target), &["Long"]);
        assert_fails(weighted(values(rng, &[3])), &["5 classes", "[3]"]);
        assert_fails(weighted(values(rng, &[5]).set_requires_grad(true)), &["not differentiable", "weight"]);
        assert_fails(logits.f_cross_entropy_loss::<Tensor>(&target, None, Mean, -100, 1.5), &["label_smoothing"]);
        assert_fails(
            logits.f_cross_entropy_loss::<Tensor>(&values(rng, &[4, 5]), None, Mean, 0, 0.0),
            &["ignore_index"],
        );
        assert_close(&loss(&logits, &target)?, &loss(&whole(&logits), &target)?, "a later loss");
        Ok(())
    });
}

#[test]
fn backward_notices_overwritten_logits() {
    on_mesh(&[2], |mesh, rng| {
        let mut logits = lay(&values(rng, &[4, 5]), mesh, &[S(1)]).set_requires_grad(true) * 2;
        let loss = loss(&logits, &integers(rng, &[4], 5))?;
        let _ = logits.zero_();
        assert_fails(loss.f_backward(), &["modified by an inplace operation"]);
        Ok(())
    });
}

#[test]
fn the_scopes_refuse_what_they_should_on_split_classes() {
    on_mesh(&[2], |mesh, rng| {
        let (logits, target) = (lay(&values(rng, &[4, 5]), mesh, &[S(1)]), integers(rng, &[4], 5));
        let nll = || logits.f_nll_loss::<Tensor>(&target, None, Mean, -100);
        assert_fails(strict(|| loss(&logits, &target)), &["cross_entropy", "f64[4, 5@a]", "loss_parallel"]);
        assert_fails(strict(nll), &["nll_loss", "dim 1", "f64[4, 5@a]"]);
        assert_fails(strict(|| logits.f_log_softmax(1, None)), &["log_softmax", "dim 1", "f64[4, 5@a]"]);
        assert_fails(loss_parallel(nll), &["nll_loss", "cross_entropy_loss"]);
        assert_fails(loss_parallel(|| logits.f_log_softmax(1, None)), &["log_softmax", "cross_entropy_loss"]);

        let (hidden, weight) = (values(rng, &[4, 3]), lay(&values(rng, &[5, 3]), mesh, &[S(0)]));
        let head = || linear_cross_entropy(&hidden, &weight, None, &target, &LossOptions::default());
        assert_fails(strict(head), &["linear_cross_entropy", "loss_parallel"]);
        assert_close(
            &strict(|| loss_parallel(head))?,
            &loss(&hidden.matmul(&whole(&weight).tr()), &target)?,
            "the head",
        );
        Ok(())
    });
}

#[test]
fn strict_alone_moves_no_operand_of_a_loss() {
    on_mesh(&[2], |mesh, rng| {
        let (logits, target) = (values(rng, &[4, 5]), integers(rng, &[4], 5));
        for (of_logits, of_target) in [(P, R), (R, S(0))] {
            let (logits, target) = (lay(&logits, mesh, &[of_logits]), lay(&target, mesh, &[of_target]));
            assert_fails(strict(|| loss(&logits, &target)), &["redistribute(&[Replicate])"]);
            assert_fails(strict(|| logits.f_nll_loss::<Tensor>(&target, None, Mean, -100)), &["redistribute"]);
        }
        let mean = strict(|| loss(&lay(&logits, mesh, &[S(0)]), &lay(&target, mesh, &[S(0)])))?;
        assert_close(&mean, &loss(&logits, &target)?, "a split batch");
        Ok(())
    });
}

#[test]
fn check_mode_names_a_target_that_differs_by_rank() {
    let job = Launcher::new().check(true).simulate(2, |world| {
        let logits = lay(&Tensor::zeros([1, 4], float()), &world.mesh(&[("a", 2)])?, &[S(1)]);
        loss(&logits, &indices(&[1]))?.f_double_value(&[])?;
        assert_fails(loss(&logits, &indices(&[world.rank() as i64])), &["i64[1] of cross_entropy"]);
        Ok(())
    });
    // The divergence check cannot know whether a plain tensor on a GPU went into anything.
    match float().1 {
        Device::Cpu => drop(job.unwrap()),
        _ => assert_fails(job, &["gave cross_entropy_loss different plain tensors"]),
    }
}

#[test]
fn a_head_that_does_not_fit_is_named() {
    let rng = &mut fastrand::Rng::with_seed(0);
    let (hidden, weight, target) = (values(rng, &[4, 3]), values(rng, &[5, 3]), integers(rng, &[4], 5));
    let head = |hidden: &Tensor, weight: &Tensor, bias: Option<&Tensor>, target: &Tensor| {
        linear_cross_entropy(hidden, weight, bias, target, &LossOptions::default())
    };
    assert_fails(head(&hidden, &weight.tr(), None, &target), &["[4, 3]", "[3, 5]"]);
    assert_fails(head(&hidden, &weight.get(0), None, &target), &["[V, H]"]);
    assert_fails(head(&hidden, &weight, Some(&weight.get(0)), &target), &["bias [3]"]);
    assert_fails(head(&hidden.to_kind(Kind::Float), &weight, None, &target), &["one dtype"]);
    assert_fails(head(&hidden, &weight, None, &target.view([2, 2])), &["[4]", "[2, 2]"]);
    // A GPU checks targets itself, and cannot be used after a bad one.
    let [hidden_on_cpu, weight_on_cpu, stray] = [&hidden, &weight, &target.full_like(5)].map(|it| it.to(Device::Cpu));
    assert_fails(head(&hidden_on_cpu, &weight_on_cpu, None, &stray), &["target 5"]);
    assert_fails(head(&Tensor::new(), &weight, None, &target), &["undefined"]);
}
