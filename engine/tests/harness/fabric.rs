//! The fabrics that the tests run on, and endpoints on them.

use std::net::Ipv4Addr;
use std::time::Duration;

use weftline::{Builder, Context, Endpoint, Transport};

use super::PATIENCE;

/// The side that usually sends, reads and writes.
pub const A: usize = 0;
/// The side that usually receives and offers windows.
pub const B: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    Tcp,
    /// The devices in `WEFT_TEST_DEVICES`, perhaps on an emulated CPU.
    Verbs,
}

impl Fabric {
    pub fn transport(self) -> Transport {
        match self {
            Self::Tcp => Transport::Tcp,
            Self::Verbs => Transport::Verbs,
        }
    }

    /// Settings that allow this fabric alone.
    pub fn builder(self, side: usize) -> Builder {
        self.mixed(side).transports([self.transport()])
    }

    /// Settings that allow every transport, with this fabric's device if it has one.
    ///
    /// The timeout is longer than any test waits, so that it cannot stand in for a prompt failure.
    pub fn mixed(self, side: usize) -> Builder {
        let builder = Endpoint::builder().listen((Ipv4Addr::LOCALHOST, 0)).timeout(PATIENCE * 2);
        match self.device(side) {
            Some(device) => builder.device(device),
            None => builder,
        }
    }

    pub fn device(self, side: usize) -> Option<String> {
        (self == Self::Verbs).then(|| {
            let names = std::env::var("WEFT_TEST_DEVICES")
                .expect("WEFT_TEST_DEVICES must name one or two RDMA devices, as in rxe0,rxe1");
            names.split(',').cycle().nth(side).unwrap().to_owned()
        })
    }

    /// A count or a size: `emulated` where the CPU may be a hundred times slower.
    pub fn scale<T>(self, native: T, emulated: T) -> T {
        if self == Self::Verbs { emulated } else { native }
    }

    /// A timeout that a test can wait out, and that a live peer on a busy host still meets.
    pub fn short_timeout(self) -> Duration {
        Duration::from_millis(self.scale(800, 1500))
    }
}

/// Opens an endpoint and its first context.
#[track_caller]
pub fn open_one(builder: Builder) -> Context {
    builder.open().unwrap().token(0).unwrap().open().unwrap()
}

/// Opens every context of each endpoint on this thread, in order.
#[track_caller]
pub fn open_all(endpoints: &[&Endpoint]) -> Vec<Context> {
    let tokens = endpoints.iter().flat_map(|it| (0..it.contexts()).map(|index| it.token(index)));
    tokens.map(|token| token.unwrap().open().unwrap()).collect()
}
