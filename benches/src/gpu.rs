//! `--use_cuda`: where a side's buffers come from, and the tests that can use them.

use anyhow::{Result, ensure};
use weftline::{CudaMemory, Memory};

use crate::loops::{Operation, Test};
use crate::plan::Plan;

/// Makes memory of a length on the device with a number.
pub type Allocate = fn(usize, usize) -> Result<Memory>;

#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    pub number: usize,
    pub allocate: Allocate,
}

impl Gpu {
    pub fn cuda(number: usize) -> Self {
        Self { number, allocate: |gpu, len| Ok(Memory::on_device(CudaMemory::allocate(gpu, len)?)) }
    }

    pub fn memory(self, len: usize) -> Result<Memory> {
        (self.allocate)(self.number, len)
    }
}

/// Refuses a test in which the CPU handles the bytes.
pub fn check(plan: &Plan, test: &Test) -> Result<()> {
    let name = test.name;
    ensure!(
        test.operation != Operation::Atomic && !matches!(name, "write_lat" | "notify_lat"),
        "--use_cuda does not apply to {name}, whose bytes must be the host's; drop it"
    );
    ensure!(
        !(plan.verify || plan.manner.touch || plan.unreliable),
        "--verify, --touch and --unreliable need the host's memory; drop them, or --use_cuda"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::{io, thread};

    use weftline::DeviceMemory;

    use super::*;
    use crate::args::{Args, Mode};
    use crate::channel::Listener;
    use crate::session;

    /// For each side's device, the bytes copied in and out.
    static COPIED: [[AtomicUsize; 2]; 2] = [const { [const { AtomicUsize::new(0) }; 2] }; 2];

    struct Mock(usize, usize);

    impl DeviceMemory for Mock {
        fn size(&self) -> usize {
            self.1
        }

        fn copy_in(&self, _: usize, bytes: &[u8]) -> io::Result<()> {
            COPIED[self.0][0].fetch_add(bytes.len(), Relaxed);
            Ok(())
        }

        fn copy_out(&self, _: usize, out: &mut [u8]) -> io::Result<()> {
            COPIED[self.0][1].fetch_add(out.len(), Relaxed);
            Ok(())
        }
    }

    fn side(line: &str) -> (Args, Mode) {
        let (mut args, mode) = Args::from_words(line.split(' '), None).unwrap();
        args.allocate = Some(|gpu, len| Ok(Memory::on_device(Mock(gpu, len))));
        (args, mode)
    }

    #[test]
    fn every_byte_leaves_one_device_and_enters_the_other() {
        let tests =
            [("send_bw", 1), ("tag_lat", 1), ("write_bw", 1), ("read_bw", 0), ("read_lat", 0)];
        for ((test, source), size) in tests.into_iter().flat_map(|it| [(it, 64), (it, 20_000)]) {
            let listener = Listener::bind(Some([127, 0, 0, 1].into()), 0).unwrap();
            let port = listener.address().unwrap().port();
            let server = thread::spawn(move || {
                let (args, _) = side("weft serve --use_cuda 0");
                session::run_server(listener.accept(None, args.timeout())?, &args, None, None)
            });
            let flags = format!("-s {size} -n 20 --transport tcp --use_cuda 1 -p {port}");
            let (args, Mode::Client(plan, host)) = side(&format!("weft {test} {flags} 127.0.0.1"))
            else {
                panic!("a host makes a client")
            };
            session::call(&args, &plan, &host).unwrap();
            server.join().unwrap().unwrap();
            let copied = COPIED.each_ref().map(|it| it.each_ref().map(|it| it.swap(0, Relaxed)));
            let least = copied[source][1].min(copied[1 - source][0]);
            assert!(least >= 20 * size, "{test} at {size}: {copied:?}");
        }
    }
}
