//! Makes a rank's c10d groups, one for each library and set of members.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tch::Device;

use super::connection::C10d;
use super::monitor::Monitor;
use crate::Result;
use crate::comm::backend::{Backend, Connector, PostedFingerprint};
use crate::comm::settings::Settings;
use crate::ffi::c10d::Transport;

/// One rank's use of c10d.
pub(crate) struct Network {
    monitor: Arc<Monitor>,
    gloo: Transport,
    settings: Settings,
    /// Axes with the same members share a connection.
    groups: Mutex<BTreeMap<String, Weak<C10d>>>,
}

impl Network {
    pub(crate) fn new(monitor: Arc<Monitor>, gloo: Transport, settings: Settings) -> Arc<Self> {
        Arc::new(Self { monitor, gloo, settings, groups: <_>::default() })
    }

    /// Closes every group now, because a tensor that outlives the job keeps its groups alive, and NCCL cannot shut down
    /// during `exit`. Closing can wait for the other members, so all ranks close their groups in the order of their
    /// names.
    pub(crate) fn close(&self) {
        for group in self.groups.lock().values().filter_map(Weak::upgrade) {
            group.close();
        }
    }
}

impl Connector for Network {
    fn post(&self, topic: u64, posted: PostedFingerprint) -> Result<Option<PostedFingerprint>> {
        let (key, rank) = (format!("notice/{topic}"), posted.rank);
        self.monitor.store.set_first(&key, &posted)?;
        Ok(self.monitor.store.get::<PostedFingerprint>(&key)?.filter(|first| first.rank != rank))
    }

    fn backend(&self, members: &[usize], device: Device) -> Arc<dyn Backend> {
        let (library, transport) = match device {
            Device::Cuda(gpu) => ("nccl", Transport::Nccl { gpu }),
            _ => ("gloo", self.gloo.clone()),
        };
        // A mesh axis's members are evenly spaced, so three numbers name them.
        let name = format!("{library}-{}-{}-{}", members[0], members[members.len() - 1], members.len());
        let mut groups = self.groups.lock();
        if let Some(group) = groups.get(&name).and_then(Weak::upgrade) {
            return group;
        }
        let group = Arc::new(C10d::new(self.monitor.clone(), name.clone(), members, device, transport, self.settings));
        groups.insert(name, Arc::downgrade(&group));
        group
    }
}
