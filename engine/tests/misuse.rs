//! Misuse that must not compile.
//!
//! Each program in `misuse/` compiles as it is, and fails with one error code under `--cfg misuse`.
//! Only the code is compared, so the compiler's wording is free to change.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// The builds of the engine that lie beside this test, the newest first.
fn libraries() -> Vec<PathBuf> {
    let files = std::fs::read_dir(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
    let mut paths: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    paths.retain(|path| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("libweftline-") && name.ends_with(".rlib")
    });
    paths.sort_by_key(|path| std::cmp::Reverse(path.metadata().and_then(|it| it.modified()).ok()));
    paths
}

fn check(program: &str, library: &Path, flags: &[&str]) -> Output {
    Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "--error-format=short"])
        .args(["--out-dir", env!("CARGO_TARGET_TMPDIR")])
        .arg(format!("-Ldependency={}", library.parent().unwrap().display()))
        .arg(format!("--extern=weftline={}", library.display()))
        .arg(format!("{}/tests/misuse/{program}.rs", env!("CARGO_MANIFEST_DIR")))
        .args(flags)
        .output()
        .expect("rustc runs")
}

#[track_caller]
fn assert_rejected(program: &str, code: &str) {
    let mut complaints = Vec::new();
    // Some may be another compiler's, or be left from other dependencies.
    let library = libraries().into_iter().find(|library| {
        let output = check(program, library, &[]);
        complaints.push(String::from_utf8_lossy(&output.stderr).into_owned());
        output.status.success()
    });
    let library =
        library.unwrap_or_else(|| panic!("the proper use does not compile: {complaints:#?}"));

    let errors = String::from_utf8(check(program, &library, &["--cfg=misuse"]).stderr).unwrap();
    let codes: Vec<_> =
        errors.split("error[").skip(1).filter_map(|rest| rest.split(']').next()).collect();
    assert!(
        !codes.is_empty() && codes.iter().all(|found| *found == code),
        "expected {code}: {errors}"
    );
}

#[test]
fn a_context_cannot_move_to_another_thread() {
    assert_rejected("move_context", "E0277");
}

#[test]
fn a_context_cannot_be_shared_with_another_thread() {
    assert_rejected("share_context", "E0277");
}

#[test]
fn a_buffer_cannot_be_changed_while_it_is_sent() {
    assert_rejected("change_sent_buffer", "E0382");
}

#[test]
fn a_buffer_cannot_be_read_while_it_is_received_into() {
    assert_rejected("read_posted_buffer", "E0505");
}

#[test]
fn a_shared_buffer_cannot_be_received_into() {
    assert_rejected("receive_into_shared", "E0277");
}

#[test]
fn a_windows_memory_cannot_be_borrowed() {
    assert_rejected("borrow_window", "E0608");
}

#[test]
fn a_gather_list_cannot_be_received_into() {
    assert_rejected("receive_into_gather", "E0277");
}

#[test]
fn a_scope_cannot_borrow_what_ends_before_it() {
    assert_rejected("scope_local", "E0716");
}

#[test]
fn a_slice_cannot_be_read_while_a_scope_fills_it() {
    assert_rejected("scope_peek", "E0502");
}

#[test]
fn a_scopes_context_cannot_be_replaced() {
    assert_rejected("scope_replace", "E0596");
}

#[test]
fn two_scopes_cannot_be_swapped() {
    assert_rejected("scope_swap", "E0521");
}
