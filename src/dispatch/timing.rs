//! Times each part of a cached call by itself, for `benches/dispatch.rs`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use tch::Tensor;

use super::fast_path::{Wrappers, label, write_key};
use super::{cache, local};
use crate::ffi::{Op, Unboxed, describe_call};
use crate::{Error, Result};

/// The time of `count` repeats of one part of `a * b`, for sharded operands whose product moves no data.
///
/// The parts are `"key"`, `"cache"`, `"fingerprint"` and `"wrapper"`. The last includes dropping the result.
pub fn time_part_of_call(part: &str, a: &Tensor, b: &Tensor, count: u64) -> Result<Duration> {
    let op = Op::find("mul.Tensor").expect("libtorch multiplies");
    let no_fast_path = || Error::invalid("mul", "these operands have no fast path");
    // This fills the cache.
    drop(a.f_mul(b)?);
    if part == "key" {
        let complete = |call: &mut Unboxed| write_key(call, &mut None).map(drop).ok_or_else(no_fast_path);
        return repeat(count, || describe_call(op, [a, b], complete));
    }
    let mut time = Duration::ZERO;
    describe_call(op, [a, b], |call| {
        let Wrappers { first, own } = write_key(call, &mut None).ok_or_else(no_fast_path)?;
        let (key, quirks) = (call.words().ok_or_else(no_fast_path)?, cache::spec(op).quirks);
        let look_up = || cache::fast_path(black_box(key), || Err(no_fast_path()))?.ok_or_else(no_fast_path);
        let path = look_up()?;
        let output = &path.run.as_ref().ok_or_else(no_fast_path)?.outputs[0];
        let fingerprint = || label(&quirks, black_box(&*call), first.sharding.mesh.world(), own, path.options);
        let (label, effect) = fingerprint()?;
        let wrap =
            || Ok(local::shard_of(first.local.clone(), output, own, &label, effect).wrap(Some(&output.template)));
        time = match part {
            "cache" => repeat(count, look_up)?,
            "fingerprint" => repeat(count, fingerprint)?,
            "wrapper" => repeat(count, wrap)?,
            _ => return Err(Error::invalid("mul", format!("a call has no part {part:?}"))),
        };
        Ok(())
    })?;
    Ok(time)
}

fn repeat<T>(count: u64, mut f: impl FnMut() -> Result<T>) -> Result<Duration> {
    let began = Instant::now();
    for _ in 0..count {
        drop(black_box(f()?));
    }
    Ok(began.elapsed())
}
