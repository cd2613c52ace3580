//! Both ends of a link in one thread, which is how the benchmarks drive the engine.

use std::time::Duration;

use weftline::{Buffer, Builder, Context, Endpoint, ErrorKind, Tag, Target, Transport};

/// Settings for an endpoint on loopback that allows one transport.
pub fn on(transport: Transport) -> Builder {
    Endpoint::builder().ignore_environment().listen(([127, 0, 0, 1], 0)).transports([transport])
}

/// Opens an endpoint, and its first context on this thread.
pub fn open(settings: Builder) -> Context {
    context(&settings.open().unwrap_or_else(|error| panic!("{error}")), 0)
}

/// Opens one of an endpoint's contexts on this thread.
pub fn context(endpoint: &Endpoint, index: usize) -> Context {
    endpoint.token(index).and_then(|token| token.open()).unwrap_or_else(|error| panic!("{error}"))
}

/// How `from` names `to`.
pub fn target(from: &Context, to: &Context) -> Target {
    from.endpoint().insert(&to.endpoint().address()).unwrap().context(to.index())
}

/// Two contexts with a link between them. A method panics if an operation fails.
pub struct Pair {
    /// The end that sends.
    pub sender: Context,
    /// The end that receives.
    pub receiver: Context,
    /// The sender's name for the receiver.
    pub to: Target,
}

impl Pair {
    /// Two new endpoints on loopback.
    pub fn over(transport: Transport) -> Self {
        Self::join(open(on(transport)), open(on(transport)))
    }

    /// Makes the link, and waits until it is up.
    pub fn join(mut sender: Context, receiver: Context) -> Self {
        let to = target(&sender, &receiver);
        sender.start_connect(to).unwrap();
        let mut pair = Self { sender, receiver, to };
        while pair.sender.link(to).unwrap().is_none() {
            pair.poll();
            std::thread::sleep(Duration::from_micros(200));
        }
        pair
    }

    /// Polls both ends.
    #[inline]
    pub fn poll(&mut self) {
        self.sender.poll();
        self.receiver.poll();
    }

    /// Injects eight bytes, polling for as long as the queue is full.
    #[inline]
    pub fn inject(&mut self, tag: Tag) {
        while let Err(error) = self.sender.inject(self.to, &[0; 8]).tag(tag).post() {
            assert_eq!(error.kind(), ErrorKind::Full, "{error}");
            self.poll();
        }
    }

    /// Polls until a receive completes, and returns its buffer.
    #[inline]
    pub fn received(&mut self) -> Buffer {
        loop {
            if let Some(done) = self.receiver.take_rx() {
                done.result.unwrap();
                return done.buffer.unwrap();
            }
            self.poll();
        }
    }
}
