//! The axes of a mesh, and this rank's group along each.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::comm::{Communicator, Group};

pub(super) struct Grid {
    pub id: u64,
    pub names: Vec<String>,
    pub sizes: Vec<usize>,
    pub coords: Vec<usize>,
    pub groups: Vec<Arc<Group>>,
}

impl Grid {
    pub(super) fn new(communicator: &Communicator, world: &Group, names: Vec<String>, sizes: Vec<usize>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let along = |axis: usize| {
            let stride: usize = sizes[axis + 1..].iter().product();
            let coord = communicator.rank / stride % sizes[axis];
            let members = (0..sizes[axis]).map(|i| communicator.rank - coord * stride + i * stride);
            (coord, communicator.axis_group(&names[axis], members.collect(), world))
        };
        let (coords, groups) = (0..sizes.len()).map(along).unzip();
        Self { id: NEXT_ID.fetch_add(1, Relaxed), names, sizes, coords, groups }
    }
}
