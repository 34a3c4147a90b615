//! A thread's open regions, and where they begin and end.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashSet;
use tch::Tensor;

use super::layers::LayerId;
use super::live::LiveTensors;
use super::node::{Call, Node};
use super::region::{Region, Slot};
use crate::Result;
use crate::context::{self, Mode};
use crate::ffi::{self, Geometry, Info, Value};
use crate::tensor::copy_as;

/// The most calls by which a region makes one of its inputs from its others. A norm takes about six.
const MOST_CALLS_FOR_INPUT: usize = 16;

/// A thread stays in this mode from its first use of the tape. A plan's regions begin and end inside calls, so no guard can hold it.
#[derive(Default)]
struct Recomputing(RefCell<Tape>);

impl Mode for Recomputing {}

/// Whether any thread has used its tape. The fast path of other programs then need not look at the context.
static IS_USED: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub(crate) struct Tape {
    /// From the outermost.
    open: Vec<Open>,
    live: LiveTensors,
    /// The number of the last call.
    calls: u64,
    /// The nodes of the region before, which the outermost has read and so saves.
    carried: Vec<Arc<Node>>,
}

struct Open {
    region: Arc<Region>,
    /// The number of the last call before it.
    began_after: u64,
    /// `None` for a [`scope`].
    visit: Option<Visit>,
    /// No other region of the process has it.
    number: u64,
}

/// One pass through a layer, with the identities of the variables that it has read.
struct Visit {
    layer: LayerId,
    read: FxHashSet<usize>,
    last_read: usize,
}

/// Whether this thread's calls are to be recorded. Those that make up a recorded call are not.
#[inline]
pub(crate) fn is_recording() -> bool {
    IS_USED.load(Relaxed)
        && context::current::<Recomputing>().is_some_and(|mode| mode.0.try_borrow().is_ok_and(|tape| tape.is_open()))
}

/// Runs `f` on this thread's tape, unless this is called from within another such function.
pub(crate) fn with_tape<T>(f: impl FnOnce(&mut Tape) -> T) -> Option<T> {
    let mode = context::current::<Recomputing>().unwrap_or_else(|| {
        IS_USED.store(true, Relaxed);
        let mode = Rc::new(Recomputing::default());
        context::replace(Some(mode.clone()));
        mode
    });
    let mut tape = scopeguard::guard(mode.0.try_borrow_mut().ok()?, |mut tape| {
        if !tape.is_open() {
            // Saving fails only for a tensor that could not have been packed.
            let _ = std::mem::take(&mut *tape).live.outlive_regions();
        }
    });
    Some(f(&mut tape))
}

/// Runs `f` as a region.
pub(crate) fn scope<T>(f: impl FnOnce() -> T) -> T {
    let began = with_tape(|tape| {
        tape.leave_layer();
        tape.begin(None);
    });
    scopeguard::defer! {
        if began.is_some() {
            with_tape(|tape| {
                tape.leave_layer();
                tape.close();
            });
        }
    }
    ffi::intercept_all(f)
}

/// The number of the outermost [`scope`] that this thread is in.
pub(crate) fn current_scope() -> Option<u64> {
    let mode = context::current::<Recomputing>()?;
    mode.0.try_borrow().ok()?.open.iter().find(|it| it.visit.is_none()).map(|it| it.number)
}

/// The open regions of a thread. By default there are none.
#[derive(Default)]
pub(crate) struct Regions(Option<Rc<Recomputing>>);

impl Regions {
    pub(crate) fn current() -> Self {
        Self(context::current())
    }

    /// Runs `f` in these regions and not in this thread's, even in the middle of a call.
    pub(crate) fn enter<T>(&self, f: impl FnOnce() -> T) -> T {
        let _restore = scopeguard::guard(context::replace(self.0.clone()), |outer| drop(context::replace(outer)));
        f()
    }
}

/// A backward pass ends the region of a recomputed layer. The ranks that run none must end theirs too, to record the same calls.
pub(crate) fn end_layer() {
    if is_recording() {
        with_tape(Tape::leave_layer);
    }
}

/// Call it before the crate writes to a program's tensor other than by an op.
pub(crate) fn before_raw_write(tensor: &Tensor) -> Result<()> {
    if !is_recording() {
        return Ok(());
    }
    with_tape(|tape| tape.before_write(tensor)).unwrap_or(Ok(()))
}

/// Call it when the program gets the local tensor of a DTensor. A plan's region does not see the writes to that.
pub(crate) fn before_local_access(tensor: &Tensor) {
    if is_recording() {
        with_tape(|tape| tape.live.forget_recipes(tensor));
    }
}

impl Tape {
    pub(crate) fn is_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// Says that a call reads a variable, which belongs to this recomputed layer or to none.
    ///
    /// A layer that comes back to a variable is taken to run once more, as a shared layer does.
    pub(crate) fn note_variable(&mut self, variable: usize, layer: Option<LayerId>) {
        if let Some(visit) = self.open.last_mut().and_then(|it| it.visit.as_mut())
            && Some(visit.layer) == layer
            && (std::mem::replace(&mut visit.last_read, variable) == variable || visit.read.insert(variable))
        {
            return;
        }
        self.leave_layer();
        if let Some(layer) = layer {
            self.begin(Some(Visit { layer, read: FxHashSet::from_iter([variable]), last_read: variable }));
        }
    }

