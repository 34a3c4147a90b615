//! What all views of one local memory share: its pending reductions, and its ties to gathered copies.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tch::Tensor;

use super::writes::Writes;
use crate::ffi::{self, Storage, StorageWatch, Value};
use crate::layout::Layout;
use crate::{Reduce, Result};

const SHARDED: &CStr = c"this rank holds only part of this DTensor; call full_tensor() on every rank first, \
    or checkpoint::export to save a store";
const STALE: &CStr =
    c"the sharded base of this view has changed or is open to to_local(); call full_tensor() on every rank first";
const EVICTED: &CStr =
    c"this part of a fully sharded variable was dropped after its layer; call full_tensor() on every rank first";

/// A buffer whose storage refuses to be read takes four allocations, so each thread keeps some for the next results.
const MOST_SPARE: usize = 1024;
thread_local!(static SPARE: RefCell<Vec<Arc<Buffer>>> = const { RefCell::new(Vec::new()) });

/// The reduction that each mesh axis still owes, in two bits per axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pending(pub u64);

impl Pending {
    pub(crate) const NONE: Self = Self(0);
    const OPS: [Reduce; 3] = [Reduce::Sum, Reduce::Max, Reduce::Min];

    pub(crate) fn of(layout: &Layout) -> Self {
        let code = |op| 1 + Self::OPS.iter().take_while(|&&other| other != op).count() as u64;
        Self(layout.partials().fold(0, |bits, (axis, op)| bits | code(op) << (2 * axis)))
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub(crate) fn on(self, axis: usize) -> Option<Reduce> {
        (self.0 >> (2 * axis) & 3).checked_sub(1).map(|code| Self::OPS[code as usize])
    }
}

/// Computes a local tensor when something first needs it.
pub(crate) trait Fill: Any + Send + Sync {
    fn fill(&self, local: &Tensor) -> Result<()>;
}

pub(crate) struct Buffer {
    pub storage: Storage,
    /// All of the local memory, densely.
    pub(super) base: Value,
    /// Whether no axis splits the memory, so that it can be read once it is reduced.
    unsplit: bool,
    pending: AtomicU64,
    /// Whether `fill` or `origin` must supply the values before they are used.
    outdated: AtomicBool,
    /// Whether a mirror's storage is forbidden only because its source was lent.
    suspended: AtomicBool,
    fill: Mutex<Option<Arc<dyn Fill>>>,
    origin: Option<Box<dyn Origin>>,
    mirrors: Mutex<Vec<Weak<Buffer>>>,
    /// A hash of the last gather for a mirror, and how many like it there have been in a row.
    pub(super) streak: Mutex<(u64, u32)>,
    /// The memory in a gathered unit from which a mirror was last filled.
    pub(super) last_gathered: Mutex<Option<StorageWatch>>,
    /// Whether the storage is never to be read, because the values are in doubt.
    withheld: bool,
    /// Whether the memory has been [evicted](Self::evict) and freed.
    freed: AtomicBool,
    pub(super) writes: Writes,
}

/// What a [mirror](super::mirror) is a gathered copy of.
pub(super) trait Origin: Any + Send + Sync {
    /// Brings the source up to date, which may set `outdated`. Then gathers into `copy` again, if that is set or the
    /// source has changed unseen, unless the values come `gathered`. Says whether it did.
    fn refresh(&self, copy: &Tensor, outdated: &AtomicBool, gathered: Option<&Tensor>) -> Result<bool>;
    /// Whether the source has been written since the last gather, also through `to_local()`.
    fn has_changed(&self) -> bool;
    /// Stores this rank's part of `copy`, the memory of `mirror`, in the source.
    fn write_back(&self, copy: &Tensor, mirror: &Buffer) -> Result<()>;
}

impl Buffer {
    /// As [`Self::new`], but from this thread's spares if it has one that fits.
    #[inline]
    pub(super) fn shared(local: &Value, elements: usize, unsplit: bool, pending: Pending) -> Arc<Self> {
        if let Ok(Some(mut spare)) = SPARE.try_with(|spare| spare.borrow_mut().pop())
            && let Some(buffer) = Arc::get_mut(&mut spare)
            && buffer.storage.reuse(local, elements)
        {
            (buffer.base, buffer.unsplit, *buffer.pending.get_mut()) = (local.clone(), unsplit, pending.0);
            return spare;
        }
        Arc::new(Self::new(local, elements, unsplit, pending))
    }

