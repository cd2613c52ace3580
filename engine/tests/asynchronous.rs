//! The asynchronous layer: each kind of future, dropping them, sleeping drivers, and handles.

#[macro_use]
mod harness;

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{self, Poll};
use std::thread;

use harness::*;
use tokio::task::{LocalSet, spawn_local};
use weftline::asynchronous::{AsyncContext, Handle, Submitted};

suite! {
    real_fabrics: [
        every_kind_of_operation_can_be_awaited,
        a_full_context_makes_posts_wait,
        a_dropped_receive_is_cancelled_or_hands_its_message_on,
        a_dropped_send_goes_on_and_frees_its_buffer,
        a_claimed_completion_gets_past_a_flood_of_unclaimed_ones,
        messages_of_dropped_receives_are_bounded,
        a_request_with_no_completion_to_come_is_an_error,
        waits_on_a_peer_end_when_it_goes,
        a_post_from_another_task_rouses_a_sleeping_driver,
        a_count_from_another_thread_reaches_a_sleeping_driver,
        any_executor_can_drive_a_context,
        threads_post_through_a_handle_and_lose_no_wake_up,
        a_dropped_submission_cancels_its_receive,
        every_submission_ends_when_its_context_goes,
    ],
}

const TAG: Tag = Tag(1);

/// A context that sleeps, and its handle for itself. It would sleep for long if it missed a wake-up.
fn lone(builder: Builder) -> (AsyncContext, Peer) {
    let context = open_one(builder.waiting(Waiting::Sleep).timeout(PATIENCE * 32));
    let myself = context.endpoint().insert(&context.endpoint().address()).unwrap();
    (AsyncContext::new(context), myself)
}

fn on_tokio<T>(main: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let limited = async { tokio::time::timeout(PATIENCE, main).await.expect("the test hangs") };
    LocalSet::new().block_on(&runtime, limited)
}

fn drive<T>(context: &AsyncContext, main: impl Future<Output = T>) -> T {
    on_tokio(context.run_on_tokio(main)).unwrap()
}

fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut task::Context::from_waker(task::Waker::noop()))
}

async fn inject(context: &AsyncContext, peer: Peer, tag: Tag, bytes: &[u8]) {
    context.retry(|it| it.inject(peer, bytes).tag(tag).post()).await.unwrap();
}

async fn receive(context: &AsyncContext, tag: Tag, len: usize) -> Completion {
    let done = context.post_with(vec![0; len], |it, buffer| it.recv(tag, buffer).user(7).post());
    done.await.unwrap().ok().unwrap()
}

/// Runs `main` while another thread's `block_on` drives a context, which is dropped afterwards.
fn with_owner(builder: Builder, main: impl FnOnce(Handle, Peer)) {
    let (tell, told) = std::sync::mpsc::channel();
    let owner = thread::spawn(move || {
        let (context, myself) = lone(builder);
        tell.send((context.handle(), myself)).unwrap();
        context.block_on(receive(&context, Tag(u64::MAX), 0));
    });
    let (handle, myself) = told.recv().unwrap();
    main(handle.clone(), myself);
    drop(handle.post(move |it| it.send(myself, vec![]).tag(Tag(u64::MAX)).post()).unwrap());
    owner.join().unwrap();
}

fn submit_receive(handle: &Handle, tag: Tag) -> Result<Submitted, Refused> {
    handle.post_with(vec![0; 8], move |it, buffer| it.recv(tag, buffer).post())
}

