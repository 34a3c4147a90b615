//! A CPU allocator for large tensors. Faulting fresh pages in costs more than most kernels do, so freed memory is kept.
//!
//! Free blocks are split and joined. So the activations of a forward pass become the gradients of the backward pass,
//! whatever their sizes, and a warm step maps nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::ptr::null_mut;

use once_cell::sync::{Lazy, OnceCell};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{fake, sys};

/// Below this size, local tensors reuse the spare blocks of their threads.
const THRESHOLD: usize = 64 << 10;
/// Blocks are multiples of this, which is a multiple of the page size on every system.
const GRAIN: usize = 64 << 10;
const PAGE: usize = 4096;
/// Memory is mapped in multiples of a huge page.
const HUGE_PAGE: usize = 2 << 20;
/// Gaps between blocks may add this fraction to the most that was ever in use.
const SLACK_DIVISOR: usize = 4;

/// Blocks by their addresses and lengths.
#[derive(Default)]
struct Blocks {
    lent: FxHashMap<usize, usize>,
    /// The free blocks. Adjacent ones are joined.
    spare: BTreeMap<usize, usize>,
    /// The free blocks again, as lengths and addresses.
    by_length: BTreeSet<(usize, usize)>,
    lent_bytes: usize,
    spare_bytes: usize,
    peak_bytes: usize,
}

static BLOCKS: Lazy<Mutex<Blocks>> = Lazy::new(Mutex::default);
static FREE_SMALL: OnceCell<Option<sys::Deleter>> = OnceCell::new();

/// Routes the process's large CPU tensors through this allocator from now on.
pub(crate) fn reuse_large_blocks() {
    install(THRESHOLD);
}

/// Installs the allocator for fake tensors, and for tensors of `threshold` bytes or more. Only the first call counts.
pub(super) fn install(threshold: usize) {
    // SAFETY: both functions return aligned memory of the asked size, or null, and the deleter accepts what they return.
    FREE_SMALL.get_or_init(|| unsafe { sys::dt_install_allocator(threshold, take, fake::take, give) });
}

/// Gives the memory of freed CPU tensors back to the system, and returns how many bytes that was.
///
/// Once a process has a DTensor, it keeps freed blocks of 64 KiB or more for the next step, up to a quarter more than was
/// ever in use. Call this after a phase that needed far more than what follows. `TCH_DTENSOR_ALLOCATOR=0` keeps none.
pub fn release_memory() -> usize {
    let mut blocks = BLOCKS.lock();
    blocks.peak_bytes = blocks.lent_bytes;
    blocks.unmap_down_to(0)
}

extern "C" fn take(bytes: usize) -> *mut c_void {
    BLOCKS.lock().lend(bytes).map_or(null_mut(), |start| start as *mut c_void)
}

unsafe extern "C" fn give(start: *mut c_void) {
    // SAFETY: libtorch is done with the block.
    if unsafe { fake::take_back(start) } {
        return;
    }
    // Libraries that free without a size also bring small allocations here. Ours all start a page.
    if (start as usize).is_multiple_of(PAGE) && BLOCKS.lock().take_back(start as usize) {
        return;
    }
    if let Some(free) = FREE_SMALL.wait() {
        // SAFETY: what is not ours came from libtorch's own allocator.
        unsafe { free(start) }
    }
}

