//! Faults that change a whole machine, which only the guest of `scripts/rxe-vm` may suffer.

use super::shell;

/// Commands that have been run in the guest, and are undone when this is dropped.
pub struct Change(String);

impl Change {
    #[track_caller]
    pub fn make(script: &str, undo: &str) -> Self {
        let mounts = std::fs::read_to_string("/proc/mounts").unwrap();
        assert!(
            mounts.lines().any(|line| line.starts_with("job /run/job 9p ")),
            "this test changes its machine; run it under scripts/rxe-vm, or pass --skip guest::"
        );
        shell(script);
        Self(undo.to_owned())
    }

    /// Every packet on these interfaces vanishes. RDMA takes `veth0` and `veth1`, and TCP `lo`.
    #[track_caller]
    pub fn lose_packets(interfaces: &[&str]) -> Self {
        let batch = |verb: &str, rest: &str| {
            let lines = interfaces.iter().map(|name| format!("qdisc {verb} dev {name} root{rest}"));
            format!("echo '{}' | tc -batch -", lines.collect::<Vec<_>>().join("\n"))
        };
        Self::make(&batch("add", " netem loss 100%"), &batch("delete", ""))
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        let undone = std::panic::catch_unwind(|| shell(&self.0));
        assert!(undone.is_ok() || std::thread::panicking(), "the change was not undone");
    }
}
