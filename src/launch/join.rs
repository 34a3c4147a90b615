//! Joins a job that another program has started.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use super::attempt::Attempt;
use super::gpus::{self, VisibleGpus};
use super::options::{Options, variable};
use super::rank::{GRACE, Scope};
use super::rendezvous::Rendezvous;
use super::store::{self, Client, Member};
use super::watchdog::{self, LocalRanks};
use crate::comm::{Communicator, Endpoint, JobKind, JobStore, MARGIN, Monitor, Segment, Settings, Stopwatch, TICK};
use crate::ffi::c10d::{Store, Transport};
use crate::trace::{Label, Recorder};
use crate::{Error, Reduce, Result, World};

const HANG_UPS: [ErrorKind; 3] = [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];

/// What a rank publishes about itself at the rendezvous.
#[derive(Serialize, Deserialize)]
struct RankInfo {
    /// Equal for ranks that can share memory.
    machine: String,
    pid: u32,
    address: IpAddr,
    seed: u64,
    /// None, unless the job runs on GPUs.
    gpus: VisibleGpus,
    /// The settings that all ranks must agree on, as text.
    terms: String,
}

impl Rendezvous {
    pub fn join(&self, options: &Options, seed: u64, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<()> {
        // The store lasts as long as the process, and serves its later jobs too.
        static STORE: OnceCell<(Arc<Store>, IpAddr, Attempt)> = OnceCell::new();
        static JOBS: Mutex<usize> = Mutex::new(0);
        let busy = || Error::invalid("launch", "a process that joins a job runs one rank at a time");
        let mut jobs = JOBS.try_lock().ok_or_else(busy)?;
        *jobs += 1;
        let timeout = options.timeout()?;
        if let Some(pod) = &self.pod {
            pod.start_other_ranks();
        }
        // The other ranks must learn that this rank has no GPU, so that error is held back until the store is reached.
        let settings = options.process_settings(JobKind::Joined, 0, self.size);
        let connect_and_agree = || {
            let (store, address) = self.connect(timeout)?;
            // A store that a rank serves ends with its attempt, so it has no stale keys.
            let attempt = match self.server {
                Some(_) => Attempt { name: 0, absent: None },
                None => {
                    let job_store = JobStore::new(store.clone(), "tch-dtensor/attempts".into(), None, timeout);
                    Attempt::agree(&job_store, self.rank, self.size, timeout)?
                }
            };
            Ok((store, address, attempt))
        };
        let (store, address, attempt) = match STORE.get_or_try_init(connect_and_agree) {
            Ok(connected) => connected,
            Err(error) => return settings.and(Err(error)),
        };
        let prefix = format!("tch-dtensor/{}/{}/{jobs}", self.job, attempt.name);
        let job_store = JobStore::new(store.clone(), prefix, self.server, timeout);
        let settings = settings.map_err(|error| Error::did_not_start(self.rank, error));
        let settings = match attempt.absent {
            Some(rank) => Err(self.missing(rank, timeout)),
            None => settings,
        };
        let exchange = |settings| Ok((settings, self.exchange_rank_info(&job_store, &settings, *address, seed)?));
        let (settings, all) = match settings.and_then(exchange) {
            Ok(exchanged) => exchanged,
            Err(error) => return self.leave(&job_store, Err(error)),
        };
        // NCCL connects at its first use. If GPUs are bound so that it may not, find that out before the program runs.
        let mut is_nccl_in_doubt = settings.uses_nccl() && hides_gpus(&all);
        let result = self.run(settings, &job_store, &all, |world| {
            if is_nccl_in_doubt {
                sum_on_gpus(&world)?;
                is_nccl_in_doubt = false;
            }
            f(world)
        });
        let with_remedy = |error| Error::Job(format!("{error}. {}", gpus::UNBIND));
        self.leave(&job_store, result).map_err(|error| if is_nccl_in_doubt { with_remedy(error) } else { error })
    }

    /// Connects to the store. Also returns the local address of that connection.
    fn connect(&self, timeout: Duration) -> Result<(Arc<Store>, IpAddr)> {
        let place = format!("MASTER_ADDR {} and MASTER_PORT {}", self.address, self.port);
        let member = Member { job: self.job.clone(), rank: self.rank, size: self.size };
        if self.server == Some(self.rank) {
            let is_one_host = self.size == 1 || self.local_size == Some(self.size);
            store::listen(&self.address, self.port, is_one_host)
                .and_then(|listeners| store::serve(listeners, member.clone()))
                .map_err(|error| Error::Job(format!("cannot serve the store at {place}: {error}")))?;
        }
        let store_timeout = JobStore::store_timeout(timeout);
        // Wait here until the name resolves and the store accepts connections. c10d's client would wait too, but it prints a
        // page of warnings for each attempt.
        let (mut waited, longest_try) = (Duration::ZERO, timeout.min(10 * GRACE));
        loop {
            let began = Instant::now();
            let error = match self.reach_store(longest_try) {
                Err(error) => error,
                Ok((_, address)) if self.server.is_none() => {
                    return Ok((
                        Store::of_agent(&self.address, self.port, store_timeout, timeout + MARGIN)?.into(),
                        address,
                    ));
                }
                Ok((stream, address)) => match Client::join(stream, &member, store_timeout) {
                    Ok(client) => return Ok((Store::of(client).into(), address)),
                    // A tunnel accepts the connection, and hangs up if rank 0 is not listening yet.
                    Err(error) if HANG_UPS.contains(&error.kind()) => error,
                    Err(error) => return Err(Error::Job(format!("cannot join the store at {place}: {error}"))),
                },
            };
            if waited >= timeout {
                return Err(Error::Job(format!("no store answered at {place} for {timeout:?}: {error}")));
            }
            thread::sleep(TICK);
            // A try can only take longer than its limit if the process was suspended, and that time does not count.
            waited += began.elapsed().min(longest_try + TICK);
        }
    }

    /// A connection to the first of the store's addresses that accepts one, and the local address of that connection.
    fn reach_store(&self, limit: Duration) -> io::Result<(TcpStream, IpAddr)> {
        let addresses = (&*self.address, self.port).to_socket_addrs()?;
        let mut attempts = addresses.map(|address| TcpStream::connect_timeout(&address, limit));
        let first = attempts.next().unwrap_or(Err(ErrorKind::NotFound.into()));
        let stream = first.or_else(|error| attempts.find(Result::is_ok).unwrap_or(Err(error)))?;
        let address = stream.local_addr()?.ip();
        Ok((stream, address))
    }

    /// Publishes this rank's [`RankInfo`], and returns those of all ranks in order.
    fn exchange_rank_info(
        &self,
        job_store: &JobStore,
        settings: &Settings,
        address: IpAddr,
        seed: u64,
    ) -> Result<Vec<RankInfo>> {
        if job_store.increment(&format!("claims/{}", self.rank))? > 1 {
            return Err(Error::Job(format!("two processes were started with RANK={}", self.rank)));
        }
        let Settings { device, share_gpu, force_c10d, check, compare, timeout, .. } = settings;
        let terms = format!(
            "WORLD_SIZE {}, cuda {}, share_gpu {share_gpu}, force_c10d {force_c10d}, check {check}, compare {compare}",
            self.size,
            device.is_cuda()
        );
        let machine = machine()?;
        let gpus = match device.is_cuda() {
            true => VisibleGpus::of_this_process(&machine, self.local_rank),
            false => VisibleGpus::default(),
        };
        let own_info = RankInfo { machine, pid: std::process::id(), address, seed, gpus, terms };
        job_store.set(&format!("hello/{}", self.rank), &own_info)?;
        let began = Stopwatch::start();
        let read_info = |rank| {
            let theirs: RankInfo = self.wait_for(job_store, rank, "hello", began, *timeout)?;
            if theirs.terms != own_info.terms {
                let cause = format!("has {}, but rank {} has {}", theirs.terms, self.rank, own_info.terms);
                return Err(Error::Rank { rank, cause });
            }
            Ok(theirs)
        };
        // Rank 0 is awaited last, since it may itself be waiting for a rank that is missing.
        let others = (1..self.size).map(read_info).collect::<Result<Vec<_>>>()?;
        Ok([read_info(0)?].into_iter().chain(others).collect())
    }

    fn run(
        &self,
        mut settings: Settings,
        job_store: &Arc<JobStore>,
        all: &[RankInfo],
        f: impl FnOnce(World) -> anyhow::Result<()>,
    ) -> Result<()> {
        let (rank, size) = (self.rank, self.size);
        let local: Vec<usize> = (0..size).filter(|&other| all[other].machine == all[rank].machine).collect();
        if settings.device.is_cuda() {
            let indices = gpus::assign(&Vec::from_iter(all.iter().map(|it| &it.gpus)), settings.share_gpu)?;
            settings.device = Device::Cuda(indices[rank]);
        }
        let segment = if rank == local[0] {
            let segment = Segment::create(local.len())?;
            job_store.set(&format!("segment/{rank}"), &segment.path())?;
            segment
        } else {
            let path: String = self.wait_for(job_store, local[0], "segment", Stopwatch::start(), settings.timeout)?;
            Segment::open(&path, local.len())?
        };
        // The segment can be opened only while its creator lives. So no rank goes on, where it might fail and exit,
        // until all ranks of this machine have opened the segment.
        job_store.set(&format!("ready/{rank}"), &())?;
        for &other in &local {
            self.wait_for::<()>(job_store, other, "ready", Stopwatch::start(), settings.timeout)?;
        }

        let local_ranks: LocalRanks = local.iter().map(|&other| (other, all[other].pid)).collect();
        let endpoint = Endpoint::new(Arc::new(segment), local, rank, settings.timeout);
        let monitor = Monitor::new(job_store.clone(), endpoint.clone(), rank, size, settings.timeout);
        let communicator =
            Communicator { rank, size, settings, recorder: Recorder::new(rank), endpoint, network: None };
        watchdog::run(communicator, monitor, gloo(all, rank)?, Some(local_ranks), all[0].seed, Scope::Process, f)
    }

    /// Replaces this rank's error with the job's first failure. The rank that serves the store then keeps it up until
    /// the other ranks have read the outcome.
    fn leave(&self, job_store: &JobStore, result: Result<()>) -> Result<()> {
        let result = result
            .map_err(|ours| job_store.report(&ours).and_then(|()| job_store.failure()).ok().flatten().unwrap_or(ours));
        let began = Stopwatch::start();
        let limit = if result.is_ok() { 20 * GRACE } else { GRACE };
        let _ = job_store.increment("left");
        while self.server == Some(self.rank)
            && began.elapsed() < limit
            && job_store.get::<usize>("left").is_ok_and(|left| left < Some(self.size))
        {
            thread::sleep(TICK / 10);
        }
        result
    }

    /// Waits for the value that `rank` posts under `topic` while the job starts.
    fn wait_for<T: DeserializeOwned>(
        &self,
        job_store: &JobStore,
        rank: usize,
        topic: &str,
        began: Stopwatch,
        limit: Duration,
    ) -> Result<T> {
        loop {
            if let Some(value) = job_store.get(&format!("{topic}/{rank}"))? {
                return Ok(value);
            }
            if let Some(error) = job_store.failure()? {
                return Err(error);
            }
            if began.elapsed() > limit {
                return Err(self.missing(rank, limit));
            }
            thread::sleep((began.elapsed() / 4).min(TICK));
        }
    }
}

/// True if two ranks of one machine see different GPUs.
fn hides_gpus(all: &[RankInfo]) -> bool {
    let mut by_machine = HashMap::new();
    all.iter().any(|it| **by_machine.entry(&it.machine).or_insert(&it.gpus.identities) != it.gpus.identities)
}

fn sum_on_gpus(world: &World) -> Result<()> {
    let one = Tensor::f_ones([1], (Kind::Float, world.device()))?;
    world.group().all_reduce(&Label::unchecked("launch"), &one, Reduce::Sum)?;
    Ok(one.f_double_value(&[0]).map(drop)?)
}

/// A name that is equal for ranks that can share memory. Containers and network namespaces count as machines of their
/// own, and so do other users' processes and the nodes that torchrun numbers in `GROUP_RANK`.
fn machine() -> Result<String> {
    let read = || {
        let (boot, user) = (fs::read_to_string("/proc/sys/kernel/random/boot_id")?, fs::metadata("/proc/self")?);
        let [pids, net, users] = ["pid", "net", "user"].map(|kind| fs::read_link(format!("/proc/self/ns/{kind}")).ok());
        Ok(format!("{boot} {pids:?} {net:?} {users:?} {} {:?}", user.uid(), env::var_os("GROUP_RANK")))
    };
    read().map_err(|error: std::io::Error| Error::Job(format!("cannot identify this machine from /proc: {error}")))
}

/// The address or interface on which Gloo listens. Gloo's default is the address of the host's name, which is often a
/// loopback address that no other host can reach.
fn gloo(all: &[RankInfo], rank: usize) -> Result<Transport> {
    let first = |text: &str| text.split(',').next().map(String::from);
    if let Some(interface) = variable("GLOO_SOCKET_IFNAME", "a network interface", first)? {
        return Ok(Transport::GlooInterface(interface));
    }
    let own = all[rank].address;
    // A rank on the store's machine may have reached it by loopback. It then takes its address on the route to a remote
    // rank, which connecting a UDP socket finds without sending anything.
    let remote = all.iter().map(|info| info.address).find(|address| own.is_loopback() && !address.is_loopback());
    let route = |remote: IpAddr| {
        let socket = UdpSocket::bind(if remote.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect((remote, 1)).and_then(|()| socket.local_addr())
    };
    Ok(Transport::GlooAddress(remote.and_then(|remote| route(remote).ok()).map_or(own, |local| local.ip())))
}
