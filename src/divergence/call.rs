//! Computes a call's fingerprint from those of its operands.

use tch::Tensor;

use super::inputs::InputLog;
use super::log::Site;
use crate::ffi::autograd::{grad_enabled, in_backward};
use crate::ffi::{self, Info};
use crate::fingerprint::{Fingerprint, Unshared, form, hash, mix};
use crate::rules::Algebra;
use crate::trace::Name;
use crate::{Reduce, Result};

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
    log: &'a InputLog,
    op: &'static str,
    count: usize,
    first: Fingerprint,
    /// The second operand, then mixed with any further ones.
    rest: Fingerprint,
    /// The plain operands with their positions. They are logged once the call is known.
    plain: Vec<(usize, Tensor)>,
    /// Whether all DTensors are replicated; `None` if there is none.
    is_replicated: Option<bool>,
    unshared: Unshared,
}

impl<'a> CallHasher<'a> {
    #[inline]
    pub(crate) fn new(log: &'a InputLog, op: &'static str) -> Self {
        let (first, rest) = (Fingerprint::NONE, Fingerprint::NONE);
        Self { log, op, count: 0, first, rest, plain: Vec::new(), is_replicated: None, unshared: Unshared::NONE }
    }

    /// Notes a DTensor among the operands, whether or not the call reads it.
    #[inline]
    pub(crate) fn note_placement(&mut self, is_replicated: bool) {
        self.is_replicated = Some(is_replicated && self.is_replicated != Some(false));
    }

    #[inline]
    pub(crate) fn add(&mut self, fingerprint: Fingerprint, unshared: Unshared) {
        match self.count {
            0 => self.first = fingerprint,
            1 => self.rest = fingerprint,
            _ => self.rest = self.rest.then(fingerprint),
        }
        self.count += 1;
        if unshared != Unshared::NONE && unshared != self.unshared {
            self.unshared = self.log.join(self.unshared, unshared);
        }
    }

    #[inline(never)]
    pub(crate) fn add_plain(&mut self, tensor: &Tensor) {
        if !self.log.enabled || ffi::is_fake_mode() {
            return self.add(Fingerprint::NONE, Unshared::NONE);
        }
        if Info::of(tensor).is_some_and(|info| info.is_strided()) {
            self.plain.push((self.count, tensor.shallow_clone()));
        } else if let Ok(parts) = ffi::eagerly(|| indices_and_values(tensor)) {
            self.plain.extend(parts.map(|part| (self.count, part)));
        }
        self.add(Fingerprint::of(form(tensor)), Unshared::NONE);
    }

    fn site(&self, key: u64) -> Site {
        // Stages interleave their forward and backward passes differently, so each kind has its own serials.
        // So has what a rank may be evaluating alone, beside the training that all ranks do.
        let may_be_alone = self.is_replicated == Some(true);
        let pass = if in_backward() { 2 } else { u64::from(may_be_alone && !grad_enabled()) };
        Site { op: self.op, key: key ^ pass << 62, may_be_alone }
    }

    /// Logs the plain operands, and adds their values to the operands' fingerprints. `name` is the nearest to a variable.
    #[inline(never)]
    fn log_plain(&mut self, algebra: Algebra, options: u64, name: Name) -> Result<()> {
        // The variable is in the key, since ranks may load or update their variables in any order.
        let variable = hash(name.text().filter(|_| name.is_variable() || name.is_gradient()));
        let is_term = matches!(algebra, Algebra::Terms(_) | Algebra::Difference);
        let call = mix(variable, self.first.with(options).then(self.rest).calls);
        for (position, tensor) in std::mem::take(&mut self.plain) {
            // They may also add terms in any order to the plain tensor with which a total starts.
            let key = mix(if is_term && position == 0 { 0 } else { mix(call, position as u64) }, form(&tensor));
            let values = self.log.add_tensor(self.site(key), &tensor, &mut self.unshared)?;
            match position {
                0 => self.first = self.first.then(values),
                1 => self.rest = self.rest.then(values),
                _ => self.rest = self.rest.then(values.with(position as u64)),
            }
        }
        Ok(())
    }

    #[inline]
    fn with_numbers(&self, start: Fingerprint, numbers: &[f64]) -> Fingerprint {
        let mut fingerprint = start;
        for (position, &number) in (0..).zip(numbers).filter(|_| self.log.enabled) {
            let input = self.log.add_number(self.site(start.calls.wrapping_add(position)), number);
            fingerprint = Fingerprint { calls: start.calls, ..fingerprint.then(input) };
        }
        fingerprint
    }

    /// `options` is a hash of the op and of its arguments that are neither tensors nor `numbers`.
    ///
    /// Ranks may add up terms in different orders, so the fingerprint of a sum is the sum of its terms' fingerprints.
    #[inline]
    pub(crate) fn finish(
        mut self,
        algebra: Algebra,
        options: u64,
        mut numbers: &[f64],
        name: Name,
    ) -> Result<(Fingerprint, Unshared, Effect)> {
        if !self.plain.is_empty() {
            self.log_plain(algebra, options, name)?;
        }
        if self.unshared != Unshared::NONE && self.is_replicated != Some(true) {
            self.log.share(std::mem::replace(&mut self.unshared, Unshared::NONE));
        }
        let mut effect = Effect { options: Some(options), added: None };
        let fingerprint = match algebra {
            Algebra::Same => {
                effect.options = None;
                self.with_numbers(if self.count > 1 { self.rest } else { self.first }, numbers)
            }
            Algebra::Terms(reduce @ (Reduce::Max | Reduce::Min)) if numbers.is_empty() => {
                // A sum of rotated terms has no order either, and differs from the fingerprint of the sum.
                let by = if reduce == Reduce::Max { 21 } else { 43 };
                (self.first.rotated(by) + self.rest.rotated(by)).rotated(64 - by)
            }
            Algebra::Terms(Reduce::Sum) | Algebra::Difference => {
                numbers = numbers.strip_suffix(&[1.0]).unwrap_or(numbers);
                let term = if numbers.is_empty() { self.rest } else { self.with_numbers(self.rest.with(1), numbers) };
                let added = if algebra == Algebra::Difference { Fingerprint::NONE - term } else { term };
                effect.added = Some(added);
                self.first + added
            }
            _ => self.with_numbers(self.first.with(options).then(self.rest), numbers),
        };
        Ok((fingerprint, self.unshared, effect))
    }
}

/// The elements of a sparse tensor.
fn indices_and_values(sparse: &Tensor) -> Result<[Tensor; 2]> {
    let coordinates =
        sparse.f_detach()?.f_to_sparse_sparse_dim(if sparse.is_sparse() { sparse.f_sparse_dim()? } else { 2 })?;
    Ok([coordinates.f_internal_indices()?, coordinates.f_internal_values()?])
}
