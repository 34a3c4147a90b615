//! Two ranks with a GPU each.

use std::env;
use std::process;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tch_dtensor::{DTensor, Placement, Plan, Reduce, World, copy_variables};

use crate::numerics::offloaded_and_not;
use crate::support::{on_gpus, this_test, values};
use crate::training::{two_ranks_train, two_ranks_train_experts};

#[test]
fn both_families_get_the_cpus_losses() {
    on_gpus().launch(2, two_ranks_train).unwrap();
}

#[test]
fn variables_are_copied_between_plans_and_from_the_cpu() {
    let rank = |world: World| {
        let mesh = world.mesh(&[("a", 2)])?;
        let [(cpu, expected), (mut rows, _), (mut columns, ours)] =
            [(Device::Cpu, 0), (mesh.device(), 1), (mesh.device(), 2)].map(|(device, phase)| {
                let vs = tch::nn::VarStore::new(device);
                let weight = vs.root().var_copy("w", &values(phase, &[5, 6]));
                (vs, weight)
            });
        Plan::new("a").fully_shard("*").apply(&mut rows, &mesh)?;
        Plan::new("a").place("w", Placement::Shard(1)).apply(&mut columns, &mesh)?;
        copy_variables(&cpu, &mut rows)?;
        copy_variables(&rows, &mut columns)?;
        assert!(ours.full_tensor()?.to(Device::Cpu).equal(&expected));
        Ok(())
    };
    on_gpus().launch(2, rank).unwrap();
}

#[test]
fn stages_and_experts_get_the_cpus_losses() {
    on_gpus().launch(2, two_ranks_train_experts).unwrap();
}

/// The error of `job`, and what it has printed. A test tells its jobs apart by their `case`.
///
/// A rank 0 that waits for its GPU cannot return, and is ended with its program. So the test runs again, as that program.
fn error_of(case: usize, job: impl FnOnce() -> tch_dtensor::Result<()>) -> Option<(String, String)> {
    const CASE: &str = "FAILING_CASE";
    match env::var(CASE) {
        Ok(chosen) if chosen != case.to_string() => return None,
        Ok(_) => {
            eprintln!("error: {}", job().unwrap_err());
            process::exit(1);
        }
        Err(_) => {}
    }
    let output = this_test().env(CASE, case.to_string()).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    Some((stderr.lines().find_map(|line| line.strip_prefix("error: ")).unwrap_or(&stderr).into(), stdout))
}

/// Checks the error of a job whose rank 1 does `instead` in place of its all-reduce number `round`, with and without comparing calls.
fn fails_so(round: usize, instead: fn(&dyn Fn() -> Result<()>) -> Result<()>, start: &str) {
    let job = |world: World| {
        let (mesh, sum) = (world.mesh(&[("tp", 2)])?, Tensor::ones([4], (Kind::Float, world.device())));
        let all_reduce = || Ok(mesh.all_reduce(&sum, "tp", Reduce::Sum)?);
        for done in 0..=round {
            if done == round && world.rank() == 1 {
                return instead(&all_reduce);
            }
            all_reduce()?;
            assert_eq!(sum.f_double_value(&[0])?, f64::from(2 << done));
        }
        Ok(())
    };
    for compare in [false, true] {
        let launcher = on_gpus().compare(compare).timeout(Duration::from_secs(6));
        if let Some((error, _)) = error_of(2 * round + usize::from(compare), || launcher.launch(2, job)) {
            assert!(error.starts_with(start), "{error}");
        }
    }
}

fn sleep_for_ever() -> Result<()> {
    loop {
        sleep(Duration::from_secs(60));
    }
}

#[test]
fn a_rank_that_returns_early_is_named_before_and_after_the_group_has_connected() {
    for round in [0, 1] {
        fails_so(round, |_| Ok(()), "rank 1 returned early, while rank 0 waits in all_reduce");
    }
}

#[test]
fn a_rank_that_fails_ends_the_one_that_waits_on_its_gpu() {
    fails_so(1, |_| anyhow::bail!("out of data"), "rank 1 failed: out of data");
}

