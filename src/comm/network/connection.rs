//! Connects one c10d process group, and runs its collectives while the monitor checks for failures.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak, mpsc};
use std::thread;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tch::{Device, Tensor};

use super::flat::bytes;
use super::monitor::Monitor;
use crate::comm::backend::Channel;
use crate::comm::call::CollectiveCall;
use crate::comm::settings::Settings;
use crate::comm::signals;
use crate::comm::stopwatch::{MARGIN, TICK};
use crate::ffi::c10d::{ProcessGroup, Transport, Work};
use crate::ffi::devices::Event;
use crate::{Error, Result};

/// A Gloo or NCCL group.
pub(super) struct C10d {
    pub monitor: Arc<Monitor>,
    name: String,
    /// This rank's position among the members.
    pub index: usize,
    pub size: usize,
    pub device: Device,
    pub settings: Settings,
    transport: Transport,
    connection: Mutex<Option<Arc<ProcessGroup>>>,
    /// The messages that are on their way, the oldest first. NCCL does not keep their memory.
    sending: Mutex<VecDeque<(Work, Tensor)>>,
    /// A second group for the collectives that overlap computation. Gloo works through its queue in order, so in the
    /// main group they would hold up all others.
    pub background: Option<Arc<Self>>,
    /// Each channel has a group of its two ranks, so that its messages hold up nothing else either.
    channel_groups: Mutex<BTreeMap<Channel, Arc<Self>>>,
}

/// A collective that has begun, as the `count`th of its group.
pub(super) struct Started {
    work: Work,
    count: u64,
    group: Weak<ProcessGroup>,
}

impl C10d {
    /// The group connects in its first collective.
    pub fn new(
        monitor: Arc<Monitor>,
        name: String,
        members: &[usize],
        device: Device,
        transport: Transport,
        settings: Settings,
    ) -> Self {
        let index = members.iter().position(|&rank| rank == monitor.rank).expect("a rank belongs to its groups");
        let named = |name, background| {
            let (monitor, transport, size, connection) =
                (monitor.clone(), transport.clone(), members.len(), None.into());
            Self {
                monitor,
                name,
                index,
                size,
                device,
                settings,
                transport,
                connection,
                sending: Mutex::default(),
                background,
                channel_groups: Mutex::default(),
            }
        };
        let background = (device == Device::Cpu).then(|| Arc::new(named(format!("{name}-background"), None)));
        named(name, background)
    }

    /// Runs one of c10d's collectives. This thread's later ops on the tensors are ordered after the collective.
    pub fn run(&self, call: &CollectiveCall, start: impl FnOnce(&ProcessGroup) -> Result<Work>) -> Result<()> {
        self.end(call, self.begin(call, start)?)
    }

    /// Starts to broadcast `message` from this rank, which is member 0. Nothing waits for that, not even the GPU's stream.
    pub fn start_sending(&self, call: &CollectiveCall, message: Tensor) -> Result<()> {
        if message.numel() == 0 {
            return Ok(());
        }
        let Started { work, .. } = self.begin(call, |group| group.broadcast(&bytes(&message)?, 0))?;
        if self.device.is_cuda() {
            let mut sending = self.sending.lock();
            while sending.front().is_some_and(|(work, _)| work.is_completed()) {
                sending.pop_front();
            }
            sending.push_back((work, message));
        }
        Ok(())
    }

    /// The two-rank group of a channel, in which the sender is member 0.
    pub fn channel_group(&self, call: &CollectiveCall, channel: Channel) -> Arc<Self> {
        let make = || {
            let name = format!("{}-from-{}-to-{}-{}", self.name, channel.from, channel.to, u8::from(channel.backward));
            Arc::new(Self::new(
                self.monitor.clone(),
                name,
                call.members,
                self.device,
                self.transport.clone(),
                self.settings,
            ))
        };
        self.channel_groups.lock().entry(channel).or_insert_with(make).clone()
    }

    /// The first half of [`run`](Self::run).
    pub fn begin(&self, call: &CollectiveCall, start: impl FnOnce(&ProcessGroup) -> Result<Work>) -> Result<Started> {
        let group = self.connected(call)?;
        let count = self.monitor.enter(&self.name);
        let work = match self.device {
            Device::Cpu => start(&group),
            _ => self.monitor.enqueueing(call, (&self.name, count), || start(&group)),
        };
        let work = work.map_err(|error| self.monitor.fail_in(call, &error))?;
        Ok(Started { work, count, group: Arc::downgrade(&group) })
    }

    pub fn is_connected(&self) -> bool {
        self.connection.lock().is_some()
    }

    pub fn connected(&self, call: &CollectiveCall) -> Result<MappedMutexGuard<'_, Arc<ProcessGroup>>> {
        self.monitor.endpoint.admit(call)?;
        let mut connection = self.connection.lock();
        let group = match connection.take() {
            Some(group) => group,
            None => Arc::new(self.connect(call)?),
        };
        Ok(MutexGuard::map(connection, |it| it.insert(group)))
    }

    /// The second half of [`run`](Self::run).
    pub fn end(&self, call: &CollectiveCall, Started { work, count, group }: Started) -> Result<()> {
        if self.device == Device::Cpu {
            return self.monitor.wait(call, (&self.name, count), || work.wait(Some(TICK)));
        }
        // The GPU's stream waits for the collective, and this thread goes on.
        let end = work.wait(None).and_then(|_| Event::now(self.device));
        let end = end.map_err(|error| self.monitor.fail_in(call, &error))?;
        self.monitor.track_on_gpu(call, (&self.name, count), end, group);
        Ok(())
    }

    pub fn close(&self) {
        for other in self.background.iter().chain(self.channel_groups.lock().values()) {
            other.close();
        }
        // If another thread holds the lock, that thread is stuck in a job that has failed.
        let Some(group) = self.connection.try_lock().and_then(|mut connection| connection.take()) else { return };
        if self.monitor.endpoint.check().is_ok() {
            drop(group);
            return self.sending.lock().clear();
        }
        // After a failure the group's work may never end, and closing would wait for it. So a Gloo group is leaked.
        // NCCL's work would also block the GPU, so an NCCL group is aborted.
        if self.device == Device::Cpu {
            return std::mem::forget(group);
        }
        let (reply, answer) = mpsc::channel::<()>();
        thread::spawn(move || {
            group.abort();
            // Freeing it could wait for the members that are gone.
            std::mem::forget(group);
            drop(reply);
        });
        let _ = answer.recv_timeout(TICK);
    }

    /// Connecting blocks until all members arrive, so another thread connects while this thread checks for failures.
    fn connect(&self, call: &CollectiveCall) -> Result<ProcessGroup> {
        let (store, name) = self.monitor.store.locate(&self.name);
        let place = (self.index, self.size);
        let transport = self.transport.clone();
        let timeout = self.monitor.timeout + MARGIN;
        let (reply, answer) = mpsc::channel();
        thread::spawn(move || {
            signals::block_on_this_thread();
            drop(reply.send(ProcessGroup::connect(&store, &name, place, &transport, timeout)));
        });
        let mut group = None;
        self.monitor.wait(call, (&self.name, self.monitor.enter(&self.name)), || {
            group = answer.recv_timeout(TICK).ok().transpose()?;
            Ok(group.is_some())
        })?;
        group.ok_or_else(|| Error::Job(format!("{call} could not connect")))
    }
}

impl Drop for C10d {
    fn drop(&mut self) {
        self.close();
    }
}
