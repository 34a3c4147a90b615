//! What the dispatcher adds to ops that need no communication, on an 8 x 8 shard.
//!
//! A cached op takes turns with the plain op. Two comparisons cannot, so their ratios are noisy: plain ops before and after the
//! dispatcher is installed, and ranks as threads beside ranks as processes.
//!
//! `dispatch/parts` times the crate's own work in a cached `mul`: the key, the cache, the fingerprint and the wrapper. The rest of
//! the overhead is libtorch's second trip through its dispatcher.

mod support;

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use criterion::Criterion;
use tch::{Device, Kind, Tensor};
use tch_dtensor::{DTensor, Placement, World, simulate, time_part_of_call, trace};

type Op = fn(&Tensor, &Tensor);

const OPS: [(&str, Op); 6] = [
    ("add", |x, _| drop(x + x)),
    ("mm", |x, w| drop(x.mm(w))),
    ("view", |x, _| drop(x.view([-1, 2, 4]))),
    ("softmax", |x, _| drop(x.softmax(1, None))),
    ("cumsum", |x, _| drop(x.cumsum(1, None))),
    ("max_dim", |x, _| drop(x.max_dim(1, false))),
];

/// `maximum` has no kernel of its own, and shares one with the ops of its signature. A call of `cat` is boxed.
const OTHER_OPS: [(&str, Op); 2] =
    [("maximum", |x, y| drop(x.maximum(y))), ("cat", |x, y| drop(Tensor::cat(&[x, y], 1)))];

fn matrix() -> Tensor {
    Tensor::randn([8, 8], (Kind::Float, Device::Cpu))
}

fn place(world: &World, local: &Tensor, placement: Placement) -> Result<Tensor> {
    Ok(Tensor::from_local(local, &world.mesh(&[("tp", world.size())])?, &[placement])?)
}

fn on_processes(world: &World, bench: &mut support::Bench) -> Result<()> {
    let (local, weight) = (matrix(), matrix());
    // The first DTensor installs the dispatcher, for good.
    for (name, op) in OPS {
        bench.time(&format!("dispatch/{name}/uninstalled"), || op(&local, &weight));
    }
    let (sharded, replicated) =
        (place(world, &local, Placement::Shard(0))?, place(world, &weight, Placement::Replicate)?);
    for (name, op) in OPS {
        bench.time(&format!("dispatch/{name}/plain"), || op(&local, &weight));
        ensure!(trace(|| op(&sharded, &replicated)).1.collectives().is_empty(), "{name} communicates");
        bench.time_beside::<101>(
            &format!("dispatch/{name}/cached"),
            || op(&sharded, &replicated),
            || op(&local, &weight),
        );
    }
    for (name, op) in OTHER_OPS {
        bench.time_beside::<101>(&format!("dispatch/{name}/cached"), || op(&sharded, &sharded), || op(&local, &local));
    }
    for part in ["key", "cache", "fingerprint", "wrapper"] {
        let time = |count| time_part_of_call(part, &sharded, &sharded, count).unwrap();
        bench.time_custom(&format!("dispatch/parts/{part}"), time);
    }
    // Every end past the last column gives the same view, and each is new to the cache.
    let mut end = 8;
    bench.time("dispatch/slice/cached", || sharded.slice(1, 1, end, 1));
    bench.time("dispatch/slice/miss", || {
        end += 1;
        sharded.slice(1, 1, end, 1)
    });
    Ok(())
}

/// Ranks that are threads of one process would show any lock or counter that cached calls share.
fn on_threads(count: u64) -> Duration {
    let times = simulate(2, |world| {
        let x = place(&world, &matrix(), Placement::Shard(0))?;
        black_box(&x + &x).size();
        world.barrier()?;
        let began = Instant::now();
        (0..count).for_each(|_| drop(black_box(&x + &x)));
        Ok(began.elapsed())
    });
    times.unwrap().into_iter().max().unwrap()
}

fn main() -> Result<()> {
    support::run(2, on_processes)?;
    let criterion = Criterion::default().warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(2));
    let mut criterion = criterion.sample_size(30).configure_from_args();
    criterion.benchmark_group("dispatch").bench_function("add/threads", |bencher| bencher.iter_custom(on_threads));
    Ok(())
}
