//! A thread's modes, and what other threads may do meanwhile.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tch::{Device, Kind, Tensor, nn};
use tch_dtensor::{
    DTensor, LossOptions, Placement, Plan, autocast, deferred, linear_cross_entropy, no_gather, recompute, simulate,
    strict,
};

use crate::support::{assert_fails, assert_same, on_mesh, values};

#[test]
fn a_panic_leaves_no_mode_behind() {
    on_mesh(&[2], |mesh| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let weight = vs.root().var_copy("w", &values(&[4, 4], 0));
        Plan::new("a").fully_shard("*").apply(&mut vs, mesh).unwrap();
        let whole = values(&[4, 4], 1).to_kind(Kind::Float);
        let x = mesh.shard_batch(&whole, "a").unwrap();
        let fail = || -> Tensor {
            let _ = x.mm(&weight);
            resume_unwind(Box::new("on purpose"))
        };
        let modes: [&dyn Fn(); 5] = [
            &|| drop(strict(|| no_gather(fail))),
            &|| drop(deferred(fail)),
            &|| drop(recompute(|| autocast(Kind::BFloat16, fail))),
            &|| drop(Plan::auto("a", &vs, mesh, fail)),
            &|| drop(mesh.pipeline("a", 1, |_| fail())),
        ];
        let expected = whole.flip(0).mm(&values(&[4, 4], 0).to_kind(Kind::Float));
        for (index, mode) in modes.iter().cycle().take(2 * modes.len()).enumerate() {
            assert_eq!(catch_unwind(AssertUnwindSafe(mode)).unwrap_err().downcast_ref(), Some(&"on purpose"));
            assert_same(&x.flip(0).mm(&weight), &expected, &format!("after mode {index}"));
            // tch cannot read the memory of a deferred tensor.
            let mut data = [0f32];
            Tensor::ones([1], tch::kind::FLOAT_CPU).copy_data(&mut data, 1);
            assert_eq!(data, [1.0]);
        }
    });
}

#[test]
fn another_thread_may_describe_a_deferred_variable_during_its_first_read() {
    const VARIABLES: usize = 2000;
    on_mesh(&[1], |mesh| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let all =
            deferred(|| Vec::from_iter((0..VARIABLES).map(|index| vs.root().ones(&format!("w{index}"), &[4, 2]))));
        Plan::new("a").place("*", Placement::Shard(0)).apply(&mut vs, mesh).unwrap();
        let (handles, current) = (Vec::from_iter(all.iter().map(Tensor::shallow_clone)), &AtomicUsize::new(0));
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while let Some(variable) = handles.get(current.load(SeqCst)) {
                    assert_eq!(variable.describe(), "f32[4@a, 2]");
                }
            });
            let sums = Vec::from_iter(all.iter().map(|variable| {
                let sum = variable.f_sum(None).and_then(f64::try_from);
                current.fetch_add(1, SeqCst);
                sum.ok()
            }));
            assert_eq!(sums, [Some(8.0); VARIABLES]);
        });
    });
}

#[test]
fn a_fused_head_under_autocast_on_one_rank_only_is_an_error() {
    let job = simulate(2, |world| {
        let mesh = world.mesh(&[("tp", 2)])?;
        let weight = values(&[6, 4], 0).to_kind(Kind::Float).distribute(&mesh, &[Placement::Shard(0)])?;
        let (hidden, target) = (values(&[3, 4], 1).to_kind(Kind::Float), Tensor::from_slice(&[1i64, 5, 0]));
        let loss = || linear_cross_entropy(&hidden, &weight, None, &target, &LossOptions::default());
        Ok(f64::try_from(autocast([Kind::BFloat16, Kind::Float][world.rank()], loss)?)?)
    });
    assert_fails(job, &["linear_cross_entropy", "computed them differently"]);
}
