//! Chooses the back ends of each group.

use std::collections::BTreeMap;
use std::sync::Arc;

use tch::Device;

use super::backend::{Backend, Connector, Notice};
use super::group::{Group, Seat};
use super::settings::Settings;
use super::shared::{Endpoint, Shared};
use crate::divergence::{Cursor, InputLog, Report, Verdict};
use crate::fingerprint::Fingerprint;
use crate::trace::Recorder;
use crate::{Error, Result};

/// One rank's connections to the others.
pub(crate) struct Links {
    pub rank: usize,
    pub size: usize,
    pub settings: Settings,
    pub recorder: Arc<Recorder>,
    pub host: Arc<Endpoint>,
    /// Present in a joined job, and when ranks have GPUs of their own or c10d is forced.
    pub network: Option<Arc<dyn Connector>>,
}

impl Links {
    /// The group of these ranks, of which this rank is one. Making it does not communicate.
    pub(crate) fn group(&self, axis: &str, members: Vec<usize>, inputs: &Arc<InputLog>) -> Group {
        let (network, device) = (self.network.as_ref(), self.settings.device);
        let cpu: Arc<dyn Backend> = match Shared::new(&self.host, &members) {
            Some(shared) if network.is_none() || !self.settings.force_c10d => Arc::new(shared),
            _ => network.expect("ranks on other machines come with a network").backend(&members, Device::Cpu),
        };
        let gpu = network.filter(|_| self.settings.uses_nccl()).map(|network| network.backend(&members, device));
        let (host, recorder, inputs) = (self.host.clone(), self.recorder.clone(), inputs.clone());
        Group::new(axis, members, cpu, gpu, Seat { rank: self.rank, settings: self.settings, host, recorder, inputs })
    }

    /// Ends the job if another rank has given other fingerprints for these variables under this topic. It waits for no
    /// rank: whichever comes later compares. `action` follows a rank's number in the error.
    pub(crate) fn post_variables(
        &self,
        topic: u64,
        action: &str,
        variables: BTreeMap<String, Fingerprint>,
        inputs: &InputLog,
    ) -> Result<()> {
        let fingerprint = Report::total(&variables);
        let mine = Report::new(self.rank, action.into(), fingerprint, inputs, &mut Cursor::default()).about(variables);
        let report = serde_json::to_string(&mine).expect("plain data serializes");
        let Some(first) = self.post(topic, fingerprint, report)? else { return Ok(()) };
        let error = match serde_json::from_str(&first.account).map(|theirs| Report::judge(&[theirs, mine], inputs)) {
            Ok(Verdict::Different(error) | Verdict::Fatal(error)) => error,
            Err(_) if first.fingerprint.calls != fingerprint.calls => {
                let cause = format!(
                    "{action} with other variables than rank {}; all ranks must make the same calls",
                    first.rank
                );
                Error::Rank { rank: self.rank, cause }
            }
            // Without the other's report, rounding cannot be ruled out. A later notice will tell.
            _ => return Ok(()),
        };
        Err(self.host.fail(error))
    }

    /// Posts a fingerprint under a topic, and returns the first notice there if that has another.
    pub(crate) fn post(&self, topic: u64, fingerprint: Fingerprint, report: String) -> Result<Option<Notice>> {
        let (topic, notice) = (topic.max(1), Notice { rank: self.rank, fingerprint, account: report });
        let first = match &self.network {
            Some(network) => network.post(topic, notice)?,
            None => self.host.post(topic, &notice)?,
        };
        Ok(first.filter(|first| first.fingerprint != fingerprint))
    }
}
