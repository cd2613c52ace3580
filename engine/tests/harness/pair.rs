//! Two endpoints of one context each, which know each other.

use weftline::{
    Buffer, Builder, Completion, Context, Envelope, Filter, Memory, Peer, RemoteWindow, Request,
    Rights, Tag, Window,
};

use super::{A, B, Drive, Fabric, assert_bytes, open_one, pattern, window_memory};

pub struct Pair {
    pub a: Context,
    pub b: Context,
    /// B's handle for A.
    pub to_a: Peer,
    /// A's handle for B.
    pub to_b: Peer,
}

impl Drive for Pair {
    fn contexts(&mut self) -> impl Iterator<Item = &mut Context> {
        [&mut self.a, &mut self.b].into_iter()
    }
}

impl Pair {
    /// A pair whose link is not made yet.
    pub fn new(fabric: Fabric) -> Self {
        Self::open(fabric.builder(A), fabric.builder(B))
    }

    #[track_caller]
    pub fn open(a: Builder, b: Builder) -> Self {
        let (a, b) = (open_one(a), open_one(b));
        let to_a = b.endpoint().insert(&a.endpoint().address()).unwrap();
        let to_b = a.endpoint().insert(&b.endpoint().address()).unwrap();
        Self { a, b, to_a, to_b }
    }

    /// Makes the link, and waits until both sides have it.
    #[track_caller]
    pub fn linked(mut self) -> Self {
        self.link_up(A, self.to_b).unwrap();
        self.link_up(B, self.to_a).unwrap();
        self
    }

    /// Posts a send from A to B.
    #[track_caller]
    pub fn send(&mut self, tag: Tag, buffer: impl Into<Buffer>) -> Request {
        self.insist(buffer, |pair, buffer| pair.a.send(pair.to_b, buffer).tag(tag).post())
    }

    /// Posts a receive on B.
    #[track_caller]
    pub fn recv(&mut self, filter: impl Into<Filter>, len: usize) -> Request {
        self.b.recv(filter, vec![0; len]).post().unwrap()
    }

    /// Posts a receive on B, and waits for it to succeed.
    #[track_caller]
    pub fn receive(&mut self, filter: impl Into<Filter>, len: usize) -> Completion {
        let request = self.recv(filter, len);
        self.finish(B, request)
    }

    /// Waits until B holds an unmatched message.
    #[track_caller]
    pub fn arrival(&mut self, filter: impl Into<Filter>) -> Envelope {
        let filter = filter.into();
        self.until_some("a message arrives", |pair| pair.b.peek(filter).unwrap())
    }

    /// Asserts that a message of `len` bytes gets from A to B.
    #[track_caller]
    pub fn assert_carries(&mut self, len: usize) {
        let (tag, bytes) = (Tag(0xca44), pattern(len, len));
        let send = self.send(tag, bytes.clone());
        assert_bytes(self.receive(tag, len).data(), &bytes);
        self.finish(A, send);
    }

    /// A window on B that holds `bytes`, and A's handle for it. The key is not traded yet.
    #[track_caller]
    pub fn window(&mut self, bytes: Vec<u8>, rights: Rights) -> (Window, RemoteWindow) {
        let window = self.b.window(&window_memory(&self.b, bytes), rights).unwrap();
        let remote = self.a.attach(self.to_b, &window.key()).unwrap();
        (window, remote)
    }

    /// As [`window`](Self::window), with the key traded.
    #[track_caller]
    pub fn attached(&mut self, bytes: Vec<u8>, rights: Rights) -> (Window, RemoteWindow) {
        let (window, remote) = self.window(bytes, rights);
        self.until_some("the key is traded", |pair| pair.a.window_info(remote).unwrap());
        (window, remote)
    }

    #[track_caller]
    pub fn read(&mut self, remote: RemoteWindow, offset: u64, len: usize) -> Vec<u8> {
        let read =
            self.insist(vec![0; len], |pair, buffer| pair.a.read(remote, offset, buffer).post());
        self.finish(A, read).data().to_vec()
    }

    #[track_caller]
    pub fn write(
        &mut self,
        remote: RemoteWindow,
        offset: u64,
        bytes: impl Into<Buffer>,
    ) -> Completion {
        let write = self.insist(bytes, |pair, buffer| pair.a.write(remote, offset, buffer).post());
        self.finish(A, write)
    }
}
