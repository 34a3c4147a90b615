//! Jobs of real processes. This program is the test harness, and with `SCENARIO` set, the job under test.

mod clusters;
mod divergence;
mod failures;
mod fsdp;
mod job;
mod kernels;
mod launching;
mod memory;
mod overlap;
mod scenarios;
mod sequences;
mod stages;
mod starting;
mod stopping;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use crate::job::Mode;

fn trial(name: impl Into<String>, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        test();
        Ok(())
    })
}

/// Moves a test to the slow tier, which `scripts/test --all` runs.
fn slow(trial: Trial) -> Trial {
    trial.with_ignored_flag(true)
}

/// One copy of a test that is repeated for several modes. Only the copy for [`Mode::Launched`] is in the quick tier.
fn trial_in(mode: Mode, name: String, test: impl FnOnce() + Send + 'static) -> Trial {
    if mode == Mode::Launched { trial(name, test) } else { slow(trial(name, test)) }
}

fn main() -> ExitCode {
    if let Ok(scenario) = std::env::var("SCENARIO") {
        return scenarios::main(&scenario);
    }
    let trials = starting::trials().into_iter().chain(failures::trials()).chain(divergence::trials());
    let trials = trials.chain(kernels::trials()).chain(fsdp::trials()).chain(sequences::trials());
    let trials = trials.chain(stages::trials()).chain(stopping::trials()).chain(overlap::trials());
    let trials =
        trials.chain(clusters::trials().into_iter().map(slow)).chain(launching::trials()).chain(memory::trials());
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
