//! A rank's one connection to the store.

use std::io::{self, BufReader};
use std::net::TcpStream;
use std::time::Duration;

use parking_lot::Mutex;

use super::protocol::{Admission, Member, Reply, Request, counter, receive, send};
use crate::ffi::KeyValue;
use crate::{Error, Result};

pub(in crate::launch) struct Client(Mutex<BufReader<TcpStream>>);

impl Client {
    /// Sends this rank's handshake. `timeout` applies only to the handshake; the `JobStore` limits later waits.
    pub fn join(stream: TcpStream, member: &Member, timeout: Duration) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        send(&stream, member)?;
        receive::<Admission>(&stream)?.map_err(io::Error::other)?;
        stream.set_read_timeout(None)?;
        Ok(Self(Mutex::new(BufReader::new(stream))))
    }

    fn call(&self, request: &Request) -> Result<Reply> {
        let mut stream = self.0.lock();
        let reply = send(stream.get_ref(), request).and_then(|()| receive(&mut *stream));
        reply.map_err(|error| Error::Job(format!("the connection to the job's store broke: {error}")))
    }
}

impl KeyValue for Client {
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.call(&Request::Get { key: key.into() })
    }

    fn set(&self, key: &str, expected: Option<&[u8]>, value: Option<&[u8]>) -> Result<()> {
        let (expected, value) = (expected.map(Vec::from), value.map(Vec::from));
        self.call(&Request::Set { key: key.into(), expected, value }).map(drop)
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        Ok(counter(self.call(&Request::Add { key: key.into(), amount })?.as_deref()))
    }
}
