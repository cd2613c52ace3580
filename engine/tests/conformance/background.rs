//! Windows that the engine serves on its own thread, while the target's threads never poll.

use crate::harness::*;
use crate::notifications::{SIZES, await_count, methods, part};

suite! {
    unsimulated: [
        puts_gets_atomics_and_notifications_finish_while_the_target_computes,
        the_background_takes_no_messages_and_leaves_routing_alone,
        run_changes_its_windows_and_takes_their_events,
        a_panic_in_run_reaches_the_caller_and_serving_goes_on,
        a_closed_background_window_is_stale_and_gives_its_memory_back,
        dropping_the_background_fails_its_origins_and_no_other_link,
        a_second_start_is_refused,
    ],
}

/// An origin, and a target that has opened no context of its own.
pub struct Served {
    pub origin: Context,
    pub background: Background,
    peer: Peer,
    target: Endpoint,
}

impl Served {
    pub fn new(fabric: Fabric) -> Self {
        assert!(Simulated::current().is_none(), "it has a thread; list the test as unsimulated");
        let (origin, target) = (open_one(fabric.builder(A)), fabric.builder(B).open().unwrap());
        let peer = origin.endpoint().insert(&target.address()).unwrap();
        Self { origin, background: target.background().unwrap(), peer, target }
    }

    #[track_caller]
    pub fn offer(&mut self, memory: &Memory, options: WindowOptions) -> (Window, RemoteWindow) {
        let window = self.background.window(memory, options).unwrap();
        let remote = self.origin.attach(self.peer, &window.key()).unwrap();
        (window, remote)
    }

    #[track_caller]
    fn read(&mut self, remote: RemoteWindow, offset: u64) -> Result<u8> {
        let posted = self.origin.read(remote, offset, vec![0]).post();
        let read = posted.map_err(|refused| refused.error)?;
        Ok(self.origin.outcome(0, read).ok()?.data()[0])
    }

    /// Polls the origin until a request of the background's ends.
    #[track_caller]
    fn finish_there(&mut self, request: Request) -> Completion {
        let take = move |context: &mut Context| context.take_request(request);
        self.origin.until_some("a change completes", |_| self.background.run(take)).ok().unwrap()
    }
}

fn puts_gets_atomics_and_notifications_finish_while_the_target_computes(fabric: Fabric) {
    let mut served = Served::new(fabric);
    for options in methods(fabric) {
        let memory = Memory::new(vec![0; LONG]);
        let (window, remote) = served.offer(&memory, options);
        let (origin, counter) = (&mut served.origin, window.counter(0).unwrap());
        for (op, operand, old) in [(AtomicOp::Max, 5, 0), (AtomicOp::CompareSwap(5), 9, 5_u32)] {
            let atomic = origin.fetch_atomic(remote, 0, op, operand).notify(0).post().unwrap();
            assert_eq!(origin.finish(0, atomic).fetched::<u32>().unwrap(), old);
        }
        await_count(origin, &counter, 2);
        for len in SIZES {
            counter.reset();
            let bytes = pattern(len, len);
            let write = origin.write(remote, 0, bytes.clone()).notify(0).level(Level::Delivery);
            let write = write.post().unwrap();
            origin.finish(0, write);
            assert_eq!(counter.get(), 1);
            assert_bytes(&part(&memory, 0..len), &bytes);
            let read = origin.read(remote, 0, vec![0; len]).notify(0).post().unwrap();
            assert_bytes(origin.finish(0, read).data(), &bytes);
            await_count(origin, &counter, 2);
        }
        // It wakes from idleness too.
        sleep(MOMENT);
        origin.write(remote, 0, vec![1]).notify(0).post().unwrap();
        let flush = origin.flush_all().unwrap();
        origin.finish(0, flush);
        assert_eq!(counter.get(), 3);
    }
}

fn the_background_takes_no_messages_and_leaves_routing_alone(fabric: Fabric) {
    let sender = fabric.builder(A).contexts(2).open().unwrap();
    let target = fabric.builder(B).open().unwrap();
    let background = target.background().unwrap();
    assert_eq!(target.contexts(), 1);
    assert!(target.token(1).is_err());
    let (mut all, peer) =
        (open_all(&[&sender, &target]), sender.insert(&target.address()).unwrap());

    // If the background counted as an rx context, context 1 would send to it.
    let window = background.window(&Memory::new(vec![7]), Rights::READ).unwrap();
    let remote = all[1].attach(peer, &window.key()).unwrap();
    let read = all[1].read(remote, 0, vec![0]).post().unwrap();
    assert_eq!(all.finish(1, read).data(), [7]);
    let recv = all[2].recv(Tag(1), vec![0]).post().unwrap();
    all[1].send(peer, vec![8]).tag(Tag(1)).post().unwrap();
    assert_eq!(all.finish(2, recv).data(), [8]);

    // Neither the next index nor the one in the window's key reaches it.
    let key = window.key().to_bytes();
    for index in [1, u16::from_le_bytes([key[1], key[2]])] {
        let posted = all[1].send(peer.context(index.into()), vec![9]).tag(Tag(1)).post();
        assert_names(&all.failure(1, posted), &["context"]);
    }
    assert!(!background.run(|context| context.peek(Tag(1)).is_ok_and(|held| held.is_some())));
    let read = all[1].read(remote, 0, vec![0]).post().unwrap();
    assert_eq!(all.finish(1, read).data(), [7]);
}

