//! Runs criterion benchmarks on several ranks: real processes with one thread each, timed by the slowest.
#![allow(dead_code, reason = "each benchmark uses a part of this")]

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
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
    pub fn time<T>(&mut self, id: &str, routine: impl FnMut() -> T) {
        self.measure(id, false, routine);
    }

    /// As [`time`](Self::time), with ten samples, for routines that take a tenth of a second or more.
    pub fn time_slow<T>(&mut self, id: &str, routine: impl FnMut() -> T) {
        self.measure(id, true, routine);
    }

    fn measure<T>(&mut self, id: &str, slow: bool, mut routine: impl FnMut() -> T) {
        let greatest = |value: u64| {
            let value = Tensor::from(value as i64);
            self.mesh.all_reduce(&value, "all", Reduce::Max).unwrap();
            value.int64_value(&[]) as u64
        };
        let mut repeat = |count: u64| {
            // The ranks that slept while criterion was busy are awake after this.
            greatest(0);
            let began = Instant::now();
            (0..count).for_each(|_| drop(black_box(routine())));
            Duration::from_nanos(greatest(began.elapsed().as_nanos() as u64))
        };
        let Some(criterion) = &mut self.criterion else {
            while let count @ 1.. = greatest(0) {
                repeat(count);
            }
            return;
        };
        let (group, name) = id.split_once('/').expect("an id is group/name");
        let mut group = criterion.benchmark_group(group);
        if slow {
            group.sample_size(10).sampling_mode(SamplingMode::Flat);
        }
        group.bench_function(name, |bencher| bencher.iter_custom(|count| repeat(greatest(count))));
        group.finish();
        greatest(0);
    }
}