    /// As [`note_variable`](Self::note_variable), while gradients are off. A layer may update its buffers so, and goes on.
    pub(crate) fn note_variable_without_grad(&mut self, layer: Option<LayerId>) {
        let running = self.open.last().and_then(|it| it.visit.as_ref()).map(|visit| visit.layer);
        if layer.is_some() && layer != running {
            self.leave_layer();
        }
    }

    /// Ends the innermost region if it is a layer's.
    pub(crate) fn leave_layer(&mut self) {
        if self.open.last().is_some_and(|it| it.visit.is_some()) {
            self.close();
        }
    }

    fn begin(&mut self, visit: Option<Visit>) {
        static BEGUN: AtomicU64 = AtomicU64::new(0);
        let number = BEGUN.fetch_add(1, Relaxed);
        self.open.push(Open { region: Arc::default(), began_after: self.calls, visit, number });
    }

    fn close(&mut self) {
        self.open.pop();
        if self.open.is_empty() {
            self.prune_carried();
        }
        self.live.sweep();
    }

    /// Saves only those of the carried nodes that do not follow from the others.
    ///
    /// A block that begins with `x * rsqrt(mean(x * x)) * weight` reads its first variable only in the last product. So both `x`
    /// and the normed `x` come from the region before, and the first is enough.
    fn prune_carried(&mut self) {
        self.carried.sort_by_key(|node| node.made_at);
        let mut saved = FxHashSet::default();
        for node in std::mem::take(&mut self.carried) {
            if follows_from(&node, &saved) {
                node.drop_saved();
            } else {
                node.forget_recipe();
                saved.insert(node.identity());
            }
        }
    }

    /// The node for the values that a tensor has now, which the innermost region is to read.
    pub(crate) fn read(&mut self, tensor: &Tensor) -> Result<Arc<Node>> {
        let Some(node) = self.live.find(tensor)? else {
            let node = Node::saved(tensor)?;
            self.live.insert(tensor, ffi::version(tensor), &node);
            return Ok(node);
        };
        let is_input = |open: &Open| node.made_at <= open.began_after && !node.is_saved();
        for pair in self.open.windows(2).filter(|pair| is_input(&pair[1])) {
            pair[1].region.take_input_from(&pair[0].region, &node);
        }
        if self.open.first().is_some_and(is_input) {
            node.save(tensor)?;
            self.carried.push(node.clone());
        }
        Ok(node)
    }

    /// As [`read`](Self::read), for a plain operand of a call on DTensors. Only a scope sees the writes to that, so a plan's
    /// regions save a copy, which they share while it is equal.
    pub(crate) fn read_plain(&mut self, plain: &Tensor) -> Result<Arc<Node>> {
        if self.open.first().is_none_or(|it| it.visit.is_none()) || self.can_remake(plain)? {
            return self.read(plain);
        }
        if let Some(node) = self.live.find(plain)?.filter(|node| node.has_bits_of(plain)) {
            return Ok(node);
        }
        let geometry = Info::of(plain).expect("an operand is defined").geometry();
        let node = Node::saved(&copy_as(plain, &Geometry { offset: 0, ..geometry })?)?;
        self.live.replace(plain, &node);
        Ok(node)
    }

    fn can_remake(&mut self, tensor: &Tensor) -> Result<bool> {
        Ok(self.live.find(tensor)?.is_some_and(|node| node.has_recipe()))
    }

    /// A slot in the innermost region, unless the tensor cannot be recomputed.
    pub(super) fn slot(&mut self, tensor: &Tensor) -> Result<Option<Arc<Slot>>> {
        if !self.can_remake(tensor)? {
            return Ok(None);
        }
        let node = self.read(tensor)?;
        node.note_packed(tensor);
        Ok(Some(self.open[self.open.len() - 1].region.slot(node)))
    }

    /// Call it for each operand that a call has reduced.
    pub(crate) fn note_reduced(&mut self, tensor: &Tensor) -> Result<()> {
        self.live.find(tensor).map(drop)
    }

    pub(crate) fn before_write(&mut self, tensor: &Tensor) -> Result<()> {
        self.live.before_write(tensor)
    }

    /// Gives the results of a call their nodes. Each comes with the version that autograd is about to give it.
    pub(crate) fn record<'a>(&mut self, call: Call, results: impl Iterator<Item = (&'a Value, i64)>) {
        let call = Arc::new(call);
        self.calls += 1;
        for (index, (result, version)) in results.enumerate() {
            if let Some(tensor) = result.tensor() {
                self.live.insert(&tensor, version, &Node::made(&tensor, self.calls, call.clone(), index));
            }
        }
    }
}

/// Whether a few calls make `node` from the nodes with these identities alone.
fn follows_from(node: &Arc<Node>, given: &FxHashSet<usize>) -> bool {
    let (mut unvisited, mut calls) = (vec![node.clone()], FxHashSet::default());
    while let Some(node) = unvisited.pop() {
        match node.recipe() {
            _ if given.contains(&node.identity()) => {}
            Some((call, _)) if calls.len() < MOST_CALLS_FOR_INPUT => {
                if calls.insert(node.made_at) {
                    unvisited.extend(call.recorded.inputs.iter().map(|input| input.node.clone()));
                }
            }
            _ => return false,
        }
    }
    true
}
