//! The programs that the tests run. Each has four ranks, of which `VICTIM` misbehaves.

use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use tch::{Device, Kind, Tensor};
use tch_dtensor::{Error, Launcher, Reduce, World, launch};

pub const RANKS: usize = 4;

pub fn main(scenario: &str) -> ExitCode {
    // Tests that a shell runs in the background inherit an ignored Ctrl-C, which a job at a terminal does not. A
    // limit on the size of files is to give errors.
    #[allow(unsafe_code)]
    // SAFETY: this installs no handler.
    unsafe {
        libc::signal(libc::SIGINT, libc::SIG_DFL);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
    let result = match scenario {
        "twice" => launch(RANKS, |_| bail!("no luck")).or_else(|first| {
            assert!(matches!(first, Error::Rank { .. }), "a copy must take the same path");
            launch(3, |world| sums(&world))?;
            launch(RANKS, |world| sums(&world).map(|()| println!("rank {} after: {first}", world.rank())))
        }),
        "threads" => ["first", "second"].into_iter().try_for_each(|job| {
            thread::spawn(move || launch(1, |world| sums(&world).map(|()| println!("job={job}")))).join().unwrap()
        }),
        "diverges" if env::var_os("TCH_DTENSOR_TICKET").is_some() => Ok(()),
        "removed" => {
            // The ranks find it gone already.
            let _ = fs::remove_file(env::current_exe().unwrap());
            launch(2, |world| sums(&world))
        }
        _ if scenario.starts_with("stopping") => crate::stopping::main(scenario),
        "agent" => crate::clusters::serve_as_agent(),
        _ if scenario.starts_with("launching: ") => {
            crate::launching::main(&scenario["launching: ".len()..]).map_err(|error| Error::Job(error.to_string()))
        }
        "counts its ranks" => Launcher::new().ranks(2).and_then(|counted| {
            launch(2, |world| {
                ensure!(counted == world.size(), "counted {counted}");
                Ok(())
            })
        }),
        "none" => launch(0, |_| Ok(())),
        _ => launch(RANKS, |world| match scenario.split_once(": ") {
            Some(("divergence", scenario)) => crate::divergence::run(scenario, &world),
            Some(("memory", "freed")) => crate::memory::free_a_tensor(&world),
            Some(("memory", _)) => crate::memory::decode(&world),
            Some(("kernels", "large products")) => crate::kernels::run_large(&world),
            Some(("kernels", _)) => crate::kernels::run(&world),
            Some(("sequences", _)) => crate::sequences::run(&world),
            Some(("stages", scenario)) => crate::stages::run(scenario, &world),
            Some(("overlap", _)) => crate::overlap::run(&world),
            Some(("fsdp", scenario)) => crate::fsdp::run(scenario, &world),
            _ => run(scenario, &world),
        }),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

pub fn sums(world: &World) -> Result<()> {
    let t = Tensor::from(world.rank() as i64);
    world.mesh(&[("all", world.size())])?.all_reduce(&t, "all", Reduce::Sum)?;
    ensure!(t.int64_value(&[]) == (0..world.size() as i64).sum::<i64>());
    Ok(())
}

/// The number of sockets that a process holds.
fn sockets(pid: u32) -> Result<usize> {
    let files = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    Ok(files
        .filter(|file| fs::read_link(file.path()).is_ok_and(|to| to.to_string_lossy().starts_with("socket:")))
        .count())
}

pub fn sleep_for_ever() -> ! {
    loop {
        thread::sleep(Duration::from_secs(60));
    }
}

fn run(scenario: &str, world: &World) -> Result<()> {
    let mesh = world.mesh(&[("dp", 2), ("tp", 2)])?;
    let ones = |len, dtype| Tensor::ones([len], (dtype, Device::Cpu));
    let (t, pid) = (Tensor::from(1i64 << world.rank()), std::process::id());
    let mut opened = Vec::new();
    for axis in ["tp", "dp"] {
        let before = sockets(pid)?;
        mesh.all_reduce(&t, axis, Reduce::Sum)?;
        opened.extend((sockets(pid)? > before).then_some(axis));
    }
    ensure!(t.int64_value(&[]) == 15);
    world.barrier()?;

    if scenario == "works" {
        let (drawn, threads) = (Tensor::randint(1 << 40, [1], (Kind::Int64, Device::Cpu)), tch::get_num_threads());
        let (rank, sockets) = (world.rank(), sockets(pid)?);
        println!(
            "rank={rank} drew={} threads={threads} sockets={sockets} c10d={}",
            drawn.int64_value(&[0]),
            opened.join(",")
        );
        return Ok(());
    }
    println!("pid={pid}");
    world.barrier()?;
    if scenario == "a finished rank and a busy one die" {
        let finished = Tensor::from(if world.rank() == 2 { i64::from(pid) } else { 0 });
        mesh.all_reduce(&finished, "tp", Reduce::Max)?;
        if world.rank() == 3 {
            thread::sleep(Duration::from_secs(2));
            Command::new("sh").args(["-c", &format!("kill -KILL {} {pid}", finished.int64_value(&[]))]).status()?;
        }
        return Ok(());
    }
    if scenario == "all fail" {
        panic!("the same fault");
    }
    if world.rank() == env::var("VICTIM")?.parse::<usize>()? {
        // By now the others have left the barrier.
        thread::sleep(Duration::from_millis(200));
        let signal = |name| Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status().map(drop);
        match scenario {
            "error" => return fs::read("/no such file").map(drop).context("loading the data"),
            "panic" => panic!("a bug"),
            "exit" => std::process::exit(0),
            "kill" => signal("KILL")?,
            "freeze" => signal("STOP")?,
            "return" => return Ok(()),
            "stall" => sleep_for_ever(),
            "slow" => thread::sleep(Duration::from_secs(5)),
            // In short naps, since a long one would end while the job is suspended.
            "late" => (0..15).for_each(|_| thread::sleep(Duration::from_millis(100))),
            "out of memory" => drop(ones(1 << 50, Kind::Float)),
            "out of memory, as an error" => drop(Tensor::f_ones([1 << 50], (Kind::Float, Device::Cpu))?),
            "nest" => launch(2, |_| Ok(()))?,
            "collective" => world.barrier()?,
            "size" => mesh.all_reduce(&ones(5, Kind::Float), "tp", Reduce::Sum)?,
            "dtype" => mesh.all_reduce(&ones(4, Kind::Int), "tp", Reduce::Sum)?,
            "operator" => mesh.all_reduce(&ones(4, Kind::Float), "tp", Reduce::Max)?,
            "error while others compute" => bail!("out of data"),
            _ => bail!("there is no scenario {scenario}"),
        }
    }
    match scenario {
        "slow" => return Ok(()),
        "error while others compute" => sleep_for_ever(),
        _ => {}
    }
    // These panic as tch's own methods do, and the job must still report only the first cause.
    mesh.all_reduce(&ones(4, Kind::Float), "tp", Reduce::Sum).unwrap();
    mesh.all_reduce(&ones(4, Kind::Float), "dp", Reduce::Sum).unwrap();
    Ok(world.barrier()?)
}
