//! A micro-batch whose forward passes have begun and not ended.

use tch::Tensor;

use super::footprint::Footprint;
use super::progress::Progress;
use super::recording::Recording;

pub(super) struct MicroBatch {
    pub index: usize,
    pub progress: Progress,
    /// What its backward passes and its recorded calls may read.
    pub reads: Footprint,
    pub recording: Recording,
    /// `None` until the closure has returned it.
    pub loss: Option<Tensor>,
}

impl MicroBatch {
    pub(super) fn new(index: usize, ranks: usize) -> Self {
        let (reads, recording) = Default::default();
        Self { index, progress: Progress::new(ranks), reads, recording, loss: None }
    }

    pub(super) fn is_in_closure(&self) -> bool {
        self.loss.is_none()
    }
}