fn run_changes_its_windows_and_takes_their_events(fabric: Fabric) {
    let mut served = Served::new(fabric);
    let memory = Memory::new(vec![0]);
    let region = memory.clone();
    let window = served.background.run(move |context| {
        let window = context.dynamic_window(WindowOptions::new(Rights::ALL).events()).unwrap();
        context.add_region(&window, 100, &region).unwrap();
        let raise = context.resize_counters(&window, 2).unwrap();
        context.finish(0, raise);
        window
    });
    let remote = served.origin.attach(served.peer, &window.key()).unwrap();
    served.origin.write(remote, 100, vec![5]).notify(1).post().unwrap();
    await_count(&mut served.origin, &window.counter(1).unwrap(), 1);
    let event =
        served.origin.until_some("an event comes", |_| served.background.run(Context::take_rx));
    assert_eq!((event.kind, event.offset()), (Kind::RemoteWrite, Some(100)));

    let (removal, _window) =
        served.background.run(move |context| (context.remove_region(&window, 100), window));
    served.finish_there(removal.unwrap());
    assert_eq!(served.read(remote, 100).unwrap_err().kind(), ErrorKind::Access);
    assert_eq!(memory.into_buffer().unwrap().into_vec(), [5]);
}

fn a_panic_in_run_reaches_the_caller_and_serving_goes_on(fabric: Fabric) {
    let mut served = Served::new(fabric);
    let (_window, remote) = served.offer(&Memory::new(vec![1]), Rights::READ.into());
    let job = || served.background.run::<()>(|_| std::panic::resume_unwind(Box::new(7_u8)));
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(job)).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&7_u8));
    assert_eq!(served.read(remote, 0).unwrap(), 1);
}

fn a_closed_background_window_is_stale_and_gives_its_memory_back(fabric: Fabric) {
    let mut served = Served::new(fabric);
    let memory = Memory::new(vec![1]);
    let (window, remote) = served.offer(&memory, Rights::READ.into());
    let (dropped, to_dropped) = served.offer(&Memory::new(vec![2]), Rights::READ.into());
    assert_eq!(served.read(remote, 0).unwrap(), 1);

    let key = window.key();
    let close = served.background.run(move |context| context.close_window(&window)).unwrap();
    assert_eq!(served.finish_there(close).kind, Kind::CloseWindow);
    assert_eq!(memory.into_buffer().unwrap().into_vec(), [1]);
    for stale in [remote, served.origin.attach(served.peer, &key).unwrap()] {
        assert_eq!(served.read(stale, 0).unwrap_err().kind(), ErrorKind::Access);
    }

    assert_eq!(served.read(to_dropped, 0).unwrap(), 2);
    drop(dropped);
    served.origin.until("the origin is told", |origin| origin.window_info(to_dropped).is_err());
}

fn dropping_the_background_fails_its_origins_and_no_other_link(fabric: Fabric) {
    let mut pair = Pair::new(fabric).linked();
    let (background, memory) = (pair.b.endpoint().background().unwrap(), Memory::new(vec![1]));
    let window = background.window(&memory, Rights::ALL).unwrap();
    let remote = pair.a.attach(pair.to_b, &window.key()).unwrap();
    assert_eq!(pair.read(remote, 0, 1), [1]);

    drop(background);
    let posted = pair.a.write(remote, 0, vec![2]).level(Level::Delivery).post();
    pair.failure(A, posted);
    if let Ok(again) = pair.a.attach(pair.to_b, &window.key()) {
        let posted = pair.a.read(again, 0, vec![0]).post();
        pair.failure(A, posted);
    }
    drop(window);
    assert_eq!(memory.into_buffer().unwrap().into_vec(), [1]);
    pair.assert_carries(8);
}

fn a_second_start_is_refused(fabric: Fabric) {
    let mut served = Served::new(fabric);
    let error = served.target.background().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert_names(&error, &["already started"]);
    let (_window, remote) = served.offer(&Memory::new(vec![1]), Rights::READ.into());
    assert_eq!(served.read(remote, 0).unwrap(), 1);
}
