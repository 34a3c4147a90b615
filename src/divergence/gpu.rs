//! Plain tensors on a GPU as inputs. The host may not wait for them, so each is copied to it in the background, and logged when it
//! has arrived.
//!
//! By then the fingerprints are made, and hold only its id. They cannot say whether its values matter, so any difference between
//! ranks is an error. A rank may compute alone on replicated DTensors, though. So an input of such a call stays [`Unshared`] until
//! something that was computed from it meets a sharded DTensor.

use std::collections::VecDeque;

use smallvec::SmallVec;
use tch::Tensor;

use super::log::{Later, Log, Scope, Site};
use super::recent::Recent;
use crate::Result;
use crate::ffi::devices::{Event, download};
use crate::ffi::{self, Geometry, Info};
use crate::fingerprint::{Fingerprint, Unshared};

const MOST_NODES: usize = 1 << 14;

/// A set of inputs: perhaps one of its own, and those of its parents.
struct Node {
    input: Option<(Site, Checksum)>,
    parents: SmallVec<[Unshared; 2]>,
}

type Checksum = Later<u64>;

struct Download {
    /// Held so that no other tensor gets its address.
    _source: Tensor,
    identity: Identity,
    copy: Tensor,
    done: Event,
    checksum: Checksum,
}

/// A tensor's address, dtype, geometry and version.
type Identity = (usize, i8, Geometry, i64);

#[derive(Default)]
pub(super) struct GpuInputs {
    downloads: VecDeque<Download>,
    nodes: Recent<Node, MOST_NODES>,
    last_node: u64,
}

impl GpuInputs {
    /// As [`InputLog::add_tensor`](super::InputLog::add_tensor).
    pub fn add(&mut self, log: &mut Log, site: Site, tensor: &Tensor, unshared: &mut Unshared) -> Result<Fingerprint> {
        if site.may_be_alone {
            let input = Some((site, self.download(log, tensor)?));
            *unshared = self.add_node(Node { input, parents: [*unshared].into_iter().collect() });
            return Ok(Fingerprint::NONE);
        }
        let id = log.next_id(site);
        self.add_entry(log, id, site.op, Scope::World, tensor)?;
        Ok(Fingerprint { calls: 0, data: id, inputs: id })
    }

    pub fn add_entry(&mut self, log: &mut Log, id: u64, op: &'static str, scope: Scope, tensor: &Tensor) -> Result<()> {
        let checksum = self.download(log, tensor)?;
        log.push_later(id, op, scope, checksum);
        Ok(())
    }

    /// Starts the copy, unless the same tensor is on its way already, as a mask is that every layer reads.
    fn download(&mut self, log: &mut Log, tensor: &Tensor) -> Result<Checksum> {
        self.poll(log);
        let info = Info::of(tensor).expect("an input is defined");
        let identity = (tensor.data_ptr().addr(), info.dtype(), info.geometry(), ffi::version(tensor));
        if let Some(earlier) = self.downloads.iter().rfind(|it| it.identity == identity) {
            return Ok(earlier.checksum.clone());
        }
        let (source, checksum) = (ffi::alias(tensor, None)?, Checksum::default());
        let (copy, done) = download(&source)?;
        self.downloads.push_back(Download { _source: source, identity, copy, done, checksum: checksum.clone() });
        Ok(checksum)
    }

    /// Logs what has arrived.
    pub fn poll(&mut self, log: &mut Log) {
        // A GPU that has failed reports that to the next kernel.
        while let Some(download) = self.downloads.front().filter(|it| it.done.has_passed().unwrap_or(true)) {
            download.checksum.get_or_init(|| log.read(&download.copy));
            self.downloads.pop_front();
        }
        log.append_arrived();
    }

    pub fn join(&mut self, a: Unshared, b: Unshared) -> Unshared {
        let parents: SmallVec<_> = [a, b].into_iter().filter(|it| self.nodes.get(it.0).is_some()).collect();
        match parents[..] {
            [] => Unshared::NONE,
            [one] => one,
            _ => self.add_node(Node { input: None, parents }),
        }
    }

    fn add_node(&mut self, node: Node) -> Unshared {
        self.last_node += 1;
        self.nodes.entry(self.last_node, || node, |_| 1);
        Unshared(self.last_node)
    }

    /// The inputs get their ids only now, so those that a rank has used alone leave no gaps among the serials.
    pub fn share(&mut self, log: &mut Log, unshared: Unshared) {
        let mut unvisited = vec![unshared];
        while let Some(next) = unvisited.pop() {
            let Some(Node { input, parents }) = self.nodes.remove(next.0) else { continue };
            unvisited.extend(parents);
            if let Some((site, checksum)) = input {
                let id = log.next_id(Site { may_be_alone: false, ..site });
                log.push_later(id, site.op, Scope::World, checksum);
            }
        }
    }
}
