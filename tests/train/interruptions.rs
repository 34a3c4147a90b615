//! Saves that end early, in a real process: each test runs itself again as the one that saves.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::Result;
use tch::nn::VarStore;
use tch_dtensor::Placement::{Replicate, Shard};
use tch_dtensor::checkpoint::{load, save};
use tch_dtensor::simulate;
use tempfile::tempdir;

use crate::common::{assert_names, listing, place, zeros};

const FOLDER: &str = "INTERRUPTED_SAVE_FOLDER";

fn variables() -> VarStore {
    zeros(&[("a", &[50_000]), ("b", &[50_000])])
}

/// Saves a checkpoint in which every value is the step.
fn save_step(folder: impl AsRef<Path>, vs: &VarStore, step: u64) -> tch_dtensor::Result<()> {
    vs.variables().values_mut().for_each(|variable| drop(tch::no_grad(|| variable.fill_(step as f64))));
    save(folder, vs, None, step)
}

fn load_whole_step(folder: &Path) -> Result<u64> {
    let mut vs = variables();
    let step = load(folder, &mut vs, None)?;
    assert!(vs.variables().values().all(|variable| variable.equal(&variable.full_like(step as f64))));
    Ok(step)
}

/// Runs the test `name` in a new process, after the shell command `prelude`.
fn saver(name: &str, prelude: &str, folder: &Path) -> Result<Command> {
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"{prelude}; exec "$@""#), "sh"]).arg(env::current_exe()?);
    command.args(["--exact", &format!("interruptions::{name}"), "--nocapture"]).env(FOLDER, folder);
    command.stdout(Stdio::piped());
    Ok(command)
}

#[test]
fn a_killed_save_leaves_a_whole_checkpoint() -> Result<()> {
    if let Some(folder) = env::var_os(FOLDER) {
        simulate(2, |world| {
            let mut vs = variables();
            place(&mut vs, &world, "*", ([1, 2], [Replicate, Shard(0)]))?;
            for step in 1..1000 {
                save_step(&folder, &vs, step)?;
                println!("saved");
            }
            Ok(())
        })?;
        return Ok(());
    }
    let (folder, mut random) = (tempdir()?, fastrand::Rng::with_seed(1));
    for _ in 0..8 {
        let mut child = saver("a_killed_save_leaves_a_whole_checkpoint", ":", folder.path())?.spawn()?;
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        assert!(lines.any(|line| line.contains("saved")));
        thread::sleep(Duration::from_micros(random.u64(0..20_000)));
        child.kill()?;
        child.wait()?;
        assert!(load_whole_step(folder.path())? >= 1);
    }
    save_step(folder.path(), &variables(), 0)?;
    assert_eq!(listing(folder.path()).len(), 2, "the killed saves' files remain");
    Ok(())
}

#[test]
fn a_save_that_runs_out_of_space_leaves_the_last_checkpoint() -> Result<()> {
    if let Some(folder) = env::var_os(FOLDER) {
        assert_names(save_step(folder, &variables(), 2), &["rank-0.safetensors", "File too large"]);
        return Ok(());
    }
    let folder = tempdir()?;
    save_step(folder.path(), &variables(), 1)?;
    let name = "a_save_that_runs_out_of_space_leaves_the_last_checkpoint";
    let output = saver(name, "trap '' XFSZ; ulimit -f 100", folder.path())?.output()?;
    assert!(String::from_utf8(output.stdout)?.contains("1 passed"), "{}", String::from_utf8(output.stderr)?);
    assert_eq!(listing(folder.path()), ["checkpoint.json", "dtensor-shards-1"]);
    assert_eq!(load_whole_step(folder.path())?, 1);
    Ok(())
}
