//! Agrees on a name for one attempt at a job, in a store that outlives the attempt.
//!
//! torchrun's agent keeps its store when it restarts the ranks, and its count of restarts differs from host to host. So
//! any key that a rank could compute may be stale. Instead each rank posts a random nonce, which only a live rank 0 can
//! have answered:
//!
//! 1. A rank posts its nonce under `question/<rank>`.
//! 2. Rank 0 posts the attempt's name under `answer/<nonce>`.
//! 3. The rank acknowledges the name under `heard/<nonce>`.
//! 4. Rank 0 posts the [`Attempt`] under `round/<name>`, which says whether any rank has yet to acknowledge.

use std::hash::{BuildHasher, RandomState};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::comm::{JobStore, Stopwatch, TICK};
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
pub(super) struct Attempt {
    /// The same on all ranks, and new with each start of their processes.
    pub name: u64,
    /// A rank that has not acknowledged the name.
    pub absent: Option<usize>,
}

impl Attempt {
    /// Returns when all ranks have acknowledged one name, or after `limit`.
    pub fn agree(store: &JobStore, rank: usize, size: usize, limit: Duration) -> Result<Self> {
        // Rank 0's nonce becomes the attempt's name.
        let own = RandomState::new().hash_one(rank);
        let began = Stopwatch::start();
        if rank > 0 {
            store.set(&format!("question/{rank}"), &own)?;
        }
        // Any rank may be restarted while the others wait, rank 0 too, so each round starts afresh.
        loop {
            let attempt =
                if rank == 0 { Some(round_of_rank_0(store, size, own)?) } else { round_of_other_rank(store, own)? };
            if attempt.as_ref().is_some_and(|attempt| attempt.absent.is_none()) || began.elapsed() >= limit {
                return attempt.ok_or_else(|| Error::did_not_join(0, limit, None));
            }
            thread::sleep((began.elapsed() / 4).min(TICK));
        }
    }
}

/// One round on rank 0: answers every rank's nonce, and posts the first rank that has yet to acknowledge.
fn round_of_rank_0(store: &JobStore, size: usize, name: u64) -> Result<Attempt> {
    let mut attempt = Attempt { name, absent: None };
    for rank in 1..size {
        if !answer(store, rank, name)? {
            attempt.absent.get_or_insert(rank);
        }
    }
    store.set(&format!("round/{name}"), &attempt)?;
    Ok(attempt)
}

/// One round on any other rank: acknowledges the latest answer, and reads the round of the rank 0 that gave it.
fn round_of_other_rank(store: &JobStore, nonce: u64) -> Result<Option<Attempt>> {
    let Some(name) = store.get::<u64>(&format!("answer/{nonce}"))? else { return Ok(None) };
    store.set(&format!("heard/{nonce}"), &name)?;
    store.get(&format!("round/{name}"))
}

/// Answers a rank's latest nonce, which may be left from an earlier attempt. True if the rank has acknowledged `name`.
fn answer(store: &JobStore, rank: usize, name: u64) -> Result<bool> {
    let Some(nonce) = store.get::<u64>(&format!("question/{rank}"))? else { return Ok(false) };
    let has_acknowledged = store.get::<u64>(&format!("heard/{nonce}"))? == Some(name);
    if !has_acknowledged {
        store.set(&format!("answer/{nonce}"), &name)?;
    }
    Ok(has_acknowledged)
}

#[test]
fn a_rank_that_has_heard_from_a_dying_rank_0_follows_the_next() -> Result<()> {
    let (file, limit) = (crate::comm::Memfd::create()?, Duration::from_secs(60));
    let store = JobStore::new(crate::ffi::c10d::Store::file(&file.path(), limit)?.into(), String::new(), None, limit);
    let name_for = |rank| Attempt::agree(&store, rank, 3, limit).map(|it| (it.name, it.absent));
    thread::scope(|scope| {
        let early = scope.spawn(|| name_for(1));
        // This rank 0 dies after rank 1 has acknowledged its name, and before rank 2 has started.
        while round_of_rank_0(&store, 3, 7)?.absent != Some(2) {
            thread::sleep(TICK / 10);
        }
        let late = scope.spawn(|| name_for(2));
        let (name, _) = name_for(0)?;
        assert_eq!([early.join().unwrap()?, late.join().unwrap()?], [(name, None); 2]);
        Ok(())
    })
}
