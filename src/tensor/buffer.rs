//! This rank's allocation for a DTensor: its pending reductions, its gathered copies, and whether it may be read.

use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tch::Tensor;

use super::derived::Derived;
use super::pending::Pending;
use super::spares::Spares;
use crate::Result;
use crate::ffi::{Storage, Value};
use crate::trace::Label;

const SHARDED: &CStr = c"this rank holds only part of this DTensor; call full_tensor() on every rank first, \
    or checkpoint::export to save a store";
const STALE: &CStr =
    c"the sharded base of this view has changed or is open to to_local(); call full_tensor() on every rank first";

// A buffer whose storage refuses to be read takes four allocations, so each thread keeps some for the next results.
thread_local!(static SPARE: Spares<Buffer> = const { Spares::new() });

/// All views that alias one local allocation share a buffer.
///
/// A view that needs other ranks' data aliases a *gathered copy*. That is a buffer of its own, whose values are [derived](Derived)
/// from its parent.
pub(crate) struct Buffer {
    /// What the wrappers show to code that reads their data pointer.
    pub storage: Storage,
    /// All of the allocation, densely.
    pub base: Value,
    /// Whether no axis splits the memory, so that it can be read once it is reduced.
    unsplit: bool,
    pending: AtomicU64,
    /// The [terms](super::Shard::wide_terms) of a pending sum in f16, with the geometry of `base`, which holds them rounded.
    pub(super) wide_terms: Mutex<Option<Tensor>>,
    /// Whether `derived` is set.
    is_derived: AtomicBool,
    /// A gathered copy keeps this. Any other buffer drops it once it has its values.
    derived: Mutex<Option<Arc<Derived>>>,
    /// Set for a gathered copy.
    parent: Option<Arc<Buffer>>,
    copies: Mutex<Vec<Weak<Buffer>>>,
    /// A hash of the last gather for a view, and how many like it there have been in a row.
    pub repeated_gathers: Mutex<(u64, u32)>,
    /// Whether the program has had a plain tensor of this allocation, from `to_local()`.
    is_aliased: AtomicBool,
    /// Whether a gathered copy's storage is forbidden only because its parent is aliased.
    is_suspended: AtomicBool,
    /// Whether the storage is never to be read.
    is_withheld: bool,
}

impl Buffer {
    /// As [`Self::new`], but from this thread's spares if it has one that fits.
    #[inline]
    pub(super) fn shared(local: &Value, elements: usize, unsplit: bool, pending: Pending) -> Arc<Self> {
        if let Some(mut spare) = Spares::take(&SPARE)
            && let Some(buffer) = Arc::get_mut(&mut spare)
            && buffer.storage.reuse(local, elements)
        {
            (buffer.base, buffer.unsplit, *buffer.pending.get_mut()) = (local.clone(), unsplit, pending.0);
            return spare;
        }
        Arc::new(Self::new(local, elements, unsplit, pending))
    }

    /// Keeps a buffer that nothing else holds, without its allocation.
    #[inline]
    pub(super) fn keep_spare(mut spare: Arc<Self>) {
        // The storage of an unsplit or derived buffer may have been exposed, or given another message.
        let Some(buffer) = Arc::get_mut(&mut spare).filter(|it| !it.unsplit && it.is_current()) else { return };
        (buffer.base, *buffer.wide_terms.get_mut()) = (Value::none(), None);
        buffer.copies.get_mut().clear();
        (*buffer.repeated_gathers.get_mut(), *buffer.is_aliased.get_mut()) = ((0, 0), false);
        Spares::keep(&SPARE, spare);
    }

    #[cold]
    fn new(local: &Value, elements: usize, unsplit: bool, pending: Pending) -> Self {
        Self {
            storage: Storage::forbidden(local, elements, SHARDED),
            base: local.clone(),
            unsplit,
            pending: AtomicU64::new(pending.0),
            wide_terms: Mutex::default(),
            is_derived: AtomicBool::new(false),
            derived: Mutex::default(),
            parent: None,
            copies: Mutex::default(),
            repeated_gathers: Mutex::default(),
            is_aliased: AtomicBool::new(false),
            is_suspended: AtomicBool::new(false),
            is_withheld: false,
        }
    }

    /// For a whole tensor whose allocation may be [freed](Self::free).
    pub(crate) fn whole(local: &Value, elements: usize) -> Arc<Self> {
        let buffer = Self::new(local, elements, true, Pending::NONE);
        buffer.expose();
        Arc::new(buffer)
    }

    /// For a whole tensor that must not be read, for this reason.
    pub(super) fn withheld(local: &Value, elements: usize, why: &CStr) -> Arc<Self> {
        let buffer = Self { is_withheld: true, ..Self::new(local, elements, true, Pending::NONE) };
        buffer.storage.forbid(why);
        Arc::new(buffer)
    }

    /// A new gathered copy of this buffer, whose allocation is `local`.
    pub(crate) fn add_copy(
        self: &Arc<Self>,
        local: &Value,
        elements: usize,
        unsplit: bool,
        derived: Derived,
    ) -> Arc<Self> {
        let copy = Arc::new(Self { parent: Some(self.clone()), ..Self::new(local, elements, unsplit, Pending::NONE) });
        copy.derive(derived);
        copy.expose();
        let mut copies = self.copies.lock();
        copies.retain(|copy| copy.strong_count() > 0);
        copies.push(Arc::downgrade(&copy));
        copy
    }

