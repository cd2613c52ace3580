//! The side of every rank but 0: dialling the root, and the connection once it is admitted.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use hmac::Mac;
use mio::{Registry, Token};

use super::Terms;
use super::thread::{Outcomes, Role};
use super::wire::{self, Broken, GREETING_LEN, GREETING_TIME, Line, Message, Part, plain};
use crate::platform::Platform;
use crate::{Error, ErrorKind, Result};

const CONNECT_TIME: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_millis(200);

/// Why one address did not admit this rank.
enum Setback {
    /// The root may yet appear there.
    Absent(String),
    Final(String),
}

/// Dials until the root admits this rank, something refuses it, or the time to join is over.
/// `locate` is asked each round, since a name may appear only when its host has started.
pub(super) fn dial(
    terms: &Terms,
    locate: impl Fn() -> Result<Vec<SocketAddr>, String>,
) -> Result<Line> {
    let mut pause = Duration::from_millis(2);
    loop {
        let (mut cause, mut refusal) = (String::new(), None);
        for address in locate().map_err(|error| cause = error).unwrap_or_default() {
            match greet(terms, address) {
                Ok(line) => return Ok(line),
                Err(Setback::Absent(reason)) => cause = format!("at {address}, {reason}"),
                Err(Setback::Final(reason)) => {
                    refusal =
                        Some(format!("rank {} cannot join at {address}: {reason}", terms.rank));
                }
            }
        }
        if let Some(refusal) = refusal {
            return Err(Error::invalid(refusal));
        }
        let Some(left) = terms.time_left() else {
            let text = format!(
                "rank 0 did not answer within {:?} ({cause}); check that it has started and is still \
                 waiting, or raise WEFT_JOIN_TIMEOUT",
                terms.join_timeout
            );
            return Err(Error::new(ErrorKind::TimedOut, text));
        };
        std::thread::sleep(pause.min(left));
        pause = (pause * 2).min(LONGEST_RETRY);
    }
}

fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = TcpStream::connect_timeout(&address, CONNECT_TIME)?;
    // While nothing listens, the kernel can pick the root's own port and connect it to itself. A
    // reset frees the port at once.
    if socket.local_addr()? == address {
        socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    socket.set_read_timeout(Some(GREETING_TIME))?;
    Ok(socket)
}

fn greet(terms: &Terms, address: SocketAddr) -> Result<Line, Setback> {
    let mut line = Line::new(connect(address).map_err(|error| Setback::Absent(error.to_string()))?);
    let hear = |line: &mut Line| match line.receive(GREETING_LEN) {
        Ok(Some(Message::Refused { reason })) => {
            Err(Setback::Final(format!("it was refused, as {}", plain(&reason))))
        }
        Ok(Some(message)) => Ok(message),
        Ok(None) => Err(Setback::Absent("something listens but says nothing".to_owned())),
        Err(Broken::Closed) => Err(Setback::Absent("the connection was closed".to_owned())),
        Err(Broken::Garbled(reason)) => {
            Err(Setback::Final(format!("what listens there is not its root, as {reason}")))
        }
    };
    let impostor = || Setback::Final("what listens there cannot prove the job key".to_owned());
    let Message::Challenge { nonce: challenge } = hear(&mut line)? else { return Err(impostor()) };
    let (rank, size, nonce) = (terms.rank as u32, terms.size as u32, Platform::Real.random());
    let prove = |role| wire::proof(&terms.key, role, [challenge, nonce], rank);
    let proof = prove("member").finalize().into_bytes().into();
    line.send(&Message::Hello { rank, size, timeout_ms: terms.timeout_ms(), nonce, proof });
    match hear(&mut line)? {
        Message::Welcome { timeout_ms, proof } if prove("root").verify_slice(&proof).is_ok() => {
            line.pace(timeout_ms);
            Ok(line)
        }
        _ => Err(impostor()),
    }
}

pub(super) struct Member {
    terms: Terms,
    outcomes: Outcomes,
    /// `None` once the group has failed.
    line: Option<Line>,
    /// The parts that have come, during a collective.
    parts: Option<Vec<Part>>,
}

impl Member {
    pub(super) fn new(terms: Terms, line: Line, outcomes: Outcomes) -> Self {
        Self { terms, outcomes, line: Some(line), parts: None }
    }

    fn serve(&mut self) -> Result<(), Broken> {
        while let Some(line) = &mut self.line {
            line.flush();
            match (line.receive(wire::longest_message(self.terms.size))?, &mut self.parts) {
                (None, _) => break,
                (Some(Message::Heartbeat), _) => {}
                (Some(Message::Failed { timed_out, text }), _) => {
                    self.fail(timed_out, &plain(&text))
                }
                (Some(Message::Part(part)), Some(parts)) => {
                    parts.push(part);
                    if let Some(parts) = self.parts.take_if(|parts| parts.len() == self.terms.size)
                    {
                        line.send(&Message::Received);
                        self.outcomes.gathered(parts);
                    }
                }
                _ => return Err(Broken::unexpected()),
            }
        }
        Ok(())
    }

    fn read(&mut self) {
        if let Err(broken) = self.serve() {
            self.fail(false, &format!("rank 0 {}", broken.verdict()));
        }
    }

    fn fail(&mut self, timed_out: bool, text: &str) {
        self.outcomes.failed(timed_out, text);
        self.line = None;
    }
}

impl Role for Member {
    fn start(&mut self, registry: &Registry) -> io::Result<()> {
        self.line.iter().try_for_each(|line| line.watch(registry, Token(0)))
    }

    fn on_ready(&mut self, _: &Registry, _: Token) {
        self.read();
    }

    fn on_part(&mut self, part: Part) {
        if let Some(line) = &mut self.line {
            self.parts = Some(Vec::new());
            line.send(&Message::Part(part));
        }
    }

    fn tick(&mut self, _: &Registry, stalled: bool) -> Duration {
        let Some(line) = &mut self.line else { return Duration::MAX };
        if stalled {
            line.heard = Instant::now();
        }
        line.keep_alive();
        let pause = line.beat;
        if line.heard.elapsed() > self.terms.timeout {
            self.fail(false, &format!("rank 0 {}", self.terms.silence()));
        }
        pause
    }

    fn leave(&mut self) {
        if let Some(line) = &mut self.line {
            line.send(&Message::Leaving);
        }
    }
}
