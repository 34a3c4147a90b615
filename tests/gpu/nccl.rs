//! Two ranks with a GPU each.

use std::env;
use std::process::{self, Command};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::Result;
use tch::{Kind, Tensor};
use tch_dtensor::{Reduce, World};

use crate::support::on_gpus;
use crate::training::{two_ranks_train, two_ranks_train_experts};

#[test]
fn both_families_get_the_cpus_losses() {
    on_gpus().launch(2, two_ranks_train).unwrap();
}

#[test]
fn stages_and_experts_get_the_cpus_losses() {
    on_gpus().launch(2, two_ranks_train_experts).unwrap();
}

/// The error of a job whose rank 1 does `instead` in place of its all-reduce number `round`.
///
/// A rank 0 that waits for its GPU cannot return, and is ended with its program. So the test runs again, as that program.
fn failure(round: usize, instead: fn() -> Result<()>) -> String {
    const ROUND: &str = "FAILING_ROUND";
    if let Ok(round) = env::var(ROUND) {
        eprintln!("error: {}", fail(round.parse().unwrap(), instead));
        process::exit(1);
    }
    let mut program = Command::new(env::current_exe().unwrap());
    program.args([thread::current().name().unwrap(), "--exact", "--nocapture"]).env(ROUND, round.to_string());
    let output = program.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    stderr.lines().find_map(|line| line.strip_prefix("error: ")).unwrap_or(&stderr).into()
}

/// The ranks do not compare their calls, which would meet on the hosts first and keep the GPUs from waiting.
fn fail(round: usize, instead: fn() -> Result<()>) -> String {
    let job = |world: World| {
        let (mesh, sum) = (world.mesh(&[("tp", 2)])?, Tensor::ones([4], (Kind::Float, world.device())));
        for done in 0..=round {
            if done == round && world.rank() == 1 {
                return instead();
            }
            mesh.all_reduce(&sum, "tp", Reduce::Sum)?;
            assert_eq!(sum.f_double_value(&[0])?, f64::from(2 << done));
        }
        Ok(())
    };
    on_gpus().compare(false).timeout(Duration::from_secs(12)).launch(2, job).unwrap_err().to_string()
}

#[test]
fn a_rank_that_returns_early_is_named_before_and_after_the_group_has_connected() {
    for round in [0, 1] {
        let error = failure(round, || Ok(()));
        assert!(error.starts_with("rank 1 returned early") && error.contains("all_reduce"), "{error}");
    }
}

#[test]
fn a_rank_that_fails_ends_the_one_that_waits_on_its_gpu() {
    let error = failure(1, || anyhow::bail!("out of data"));
    assert!(error.starts_with("rank 1 failed: out of data"), "{error}");
}

#[test]
fn a_rank_that_stalls_is_named_and_not_the_one_that_waits() {
    let error = failure(1, || {
        loop {
            sleep(Duration::from_secs(60));
        }
    });
    assert!(error.starts_with("rank 1 stalled"), "{error}");
}