#[test]
fn a_rank_that_stalls_is_named_and_not_the_one_that_waits() {
    fails_so(1, |_| sleep_for_ever(), "rank 1 stalled");
}

#[test]
fn no_number_is_read_that_ranks_have_computed_from_different_tensors() {
    type Read = fn(Tensor) -> Result<f64>;
    let reads: [Read; 2] = [|sum| Ok(sum.f_double_value(&[0])?), |sum| Ok(Vec::<f64>::try_from(sum)?[0])];
    for (case, read) in reads.into_iter().enumerate() {
        // Rank 3 shares no axis with rank 0, whose sum has its rows all the same.
        let job = |world: World| {
            let mesh = world.mesh(&[("dp", world.size() / 2), ("tp", 2)])?;
            for step in 0..3 {
                let is_odd = step == 2 && world.rank() + 1 == world.size();
                let x = values(usize::from(is_odd), &[4, 4, 2]).to(world.device());
                let x = mesh.shard(&mesh.shard_batch(&x, "dp")?, "tp", 1)?;
                let sum = x.sum_dim_intlist([0, 1].as_slice(), false, None).full_tensor()?;
                println!("read {step}: {}", read(sum)?);
            }
            Ok(())
        };
        let ranks = if tch::Cuda::device_count() >= 4 { 4 } else { 2 };
        if let Some((error, printed)) = error_of(case, || on_gpus().launch(ranks, job)) {
            assert!(error.contains("different plain tensors") && printed.contains("read 1"), "{error}");
            assert!(!printed.contains("read 2"), "{printed}");
        }
    }
}

#[test]
fn ranks_that_give_nccl_different_calls_are_named() {
    let job = |world: World| {
        let mesh = world.mesh(&[("tp", 2)])?;
        for length in [4, 4 + world.rank() as i64] {
            let sum = Tensor::ones([length], (Kind::Float, world.device()));
            mesh.all_reduce(&sum, "tp", Reduce::Sum)?;
            sum.f_double_value(&[0])?;
        }
        Ok(())
    };
    if let Some((error, _)) = error_of(0, || on_gpus().launch(2, job)) {
        assert!(error.starts_with("rank 1 entered all_reduce(Sum) of Float[5]"), "{error}");
    }
}

#[test]
fn an_offloaded_optimizer_gets_the_same_numbers_on_two_gpus() {
    on_gpus().launch(2, |world| offloaded_and_not(&world)).unwrap();
}

/// Faults and bindings that only the emulator can make.
mod emulated {
    use std::ffi::{CStr, c_char};
    use std::net::TcpListener;
    use std::process::Stdio;

    use super::*;
    use crate::support::of_emulator;

    fn break_part(part: &CStr) {
        #[allow(unsafe_code)]
        // SAFETY: the emulator defines the function with this type.
        let function: extern "C" fn(*const c_char) = unsafe { std::mem::transmute(of_emulator(c"emulated_break")) };
        function(part.as_ptr());
    }

    #[test]
    fn an_assertion_in_a_kernel_names_its_rank() {
        let instead = |all_reduce: &dyn Fn() -> Result<()>| {
            // The second has no partner, so it is still on the GPU.
            all_reduce().and_then(|()| all_reduce())?;
            break_part(c"assertion");
            sleep_for_ever()
        };
        let job = |world: World| {
            let (mesh, sum) = (world.mesh(&[("tp", 2)])?, Tensor::ones([4], (Kind::Float, world.device())));
            let all_reduce = || Ok(mesh.all_reduce(&sum, "tp", Reduce::Sum)?);
            if world.rank() == 1 { instead(&all_reduce) } else { all_reduce().and_then(|()| sleep_for_ever()) }
        };
        if let Some((error, _)) = error_of(0, || on_gpus().launch(2, job)) {
            assert!(error.starts_with("rank 1 failed on its GPU") && error.contains("device-side assert"), "{error}");
        }
    }

    #[test]
    fn an_asynchronous_nccl_error_names_its_rank() {
        let instead = |all_reduce: &dyn Fn() -> Result<()>| {
            break_part(c"network");
            all_reduce()
        };
        fails_so(1, instead, "rank 1 failed in all_reduce");
    }

