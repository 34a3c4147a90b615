//! Joins a job that another program has started.

use std::net::{IpAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use once_cell::sync::OnceCell;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::attempt::Attempt;
use super::invitation::Invitation;
use super::options::{Options, variable};
use super::rank::GRACE;
use super::watchdog::{self, Neighbours};
use crate::comm::{Board, Endpoint, Links, MARGIN, Monitor, Segment, Settings, Stopwatch, TICK};
use crate::ffi::c10d::{Store, Transport};
use crate::trace::Recorder;
use crate::{Error, Result, World};

/// What a rank tells the others when it arrives.
#[derive(Serialize, Deserialize)]
struct Hello {
    /// Equal for ranks that can share memory.
    machine: String,
    pid: u32,
    address: IpAddr,
    seed: u64,
    /// What all ranks must agree on, as text.
    terms: String,
}

impl Invitation {
    pub fn join(&self, options: &Options, seed: u64, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<()> {
        // The store lasts as long as the process, so that a second job need not wait for its port to be free.
        static STORE: OnceCell<(Arc<Store>, IpAddr, Attempt)> = OnceCell::new();
        static JOBS: AtomicUsize = AtomicUsize::new(0);
        // The other ranks must hear that this one lacks its GPU, so that error waits until the store is reached.
        let timeout = options.timeout()?;
        let settings = options.process_settings(self.local_rank.unwrap_or(0), self.size);
        let arrive = || {
            let (store, address) = self.connect(timeout)?;
            // A store that a rank serves ends with its attempt.
            let attempt = match self.server {
                Some(_) => Attempt { name: 0, absent: None },
                None => {
                    let board = Board::new(store.clone(), "tch-dtensor/attempts".into(), None, timeout);
                    Attempt::agree(&board, self.rank, self.size, timeout)?
                }
            };
            Ok((store, address, attempt))
        };
        let (store, address, attempt) = match STORE.get_or_try_init(arrive) {
            Ok(connected) => connected,
            Err(error) => return settings.and(Err(error)),
        };
        let prefix = format!("tch-dtensor/{}/{}/{}", self.job, attempt.name, JOBS.fetch_add(1, Relaxed));
        let board = Board::new(store.clone(), prefix, self.server, timeout);
        let settings = settings.map_err(|error| Error::did_not_start(self.rank, error));
        let settings = attempt.absent.map_or(settings, |rank| Err(self.missing(rank, timeout)));
        let all = settings.and_then(|settings| self.meet(&board, &settings, *address, seed));
        let result = all.and_then(|all| self.run(options, &board, &all, f));
        self.leave(&board, result)
    }

    /// The store, and this machine's address on the way to it.
    fn connect(&self, timeout: Duration) -> Result<(Arc<Store>, IpAddr)> {
        let place = format!("MASTER_ADDR {} and MASTER_PORT {}", self.address, self.port);
        let to_connect = Board::patience(timeout);
        let open =
            |serve, listener| Store::tcp(&self.address, self.port, serve, listener, to_connect, timeout + MARGIN);
        let serve = || -> anyhow::Result<Store> {
            let addresses: Vec<_> = (&*self.address, self.port).to_socket_addrs()?.collect();
            // Only these addresses keep the store on loopback. Any other name that resolves to a loopback address may
            // be the host's own name, by which other hosts reach it.
            let private = self.address == "localhost" || self.address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
            Ok(open(true, private.then(|| TcpListener::bind(&*addresses)).transpose()?)?)
        };
        let served = (self.server == Some(self.rank)).then(serve).transpose();
        let served = served.map_err(|error| Error::Job(format!("cannot serve the store at {place}: {error}")))?;
        // Wait here until the name resolves and the store accepts connections. c10d would wait too, but it prints a
        // page of warnings for each attempt.
        let (mut waited, longest_try) = (Duration::ZERO, timeout.min(10 * GRACE));
        let probe = loop {
            let began = Instant::now();
            let attempt = (&*self.address, self.port).to_socket_addrs().and_then(|addresses| {
                let mut attempts = addresses.map(|address| TcpStream::connect_timeout(&address, longest_try));
                let first = attempts.next().unwrap_or(Err(std::io::ErrorKind::NotFound.into()));
                first.or_else(|error| attempts.find(Result::is_ok).unwrap_or(Err(error)))
            });
            match attempt.and_then(|stream| stream.local_addr()) {
                Ok(local) => break local.ip(),
                Err(_) if waited < timeout => thread::sleep(TICK),
                Err(error) => return Err(Error::Job(format!("no store answered at {place} for {timeout:?}: {error}"))),
            }
            // A try that took longer was suspended, which does not count.
            waited += began.elapsed().min(longest_try + TICK);
        };
        Ok((Arc::new(served.map_or_else(|| open(false, None), Ok)?), probe))
    }

    /// Every rank's hello.
    fn meet(&self, board: &Board, settings: &Settings, address: IpAddr, seed: u64) -> Result<Vec<Hello>> {
        if board.increment(&format!("claims/{}", self.rank))? > 1 {
            return Err(Error::Job(format!("two processes were started with RANK={}", self.rank)));
        }
        let Settings { device, share_gpu, force_c10d, check, compare, timeout, .. } = settings;
        let terms = format!(
            "WORLD_SIZE {}, cuda {}, share_gpu {share_gpu}, force_c10d {force_c10d}, check {check}, compare {compare}",
            self.size,
            device.is_cuda()
        );
        let hello = Hello { machine: machine()?, pid: std::process::id(), address, seed, terms };
        board.set(&format!("hello/{}", self.rank), &hello)?;
        let began = Stopwatch::start();
        let greet = |rank| {
            let theirs: Hello = self.wait_for(board, rank, "hello", began, *timeout)?;
            let cause = || format!("has {}, but rank {} has {}", theirs.terms, self.rank, hello.terms);
            if theirs.terms != hello.terms { Err(Error::Rank { rank, cause: cause() }) } else { Ok(theirs) }
        };
        // Rank 0 is awaited last, since it may itself be waiting for a rank that is missing.
        let others = (1..self.size).map(greet).collect::<Result<Vec<_>>>()?;
        Ok([greet(0)?].into_iter().chain(others).collect())
    }

    fn run(
        &self,
        options: &Options,
        board: &Arc<Board>,
        all: &[Hello],
        f: impl FnOnce(World) -> anyhow::Result<()>,
    ) -> Result<()> {
        let (rank, size) = (self.rank, self.size);
        let local: Vec<usize> = (0..size).filter(|&other| all[other].machine == all[rank].machine).collect();
        let settings =
            options.process_settings(self.local_rank.unwrap_or(local.partition_point(|&other| other < rank)), size)?;
        let segment = if rank == local[0] {
            let segment = Segment::create(local.len())?;
            board.set(&format!("segment/{rank}"), &segment.path())?;
            segment
        } else {
            let path: String = self.wait_for(board, local[0], "segment", Stopwatch::start(), settings.timeout)?;
            Segment::open(&path, local.len())?
        };
        // The segment can be opened only while its maker lives, and a rank that fails must not go before that.
        board.set(&format!("ready/{rank}"), &())?;
        local
            .iter()
            .try_for_each(|&other| self.wait_for(board, other, "ready", Stopwatch::start(), settings.timeout))?;

        let neighbours: Neighbours = local.iter().map(|&other| (other, all[other].pid)).collect();
        let host = Endpoint::new(Arc::new(segment), local, rank, settings.timeout);
        let monitor = Monitor::new(board.clone(), host.clone(), rank, size, settings.timeout);
        let links = Links { rank, size, settings, recorder: Recorder::new(rank), host, network: None };
        watchdog::run(links, monitor, gloo(all, rank)?, Some(neighbours), all[0].seed, f)
    }

    /// Replaces this rank's error with the job's first failure, and keeps the store up until the others have heard
    /// the outcome.
    fn leave(&self, board: &Board, result: Result<()>) -> Result<()> {
        let result =
            result.map_err(|ours| board.report(&ours).and_then(|()| board.failure()).ok().flatten().unwrap_or(ours));
        let (began, limit) = (Stopwatch::start(), if result.is_ok() { 20 * GRACE } else { GRACE });
        let _ = board.increment("left");
        while self.server == Some(self.rank)
            && began.elapsed() < limit
            && board.get::<usize>("left").is_ok_and(|left| left < Some(self.size))
        {
            thread::sleep(TICK / 10);
        }
        result
    }

    /// What another rank posts under `topic` while the job starts.
    fn wait_for<T: DeserializeOwned>(
        &self,
        board: &Board,
        rank: usize,
        topic: &str,
        began: Stopwatch,
        limit: Duration,
    ) -> Result<T> {
        loop {
            if let Some(value) = board.get(&format!("{topic}/{rank}"))? {
                return Ok(value);
            }
            board.failure()?.map_or(Ok(()), Err)?;
            if began.elapsed() > limit {
                return Err(self.missing(rank, limit));
            }
            thread::sleep((began.elapsed() / 4).min(TICK));
        }
    }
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

/// Where Gloo listens. Its own default is the address of the host's name, which is often a loopback one that no other
/// host can reach.
fn gloo(all: &[Hello], rank: usize) -> Result<Transport> {
    let first = |text: &str| text.split(',').next().map(String::from);
    if let Some(interface) = variable("GLOO_SOCKET_IFNAME", "a network interface", first)? {
        return Ok(Transport::GlooInterface(interface));
    }
    let own = all[rank].address;
    // A rank on the store's machine may have reached it by loopback. It then takes its address on the route to a remote
    // rank, which connecting a UDP socket finds without sending anything.
    let remote = all.iter().map(|hello| hello.address).find(|address| own.is_loopback() && !address.is_loopback());
    let route = |remote: IpAddr| {
        let socket = UdpSocket::bind(if remote.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect((remote, 1)).and_then(|()| socket.local_addr())
    };
    Ok(Transport::GlooAddress(remote.and_then(|remote| route(remote).ok()).map_or(own, |local| local.ip())))
}