impl Blocks {
    /// The address of a block, from the smallest spare one that is large enough.
    fn lend(&mut self, bytes: usize) -> Option<usize> {
        let bytes = bytes.checked_next_multiple_of(GRAIN)?;
        if self.by_length.last().is_none_or(|&(length, _)| length < bytes) {
            self.grow(bytes)?;
        }
        let &(length, start) = self.by_length.range((bytes, 0)..).next()?;
        self.remove_spare(start, length);
        // Linux maps downwards, so what is left at the low end may join the next mapping.
        let rest = length - bytes;
        if rest > 0 {
            self.insert_spare(start, rest);
        }
        self.lent.insert(start + rest, bytes);
        self.lent_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.lent_bytes);
        Some(start + rest)
    }

    /// False if the block is not ours.
    fn take_back(&mut self, start: usize) -> bool {
        let Some(length) = self.lent.remove(&start) else { return false };
        self.lent_bytes -= length;
        self.join_spare(start, length);
        true
    }

    /// Maps a spare block of at least `bytes`.
    fn grow(&mut self, bytes: usize) -> Option<()> {
        let length = bytes.checked_next_multiple_of(HUGE_PAGE)?;
        let needed = self.lent_bytes.checked_add(length)?;
        let peak = self.peak_bytes.max(needed);
        self.unmap_down_to(peak - needed + peak / SLACK_DIVISOR);
        let start = map(length).or_else(|| {
            self.unmap_down_to(0);
            map(length)
        })?;
        self.join_spare(start, length);
        Some(())
    }

    /// Unmaps spare blocks, the smallest first, until at most `bytes` are left. Returns the bytes that were unmapped.
    fn unmap_down_to(&mut self, bytes: usize) -> usize {
        let before = self.spare_bytes;
        while let Some(&(length, start)) = self.by_length.first().filter(|_| self.spare_bytes > bytes) {
            self.remove_spare(start, length);
            // SAFETY: `map` gave these pages, and nothing is lent of them.
            unsafe { libc::munmap(start as *mut c_void, length) };
        }
        before - self.spare_bytes
    }

    fn join_spare(&mut self, mut start: usize, mut length: usize) {
        if let Some(&after) = self.spare.get(&(start + length)) {
            self.remove_spare(start + length, after);
            length += after;
        }
        if let Some((&at, &before)) = self.spare.range(..start).next_back().filter(|(at, it)| *at + *it == start) {
            self.remove_spare(at, before);
            (start, length) = (at, length + before);
        }
        self.insert_spare(start, length);
    }

    fn insert_spare(&mut self, start: usize, length: usize) {
        self.spare.insert(start, length);
        self.by_length.insert((length, start));
        self.spare_bytes += length;
    }

    fn remove_spare(&mut self, start: usize, length: usize) {
        self.spare.remove(&start);
        self.by_length.remove(&(length, start));
        self.spare_bytes -= length;
    }
}

fn map(length: usize) -> Option<usize> {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new private mapping touches no other memory. Without huge pages it is only slower, so the advice may fail.
    unsafe {
        let start = Some(libc::mmap(null_mut(), length, access, kind, -1, 0)).filter(|&it| it != libc::MAP_FAILED)?;
        libc::madvise(start, length, libc::MADV_HUGEPAGE);
        Some(start as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spare_blocks_are_given_up_before_an_allocation_fails() {
        let mut blocks = Blocks::default();
        let start = blocks.lend(HUGE_PAGE).unwrap();
        assert!(blocks.take_back(start) && !blocks.take_back(start));
        assert!(blocks.lend(1 << 60).is_none() && blocks.lend(usize::MAX).is_none());
        assert_eq!((blocks.spare.len(), blocks.spare_bytes, blocks.peak_bytes), (0, 0, HUGE_PAGE));
    }

    #[test]
    fn freed_memory_serves_other_sizes() {
        let mut blocks = Blocks::default();
        let whole = blocks.lend(6 * HUGE_PAGE).unwrap();
        blocks.take_back(whole);
        let parts = [1, 3, 2].map(|count| blocks.lend(count * HUGE_PAGE).unwrap());
        assert_eq!(blocks.spare_bytes, 0);
        for index in [0, 2, 1] {
            assert!(blocks.take_back(parts[index]));
        }
        assert_eq!(blocks.lend(6 * HUGE_PAGE), Some(whole));
    }

    #[test]
    fn blocks_never_overlap_and_gaps_stay_within_their_share() {
        let (mut blocks, mut random, mut held) = (Blocks::default(), fastrand::Rng::with_seed(0), Vec::new());
        for round in 0..4000 {
            held.push(blocks.lend(random.usize(THRESHOLD..=THRESHOLD + round * 4096)).unwrap());
            while held.len() > random.usize(20..60) {
                assert!(blocks.take_back(held.swap_remove(random.usize(..held.len()))));
            }
            let all = BTreeMap::from_iter(blocks.lent.iter().chain(&blocks.spare));
            assert_eq!(all.len(), held.len() + blocks.spare.len());
            assert!(all.iter().is_sorted_by(|(start, length), (next, _)| **start + **length <= ***next));
            let limit = (blocks.peak_bytes + HUGE_PAGE) * (SLACK_DIVISOR + 1) / SLACK_DIVISOR;
            assert!(blocks.lent_bytes + blocks.spare_bytes <= limit);
        }
    }
}