fn every_kind_of_operation_can_be_awaited(fabric: Fabric) {
    let Pair { a, b, to_b, .. } =
        Pair::open(fabric.builder(A).waiting(Waiting::Sleep), fabric.builder(B));
    let (a, b) = (AsyncContext::new(a), AsyncContext::new(b));
    b.with(|it| it.set_waiting(Waiting::SpinThenSleep(Duration::from_micros(20))));
    on_tokio(async {
        for context in [a.clone(), b.clone()] {
            spawn_local(async move { context.run_on_tokio(std::future::pending::<()>()).await });
        }
        assert_eq!(a.connect(to_b).await.unwrap().transport, fabric.transport());

        let b_too = b.clone();
        let received = spawn_local(async move { receive(&b_too, TAG, LONG).await });
        let send =
            a.post_with(pattern(1, LONG), |it, buffer| it.send(to_b, buffer).tag(TAG).post());
        assert_eq!(send.await.unwrap().ok().unwrap().kind, Kind::Send);
        let received = received.await.unwrap();
        assert_bytes(received.data(), &pattern(1, LONG));
        assert_eq!(received.user, 7);

        let options = WindowOptions::new(Rights::ALL).counters(1);
        let window = b.with(|it| it.allocate_window(64, options)).unwrap();
        let remote = a.with(|it| it.attach(to_b, &window.key())).unwrap();
        let (a_too, five) = (a.clone(), 5_u64.to_ne_bytes().to_vec());
        let write = spawn_local(async move {
            a_too.post_with(five, |it, buffer| it.write(remote, 8, buffer).notify(0).post()).await
        });
        assert_eq!(b.wait_counter(&window.counter(0).unwrap(), 1).await.unwrap(), 1);
        write.await.unwrap().unwrap().ok().unwrap();

        let add = a.post(|it| it.fetch_atomic(remote, 8, AtomicOp::Add, 2_u64).immediate(9).post());
        assert_eq!(add.await.unwrap().fetched::<u64>().unwrap(), 5);
        let event = b.next_completion().await;
        assert_eq!((event.kind, event.immediate), (Kind::RemoteAtomic, Some(9)));
        let read = a.post_with(vec![0; 8], |it, buffer| it.read(remote, 8, buffer).post());
        assert_eq!(read.await.unwrap().data(), 7_u64.to_ne_bytes());

        let kind = |done: Result<Completion>| done.unwrap().ok().unwrap().kind;
        assert_eq!(kind(a.post(|it| it.flush(to_b)).await), Kind::Flush);
        assert_eq!(kind(b.post(|it| it.close_window(&window)).await), Kind::CloseWindow);
        assert_eq!(kind(a.post(|it| it.disconnect(to_b)).await), Kind::Disconnect);
    });
}

fn a_full_context_makes_posts_wait(fabric: Fabric) {
    let (context, myself) = lone(fabric.builder(A).tx_depth(2).rx_depth(2));
    let heard = drive(&context, async {
        let tasks = (0..20_u8).map(|number| {
            let context = context.clone();
            spawn_local(async move {
                let send = |it: &mut Context, buffer| it.send(myself, buffer).tag(TAG).post();
                context.post_with(vec![number], send).await.unwrap().ok().unwrap();
                receive(&context, TAG, 1).await.data()[0]
            })
        });
        let mut heard = Vec::new();
        for task in tasks.collect::<Vec<_>>() {
            heard.push(task.await.unwrap());
        }
        heard.sort();
        heard
    });
    assert_eq!(heard, (0..20).collect::<Vec<_>>());
}

fn a_dropped_receive_is_cancelled_or_hands_its_message_on(fabric: Fabric) {
    let (context, myself) = lone(fabric.builder(A));
    let pool = context.with(|it| it.pool(1, LONG)).unwrap();
    let post = |user| {
        let buffer = pool.take().expect("the last buffer has come back");
        context.wait(context.with(|it| it.recv(TAG, buffer).user(user).post()).unwrap())
    };
    drive(&context, async {
        assert!(tokio::time::timeout(MOMENT, post(1)).await.is_err());
        inject(&context, myself, TAG, b"next").await;
        assert_eq!(receive(&context, TAG, 8).await.data(), b"next");

        let matched = post(2);
        inject(&context, myself, TAG, b"kept").await;
        inject(&context, myself, Tag(2), b"").await;
        receive(&context, Tag(2), 0).await;
        drop(matched);
        let done = context.next_completion().await;
        assert_eq!((done.user, done.data()), (2, &b"kept"[..]));
        drop(done);

        // This one has matched, and its bytes have yet to move.
        let send = context.with(|it| it.send(myself, pattern(2, LONG)).tag(TAG).post()).unwrap();
        drop(context.wait(send));
        context.until(|it| it.peek(TAG)).await.unwrap();
        drop(post(3));
        let done = context.next_completion().await;
        assert_eq!(done.user, 3);
        assert_bytes(done.data(), &pattern(2, LONG));
        drop(done);

        let kept = post(4);
        assert!(kept.cancel());
        assert_eq!(kept.await.unwrap().result.unwrap_err().kind(), ErrorKind::Cancelled);
    });
}

fn a_dropped_send_goes_on_and_frees_its_buffer(fabric: Fabric) {
    let (context, myself) = lone(fabric.builder(A));
    let pool = context.with(|it| it.pool(1, LONG)).unwrap();
    let send = |it: &mut Context, buffer| it.send(myself, buffer).tag(TAG).post();
    assert!(poll_once(&mut pin!(context.post_with(pool.take().unwrap(), send))).is_pending());
    assert_eq!(pool.available(), 0);
    drive(&context, async {
        assert_eq!(receive(&context, TAG, LONG).await.len, LONG);
        context.until(|_| Ok(pool.take())).await.unwrap();
    });
    assert!(poll_once(&mut pin!(context.next_completion())).is_pending());
}

