//! The world and its meshes.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};
use rustc_hash::FxHashMap;
use tch::Device;

use crate::comm::Notice;
use crate::comm::{Group, JobKind, Links, RankStop};
use crate::ffi::{self, devices};
use crate::layout::Axes;
use crate::lineage::{Account, Fingerprint, History, Ledger, Roster, hash, subject};
use crate::trace::Recorder;
use crate::{Error, Result};

/// One rank's handle on all ranks of a job. Clones are cheap.
#[derive(Clone)]
pub struct World(Arc<Member>);

struct Member {
    links: Links,
    group: Group,
    stream: Mutex<Stream>,
    meshes: Mutex<Vec<Arc<Grid>>>,
    ledger: Arc<Ledger>,
    roster: Mutex<Roster>,
    /// How often this rank has asked for a rival under each topic.
    rivalries: Mutex<FxHashMap<u64, u64>>,
    turn: ReentrantMutex<()>,
    gpu_memory: OnceLock<usize>,
    stop: Mutex<RankStop>,
}

thread_local!(static THREAD_WORLD: RefCell<Weak<Member>> = const { RefCell::new(Weak::new()) });

/// This rank's copy of the world's random stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stream {
    pub seed: u64,
    pub offset: u64,
}

/// What SplitMix64 adds to its state for each output.
pub(crate) const SPLIT_MIX_STEP: u64 = 0x9e37_79b9_7f4a_7c15;
/// The shift and the factor of each round that makes an output of the state.
pub(crate) const SPLIT_MIX_ROUNDS: [(u32, u64); 3] =
    [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];

/// The output of SplitMix64 at `index`, which can be computed without those before it.
#[inline]
pub(crate) fn split_mix(seed: u64, index: u64) -> u64 {
    let state = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(SPLIT_MIX_STEP));
    SPLIT_MIX_ROUNDS.iter().fold(state, |z, &(shift, factor)| (z ^ (z >> shift)).wrapping_mul(factor))
}

impl World {
    pub(crate) fn new(links: Links, seed: u64) -> Self {
        let ledger = Arc::new(Ledger::new(links.settings.compare));
        let (group, stream) = (links.group("world", (0..links.size).collect(), &ledger), Stream { seed, offset: 0 });
        let (stream, (meshes, roster, rivalries, turn, gpu_memory, stop)) = (Mutex::new(stream), Default::default());
        let member =
            Arc::new(Member { links, group, stream, meshes, ledger, roster, rivalries, turn, gpu_memory, stop });
        THREAD_WORLD.set(Arc::downgrade(&member));
        Self(member)
    }

    /// The world whose rank runs its function on this thread.
    pub(crate) fn of_this_thread() -> Option<Self> {
        THREAD_WORLD.with_borrow(Weak::upgrade).filter(|it| !it.links.host.has_finished(it.links.rank)).map(Self)
    }

    /// Undoes what [`new`](Self::new) has done to this thread, which goes on after its rank.
    pub(crate) fn leave_thread() {
        THREAD_WORLD.take();
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.links.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.links.size
    }

    /// The device on which this rank computes.
    pub fn device(&self) -> Device {
        self.0.links.settings.device
    }

    /// Restarts the stream that random ops on DTensors draw from, and seeds tch. All ranks must give the same seed.
    ///
    /// The ranks of [`simulate`](crate::simulate) share tch's generator, so their random *plain* tensors differ.
    pub fn manual_seed(&self, seed: u64) {
        *self.stream().lock() = Stream { seed, offset: 0 };
        tch::manual_seed(seed as i64);
    }

