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
    /// `options` is a hash of the op and of its arguments.
    #[inline]
    pub(crate) fn of_view(algebra: Algebra, options: u64) -> Self {
        Self { options: (algebra != Algebra::Same).then_some(options), added: None }
    }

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

/// Takes a call's operands in order. Its methods are inlined, and lend it to none that is not, so that it stays in registers.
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

    #[inline(always)]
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

    #[inline(always)]
    pub(crate) fn add_plain(&mut self, tensor: &Tensor) {
        if !self.log.enabled || ffi::is_fake_mode() {
            return self.add(Fingerprint::NONE, Unshared::NONE);
        }
        self.plain = with_elements(std::mem::take(&mut self.plain), self.count, tensor);
        self.add(Fingerprint::of(form(tensor)), Unshared::NONE);
    }

    #[inline(always)]
    fn site(&self, key: u64) -> Site {
        // Stages interleave their forward and backward passes differently, so each kind has its own serials.
        // So has what a rank may be evaluating alone, beside the training that all ranks do.
        let may_be_alone = self.is_replicated == Some(true);
        let pass = if in_backward() { 2 } else { u64::from(may_be_alone && !grad_enabled()) };
        Site { op: self.op, key: key ^ pass << 62, may_be_alone }
    }

    /// Logs the plain operands, and adds their values to the operands' fingerprints. `name` is the nearest to a variable.
    #[inline(never)]
    fn with_plain_logged(mut self, algebra: Algebra, options: u64, name: Name) -> Result<Self> {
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
        Ok(self)
    }

    #[inline(always)]
    fn with_numbers(&self, start: Fingerprint, numbers: &[f64]) -> Fingerprint {
        if numbers.is_empty() || !self.log.enabled {
            return start;
        }
        let mut fingerprint = start;
        for (position, &number) in (0..).zip(numbers) {
            let input = self.log.add_number(self.site(start.calls.wrapping_add(position)), number);
            fingerprint = Fingerprint { calls: start.calls, ..fingerprint.then(input) };
        }
        fingerprint
    }

    /// `options` is a hash of the op and of its arguments that are neither tensors nor `numbers`.
    ///
    /// Ranks may add up terms in different orders, so the fingerprint of a sum is the sum of its terms' fingerprints.
    #[inline(always)]
    pub(crate) fn finish(
        mut self,
        algebra: Algebra,
        options: u64,
        mut numbers: &[f64],
        name: Name,
    ) -> Result<(Fingerprint, Unshared, Effect)> {
        if !self.plain.is_empty() {
            self = self.with_plain_logged(algebra, options, name)?;
        }
        if self.unshared != Unshared::NONE && self.is_replicated != Some(true) {
            self.log.share(std::mem::replace(&mut self.unshared, Unshared::NONE));
        }
        let mut effect = Effect::of_view(algebra, options);
        let fingerprint = match algebra {
            Algebra::Same => self.with_numbers(if self.count > 1 { self.rest } else { self.first }, numbers),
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

/// `plain`, and then the dense tensors that hold the elements of the operand at `position`.
#[inline(never)]
fn with_elements(mut plain: Vec<(usize, Tensor)>, position: usize, operand: &Tensor) -> Vec<(usize, Tensor)> {
    if Info::of(operand).is_some_and(|info| info.is_strided()) {
        plain.push((position, operand.shallow_clone()));
    } else if let Ok(parts) = ffi::eagerly(|| indices_and_values(operand)) {
        plain.extend(parts.map(|part| (position, part)));
    }
    plain
}

/// The elements of a sparse tensor.
fn indices_and_values(sparse: &Tensor) -> Result<[Tensor; 2]> {
    let coordinates =
        sparse.f_detach()?.f_to_sparse_sparse_dim(if sparse.is_sparse() { sparse.f_sparse_dim()? } else { 2 })?;
    Ok([coordinates.f_internal_indices()?, coordinates.f_internal_values()?])
}
