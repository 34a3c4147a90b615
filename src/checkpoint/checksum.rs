//! The CRC-32 of each block of a stored tensor. Blocks let a rank check its slice without reading the rest.

use std::io::{self, Write};

use crc32fast::Hasher;

/// The bytes that one checksum covers. A tensor's last block may be shorter.
pub(super) const BLOCK: u64 = 4 << 20;

/// Takes a tensor's bytes in order, from the start of a block on.
#[derive(Default)]
pub(super) struct Checksums {
    complete: Vec<u32>,
    current: Hasher,
    filled: u64,
}

impl Checksums {
    pub fn finish(mut self) -> Vec<u32> {
        if self.filled > 0 {
            self.complete.push(self.current.finalize());
        }
        self.complete
    }
}

impl Write for Checksums {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min((BLOCK - self.filled) as usize);
        self.current.update(&bytes[..taken]);
        self.filled = (self.filled + taken as u64) % BLOCK;
        if self.filled == 0 && taken > 0 {
            self.complete.push(std::mem::take(&mut self.current).finalize());
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
