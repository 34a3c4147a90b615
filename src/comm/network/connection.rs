//! One of c10d's process groups: connecting it, and running its work under the monitor's watch.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::thread;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tch::Device;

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
    connection: Mutex<Option<ProcessGroup>>,
    /// Gloo works through its queue in order. What travels while the rank computes has this second group, and holds up nothing.
    pub background: Option<Arc<Self>>,
    /// For the same reason, each channel has a group of its two ranks.
    pairs: Mutex<BTreeMap<Channel, Arc<Self>>>,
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
                background,
                pairs: Mutex::default(),
            }
        };
        let background = (device == Device::Cpu).then(|| Arc::new(named(format!("{name}-background"), None)));
        named(name, background)
    }

    /// Runs one of c10d's collectives. What this thread does with its tensors afterwards comes after it.
    pub fn run(&self, call: &CollectiveCall, start: impl FnOnce(&ProcessGroup) -> Result<Work>) -> Result<()> {
        self.end(call, self.begin(call, start)?)
    }

    /// Starts a collective of Gloo's whose end nothing on this rank needs.
    pub fn leave(&self, call: &CollectiveCall, start: impl FnOnce(&ProcessGroup) -> Result<Work>) -> Result<()> {
        drop(self.begin(call, start)?);
        self.monitor.enter(&self.name);
        Ok(())
    }

    /// The group of a channel, in which the sender comes first.
    pub fn pair(&self, call: &CollectiveCall, channel: Channel) -> Arc<Self> {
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
        self.pairs.lock().entry(channel).or_insert_with(make).clone()
    }

    /// The first half of [`run`](Self::run).
    pub fn begin(&self, call: &CollectiveCall, start: impl FnOnce(&ProcessGroup) -> Result<Work>) -> Result<Work> {
        start(&*self.connected(call)?).map_err(|error| self.monitor.host.fail(error))
    }

    pub fn connected(&self, call: &CollectiveCall) -> Result<MappedMutexGuard<'_, ProcessGroup>> {
        self.monitor.host.admit(call)?;
        let mut connection = self.connection.lock();
        let group = connection.take().map_or_else(|| self.connect(call), Ok)?;
        Ok(MutexGuard::map(connection, |it| it.insert(group)))
    }

    /// The second half of [`run`](Self::run).
    pub fn end(&self, call: &CollectiveCall, work: Work) -> Result<()> {
        if self.device == Device::Cpu {
            return self.monitor.wait(call, &self.name, || work.wait(Some(TICK)));
        }
        // The GPU waits in place of this thread.
        let end = work.wait(None).and_then(|_| Event::now(self.device));
        self.monitor.follow(call, &self.name, end.map_err(|error| self.monitor.host.fail(error))?);
        Ok(())
    }

    pub fn close(&self) {
        self.background.iter().chain(self.pairs.lock().values()).for_each(|other| other.close());
        // Whoever holds the lock is stuck in a job that has failed.
        let Some(group) = self.connection.try_lock().and_then(|mut connection| connection.take()) else { return };
        if self.monitor.host.check().is_ok() {
            return drop(group);
        }
        // After a failure its work may never end, and closing would wait for that. NCCL's would also block the GPU.
        if self.device == Device::Cpu {
            return std::mem::forget(group);
        }
        let (reply, answer) = mpsc::channel::<()>();
        thread::spawn(move || {
            group.abort();
            drop(reply);
        });
        let _ = answer.recv_timeout(TICK);
    }

    /// Connecting blocks until all members come, so another thread does it while this one watches for failures.
    fn connect(&self, call: &CollectiveCall) -> Result<ProcessGroup> {
        let (store, name) = self.monitor.board.locate(&self.name);
        let (place, transport, timeout) =
            ((self.index, self.size), self.transport.clone(), self.monitor.timeout + MARGIN);
        let (reply, answer) = mpsc::channel();
        thread::spawn(move || {
            signals::block_on_this_thread();
            drop(reply.send(ProcessGroup::connect(&store, &name, place, &transport, timeout)));
        });
        let mut group = None;
        self.monitor.wait(call, &self.name, || {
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