    /// Waits until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        // The other ranks may go on to read what this one has written.
        ffi::commit_open_files();
        self.group().barrier()
    }

    /// Whether SIGTERM or SIGINT has reached any process of the job. Every rank must call it, usually once per step.
    ///
    /// All ranks get `true` at the same call, and from then on, in the program's later jobs too. The job catches these
    /// signals from the first call until it ends, except one that the process ignores. Another signal, more than a second
    /// after the first, ends the job at once.
    ///
    /// ```
    /// tch_dtensor::simulate(2, |world| {
    ///     for _step in 0..3 {
    ///         if world.should_stop()? {
    ///             // Save a checkpoint here.
    ///             break;
    ///         }
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tch_dtensor::Error>(())
    /// ```
    pub fn should_stop(&self) -> Result<bool> {
        self.0.stop.lock().ask(&self.0.links, self.group())
    }

    /// Arranges the ranks in a grid with these named axes, whose sizes must multiply to [`size`](Self::size).
    ///
    /// Ranks fill the grid in row-major order, so neighbours on the last axis are the likeliest to share a machine.
    /// The same axes give the same mesh again, and there can be 32 at most. This does not communicate.
    pub fn mesh(&self, axes: &[(&str, usize)]) -> Result<Mesh> {
        let (names, sizes): (Vec<String>, Vec<usize>) = axes.iter().map(|&(name, size)| (name.into(), size)).unzip();
        if axes.is_empty() {
            return Err(Error::invalid("mesh", "a mesh needs at least one axis"));
        }
        if axes.len() > Axes::LIMIT {
            return Err(Error::invalid("mesh", format!("a mesh has {} axes at most, not {}", Axes::LIMIT, axes.len())));
        }
        if sizes.iter().try_fold(1, |product: usize, &size| product.checked_mul(size)) != Some(self.size()) {
            let problem = format!("the sizes of {axes:?} must multiply to the number of ranks, {}", self.size());
            return Err(Error::invalid("mesh", problem));
        }
        if let Some((_, name)) = names.iter().enumerate().find(|&(i, name)| names[..i].contains(name)) {
            return Err(Error::invalid("mesh", format!("{axes:?} names the axis {name:?} twice")));
        }
        let mut meshes = self.0.meshes.lock();
        let known = meshes.iter().find(|grid| grid.names == names && grid.sizes == sizes).cloned();
        let grid = known.unwrap_or_else(|| {
            let grid = Arc::new(Grid::new(&self.0, names, sizes));
            meshes.push(grid.clone());
            grid
        });
        Ok(Mesh { world: self.clone(), grid })
    }

    /// Finds the least memory that a rank has on its GPU. All ranks call it as they start.
    pub(crate) fn agree_on_gpu_memory(&self) -> Result<()> {
        if self.device().is_cuda() {
            let Links { settings, host, network, .. } = &self.0.links;
            // The threads of `simulate` all use the first GPU.
            let gpus = if network.is_none() && !settings.share_gpu { 1 } else { tch::Cuda::device_count() as usize };
            let own = devices::gpu_memory(self.device()) / host.neighbours().div_ceil(gpus);
            let _ = self.0.gpu_memory.set(self.group().exchange(own)?.into_iter().fold(own, usize::min));
        }
        Ok(())
    }

    /// The bytes that each rank may count on, in a job on GPUs. They are the same on every rank.
    pub(crate) fn gpu_memory(&self) -> Option<usize> {
        self.0.gpu_memory.get().copied()
    }

    pub(crate) fn group(&self) -> &Group {
        &self.0.group
    }

    pub(crate) fn timeout(&self) -> std::time::Duration {
        self.0.links.settings.timeout
    }

    /// Whether the user asked for check mode.
    pub(crate) fn checking(&self) -> bool {
        self.0.links.settings.check
    }

    pub(crate) fn is_in_threads(&self) -> bool {
        self.0.links.settings.kind == JobKind::Simulated
    }

    pub(crate) fn stream(&self) -> &Mutex<Stream> {
        &self.0.stream
    }

    /// The next key of the random stream, which is the same on every rank.
    pub(crate) fn next_key(&self) -> u64 {
        let mut stream = self.stream().lock();
        stream.offset += 1;
        let key = split_mix(split_mix(stream.seed, 0), stream.offset);
        subject::add_draw(self.ledger(), key);
        key
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        &self.0.links.recorder
    }

    #[inline]
    pub(crate) fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }

    /// Keeps this rank's other threads from reducing or refreshing a tensor, or from acting on how it was placed before.
    #[inline]
    pub(crate) fn turn(&self) -> ReentrantMutexGuard<'_, ()> {
        self.0.turn.lock()
    }

    /// Undoes what [`should_stop`](Self::should_stop) has done to the process, once this rank's function has returned.
    pub(crate) fn release_signals(&self) {
        self.0.stop.lock().end();
    }

    /// Ends the job, and returns its first failure.
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.0.links.host.fail(error)
    }

    /// Has the ranks compare this variable's history when their functions return.
    pub(crate) fn enrol(&self, history: &Arc<History>) {
        self.0.roster.lock().enter(history);
    }

    /// Enrols a variable that a backward pass has reached, and now and then compares it with the other ranks'.
    pub(crate) fn pass_milestone(&self, history: &Arc<History>) -> Result<()> {
        self.enrol(history);
        let topic = self.0.roster.lock().milestone(history).filter(|_| self.compares());
        let Some((topic, name)) = topic.zip(history.name().text()) else { return Ok(()) };
        let variables = [(name.to_owned(), history.fingerprint())].into();
        self.0.links.post_variables(topic, "began a backward pass", variables, self.ledger())
    }

    /// Compares how the variables have changed with the ranks that have returned before this one.
    pub(crate) fn conclude(&self) -> Result<()> {
        let Some(changes) = self.0.roster.lock().close().filter(|_| self.compares()) else { return Ok(()) };
        // Ranks that made other calls are not compared: one may go on alone after training, and load other weights.
        let topic = hash(("returned", Account::total(&changes).calls));
        self.0.links.post_variables(topic, "returned", changes, self.ledger())
    }

    /// The notice of a rank that gave another fingerprint when it asked as often under this topic. It waits for no rank.
    pub(crate) fn rival(&self, topic: u64, fingerprint: Fingerprint, account: String) -> Result<Option<Notice>> {
        let topic = hash((topic, *self.0.rivalries.lock().entry(topic).and_modify(|count| *count += 1).or_insert(0)));
        let first = self.compares().then(|| self.0.links.post(topic, fingerprint, account)).transpose()?;
        Ok(first.flatten())
    }

    fn compares(&self) -> bool {
        self.ledger().enabled && self.size() > 1
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

/// The ranks of a [`World`] as a grid with named axes. Clones are cheap.
///
/// Two meshes are equal when they come from the same world and have the same axes.
#[derive(Clone)]
pub struct Mesh {
    world: World,
    grid: Arc<Grid>,
}

struct Grid {
    id: u64,
    names: Vec<String>,
    sizes: Vec<usize>,
    coords: Vec<usize>,
    groups: Vec<Group>,
    /// Its type belongs to a later module. It must hold no mesh, which would then never be dropped.
    units: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Grid {
    fn new(Member { links, ledger, .. }: &Member, names: Vec<String>, sizes: Vec<usize>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let along = |axis: usize| {
            let stride: usize = sizes[axis + 1..].iter().product();
            let coord = links.rank / stride % sizes[axis];
            let members = (0..sizes[axis]).map(|i| links.rank - coord * stride + i * stride);
            (coord, links.group(&names[axis], members.collect(), ledger))
        };
        let (coords, groups) = (0..sizes.len()).map(along).unzip();
        Self { id: NEXT_ID.fetch_add(1, Relaxed), names, sizes, coords, groups, units: OnceLock::new() }
    }
}

impl Mesh {
    /// The device on which this rank computes.
    pub fn device(&self) -> Device {
        self.world.device()
    }

    /// This rank's position along an axis.
    pub fn coordinate(&self, axis: &str) -> Result<usize> {
        Ok(self.coords()[self.axis(axis)?])
    }

    /// The number of ranks along an axis.
    pub fn size(&self, axis: &str) -> Result<usize> {
        Ok(self.sizes()[self.axis(axis)?])
    }

    pub(crate) fn world(&self) -> &World {
        &self.world
    }

    /// Unique in the process to this mesh on this rank, and never reused.
    pub(crate) fn id(&self) -> u64 {
        self.grid.id
    }

    pub(crate) fn sizes(&self) -> &[usize] {
        &self.grid.sizes
    }

    pub(crate) fn names(&self) -> &[String] {
        &self.grid.names
    }

    pub(crate) fn coords(&self) -> &[usize] {
        &self.grid.coords
    }

    pub(crate) fn axis(&self, name: &str) -> Result<usize> {
        let axis = self.names().iter().position(|other| other == name);
        axis.ok_or_else(|| Error::invalid("mesh", format!("there is no axis {name:?} among {:?}", self.names())))
    }

    pub(crate) fn group(&self, axis: usize) -> &Group {
        &self.grid.groups[axis]
    }

    /// What this rank knows of the fully sharded variables on this mesh.
    pub(crate) fn units<T: Any + Default + Send + Sync>(&self) -> &T {
        self.grid.units.get_or_init(|| Box::new(T::default())).downcast_ref().expect("all callers name one type")
    }
}

impl PartialEq for Mesh {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.grid, &other.grid)
    }
}

impl Eq for Mesh {}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Mesh")?;
        f.debug_list().entries(self.names().iter().zip(self.sizes())).finish()
    }
}
