//! What `launch` leaves of a program: the original's tensors, code that has run, and its standard input.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, process, thread};

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use tch::nn::{self, OptimizerConfig, VarStore};
use tch::{Device, Kind, Tensor};
use tch_dtensor::{Mesh, Placement, Plan, World, checkpoint, launch};
use tempfile::tempdir;

use crate::job::{INPUT, Job, Mode, is_running};
use crate::scenarios::{RANKS, sums};
use crate::trial;

pub fn main(scenario: &str) -> Result<()> {
    let folder = &*PathBuf::from(env::var_os("FOLDER").unwrap_or_default());
    match scenario {
        "replicated" => trains_and_saves(folder, Placement::Replicate),
        "sharded" => trains_and_saves(folder, Placement::Shard(0)),
        "clears" => clears_and_saves(folder),
        "saves first" => saves_before_launch(folder),
        "grows" => asks_for_more_ranks(),
        "loses a copy" => loses_a_copy(),
        "at once" => launches_at_once(),
        "draws" => draws_between_jobs(),
        "keeps a file open" => keeps_a_file_open(folder),
        "fills the disk" => fills_the_disk(folder),
        _ => reads_input(scenario),
    }
}

fn trains_and_saves(folder: &Path, placement: Placement) -> Result<()> {
    let mut vs = store();
    launch(RANKS, |world| {
        let mesh = world.mesh(&[("dp", RANKS)])?;
        Plan::new("dp").place("w", placement).apply(&mut vs, &mesh)?;
        train(&vs, Some(&mesh))
    })?;
    let saved = vs.save(folder.join("model.ot"));
    println!("sum={}", vs.variables()["w"].f_sum(None)?.f_double_value(&[])?);
    Ok(saved?)
}

fn clears_and_saves(folder: &Path) -> Result<()> {
    for (name, size) in [("first", 3), ("second", 2), ("third", 3)] {
        println!("cleared={name}");
        // The copies are slower than rank 0.
        if env::var_os("TCH_DTENSOR_TICKET").is_some() {
            thread::sleep(Duration::from_millis(300));
        }
        let _ = fs::remove_dir_all(folder.join(name));
        let save = |world: World| {
            println!("pid={}", process::id());
            if world.rank() == 0 {
                checkpoint::save(folder.join(name), &store(), None, 7)?;
            }
            Ok(())
        };
        // A job may come from any thread, and its copies outlive that.
        thread::scope(|scope| scope.spawn(|| launch(size, save)).join().unwrap())?;
    }
    println!("end={}", process::id());
    Ok(())
}

/// Each process saves in the order of its own `HashMap`.
fn saves_before_launch(folder: &Path) -> Result<()> {
    let (vs, path) = (VarStore::new(Device::Cpu), folder.join("first.ot"));
    (0..8).for_each(|index| drop(vs.root().var(&format!("w{index}"), &[50_000], nn::Init::Const(index.into()))));
    for _ in 0..20 {
        vs.save(&path)?;
        ensure!(HashMap::from_iter(Tensor::load_multi(&path)?) == vs.variables());
    }
    Ok(launch(RANKS, |_| Ok(()))?)
}

fn asks_for_more_ranks() -> Result<()> {
    launch(2, |world| sums(&world))?;
    let error = launch(3, |world| sums(&world)).unwrap_err().to_string();
    println!("refused={}", error.contains("launch(3, |_| Ok(()))"));
    Ok(launch(2, |world| sums(&world).map(|()| println!("again={}", world.rank())))?)
}

fn loses_a_copy() -> Result<()> {
    let first = launch(2, |world| if world.rank() == 1 { process::exit(3) } else { Ok(world.barrier()?) });
    ensure!(first.is_err());
    Ok(launch(2, |_| Ok(()))?)
}

fn launches_at_once() -> Result<()> {
    let job = || launch(2, |world| sums(&world).map(|()| println!("job={}", world.rank())));
    for thread in ["a", "b"].map(|name| thread::Builder::new().name(name.into()).spawn(job)) {
        thread?.join().unwrap()?;
    }
    Ok(())
}

fn draws_between_jobs() -> Result<()> {
    launch(RANKS, |_| Ok(()))?;
    launch(2, |world| Ok(Tensor::f_rand([world.rank() as i64], tch::kind::FLOAT_CPU).map(drop)?))?;
    let drawn = Tensor::rand([], tch::kind::DOUBLE_CPU).double_value(&[]);
    Ok(launch(RANKS, |world| sums(&world).map(|()| println!("drew={drawn}")))?)
}

fn keeps_a_file_open(folder: &Path) -> Result<()> {
    let mut kept = None;
    Ok(launch(2, |world| {
        let file = kept.insert(File::create(folder.join(format!("{}.npy", world.rank())))?);
        Ok(file.write_all(b"new")?)
    })?)
}

/// A limit on the size of files stands for a full disk.
fn fills_the_disk(folder: &Path) -> Result<()> {
    let large = Tensor::ones([1 << 22], (Kind::Float, Device::Cpu));
    let limit = ["--fsize=99999", &format!("--pid={}", process::id())];
    ensure!(process::Command::new("prlimit").args(limit).status()?.success());
    ensure!(large.write_npy(folder.join("a.npy")).is_err() && large.save(folder.join("a.ot")).is_err());
    ensure!(Tensor::write_safetensors(&[("a", &large)], folder.join("a.safetensors")).is_err());
    ensure!(large.write_npy(folder.join("new.npy")).is_err());
    // A file that is open at the exit is not lost.
    let mut open = File::create(folder.join("a.npz"))?;
    open.write_all(b"new")?;
    process::exit(0)
}

