//! Jobs of real processes. This program is the test harness, and with `SCENARIO` set, the job under test.

mod clusters;
mod failures;
mod job;
mod kernels;
mod launching;
mod parting;
mod scenarios;
mod sequences;
mod stages;
mod starting;
mod stopping;
mod units;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

fn trial(name: impl Into<String>, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        test();
        Ok(())
    })
}

fn main() -> ExitCode {
    if let Ok(scenario) = std::env::var("SCENARIO") {
        return scenarios::main(&scenario);
    }
    let trials = starting::trials().into_iter().chain(failures::trials()).chain(parting::trials());
    let trials = trials.chain(kernels::trials()).chain(units::trials()).chain(sequences::trials());
    let trials = trials.chain(stages::trials()).chain(stopping::trials()).chain(clusters::trials());
    let trials = trials.chain(launching::trials());
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
