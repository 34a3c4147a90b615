//! Names one attempt at a job, in a store that outlives it.
//!
//! torchrun's agent keeps its store when it restarts the ranks, and its count of restarts differs from host to host. So no
//! key that a rank could work out is known to be fresh. Each rank makes up a question instead, to which only a living rank 0
//! can have posted the answer: the attempt's name.

use std::hash::{BuildHasher, RandomState};
use std::thread;
use std::time::Duration;

use crate::comm::{Board, Stopwatch, TICK};
use crate::{Error, Result};

/// The same on all ranks, and new with each start of their processes.
pub(super) fn name(board: &Board, rank: usize, size: usize, limit: Duration) -> Result<u64> {
    let (own, began) = (RandomState::new().hash_one(rank), Stopwatch::start());
    let pause = |awaited: usize| {
        thread::sleep((began.elapsed() / 4).min(TICK));
        if began.elapsed() > limit { Err(Error::did_not_join(awaited, limit)) } else { Ok(()) }
    };
    if rank > 0 {
        board.set(&format!("question/{rank}"), &own)?;
        loop {
            match board.get::<u64>(&format!("answer/{own}"))? {
                Some(name) => return board.set(&format!("heard/{name}/{rank}"), &()).map(|()| name),
                None => pause(0)?,
            }
        }
    }
    // The questions that earlier attempts have left get an answer too, which nobody hears.
    let mut awaited = Vec::from_iter(1..size);
    while let Some(&first) = awaited.first() {
        pause(first)?;
        for other in std::mem::take(&mut awaited) {
            if board.get::<()>(&format!("heard/{own}/{other}"))?.is_none() {
                let question = board.get::<u64>(&format!("question/{other}"))?;
                question.map_or(Ok(()), |question| board.set(&format!("answer/{question}"), &own))?;
                awaited.push(other);
            }
        }
    }
    Ok(own)
}
