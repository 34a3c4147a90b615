//! One rank's handle on its job.

use std::fmt;
use std::sync::{Arc, OnceLock};

use once_cell::sync::OnceCell;
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};
use rustc_hash::FxHashMap;
use tch::Device;

use super::grid::Grid;
use super::random::{self, Stream, StreamState};
use crate::comm::{Communicator, FakeBackend, Group, JobKind, RankStop, Settings};
use crate::context::{self, Mode};
use crate::divergence::{InputLog, Replicas};
use crate::ffi::{self, devices};
use crate::trace::{Label, Recorder};
use crate::{Error, Result};

/// One rank's handle on all ranks of a job. Clones are cheap.
#[derive(Clone)]
pub struct World(pub(super) Arc<RankState>);

pub(super) struct RankState {
    pub communicator: Communicator,
    group: Arc<Group>,
    stream: Mutex<Stream>,
    pub meshes: Mutex<Vec<Arc<Grid>>>,
    pub inputs: Arc<InputLog>,
    pub replicas: Mutex<Replicas>,
    /// The last serial of each key.
    pub serials: Mutex<FxHashMap<u64, u64>>,
    lock: ReentrantMutex<()>,
    gpu_memory: OnceLock<usize>,
    stop: Mutex<RankStop>,
    kept_alive: Mutex<Vec<Arc<dyn Send + Sync>>>,
    fake_pair: OnceCell<World>,
}

/// The thread that runs a rank's function is in this mode.
impl Mode for World {}

/// A rank's own thread restarts the stream at once, since it may hand its next draw to another thread.
extern "C" fn on_seed(seed: u64) {
    random::note_seed(seed);
    if let Some(world) = World::of_this_thread() {
        random::follow_seed(&world.0.stream);
    }
}

impl World {
    pub(crate) fn new(communicator: Communicator, seed: u64) -> Self {
        let inputs = Arc::new(InputLog::new(communicator.settings.compare));
        let group = communicator.world_group(inputs.clone());
        // A seed from before the job has already gone into `seed`.
        random::take_seed();
        devices::observe_seeds(on_seed);
        let stream = Mutex::new(Stream { seed, offset: 0, state: StreamState::Untouched });
        let (meshes, replicas, serials, lock, gpu_memory, stop, kept_alive, fake_pair) = Default::default();
        Self(Arc::new(RankState {
            communicator,
            group,
            stream,
            meshes,
            inputs,
            replicas,
            serials,
            lock,
            gpu_memory,
            stop,
            kept_alive,
            fake_pair,
        }))
    }

    /// The world whose rank runs its function on this thread.
    pub(crate) fn of_this_thread() -> Option<Self> {
        context::current::<Self>().as_deref().cloned()
    }

    /// A job of two ranks on this rank's device, of which this is the first and the other does not exist. It is kept, since the cache
    /// of decisions knows a mesh by its identity.
    pub(crate) fn fake_pair(&self) -> Result<&Self> {
        random::follow_seed(&self.0.stream);
        self.0
            .fake_pair
            .get_or_try_init(|| Ok(Self::new(Communicator::fake(0, 2, self.device(), FakeBackend::Refusing)?, 0)))
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.communicator.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.communicator.size
    }

    /// The device on which this rank computes.
    pub fn device(&self) -> Device {
        self.0.communicator.settings.device
    }

    /// Seeds tch and restarts the stream that random ops on DTensors draw from, as [`tch::manual_seed`] does inside a job. All
    /// ranks must give the same seed.
    ///
    /// The ranks of [`simulate`](crate::simulate) share tch's generator, so their random *plain* tensors differ.
    pub fn manual_seed(&self, seed: u64) {
        tch::manual_seed(seed as i64);
        random::follow_seed(&self.0.stream);
    }

    /// Waits until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        // The other ranks may go on to read what this one has written.
        ffi::commit_open_files();
        self.group().barrier(&Label::unchecked(""))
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
        self.0.stop.lock().should_stop(&self.0.communicator, self.group())
    }

    /// Agrees on the least GPU memory that any rank has. All ranks call this as they start.
    pub(crate) fn agree_on_gpu_memory(&self) -> Result<()> {
        if self.device().is_cuda() {
            let Communicator { settings, endpoint, .. } = &self.0.communicator;
            let sharing = match (settings.kind, settings.share_gpu) {
                // The threads of `simulate` all use the first GPU.
                (JobKind::Simulated, _) => self.size(),
                (_, true) => endpoint.local_world_size().div_ceil(tch::Cuda::device_count() as usize),
                (_, false) => 1,
            };
            let own = devices::gpu_memory(self.device()) / sharing;
            let _ = self.0.gpu_memory.set(self.group().exchange(own)?.into_iter().fold(own, usize::min));
        }
        Ok(())
    }

    /// The GPU memory in bytes that each rank may count on, in a job on GPUs. It is the same on every rank.
    pub(crate) fn gpu_memory(&self) -> Option<usize> {
        self.0.gpu_memory.get().copied()
    }

    /// The number of ranks on this rank's host.
    pub(crate) fn local_size(&self) -> usize {
        self.0.communicator.endpoint.local_world_size()
    }

    pub(crate) fn settings(&self) -> Settings {
        self.0.communicator.settings
    }

    /// Keeps `value` alive for as long as the world lives. It must not hold the world, which would then never be dropped.
    pub(crate) fn keep_alive(&self, value: Arc<dyn Send + Sync>) {
        self.0.kept_alive.lock().push(value);
    }

    pub(crate) fn group(&self) -> &Group {
        &self.0.group
    }

    pub(crate) fn timeout(&self) -> std::time::Duration {
        self.0.communicator.settings.timeout
    }

    /// Whether the user asked for check mode.
    pub(crate) fn checking(&self) -> bool {
        self.0.communicator.settings.check
    }

    /// True if the ranks are the threads of [`simulate`](crate::simulate).
    pub(crate) fn is_simulated(&self) -> bool {
        self.0.communicator.settings.kind == JobKind::Simulated
    }

    pub(crate) fn stream(&self) -> &Mutex<Stream> {
        random::follow_seed(&self.0.stream);
        &self.0.stream
    }

    /// Runs `f` with the random stream at an earlier position, and then puts the stream back.
    pub(crate) fn with_stream<T>(&self, position: Stream, f: impl FnOnce() -> T) -> T {
        let now = std::mem::replace(&mut *self.stream().lock(), position);
        let _restore = scopeguard::guard(now, |now| *self.stream().lock() = now);
        f()
    }

    /// The next key of the random stream, which is the same on every rank. It becomes part of the fingerprint in `label`.
    pub(crate) fn next_key(&self, label: &mut Label) -> u64 {
        let key = self.stream().lock().draw();
        label.fingerprint = self.inputs().with_draw(label.fingerprint, key);
        key
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        &self.0.communicator.recorder
    }

    #[inline]
    pub(crate) fn inputs(&self) -> &InputLog {
        &self.0.inputs
    }

    /// Takes the rank's lock. While it is held, the rank's other threads cannot reduce or refresh a tensor, or act on
    /// placements that are about to change.
    #[inline]
    pub(crate) fn lock(&self) -> ReentrantMutexGuard<'_, ()> {
        self.0.lock.lock()
    }

    /// Undoes what [`should_stop`](Self::should_stop) has done to the process, once this rank's function has returned.
    pub(crate) fn release_signals(&self) {
        self.0.stop.lock().end();
    }

    /// Ends the job, and returns its first failure.
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.0.communicator.endpoint.fail(error)
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
