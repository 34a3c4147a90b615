//! The store's server: where it listens, whom it admits, and its keys.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufReader, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::protocol::{Admission, Member, Reply, Request, counter, receive, send};

/// The most bytes that are read from a connection before it is admitted.
const LONGEST_HANDSHAKE: u64 = 4096;
const POLL: Duration = Duration::from_millis(5);

/// Listens on the addresses of this machine that `host` names. `is_one_host` says that all ranks are known to run here.
///
/// Listens on all interfaces only if the address that other hosts will use is unknown. That is so if the network
/// translates `host` to this machine, or if `host` is the machine's own name and resolves to a loopback address here,
/// as on Debian.
pub(in crate::launch) fn listen(host: &str, port: u16, is_one_host: bool) -> io::Result<Vec<TcpListener>> {
    let mut addresses = Vec::from_iter((host, port).to_socket_addrs()?);
    addresses.sort();
    addresses.dedup();
    let means_loopback = is_one_host || host == "localhost" || host.parse::<IpAddr>().is_ok();
    if !means_loopback && addresses.iter().all(|address| address.ip().is_loopback()) {
        return listen_everywhere(port);
    }
    let mut listeners = Vec::new();
    for address in addresses {
        match TcpListener::bind(address) {
            Ok(listener) => listeners.push(listener),
            Err(error) if matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) => {
                return Err(error);
            }
            // This machine lacks the address, or its family.
            Err(_) => {}
        }
    }
    if listeners.is_empty() { listen_everywhere(port) } else { Ok(listeners) }
}

fn listen_everywhere(port: u16) -> io::Result<Vec<TcpListener>> {
    // On Linux the IPv6 address accepts IPv4 too.
    let addresses = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))];
    Ok(vec![TcpListener::bind(&addresses[..])?])
}

/// Serves the job of `own`, on threads that last as long as their connections.
pub(in crate::launch) fn serve(listeners: Vec<TcpListener>, own: Member) -> io::Result<()> {
    for listener in &listeners {
        listener.set_nonblocking(true)?;
    }
    let sockets = Mutex::new(Sockets { listeners, ..Sockets::default() });
    let server = Arc::new(Server { own, sockets, keys: Mutex::default() });
    thread::Builder::new().name("store".into()).spawn(move || server.accept_all()).map(drop)
}

struct Server {
    own: Member,
    sockets: Mutex<Sockets>,
    keys: Mutex<HashMap<String, Vec<u8>>>,
}

/// The server's listeners and connections.
#[derive(Default)]
struct Sockets {
    /// Empty once all ranks have joined.
    listeners: Vec<TcpListener>,
    /// The open connections, by their number.
    connections: HashMap<u64, Arc<TcpStream>>,
    /// The number of the first connection that named each rank.
    ranks: HashMap<usize, u64>,
}

impl Server {
    fn accept_all(self: Arc<Self>) {
        for number in 0.. {
            let mut sockets = self.sockets.lock();
            if sockets.listeners.is_empty() {
                return;
            }
            let Some((stream, _)) = sockets.listeners.iter().find_map(|listener| listener.accept().ok()) else {
                drop(sockets);
                thread::sleep(POLL);
                continue;
            };
            let (server, stream) = (self.clone(), Arc::new(stream));
            sockets.connections.insert(number, stream.clone());
            // Without a thread the connection stays unanswered, and its rank reports that.
            let _ = thread::Builder::new().name("store".into()).spawn(move || {
                let _ = server.serve_connection(number, &stream);
                server.sockets.lock().connections.remove(&number);
            });
        }
    }

    /// Serves one connection until it ends.
    fn serve_connection(&self, number: u64, stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let admission = self.admit(number, &receive(stream.take(LONGEST_HANDSHAKE))?);
        send(stream, &admission)?;
        let mut requests = BufReader::new(stream);
        while admission.is_ok() {
            let request = receive(&mut requests)?;
            // A connection that was shut down may still have requests queued.
            if !self.sockets.lock().connections.contains_key(&number) {
                break;
            }
            send(stream, &self.answer(request))?;
        }
        Ok(())
    }

    /// A second process that claims the same rank is admitted until all ranks have joined, so that they learn of the
    /// mistake.
    fn admit(&self, number: u64, member: &Member) -> Admission {
        let Member { job, size, .. } = &self.own;
        if member.job != *job {
            return Err("it serves another job; give each job a MASTER_PORT of its own".into());
        }
        if member.rank >= *size {
            return Err(format!("this rank has WORLD_SIZE {}, but rank 0 has {size}", member.size));
        }
        let Sockets { listeners, connections, ranks } = &mut *self.sockets.lock();
        if listeners.is_empty() {
            return Err("all its ranks have joined".into());
        }
        ranks.entry(member.rank).or_insert(number);
        if ranks.len() == *size {
            listeners.clear();
            let of_ranks = HashSet::<_>::from_iter(ranks.values());
            for (_, other) in connections.extract_if(|number, _| !of_ranks.contains(number)) {
                let _ = other.shutdown(Shutdown::Both);
            }
        }
        Ok(())
    }

    fn answer(&self, request: Request) -> Reply {
        let mut keys = self.keys.lock();
        match request {
            Request::Get { key } => keys.get(&key).cloned(),
            Request::Set { key, expected, value } => {
                let present = keys.get(&key).map_or(&[][..], Vec::as_slice);
                if expected.is_none_or(|expected| expected == present) {
                    match value {
                        Some(value) => keys.insert(key, value),
                        None => keys.remove(&key),
                    };
                }
                None
            }
            Request::Add { key, amount } => {
                let sum = counter(keys.get(&key).map(Vec::as_slice)).wrapping_add(amount).to_string().into_bytes();
                keys.insert(key, sum.clone());
                Some(sum)
            }
        }
    }
}
