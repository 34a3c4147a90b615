//! Names one attempt at a job, in a store that outlives it.
//!
//! torchrun's agent keeps its store when it restarts the ranks, and its count of restarts differs from host to host. So no
//! key that a rank could work out is known to be fresh. Each rank makes up a question instead, to which only a living rank 0
//! can have posted the answer: the attempt's name.

use std::hash::{BuildHasher, RandomState};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::comm::{Board, Stopwatch, TICK};
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
pub(super) struct Attempt {
    /// The same on all ranks, and new with each start of their processes.
    pub name: u64,
    /// A rank that has not heard the name.
    pub absent: Option<usize>,
}

impl Attempt {
    /// Returns when all ranks have heard one name, or at the limit.
    pub fn agree(board: &Board, rank: usize, size: usize, limit: Duration) -> Result<Self> {
        let (own, began) = (RandomState::new().hash_one(rank), Stopwatch::start());
        if rank > 0 {
            board.set(&format!("question/{rank}"), &own)?;
        }
        // Any rank may be restarted while the others wait, rank 0 too, so each round starts afresh.
        loop {
            let attempt = if rank == 0 { Some(lead(board, size, own)?) } else { follow(board, own)? };
            if attempt.as_ref().is_some_and(|attempt| attempt.absent.is_none()) || began.elapsed() >= limit {
                return attempt.ok_or_else(|| Error::did_not_join(0, limit, None));
            }
            thread::sleep((began.elapsed() / 4).min(TICK));
        }
    }
}

/// One round of rank 0: it answers all questions, and posts who has yet to hear.
fn lead(board: &Board, size: usize, name: u64) -> Result<Attempt> {
    let mut attempt = Attempt { name, absent: None };
    for rank in 1..size {
        if !answer(board, rank, name)? {
            attempt.absent.get_or_insert(rank);
        }
    }
    board.set(&format!("round/{name}"), &attempt).map(|()| attempt)
}

/// One round of another rank: it hears the latest answer, and reads what its author has posted.
fn follow(board: &Board, question: u64) -> Result<Option<Attempt>> {
    let Some(name) = board.get::<u64>(&format!("answer/{question}"))? else { return Ok(None) };
    board.set(&format!("heard/{question}"), &name)?;
    board.get(&format!("round/{name}"))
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

#[test]
fn a_rank_that_has_heard_from_a_dying_rank_0_follows_the_next() -> Result<()> {
    let (file, limit) = (crate::comm::Anonymous::create()?, Duration::from_secs(60));
    let board = Board::new(crate::ffi::c10d::Store::file(&file.path(), limit)?.into(), String::new(), None, limit);
    let name_for = |rank| Attempt::agree(&board, rank, 3, limit).map(|it| (it.name, it.absent));
    thread::scope(|scope| {
        let early = scope.spawn(|| name_for(1));
        // This rank 0 dies when rank 1 has heard from it, and before rank 2 has started.
        while lead(&board, 3, 7)?.absent != Some(2) {
            thread::sleep(TICK / 10);
        }
        let late = scope.spawn(|| name_for(2));
        let (name, _) = name_for(0)?;
        assert_eq!([early.join().unwrap()?, late.join().unwrap()?], [(name, None); 2]);
        Ok(())
    })
}
