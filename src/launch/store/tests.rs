use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use super::{Client, Member, listen, serve};
use crate::ffi::KeyValue;

fn member(job: &str, rank: usize) -> Member {
    Member { job: job.into(), rank, size: 3 }
}

fn start() -> SocketAddr {
    let listeners = listen("127.0.0.1", 0, false).unwrap();
    let address = listeners[0].local_addr().unwrap();
    serve(listeners, member("ours", 0)).unwrap();
    address
}

fn join(address: SocketAddr, job: &str, rank: usize) -> std::io::Result<Client> {
    Client::join(TcpStream::connect(address)?, &member(job, rank), Duration::from_secs(60))
}

#[test]
fn the_store_listens_only_on_the_address_that_the_ranks_were_given() {
    let addresses = |host, is_one_host| {
        Vec::from_iter(listen(host, 0, is_one_host).unwrap().iter().map(|it| it.local_addr().unwrap().ip()))
    };
    assert_eq!(addresses("127.0.0.2", false), [std::net::Ipv4Addr::new(127, 0, 0, 2)]);
    assert!(addresses("localhost", false).iter().all(|address| address.is_loopback()));
    // This spelling is resolved as a name is, and stands for a host's own name that leads to a loopback address.
    assert!(addresses("127.1", false)[0].is_unspecified() && addresses("127.1", true)[0].is_loopback());
}

#[test]
fn connections_that_came_early_and_are_no_ranks_are_cut_when_all_have_joined() {
    let address = start();
    let mut silent = TcpStream::connect(address).unwrap();
    let [first, second, impostor] = [0, 1, 1].map(|rank| join(address, "ours", rank).unwrap());
    assert!(join(address, "theirs", 2).err().unwrap().to_string().contains("another job"));
    assert!(join(address, "ours", 3).err().unwrap().to_string().contains("WORLD_SIZE"));
    let last = join(address, "ours", 2).unwrap();

    first.set("key", None, Some(b"secret")).unwrap();
    assert!(impostor.get("key").is_err() && impostor.set("key", None, Some(b"forged")).is_err());
    assert!(silent.read(&mut [0]).is_ok_and(|count| count == 0));
    assert!(join(address, "ours", 2).is_err());
    assert!([second, last].iter().all(|rank| rank.get("key").unwrap().unwrap() == b"secret"));
}

#[test]
fn keys_are_set_compared_counted_and_removed() {
    let client = join(start(), "ours", 0).unwrap();
    for (expected, value, result) in [
        (Some(""), Some("first"), Some("first")),
        (Some(""), Some("second"), Some("first")),
        (Some("first"), Some("\0"), Some("\0")),
        (None, None, None),
    ] {
        client.set("key", expected.map(str::as_bytes), value.map(str::as_bytes)).unwrap();
        assert_eq!(client.get("key").unwrap().as_deref(), result.map(str::as_bytes));
    }
    assert_eq!([2, -5].map(|amount| client.add("count", amount).unwrap()), [2, -3]);
    assert_eq!(client.get("count").unwrap().unwrap(), b"-3");
}