fn a_claimed_completion_gets_past_a_flood_of_unclaimed_ones(fabric: Fabric) {
    const FLOOD: u32 = 1100;
    let (context, myself) = lone(fabric.builder(A));
    let pool = context.with(|it| it.pool(FLOOD as usize, 4)).unwrap();
    drive(&context, async {
        context.retry(|it| it.recv_many(TAG, &pool).post()).await.unwrap();
        for number in 0..FLOOD {
            inject(&context, myself, TAG, &number.to_le_bytes()).await;
        }
        inject(&context, myself, Tag(2), b"past").await;
        assert_eq!(receive(&context, Tag(2), 8).await.data(), b"past");
        assert_eq!(context.with(|it| it.report().completions), FLOOD as usize - 1024);
        for number in 0..FLOOD {
            assert_eq!(context.next_completion().await.data(), number.to_le_bytes());
        }
    });
}

fn messages_of_dropped_receives_are_bounded(fabric: Fabric) {
    const DEPTH: usize = 4;
    const KEPT: usize = 1024 + DEPTH;
    let (context, myself) = lone(fabric.builder(A).rx_depth(DEPTH));
    let post = || context.with(|it| it.recv(TAG, vec![0; 8]).post());
    drive(&context, async {
        for number in 0..KEPT + DEPTH {
            inject(&context, myself, TAG, &number.to_le_bytes()).await;
        }
        inject(&context, myself, Tag(2), b"last").await;
        receive(&context, Tag(2), 8).await;
        // Each is dropped only when the next has taken the place that it freed.
        let (mut earlier, mut posted) = (None, 0);
        while let Ok(request) = post() {
            posted += 1;
            assert!(posted <= KEPT + 2, "dropped receives pile up");
            drop(earlier.take());
            earlier = Some(context.wait(request));
        }
        drop(earlier);
        assert!(posted >= KEPT && post().unwrap_err().is_full());
        let mut heard = Vec::new();
        for _ in 0..posted {
            let done = context.next_completion().await;
            heard.push(usize::from_le_bytes(done.data().try_into().unwrap()));
        }
        heard.sort_unstable();
        assert_eq!(heard, Vec::from_iter(0..posted));
        assert_eq!(receive(&context, TAG, 8).await.data(), posted.to_le_bytes());
    });
}

fn a_request_with_no_completion_to_come_is_an_error(fabric: Fabric) {
    let (context, myself) = lone(fabric.builder(A));
    drive(&context, async {
        let silent = context.post(|it| it.send(myself, vec![1]).silent().post()).await;
        assert_names(&silent.unwrap_err(), &["silent", "retry"]);
        let flush = context.with(|it| it.flush(myself)).unwrap();
        let first = context.wait(flush);
        assert_names(&context.wait(flush).await.unwrap_err(), &["has a future already"]);
        first.await.unwrap().ok().unwrap();
        assert_names(&context.wait(flush).await.unwrap_err(), &["taken already"]);
    });
}

fn waits_on_a_peer_end_when_it_goes(fabric: Fabric) {
    let Pair { mut a, b, to_b, .. } = Pair::new(fabric).linked();
    a.set_waiting(Waiting::Sleep);
    let (a, counter) = (AsyncContext::new(a), Counter::new());
    let filter = Filter::tagged(TAG).source(to_b);
    let receive = a.wait(a.with(|it| it.recv(filter, vec![0; 8]).post()).unwrap());
    let mut count = pin!(a.wait_counter_from(to_b, &counter, 1));
    assert!(poll_once(&mut count).is_pending());
    drop(b);
    drive(&a, async {
        assert_lost(&count.await.unwrap_err());
        assert_lost(&receive.await.unwrap().result.unwrap_err());
        while !matches!(a.next_event().await, Event::PeerLost { peer, .. } if peer == to_b) {}
    });
}

fn a_post_from_another_task_rouses_a_sleeping_driver(fabric: Fabric) {
    let (context, myself) = lone(fabric.builder(A));
    let poster = context.clone();
    drive(&context, async {
        spawn_local(async move {
            for number in 0..10 {
                tokio::time::sleep(Duration::from_millis(5)).await;
                poster.with(|it| it.inject(myself, &[number]).tag(TAG).batch().post()).unwrap();
            }
        });
        for number in 0..10 {
            assert_eq!(receive(&context, TAG, 1).await.data(), [number]);
        }
    });
}