    #[test]
    fn a_connection_that_hangs_names_its_rank() {
        let instead = |all_reduce: &dyn Fn() -> Result<()>| {
            break_part(c"connection");
            all_reduce()
        };
        fails_so(1, instead, "rank 1 cannot connect through NCCL");
    }

    /// What each of four tasks of `srun` prints, if it sees these GPUs.
    fn under_srun(visible: [&str; 4]) -> Vec<String> {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        let start = |(rank, gpus): (usize, &str)| {
            let step = [("SLURM_STEP_NUM_TASKS", "4"), ("SLURM_STEP_NUM_NODES", "1"), ("MASTER_PORT", &port)];
            let task = [("SLURM_PROCID", rank.to_string()), ("SLURM_LOCALID", rank.to_string())];
            let mut command = this_test();
            command.envs(step).envs(task).env("CUDA_VISIBLE_DEVICES", gpus).stdout(Stdio::piped()).spawn().unwrap()
        };
        let outcome = |task: process::Child| {
            let printed = String::from_utf8(task.wait_with_output().unwrap().stdout).unwrap();
            printed.split("outcome: ").nth(1).and_then(|it| it.lines().next()).unwrap_or(&printed).to_owned()
        };
        Vec::from_iter(visible.into_iter().enumerate().map(start)).into_iter().map(outcome).collect()
    }

    #[test]
    fn every_binding_of_slurm_gives_each_task_its_own_gpu() {
        if env::var_os("SLURM_PROCID").is_some() {
            // A list that ends in a comma stands for a binding that NCCL refuses.
            if env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|gpus| gpus.ends_with(',')) {
                break_part(c"peer access");
            }
            let mut device = Device::Cpu;
            let job = on_gpus().launch(1, |world| {
                let one = Tensor::ones([1], (Kind::Float, world.device()));
                world.mesh(&[("all", 4)])?.all_reduce(&one, "all", Reduce::Sum)?;
                anyhow::ensure!(one.double_value(&[0]) == 4.0);
                device = world.device();
                Ok(())
            });
            return println!("outcome: {}", job.map_or_else(|error| error.to_string(), |()| format!("{device:?}")));
        }
        let on = |indices: [usize; 4]| indices.map(|index| format!("Cuda({index})"));
        // As --gpus-per-node, --gpus-per-task=1 and --gpu-bind=closest bind them.
        assert_eq!(under_srun(["0,1,2,3"; 4]), on([0, 1, 2, 3]));
        assert_eq!(under_srun(["0", "1", "2", "3"]), on([0; 4]));
        assert_eq!(under_srun(["0,1", "2,3", "0,1", "2,3"]), on([0, 0, 1, 1]));
        for error in under_srun(["0,", "1,", "2,", "3,"]) {
            assert!(error.contains("NCCL error") && error.contains("give srun --gpu-bind=none"), "{error}");
        }
        for error in under_srun(["0", "0", "1", "1"]) {
            assert!(error.starts_with("rank 1 needs its own GPU") && error.contains("--gpu-bind=none"), "{error}");
        }
    }
}

#[test]
fn a_buffer_that_another_thread_refills_before_an_interleaved_stage_has_read_it_is_an_error() {
    let job = on_gpus().launch(2, |world| {
        let (mesh, mut vs) = (world.mesh(&[("pp", 2)])?, tch::nn::VarStore::new(world.device()));
        let layers = ["a", "b", "c"].map(|name| vs.root().ones(name, &[2, 2]));
        Plan::new("pp").stages(&["a", "b", "c"]).apply(&mut vs, &mesh)?;
        let buffer = Tensor::ones([2, 2], (Kind::Float, world.device()));
        mesh.pipeline("pp", 1, |_| {
            let loss = (layers[0].mm(&layers[1]).mm(&layers[2]) + &buffer).sum(None);
            let mut refilled = buffer.shallow_clone();
            std::thread::spawn(move || refilled += 1).join().unwrap();
            loss
        })?;
        Ok(())
    });
    let message = job.unwrap_err().to_string();
    assert!(message.contains("written by another thread"), "{message}");
}
