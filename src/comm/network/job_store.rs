//! The job's keys in a c10d store, through which ranks rendezvous and report failures.

use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::comm::signals;
use crate::comm::stopwatch::{Stopwatch, TICK};
use crate::ffi::c10d::Store;
use crate::{Error, Result};

type StoreTask = Box<dyn FnOnce() + Send>;

/// A c10d store with a key prefix, JSON values and a timeout. The store's own calls have no timeout, so a separate
/// thread makes them, and the caller waits for that thread's answer until the timeout.
pub(crate) struct JobStore {
    store: Arc<Store>,
    prefix: String,
    /// The rank that serves the store, unless something outside the job does.
    server: Option<usize>,
    timeout: Duration,
    requests: mpsc::Sender<StoreTask>,
    /// The first problem with the store. Once this is set, no caller waits for the store again.
    lost: OnceLock<String>,
}

impl JobStore {
    pub(crate) fn new(store: Arc<Store>, prefix: String, server: Option<usize>, timeout: Duration) -> Arc<Self> {
        let (requests, queue) = mpsc::channel::<StoreTask>();
        std::thread::spawn(move || {
            signals::block_on_this_thread();
            for request in queue {
                request();
            }
        });
        Arc::new(Self { store, prefix, server, timeout: Self::store_timeout(timeout), requests, lost: OnceLock::new() })
    }

    /// The keys under `name` in the same store, with a timeout of their own.
    pub(crate) fn with_prefix(&self, name: &str, timeout: Duration) -> Arc<Self> {
        let (store, prefix) = self.locate(name);
        Self::new(store, prefix, self.server, timeout)
    }

    /// How long to wait for the store. A job's short timeout is meant for ranks that stall, and must not fail a store
    /// that is busy for a moment.
    pub(crate) fn store_timeout(timeout: Duration) -> Duration {
        timeout.max(Duration::from_secs(3))
    }

    fn call<T: Send + 'static>(
        &self,
        key: &str,
        f: impl FnOnce(&Store, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        log::trace!("the host waits for {key} in the store");
        let (store, key) = self.locate(key);
        let (reply, answer) = mpsc::channel();
        let _ = self.requests.send(Box::new(move || drop(reply.send(f(&store, &key)))));
        let began = Stopwatch::start();
        while self.lost.get().is_none() {
            let problem = match answer.recv_timeout(TICK) {
                Ok(Ok(value)) => return Ok(value),
                Err(Timeout) if began.elapsed() < self.timeout => continue,
                Err(Timeout) => format!("has not answered for {:?}", self.timeout),
                _ => "closed its connection".into(),
            };
            let _ = self.lost.set(problem);
        }
        let problem = self.lost.wait();
        Err(match self.server {
            Some(rank) => Error::Rank { rank, cause: format!("was lost: the store that it serves {problem}") },
            None => Error::Job(format!("the job's store {problem}")),
        })
    }

    /// The store, and the full name of a key in it.
    pub(super) fn locate(&self, key: &str) -> (Arc<Store>, String) {
        (self.store.clone(), format!("{}/{key}", self.prefix))
    }

    pub(crate) fn set(&self, key: &str, value: &impl Serialize) -> Result<()> {
        let value = serde_json::to_string(value).expect("plain data serializes");
        self.call(key, move |store, key| store.set(key, &value, true))
    }

    /// Sets a key that has no value yet, and leaves any other as it is.
    pub(crate) fn set_first(&self, key: &str, value: &impl Serialize) -> Result<()> {
        let value = serde_json::to_string(value).expect("plain data serializes");
        self.call(key, move |store, key| store.set(key, &value, false))
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.call(key, Store::get)?.map(|value| serde_json::from_str(&value)).transpose();
        value.map_err(|error| Error::Job(format!("the ranks run different programs: {key} in the store has {error}")))
    }

    pub(crate) fn increment(&self, key: &str) -> Result<usize> {
        Ok(self.call(key, Store::increment)? as usize)
    }

    /// Tells all machines of a failure, unless an earlier one has been reported.
    pub(crate) fn report(&self, error: &Error) -> Result<()> {
        self.set_first("failure", &error.blame())
    }

    /// The first failure that was reported, if there has been one.
    pub(crate) fn failure(&self) -> Result<Option<Error>> {
        Ok(self.get("failure")?.map(Error::from_blame))
    }
}
