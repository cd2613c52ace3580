//! One side of a test between two processes, and what the kernel says that a process holds.

use std::ops::Range;

use crate::harness::*;

/// How `/proc` names every file that the engine shares.
pub const FILE_NAME: &str = "/memfd:weftline-";

pub struct Side {
    pub context: Context,
    pub peer: Peer,
}

impl Side {
    /// Opens an endpoint, swaps its address for the other side's, and makes the link.
    pub fn meet(builder: Builder, channel: &mut Channel) -> Self {
        let mut context = open_one(builder);
        channel.say(context.endpoint().address());
        let peer = context.endpoint().insert(&channel.hear()).unwrap();
        context.link_up(0, peer).unwrap();
        let mut side = Self { context, peer };
        side.keep_step(channel);
        side
    }

    /// Polls until the other side has come to its own call of this.
    #[track_caller]
    pub fn keep_step(&mut self, channel: &mut Channel) {
        channel.say("step");
        assert_eq!(self.hear(channel), "step");
    }

    /// Polls until the other side says something.
    #[track_caller]
    pub fn hear(&mut self, channel: &mut Channel) -> String {
        self.context.until_some("the other process speaks", |_| channel.try_hear())
    }

    /// Attaches the window whose key the other side says next, and trades the key.
    pub fn attach(&mut self, channel: &mut Channel) -> RemoteWindow {
        let key = self.hear(channel).parse().unwrap();
        let remote = self.context.attach(self.peer, &key).unwrap();
        self.context.until_some("the key is traded", |it| it.window_info(remote).unwrap());
        remote
    }
}

/// This process's mappings of shared files, and whether each is writable.
pub fn mappings() -> Vec<(Range<usize>, bool)> {
    let parse = |line: &str| {
        let (range, rest) = line.split_once(' ').unwrap();
        let (start, end) = range.split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (start..end, rest.starts_with("rw"))
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(FILE_NAME)).map(parse).collect()
}

/// How many mappings this process has of shared files that it does not hold open.
pub fn borrowed_mappings() -> usize {
    let ours: Vec<_> = descriptors().iter().flat_map(std::fs::read_link).collect();
    let is_ours = |line: &str| ours.iter().any(|name| line.ends_with(name.to_str().unwrap()));
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(FILE_NAME) && !is_ours(line)).count()
}

/// The paths under `/proc` of this process's shared files.
pub fn descriptors() -> Vec<String> {
    let entries = std::fs::read_dir(format!("/proc/{}/fd", std::process::id())).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path().to_str().unwrap().to_owned());
    let is_shared = |path: &String| {
        std::fs::read_link(path).is_ok_and(|it| it.to_string_lossy().starts_with(FILE_NAME))
    };
    paths.filter(is_shared).collect()
}

/// Asserts that a message gets from A to B, from this kind of buffer.
#[track_caller]
pub fn assert_carries(pair: &mut Pair, backing: Backing, len: usize) {
    let send = pair.send(Tag(1), backing.buffer(&pair.a, &pattern(len, len)));
    assert_bytes(pair.receive(Tag(1), len).data(), &pattern(len, len));
    pair.finish(A, send);
}