    /// Keeps a buffer that nothing else holds, without its memory.
    #[inline]
    pub(super) fn keep_spare(mut spare: Arc<Self>) {
        // The storage of any other may have been exposed, or given another message.
        let Some(buffer) = Arc::get_mut(&mut spare).filter(|it| !it.unsplit && it.is_current()) else { return };
        buffer.base = Value::none();
        buffer.mirrors.get_mut().clear();
        (*buffer.streak.get_mut(), buffer.writes) = ((0, 0), Writes::default());
        let _ = SPARE.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.len() < MOST_SPARE {
                spares.push(spare);
            }
        });
    }

    #[cold]
    fn new(local: &Value, elements: usize, unsplit: bool, pending: Pending) -> Self {
        Self {
            storage: Storage::forbidden(local, elements, SHARDED),
            base: local.clone(),
            unsplit,
            pending: AtomicU64::new(pending.0),
            outdated: AtomicBool::new(false),
            suspended: AtomicBool::new(false),
            fill: Mutex::default(),
            origin: None,
            mirrors: Mutex::default(),
            streak: Mutex::default(),
            last_gathered: Mutex::default(),
            withheld: false,
            freed: AtomicBool::new(false),
            writes: Writes::default(),
        }
    }

    /// For a whole tensor whose memory may be [evicted](Self::evict).
    pub(super) fn whole(local: &Value, elements: usize) -> Arc<Self> {
        let buffer = Self::new(local, elements, true, Pending::NONE);
        buffer.expose();
        Arc::new(buffer)
    }

    /// For a whole tensor whose memory must not be read, for this reason.
    pub(super) fn withheld(local: &Value, elements: usize, why: &CStr) -> Arc<Self> {
        let buffer = Self { withheld: true, ..Self::new(local, elements, true, Pending::NONE) };
        buffer.storage.forbid(why);
        Arc::new(buffer)
    }

    /// All of the local memory as it is now.
    pub(crate) fn base(&self) -> Tensor {
        self.base.to_tensor().unwrap_or_default()
    }

    #[inline]
    pub(super) fn pending(&self) -> Pending {
        Pending(self.pending.load(Relaxed))
    }

    pub(crate) fn is_mirror(&self) -> bool {
        self.origin.is_some()
    }

    /// Whether the program has had a plain tensor of this memory.
    pub(crate) fn was_lent(&self) -> bool {
        self.writes.was_lent()
    }

    /// A number that grows with every write.
    pub(crate) fn write_count(&self) -> i64 {
        self.writes.count()
    }

    /// Leaves the values of a sharded buffer to `fill`, which runs once, when they are first needed.
    pub(crate) fn fill_later(&self, fill: Arc<dyn Fill>) {
        *self.fill.lock() = Some(fill);
        self.outdated.store(true, Relaxed);
    }

    /// The fill that has not run yet.
    pub(crate) fn unfilled(&self) -> Option<Arc<dyn Fill>> {
        self.fill.lock().clone()
    }

    #[inline]
    pub(super) fn is_current(&self) -> bool {
        !self.outdated.load(Relaxed) && !self.is_mirror()
    }

    /// Brings the memory up to date, but for pending reductions.
    pub(super) fn update(&self) -> Result<()> {
        self.update_from(None)
    }

    fn update_from(&self, gathered: Option<&Tensor>) -> Result<()> {
        if self.freed.load(Relaxed) {
            ffi::restore_memory(&self.base())?;
            self.freed.store(false, Relaxed);
        }
        if let Some(origin) = &self.origin {
            if !origin.refresh(&self.base(), &self.outdated, gathered)? {
                self.vouch();
                return Ok(());
            }
            self.outdate_mirrors(None);
        } else if let Some(fill) = self.unfilled() {
            tch::no_grad(|| fill.fill(&self.base()))?;
            *self.fill.lock() = None;
        }
        self.outdated.store(false, Relaxed);
        self.expose();
        Ok(())
    }

    /// Frees the memory until it is next needed. Then a mirror is gathered again, and any other gets `fill`.
    ///
    /// Memory that was lent stays. It counts as outdated all the same, since the other ranks may have freed theirs.
    pub(super) fn evict(&self, fill: Option<Arc<dyn Fill>>) {
        *self.fill.lock() = fill;
        self.outdated.store(true, Relaxed);
        if !self.writes.was_lent() && !self.freed.swap(true, Relaxed) {
            self.storage.forbid(EVICTED);
            ffi::free_memory(&self.base(), EVICTED);
        }
    }

    /// Notes that all of the local memory has been reduced over `axis`.
    pub(crate) fn mark_reduced(&self, axis: usize) {
        self.pending.fetch_and(!(3 << (2 * axis)), Relaxed);
        self.expose();
    }

    /// Forbids reading a mirror's memory if its source has been written unseen, and allows it again if not.
    pub(super) fn vouch(&self) {
        match self.origin.as_ref().map(|_| self.is_stale()) {
            Some(true) if self.freed.load(Relaxed) => {}
            Some(true) => self.storage.forbid(STALE),
            Some(false) if self.suspended.swap(false, Relaxed) => self.expose(),
            _ => {}
        }
    }

    pub(super) fn is_stale(&self) -> bool {
        self.outdated.load(Relaxed) || self.origin.as_ref().is_some_and(|origin| origin.has_changed())
    }

    /// Notes that the program has a plain tensor of this memory, whose writes nothing sees. The mirrors' memory cannot be
    /// read until someone [vouches](Self::vouch) for it.
    pub(super) fn lend(&self) {
        for mirror in self.mirrors.lock().iter().filter_map(Weak::upgrade) {
            mirror.suspended.store(true, Relaxed);
            mirror.storage.forbid(STALE);
            mirror.lend();
        }
    }

    fn expose(&self) {
        if self.unsplit && !self.withheld && self.pending().is_empty() {
            self.storage.expose(&self.base());
        }
    }

    pub(super) fn written(&self, by: Option<&Buffer>) -> Result<()> {
        self.writes.add();
        self.outdate_mirrors(by);
        self.origin.as_ref().map_or(Ok(()), |origin| origin.write_back(&self.base(), self))
    }

    /// A new mirror of this buffer, whose memory is `local`.
    pub(super) fn add_mirror(&self, local: &Value, elements: usize, unsplit: bool, origin: impl Origin) -> Arc<Self> {
        let mirror = Self { origin: Some(Box::new(origin)), ..Self::new(local, elements, unsplit, Pending::NONE) };
        mirror.expose();
        let (mirror, mut mirrors) = (Arc::new(mirror), self.mirrors.lock());
        mirrors.retain(|mirror| mirror.strong_count() > 0);
        mirrors.push(Arc::downgrade(&mirror));
        mirror
    }

    /// A live mirror of this buffer whose origin passes `test`.
    pub(super) fn find_mirror<O: Origin>(&self, test: impl Fn(&O) -> bool) -> Option<Arc<Self>> {
        let passes = |origin: &dyn Origin| (origin as &dyn Any).downcast_ref().is_some_and(&test);
        self.mirrors.lock().iter().filter_map(Weak::upgrade).find(|it| it.origin.as_deref().is_some_and(passes))
    }

    /// Gathers a mirror again, whether or not its source has changed, or gives it values that are `gathered` already.
    pub(super) fn regather(&self, gathered: Option<&Tensor>) -> Result<()> {
        self.outdated.store(true, Relaxed);
        self.update_from(gathered)
    }

    fn outdate_mirrors(&self, except: Option<&Buffer>) {
        self.mirrors.lock().retain(|mirror| {
            let Some(mirror) = mirror.upgrade() else { return false };
            if !except.is_some_and(|except| std::ptr::eq(except, &*mirror)) {
                mirror.outdated.store(true, Relaxed);
                mirror.storage.forbid(STALE);
                mirror.outdate_mirrors(None);
            }
            true
        });
    }
}
