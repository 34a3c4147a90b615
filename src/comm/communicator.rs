//! Makes a rank's groups, and chooses the back ends of each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tch::Device;

use super::backend::{Backend, Connector, PostedFingerprint};
use super::check_queue::CheckQueue;
use super::fake_backend::FakeBackend;
use super::group::{Group, GroupContext};
use super::settings::{JobKind, Settings};
use super::shared::{Endpoint, Segment, Shared};
use crate::divergence::{Comparison, InputLog, Mark, Report, Verdict};
use crate::fingerprint::Fingerprint;
use crate::trace::Recorder;
use crate::{Error, Result};

/// One rank's connections to the others.
pub(crate) struct Communicator {
    pub rank: usize,
    pub size: usize,
    pub settings: Settings,
    pub recorder: Arc<Recorder>,
    /// This rank's end of its machine's shared memory, which also holds the job's first failure.
    pub endpoint: Arc<Endpoint>,
    /// Present in a joined job, and when ranks have GPUs of their own or c10d is forced.
    pub network: Option<Arc<dyn Connector>>,
}

impl Communicator {
    /// For one rank of a job whose other ranks do not exist.
    pub(crate) fn fake(rank: usize, size: usize, device: Device, backend: FakeBackend) -> Result<Self> {
        let settings = Settings {
            device,
            // So that it needs no NCCL.
            share_gpu: true,
            timeout: Duration::MAX,
            force_c10d: false,
            check: false,
            compare: backend == FakeBackend::Zeros,
            overlap: true,
            kind: JobKind::Joined,
        };
        let endpoint = Endpoint::new(Arc::new(Segment::create(1)?), vec![rank], rank, settings.timeout);
        // Only the recorder of rank 0 logs warnings, and those of such a job would mislead.
        let recorder = Recorder::new(usize::MAX);
        Ok(Self { rank, size, settings, recorder, endpoint, network: Some(Arc::new(backend)) })
    }

    /// The group of all ranks. Making a group does not communicate.
    pub(crate) fn world_group(&self, inputs: Arc<InputLog>) -> Arc<Group> {
        let (rank, settings, endpoint) = (self.rank, self.settings, self.endpoint.clone());
        let checks = self.uses_nccl().then(|| Arc::new(CheckQueue::new(rank, endpoint.clone())));
        let context = GroupContext { rank, settings, endpoint, recorder: self.recorder.clone(), inputs, checks };
        self.group("world", (0..self.size).collect(), context, false)
    }

    /// The group of these ranks of `world`, which include this rank.
    pub(crate) fn axis_group(&self, axis: &str, members: Vec<usize>, world: &Group) -> Arc<Group> {
        self.group(axis, members, world.context.clone(), true)
    }

    pub(crate) fn uses_nccl(&self) -> bool {
        self.network.is_some() && self.settings.uses_nccl() && self.size > 1
    }

    fn group(&self, axis: &str, members: Vec<usize>, context: GroupContext, compares_inputs: bool) -> Arc<Group> {
        let (network, device) = (self.network.as_ref(), self.settings.device);
        let cpu: Arc<dyn Backend> = match Shared::new(&self.endpoint, &members) {
            Some(shared) if network.is_none() || !self.settings.force_c10d => Arc::new(shared),
            _ => network.expect("ranks on other machines come with a network").backend(&members, Device::Cpu),
        };
        let gpu = network.filter(|_| self.uses_nccl()).map(|network| network.backend(&members, device));
        Group::new(axis, members, cpu, gpu, context, compares_inputs)
    }

    /// Ends the job if another rank has posted different fingerprints for these variables under this topic. No rank
    /// waits: the rank that posts later does the comparison. `action` follows a rank's number in the error. `on_gpu` is a hash of
    /// the plain GPU tensors that are to be compared too.
    pub(crate) fn post_variables(
        &self,
        topic: u64,
        action: &str,
        variables: BTreeMap<String, Fingerprint>,
        on_gpu: u64,
        (inputs, mark): (&InputLog, &Mark),
    ) -> Result<()> {
        let fingerprint = Report::total(&variables);
        let mine = Report::new(self.rank, action.into(), fingerprint, inputs, mark, None).about(variables);
        let report = serde_json::to_string(&mine).expect("plain data serializes");
        let words = [fingerprint.calls, fingerprint.data.wrapping_add(on_gpu)];
        let Some(first) = self.post(topic, words, report)? else { return Ok(()) };
        let verdict = serde_json::from_str(&first.report).map(|theirs| Comparison::judge_once(&[theirs, mine], inputs));
        let error = match verdict {
            Ok(Verdict::Different(error, _) | Verdict::Fatal(error)) => error,
            Err(_) if first.words[0] != fingerprint.calls => {
                let cause = format!(
                    "{action} with other variables than rank {}; all ranks must make the same calls",
                    first.rank
                );
                Error::Rank { rank: self.rank, cause }
            }
            // Without the other rank's report, rounding cannot be ruled out. A later post will tell.
            _ => return Ok(()),
        };
        Err(self.endpoint.fail(error))
    }

    /// Posts a fingerprint's words under a topic. Returns the topic's first post if its words differ.
    pub(crate) fn post(&self, topic: u64, words: [u64; 2], report: String) -> Result<Option<PostedFingerprint>> {
        // Topic 0 marks a free entry in shared memory.
        let topic = topic.max(1);
        let posted = PostedFingerprint { rank: self.rank, words, report };
        let first = match &self.network {
            Some(network) => network.post(topic, posted)?,
            None => self.endpoint.post(topic, &posted)?,
        };
        Ok(first.filter(|first| first.words != words))
    }
}
