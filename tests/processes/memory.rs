//! What a process keeps of the memory that it has used.

use anyhow::Result;
use libtest_mimic::Trial;
use tch::Tensor;
use tch::kind::FLOAT_CPU;
use tch_dtensor::{DTensor, Placement, World, release_memory};

use crate::job::{Job, Mode};
use crate::{slow, trial};

pub fn trials() -> Vec<Trial> {
    let freed = trial("freed_memory_goes_back_on_request_or_at_once", || {
        for (switch, kept) in [("1", 48..80), ("0", -16..16)] {
            let job = Job::start(Mode::Launched, "memory: freed", &[("TCH_DTENSOR_ALLOCATOR", switch)]).succeeds();
            let [dropped, released] = ["dropped", "released"].map(|name| job.printed(name)[0].parse::<i64>().unwrap());
            assert!(kept.contains(&dropped) && released < 16, "{dropped} and {released} MiB with {switch}");
        }
    });
    let flat = trial("memory_stays_flat_over_ten_thousand_tokens", || {
        let grown = Job::start(Mode::Launched, "memory: decoding", &[]).succeeds().printed("grown");
        assert!(grown[0].parse::<i64>().unwrap() < 8, "{grown:?} MiB");
    });
    vec![freed, slow(flat)]
}

fn resident_mib() -> Result<i64> {
    Ok(std::fs::read_to_string("/proc/self/statm")?.split(' ').nth(1).unwrap_or_default().parse::<i64>()? / 256)
}

pub fn free_a_tensor(world: &World) -> Result<()> {
    let _first_dtensor =
        Tensor::ones([1], FLOAT_CPU).distribute(&world.mesh(&[("tp", world.size())])?, &[Placement::Replicate])?;
    let before = resident_mib()?;
    drop(Tensor::ones([16 << 20], FLOAT_CPU));
    let dropped = resident_mib()? - before;
    release_memory();
    println!("dropped={dropped} released={}", resident_mib()? - before);
    Ok(())
}

/// The keys grow by `cat`, and the values are written in place. Both are too small to count.
pub fn decode(world: &World) -> Result<()> {
    const TOKENS: i64 = 10_000;
    let mesh = world.mesh(&[("tp", world.size())])?;
    let token = Tensor::ones([1, world.size() as i64, 1, 2], FLOAT_CPU).distribute(&mesh, &[Placement::Shard(1)])?;
    let (mut keys, values) = (token.copy(), token.new_zeros([1, world.size() as i64, TOKENS, 2], FLOAT_CPU));
    let mut warm = 0;
    for at in 1..TOKENS {
        keys = Tensor::cat(&[&keys, &token], 2);
        values.narrow(2, at, 1).copy_(&token);
        let values = values.narrow(2, 0, at + 1);
        let _ = Tensor::scaled_dot_product_attention(&token, &keys, &values, None::<Tensor>, 0.0, false, None, false);
        if at == 1000 {
            warm = resident_mib()?;
        }
    }
    println!("grown={}", resident_mib()? - warm);
    Ok(())
}