fn a_count_from_another_thread_reaches_a_sleeping_driver(fabric: Fabric) {
    let ((context, _), counter) = (lone(fabric.builder(A)), Counter::new());
    thread::scope(|scope| {
        scope.spawn(|| {
            let (other, myself) = lone(fabric.builder(B));
            thread::sleep(MOMENT);
            let send = other.post(|it| it.send(myself, vec![1]).count(&counter).post());
            other.block_on(send).unwrap().ok().unwrap();
        });
        assert_eq!(drive(&context, context.wait_counter(&counter, 1)).unwrap(), 1);
    });
}

fn any_executor_can_drive_a_context(fabric: Fabric) {
    struct Flag(AtomicBool);
    impl task::Wake for Flag {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }
    let (context, myself) = lone(fabric.builder(A));
    let flag = std::sync::Arc::new(Flag(AtomicBool::new(false)));
    let waker = task::Waker::from(flag.clone());
    let mut main = Box::pin(context.run(async {
        inject(&context, myself, TAG, b"any").await;
        receive(&context, TAG, 8).await
    }));
    let done = loop {
        match main.as_mut().poll(&mut task::Context::from_waker(&waker)) {
            Poll::Ready(done) => break done,
            Poll::Pending => assert!(flag.0.swap(false, Relaxed), "it would not be polled again"),
        }
    };
    assert_eq!(done.data(), b"any");
    drop(main);
    assert!(context.into_inner().is_ok());
}

fn threads_post_through_a_handle_and_lose_no_wake_up(fabric: Fabric) {
    fn is_send<T: Send + 'static>(value: T) -> T {
        value
    }
    with_owner(fabric.builder(A).tx_depth(1), |handle, myself| {
        let threads = [1, 2, 3].map(Tag).map(|tag| {
            let handle = handle.clone();
            thread::spawn(move || {
                for number in (0..fabric.scale(300_u64, 10)).map(u64::to_le_bytes) {
                    let send =
                        move |it: &mut Context, buffer| it.send(myself, buffer).tag(tag).post();
                    let mut sent = handle.post_with(number.to_vec(), send).unwrap();
                    sent.wait(PATIENCE).unwrap().ok().unwrap();
                    let mut received = is_send(submit_receive(&handle, tag).unwrap());
                    let done = match number[0] {
                        0 => on_tokio(received),
                        _ => received.wait(PATIENCE),
                    };
                    assert_eq!(done.unwrap().data(), number);
                }
            })
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

fn a_dropped_submission_cancels_its_receive(fabric: Fabric) {
    let (context, myself) = lone(fabric.builder(A));
    let handle = context.handle();
    drive(&context, async {
        drop(submit_receive(&handle, TAG).unwrap());
        let [posted, matched] = [TAG, Tag(2)].map(|tag| submit_receive(&handle, tag).unwrap());
        inject(&context, myself, Tag(2), b"kept").await;
        inject(&context, myself, Tag(3), b"").await;
        submit_receive(&handle, Tag(3)).unwrap().await.unwrap();
        drop((posted, matched));
        assert_eq!(context.next_completion().await.data(), b"kept");
        inject(&context, myself, TAG, b"next").await;
        assert_eq!(receive(&context, TAG, 8).await.data(), b"next");
    });
}

fn every_submission_ends_when_its_context_goes(fabric: Fabric) {
    let (context, myself) = lone(fabric.builder(A));
    let handle = context.handle();
    let mut posted = submit_receive(&handle, TAG).unwrap();
    drive(&context, handle.post(move |it| it.flush(myself)).unwrap()).unwrap();
    assert_eq!(posted.wait(Duration::ZERO).unwrap_err().error.kind(), ErrorKind::TimedOut);

    let mut waiting: Vec<_> = (0..1024).map(|_| submit_receive(&handle, TAG).unwrap()).collect();
    let refused = submit_receive(&handle, TAG).unwrap_err();
    assert!(refused.is_full() && refused.buffer.is_some());
    drop(context);
    waiting.push(submit_receive(&handle, TAG).unwrap());

    assert_eq!(posted.wait(PATIENCE).unwrap_err().error.kind(), ErrorKind::OutcomeUnknown);
    assert_names(&posted.wait(PATIENCE).unwrap_err(), &["taken already"]);
    for mut submitted in waiting {
        let refused = submitted.wait(PATIENCE).unwrap_err();
        assert_eq!((refused.error.kind(), refused.buffer.unwrap().len()), (ErrorKind::NotSent, 8));
    }
}
