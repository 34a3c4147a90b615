//! Computes a call's fingerprint from those of its operands.

use tch::Tensor;

use super::inputs::InputLog;
use crate::Reduce;
use crate::fingerprint::{Coverage, Fingerprint, Sample, mix};
use crate::rules::Algebra;

/// What a call does to existing memory, if it takes a view or writes through one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Effect {
    /// A hash of the op and its options. `None` if the result has its operand's very values.
    options: Option<u64>,
    /// What a sum or a difference adds to its first operand.
    pub(super) added: Option<Fingerprint>,
}

impl Effect {
    /// For the call's result at `index`.
    #[inline]
    #[must_use]
    pub(crate) fn nth(self, index: usize) -> Self {
        match index {
            0 => self,
            _ => Self { options: Some(mix(self.options.unwrap_or(0), index as u64)), added: None },
        }
    }

    /// The hash of the view that the call takes of the view with the hash `base`.
    #[inline]
    pub(crate) fn view_of(self, base: u64) -> u64 {
        self.options.map_or(base, |options| mix(base, options))
    }
}

/// Takes a call's operands in order.
pub(crate) struct CallHasher<'a> {
    inputs: &'a InputLog,
    op: &'static str,
    count: usize,
    first: Fingerprint,
    /// The second operand, then mixed with any further ones.
    rest: Fingerprint,
    samples: Vec<Sample>,
}

impl<'a> CallHasher<'a> {
    #[inline]
    pub(crate) fn new(inputs: &'a InputLog, op: &'static str) -> Self {
        Self { inputs, op, count: 0, first: Fingerprint::NONE, rest: Fingerprint::NONE, samples: Vec::new() }
    }

    #[inline]
    pub(crate) fn add(&mut self, fingerprint: Fingerprint) {
        match self.count {
            0 => self.first = fingerprint,
            1 => self.rest = fingerprint,
            _ => self.rest = self.rest.then(fingerprint),
        }
        self.count += 1;
    }

    /// Returns the tensor's fingerprint.
    #[inline(never)]
    pub(crate) fn add_plain(&mut self, tensor: &Tensor) -> Fingerprint {
        if !self.inputs.enabled {
            self.add(Fingerprint::NONE);
            return Fingerprint::NONE;
        }
        self.add_sample(Sample::of(self.op, tensor, Coverage::Sampled))
    }

    /// As [`add_plain`](Self::add_plain), for a tensor that has been read already.
    pub(crate) fn add_sample(&mut self, sample: Sample) -> Fingerprint {
        let fingerprint = sample.fingerprint();
        self.add(fingerprint);
        if self.inputs.enabled {
            self.samples.push(sample);
        }
        fingerprint
    }

    /// `options` is a hash of the op and of its arguments that are neither tensors nor `numbers`.
    ///
    /// Ranks may add up terms in different orders, so the fingerprint of a sum is the sum of its terms' fingerprints.
    #[inline]
    pub(crate) fn finish(self, algebra: Algebra, options: u64, mut numbers: &[f64]) -> (Fingerprint, Effect) {
        let with_numbers = |start: Fingerprint, numbers: &[f64]| {
            numbers.iter().fold(start, |fingerprint, number| fingerprint.with_data(number.to_bits()))
        };
        let mut effect = Effect { options: Some(options), added: None };
        let (fingerprint, key) = match algebra {
            Algebra::Same => {
                effect.options = None;
                let last = if self.count > 1 { self.rest } else { self.first };
                (with_numbers(last, numbers), last.calls)
            }
            Algebra::Terms(reduce @ (Reduce::Max | Reduce::Min)) if numbers.is_empty() => {
                // A sum of rotated terms has no order either, and differs from the fingerprint of the sum.
                let by = if reduce == Reduce::Max { 21 } else { 43 };
                let rotate = |it: Fingerprint, by: u32| Fingerprint {
                    calls: it.calls.rotate_left(by),
                    data: it.data.rotate_left(by),
                };
                (rotate(rotate(self.first, by) + rotate(self.rest, by), 64 - by), self.rest.calls)
            }
            Algebra::Terms(Reduce::Sum) | Algebra::Difference => {
                numbers = numbers.strip_suffix(&[1.0]).unwrap_or(numbers);
                let term = if numbers.is_empty() { self.rest } else { with_numbers(self.rest.with(1), numbers) };
                let added = if algebra == Algebra::Difference { Fingerprint::NONE - term } else { term };
                effect.added = Some(added);
                (self.first + added, if numbers.is_empty() { 0 } else { term.calls })
            }
            _ => {
                let fingerprint = with_numbers(self.first.with(options).then(self.rest), numbers);
                (fingerprint, fingerprint.calls)
            }
        };
        if self.inputs.enabled && !numbers.is_empty() {
            self.inputs.add_numbers(key, self.op, numbers);
        }
        for sample in self.samples {
            self.inputs.add_sample(mix(key, sample.fingerprint().calls), sample);
        }
        (fingerprint, effect)
    }
}