fn reads_input(scenario: &str) -> Result<()> {
    let by_path = scenario == "reads its path";
    let read = || if by_path { fs::read_to_string("/dev/stdin") } else { io::read_to_string(io::stdin()) };
    if scenario == "reads between" {
        launch(RANKS, |_| Ok(()))?;
    }
    let early = if scenario == "reads inside" { String::new() } else { read()? };
    Ok(launch(RANKS, |_| {
        println!("read={:?}", early + &read()?);
        Ok(())
    })?)
}

fn store() -> VarStore {
    let vs = VarStore::new(Device::Cpu);
    drop(vs.root().ones("w", &[4]));
    vs
}

fn train(vs: &VarStore, mesh: Option<&Mesh>) -> Result<()> {
    let batch = Tensor::arange(16, (Kind::Float, Device::Cpu)).view([4, 4]);
    let batch = mesh.map_or(Ok(batch.shallow_clone()), |mesh| mesh.shard_batch(&batch, "dp"))?;
    nn::Sgd::default().build(vs, 0.5)?.backward_step(&(batch * &vs.variables()["w"]).sum(None));
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    macro_rules! all {
        ($($test:ident),*) => { vec![$(trial(stringify!($test), $test)),*] };
    }
    all!(
        weights_that_were_trained_inside_launch_are_there_afterwards,
        sharded_weights_are_an_error_afterwards_and_cost_no_file,
        a_later_job_runs_no_code_again,
        all_processes_may_save_to_one_path_before_launch,
        a_job_that_would_need_a_new_copy_is_refused,
        threads_that_launch_at_once_take_turns,
        all_processes_draw_alike_between_jobs,
        a_file_that_a_copy_never_closes_is_written,
        input_that_only_rank_0_has_is_refused_outside_launch,
        a_full_disk_leaves_the_files_of_tchs_writers
    )
}

fn start(scenario: &str, folder: &Path) -> Job {
    Job::start(Mode::Launched, &format!("launching: {scenario}"), &[("FOLDER", folder.to_str().unwrap())])
}

fn weights_that_were_trained_inside_launch_are_there_afterwards() {
    let (folder, plain, mut saved) = (tempdir().unwrap(), store(), store());
    train(&plain, None).unwrap();
    let job = start("replicated", folder.path()).succeeds();
    saved.load(folder.path().join("model.ot")).unwrap();
    assert_eq!(saved.variables(), plain.variables());
    assert_eq!(job.printed("sum"), [plain.variables()["w"].sum(None).double_value(&[]).to_string()]);
}

fn sharded_weights_are_an_error_afterwards_and_cost_no_file() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.ot");
    fs::write(&path, "old").unwrap();
    let mut job = start("sharded", folder.path());
    let ending = job.wait(0);
    assert!(!ending.status.success() && ending.stderr.contains("after its job had ended"), "{}", ending.stderr);
    assert_eq!(fs::read(path).unwrap(), b"old");
}

fn a_later_job_runs_no_code_again() {
    let folder = tempdir().unwrap();
    let job = start("clears", folder.path()).succeeds();
    for name in ["first", "second", "third"] {
        assert_eq!(checkpoint::load(folder.path().join(name), &mut store(), None).unwrap(), 7);
    }
    assert_eq!(job.printed("cleared"), [["first"; 3], ["second"; 3], ["third"; 3]].concat());
    assert_eq!(job.printed("end"), [job.processes[0].id().to_string()]);
    assert!(job.printed("pid").iter().all(|pid| !is_running(pid)), "a copy outlived the program");
}

fn all_processes_may_save_to_one_path_before_launch() {
    start("saves first", tempdir().unwrap().path()).succeeds();
}

fn a_job_that_would_need_a_new_copy_is_refused() {
    let job = start("grows", Path::new("")).succeeds();
    assert_eq!((job.printed("refused"), job.printed("again").len()), (vec!["true".into(); 2], 2));
    start("loses a copy", Path::new("")).fails(None, &["rank 1 exited early (exit status: 3) before this job"]);
}

fn threads_that_launch_at_once_take_turns() {
    assert_eq!(start("at once", Path::new("")).succeeds().printed("job").len(), 4);
}

fn all_processes_draw_alike_between_jobs() {
    let drawn = start("draws", Path::new("")).succeeds().printed("drew");
    assert_eq!(drawn, vec![drawn[0].clone(); RANKS]);
}

fn a_file_that_a_copy_never_closes_is_written() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("1.npy"), "old").unwrap();
    start("keeps a file open", folder.path()).succeeds();
    assert_eq!(fs::read(folder.path().join("1.npy")).unwrap(), b"new");
}

fn input_that_only_rank_0_has_is_refused_outside_launch() {
    let piped = |scenario: &str| Job::start(Mode::Launched, &format!("launching: {scenario}"), &[(INPUT, "data")]);
    for scenario in ["reads before", "reads between", "reads its path"] {
        assert_eq!(piped(scenario).fails(None, &["standard input", "inside on rank 0"]).stdout(), "");
    }
    let mut read = piped("reads inside").succeeds().printed("read");
    read.sort();
    assert_eq!(read, [r#""""#, r#""""#, r#""""#, r#""data""#]);
    // With no input, all ranks read the same.
    assert_eq!(start("reads before", Path::new("")).succeeds().printed("read"), [r#""""#; RANKS]);
}

fn a_full_disk_leaves_the_files_of_tchs_writers() {
    let folder = tempdir().unwrap();
    let names = ["a.npy", "a.ot", "a.safetensors", "a.npz"];
    names.iter().for_each(|name| fs::write(folder.path().join(name), "old").unwrap());
    start("fills the disk", folder.path()).succeeds();
    assert_eq!(names.map(|name| fs::read_to_string(folder.path().join(name)).unwrap()), ["old", "old", "old", "new"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), names.len());
}
