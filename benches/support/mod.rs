//! Runs criterion benchmarks on several ranks: real processes with one thread each, timed by the slowest.
#![allow(dead_code, reason = "each benchmark uses a part of this")]

use std::cell::{LazyCell, RefCell};
use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use criterion::{Criterion, SamplingMode};
use tch::Tensor;
use tch_dtensor::{Mesh, Reduce, World, launch};

/// Runs `f` on every rank. Rank 0 holds criterion, and tells the others how often to repeat each routine.
pub fn run(ranks: usize, f: impl FnOnce(&World, &mut Bench) -> Result<()>) -> Result<()> {
    Ok(launch(ranks, |world| {
        tch::set_num_threads(1);
        let criterion = (world.rank() == 0).then(|| {
            let quick = Criterion::default().warm_up_time(Duration::from_millis(500));
            quick.measurement_time(Duration::from_secs(2)).sample_size(30).nresamples(10_000).configure_from_args()
        });
        let mut bench = Bench { mesh: world.mesh(&[("all", world.size())])?, criterion };
        f(&world, &mut bench)?;
        bench.criterion.inspect(Criterion::final_summary);
        Ok(())
    })?)
}

/// Every rank must make the same calls on it.
pub struct Bench {
    mesh: Mesh,
    criterion: Option<Criterion>,
}

impl Bench {
    /// Times `routine` under an id of the form `group/name`.
    pub fn time<T>(&mut self, id: &str, mut routine: impl FnMut() -> T) {
        self.measure(id, None, |mesh, count| repeat(mesh, count, &mut routine));
    }

    /// As [`time`](Self::time), for a routine that times this many repeats of itself.
    pub fn time_custom(&mut self, id: &str, mut routine: impl FnMut(u64) -> Duration) {
        self.measure(id, None, |mesh, count| Duration::from_nanos(greatest(mesh, routine(count).as_nanos() as u64)));
    }

    /// As [`time`](Self::time), with ten samples, for routines that take a tenth of a second or more.
    pub fn time_slow<T>(&mut self, id: &str, mut routine: impl FnMut() -> T) {
        self.measure(id, Some(10), |mesh, count| repeat(mesh, count, &mut routine));
    }

    /// As [`time`](Self::time), with `plain` timed just before each sample, while the machine is as fast or as slow.
    /// Prints a line of JSON with the medians of its time and of the difference.
    pub fn time_beside<const SAMPLES: usize>(&mut self, id: &str, mut routine: impl FnMut(), mut plain: impl FnMut()) {
        let mut pairs = Vec::new();
        self.measure(id, Some(SAMPLES), |mesh, count| {
            let times = [repeat(mesh, count, &mut plain), repeat(mesh, count, &mut routine)];
            pairs.push(times.map(|time| time.as_secs_f64() / count as f64));
            times[1]
        });
        // Those before are the warm-up.
        if let Some(pairs) = pairs.last_chunk::<SAMPLES>().filter(|_| self.criterion.is_some()) {
            let [plain, overhead] = [pairs.map(|[plain, _]| plain), pairs.map(|[plain, ours]| ours - plain)]
                .map(|mut seconds| *seconds.select_nth_unstable_by(SAMPLES / 2, f64::total_cmp).1);
            println!("{}", serde_json::json!({"name": id, "plain_seconds": plain, "overhead_seconds": overhead}));
        }
    }

    /// A number of `samples` makes them equally long.
    fn measure(&mut self, id: &str, samples: Option<usize>, mut sample: impl FnMut(&Mesh, u64) -> Duration) {
        let mesh = &self.mesh;
        let Some(criterion) = &mut self.criterion else {
            while let count @ 1.. = greatest(mesh, 0) {
                sample(mesh, count);
            }
            return;
        };
        let (group, name) = id.split_once('/').expect("an id is group/name");
        let mut group = criterion.benchmark_group(group);
        if let Some(samples) = samples {
            group.sample_size(samples).sampling_mode(SamplingMode::Flat);
        }
        group.bench_function(name, |bencher| bencher.iter_custom(|count| sample(mesh, greatest(mesh, count))));
        group.finish();
        greatest(mesh, 0);
    }
}

/// Makes the routine on first use, so that one which the filter leaves out costs nothing.
pub fn lazily<F: FnMut()>(make: impl FnOnce() -> F) -> impl FnMut() {
    let routine = LazyCell::new(|| RefCell::new(make()));
    move || routine.borrow_mut()()
}

fn greatest(mesh: &Mesh, value: u64) -> u64 {
    let value = Tensor::from(value as i64);
    mesh.all_reduce(&value, "all", Reduce::Max).unwrap();
    value.int64_value(&[]) as u64
}

/// The time that the slowest rank takes to run `routine` this often.
fn repeat<T>(mesh: &Mesh, count: u64, mut routine: impl FnMut() -> T) -> Duration {
    // The ranks that slept while criterion was busy are awake after this.
    greatest(mesh, 0);
    let began = Instant::now();
    (0..count).for_each(|_| drop(black_box(routine())));
    Duration::from_nanos(greatest(mesh, began.elapsed().as_nanos() as u64))
}

/// What the command line asks of a benchmark that can also measure memory.
pub enum Wanted<'a, W> {
    Times,
    /// `--footprint ID`
    One(&'a W),
    /// `--footprint`, for which the program has now been run once per workload. Freed memory is kept for reuse, so each needs
    /// processes of its own.
    Done,
}

pub fn footprint_wanted<W>(workloads: &[W], id: fn(&W) -> &str) -> Result<Wanted<'_, W>> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match &arguments[..] {
        [flag] if flag == "--footprint" => {
            for id in workloads.iter().map(id) {
                ensure!(Command::new(std::env::current_exe()?).args([flag, id]).status()?.success(), "{id} failed");
            }
            Ok(Wanted::Done)
        }
        [flag, name] if flag == "--footprint" => workloads
            .iter()
            .find(|it| id(it) == name)
            .map(Wanted::One)
            .with_context(|| format!("no workload is named {name}")),
        _ => Ok(Wanted::Times),
    }
}

/// A line of this process's status, in bytes.
fn status_bytes(key: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(key))
        .with_context(|| format!("no {key} in /proc/self/status"))?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
}

/// The resident memory of the largest rank.
pub fn resident_bytes(world: &World) -> Result<u64> {
    Ok(greatest(&world.mesh(&[("all", world.size())])?, status_bytes("VmRSS:")?))
}

/// The most bytes by which `f` raises a rank's resident memory.
pub fn added_peak(world: &World, f: impl FnOnce()) -> Result<u64> {
    // This resets the peak.
    std::fs::write("/proc/self/clear_refs", "5")?;
    let before = status_bytes("VmHWM:")?;
    f();
    let added = status_bytes("VmHWM:")? - before;
    Ok(greatest(&world.mesh(&[("all", world.size())])?, added))
}
