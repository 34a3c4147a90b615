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

pub(super) struct Attempt {
    /// The same on all ranks, and new with each start of their processes.
    pub name: u64,
    /// A rank that rank 0 has waited for in vain. It tells the others so under the name.
    pub absent: Option<usize>,
}

impl Attempt {
    pub fn agree(board: &Board, rank: usize, size: usize, limit: Duration) -> Result<Self> {
        let (own, began) = (RandomState::new().hash_one(rank), Stopwatch::start());
        let has_time_after_a_pause = || {
            thread::sleep((began.elapsed() / 4).min(TICK));
            began.elapsed() < limit
        };
        if rank > 0 {
            board.set(&format!("question/{rank}"), &own)?;
            while has_time_after_a_pause() {
                if let Some(name) = board.get::<u64>(&format!("answer/{own}"))? {
                    return board.set(&format!("heard/{own}"), &name).map(|()| Self { name, absent: None });
                }
            }
            return Err(Error::did_not_join(0, limit));
        }
        loop {
            // A rank that has heard may be restarted meanwhile, so each round goes through all.
            let mut absent = None;
            for other in 1..size {
                if !answer(board, other, own)? {
                    absent = absent.or(Some(other));
                }
            }
            if absent.is_none() || !has_time_after_a_pause() {
                return Ok(Self { name: own, absent });
            }
        }
    }
}

/// Answers a rank's latest question, which an earlier attempt may have left. Returns whether the rank has heard.
fn answer(board: &Board, rank: usize, name: u64) -> Result<bool> {
    let Some(question) = board.get::<u64>(&format!("question/{rank}"))? else { return Ok(false) };
    let has_heard = board.get::<u64>(&format!("heard/{question}"))? == Some(name);
    if !has_heard {
        board.set(&format!("answer/{question}"), &name)?;
    }
    Ok(has_heard)
}