    /// Its live gathered copies.
    pub(crate) fn copies(&self) -> Vec<Arc<Self>> {
        self.copies.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn is_gathered_copy(&self) -> bool {
        self.parent.is_some()
    }

    /// All of the allocation as it is now.
    pub(crate) fn base(&self) -> Tensor {
        self.base.to_tensor().unwrap_or_default()
    }

    #[inline]
    pub(super) fn pending(&self) -> Pending {
        Pending(self.pending.load(Relaxed))
    }

    /// Records that all of the allocation has been reduced over `axis`.
    pub(crate) fn mark_reduced(&self, axis: usize) {
        self.pending.fetch_and(!(3 << (2 * axis)), Relaxed);
        self.wide_terms.lock().take_if(|_| self.pending().is_empty());
        self.expose();
    }

    /// Leaves the values to `derived`, which refills them when they are next needed.
    pub(crate) fn derive(&self, derived: Derived) {
        *self.derived.lock() = Some(Arc::new(derived));
        self.is_derived.store(true, Relaxed);
    }

    pub(crate) fn derived(&self) -> Option<Arc<Derived>> {
        self.derived.lock().clone()
    }

    /// Whether the values can be used without a call of [`update`](Self::update).
    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        !self.is_derived.load(Relaxed)
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.derived().is_some_and(|it| it.is_stale()) || self.parent.as_ref().is_some_and(|it| it.is_stale())
    }

    /// Brings the values up to date, but for pending reductions. A gathered copy takes them from `gathered`, if that is given.
    pub(crate) fn update(&self, gathered: Option<&Tensor>, label: &Label) -> Result<()> {
        let Some(derived) = self.derived() else { return Ok(()) };
        if let Some(parent) = &self.parent {
            parent.update(None, label)?;
        }
        if !derived.update(&self.base(), gathered, label)? {
            self.refresh_access();
            return Ok(());
        }
        if self.is_gathered_copy() {
            self.invalidate_copies(None);
        } else {
            *self.derived.lock() = None;
            self.is_derived.store(false, Relaxed);
        }
        self.expose();
        Ok(())
    }

    /// Frees a derived buffer's allocation until it is next needed. Reading it through a pointer meanwhile fails with `why`.
    ///
    /// An aliased allocation stays. It becomes stale all the same, since the other ranks may have freed theirs.
    pub(crate) fn free(&self, why: &CStr) {
        let derived = self.derived().expect("only derived values can be made again");
        if self.is_aliased() {
            derived.invalidate();
        } else if !derived.is_freed() {
            self.storage.forbid(why);
            derived.free(&self.base(), why);
        }
    }

    /// Forbids reading a gathered copy through its pointer if it is stale, and allows it again if not. This does not communicate.
    pub(super) fn refresh_access(&self) {
        if !self.is_gathered_copy() || self.derived().is_some_and(|it| it.is_freed()) {
            return;
        }
        if self.is_stale() {
            self.storage.forbid(STALE);
        } else if self.is_suspended.swap(false, Relaxed) {
            self.expose();
        }
    }

    pub(crate) fn is_aliased(&self) -> bool {
        self.is_aliased.load(Relaxed)
    }

    /// Records that the program has a plain tensor of this allocation. No handler sees its writes, so the gathered copies cannot be
    /// read through their pointers until [`refresh_access`](Self::refresh_access).
    pub(super) fn mark_aliased(&self) {
        self.is_aliased.store(true, Relaxed);
        self.suspend_copies();
    }

    fn suspend_copies(&self) {
        for copy in self.copies() {
            copy.is_suspended.store(true, Relaxed);
            copy.storage.forbid(STALE);
            copy.suspend_copies();
        }
    }

    fn expose(&self) {
        if self.unsplit && !self.is_withheld && self.pending().is_empty() {
            self.storage.expose(&self.base());
        }
    }

    /// Passes a write on to the parent, and invalidates all gathered copies but the one that the write came `from`.
    pub(super) fn pass_on_write(&self, from: Option<&Buffer>, label: &Label) -> Result<()> {
        self.invalidate_copies(from);
        let Some(parent) = &self.parent else { return Ok(()) };
        self.derived().expect("a gathered copy is derived").write_back(&self.base(), label)?;
        parent.pass_on_write(Some(self), label)
    }

    /// Call it once a write through this buffer has been counted. The gathered copies that the write passed are not stale.
    pub(super) fn restamp(&self) -> Result<()> {
        let Some(parent) = &self.parent else { return Ok(()) };
        self.derived().expect("a gathered copy is derived").mark_current()?;
        parent.restamp()
    }

    fn invalidate_copies(&self, except: Option<&Buffer>) {
        for copy in self.copies() {
            if !except.is_some_and(|except| std::ptr::eq(except, &*copy)) {
                copy.derived().expect("a gathered copy is derived").invalidate();
                copy.storage.forbid(STALE);
                copy.invalidate_copies(None);
            }
        }
    }
}
