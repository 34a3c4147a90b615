//! The back end for ranks on different machines, and for GPUs: libtorch's c10d.

mod board;
mod collectives;
mod roll;

use std::collections::HashMap;
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tch::Device;

pub(crate) use board::Board;
use roll::Whereabouts;

use super::{Call, Endpoint, Settings};
use crate::ffi::c10d::{ProcessGroup, Transport, Work};
use crate::{Error, Result};

/// How often a waiting rank, and its watchdog, look for failures.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// c10d's own timeouts come this much after ours, which name the culprit.
const MARGIN: Duration = Duration::from_secs(10);

/// One rank's use of c10d.
pub(crate) struct Network {
    pub board: Arc<Board>,
    host: Arc<Endpoint>,
    rank: usize,
    size: usize,
    timeout: Duration,
    check: bool,
    gloo: Transport,
    whereabouts: Mutex<Whereabouts>,
    /// Axes with the same members share a connection.
    groups: Mutex<HashMap<String, Weak<C10d>>>,
}

impl Network {
    pub(crate) fn new(
        board: Arc<Board>,
        host: Arc<Endpoint>,
        (rank, size): (usize, usize),
        settings: &Settings,
        gloo: Transport,
    ) -> Arc<Self> {
        let (timeout, check, whereabouts, groups) = (settings.timeout, settings.check, <_>::default(), <_>::default());
        Arc::new(Self { board, host, rank, size, timeout, check, gloo, whereabouts, groups })
    }

    /// The back end for tensors on this device. It connects in its first collective.
    pub(super) fn backend(self: &Arc<Self>, members: &[usize], device: Device) -> Arc<C10d> {
        let (library, transport) = match device {
            Device::Cuda(gpu) => ("nccl", Transport::Nccl { gpu }),
            _ => ("gloo", self.gloo.clone()),
        };
        // A mesh axis's members are evenly spaced, so three numbers name them.
        let name = format!("{library}-{}-{}-{}", members[0], members[members.len() - 1], members.len());
        let mut groups = self.groups.lock();
        groups.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let index = members.iter().position(|&rank| rank == self.rank).expect("a rank belongs to its groups");
            let (network, size, connection) = (self.clone(), members.len(), Mutex::new(None));
            let group = Arc::new(C10d { network, name: name.clone(), index, size, device, transport, connection });
            groups.insert(name, Arc::downgrade(&group));
            group
        })
    }

    /// Polls `done`, which may block for a tick, until the other members have done their part. A failure ends the job.
    fn wait(&self, call: &Call, group: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        let count = *self.whereabouts.lock().entered.entry(group.into()).and_modify(|count| *count += 1).or_insert(1);
        let began = Instant::now();
        let mut poll = || loop {
            let outcome = done();
            if let Ok(true) = outcome {
                return Ok(());
            }
            self.whereabouts.lock().waits_in.get_or_insert_with(|| (call.digest(), call.to_string()));
            self.host.wait_elsewhere(true);
            self.host.check()?;
            self.check_early_returns(call, group, count)?;
            if outcome.is_err() || began.elapsed() > self.timeout {
                return Err(self.blame(call, group, count, outcome.err()));
            }
        };
        let result = poll().map_err(|error| self.host.fail(error));
        self.whereabouts.lock().waits_in = None;
        self.host.wait_elsewhere(false);
        result
    }
}

/// A Gloo or NCCL group.
pub(super) struct C10d {
    network: Arc<Network>,
    name: String,
    index: usize,
    size: usize,
    device: Device,
    transport: Transport,
    connection: Mutex<Option<ProcessGroup>>,
}

impl C10d {
    /// Starts one of c10d's collectives and waits for it.
    fn run(&self, call: &Call, start: impl FnOnce(&ProcessGroup) -> Result<Work>) -> Result<()> {
        self.network.host.admit(call)?;
        let mut connection = self.connection.lock();
        let group = match &mut *connection {
            Some(group) => group,
            none => none.insert(self.connect(call)?),
        };
        let work = start(group).map_err(|error| self.network.host.fail(error))?;
        // A GPU's stream waits in place of this thread, and NCCL's own watchdog applies the timeout.
        self.network.wait(call, &self.name, || work.wait((self.device == Device::Cpu).then_some(TICK)))
    }

    /// Connecting blocks until all members come, so another thread does it while this one watches for failures.
    fn connect(&self, call: &Call) -> Result<ProcessGroup> {
        let (store, name) = self.network.board.locate(&self.name);
        let (place, transport, timeout) =
            ((self.index, self.size), self.transport.clone(), self.network.timeout + MARGIN);
        let (reply, answer) = mpsc::channel();
        thread::spawn(move || drop(reply.send(ProcessGroup::connect(&store, &name, place, &transport, timeout))));
        let mut group = None;
        self.network.wait(call, &self.name, || {
            group = answer.recv_timeout(TICK).ok().transpose()?;
            Ok(group.is_some())
        })?;
        group.ok_or_else(|| Error::Job(format!("{call} could not connect")))
    }
}

impl Drop for C10d {
    fn drop(&mut self) {
        // After a failure its work may never end, and closing would wait for that.
        if self.network.host.check().is_err() {
            std::mem::forget(self.connection.get_mut().take());
        }
    }
}
