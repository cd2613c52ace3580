//! A client of the key-value store that torchrun serves at `MASTER_PORT`, so that rank 0 cannot listen
//! there. It carries one value, the root's address, from rank 0 to the others.
//!
//! A request is one byte and its arguments. A string or a value is a 64-bit length and the bytes.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::Terms;
use crate::{Error, ErrorKind, Result};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3c85_f7ce;
const READY: u8 = 0;
const LONGEST_VALUE: u64 = 256;
const LONGEST_RETRY: Duration = Duration::from_millis(200);

/// Rank 0 gives `value`, and every rank returns it.
pub(super) fn broadcast(
    store: &str,
    attempt: usize,
    value: Option<&str>,
    terms: &Terms,
) -> Result<String> {
    // The store outlives a group, so each restart and each join has a key of its own.
    static JOINS: AtomicUsize = AtomicUsize::new(0);
    let key = format!("/weftline/root/{attempt}/{}", JOINS.fetch_add(1, Ordering::Relaxed));
    match exchange(store, &counted(&key), value, terms) {
        Ok(Some(value)) => Ok(value),
        Ok(None) => {
            let text = format!(
                "rank 0 did not join within {:?}: check the launch, or raise WEFT_JOIN_TIMEOUT",
                terms.join_timeout
            );
            Err(Error::new(ErrorKind::TimedOut, text))
        }
        Err(error) => Err(Error::invalid(format!(
            "cannot use torchrun's store at {store}: {error}; set WEFT_ROOT to rank 0's host:port to do without it"
        ))),
    }
}

fn counted(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn exchange(
    store: &str,
    key: &[u8],
    value: Option<&str>,
    terms: &Terms,
) -> io::Result<Option<String>> {
    let mut socket = TcpStream::connect(store)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(terms.join_timeout))?;
    socket.write_all(&[&[VALIDATE][..], &MAGIC.to_le_bytes()].concat())?;
    if let Some(value) = value {
        socket.write_all(&[&[SET], key, &counted(value)].concat())?;
    }
    let mut pause = Duration::from_millis(2);
    loop {
        socket.write_all(&[&[CHECK][..], &1_u64.to_le_bytes(), key].concat())?;
        if read(&mut socket)? == [READY] {
            break;
        }
        let Some(left) = terms.time_left() else { return Ok(None) };
        std::thread::sleep(pause.min(left));
        pause = (pause * 2).min(LONGEST_RETRY);
    }
    socket.write_all(&[&[GET], key].concat())?;
    let len = u64::from_le_bytes(read(&mut socket)?);
    if len > LONGEST_VALUE {
        return Err(io::Error::other("its answer is too long to be an address"));
    }
    let mut value = String::new();
    socket.take(len).read_to_string(&mut value)?;
    Ok(Some(value))
}

fn read<const N: usize>(socket: &mut TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).map(|()| bytes).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::other("it does not answer"),
        io::ErrorKind::UnexpectedEof => io::Error::other("it closed the connection"),
        _ => error,
    })
}
