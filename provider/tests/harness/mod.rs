//! What the provider's tests share: the library where libfabric finds it, and C programs.

#![allow(dead_code, reason = "each test binary uses a part of it")]

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;
use std::{env, fs};

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// A directory for `FI_PROVIDER_PATH`, with the library that was built with this test.
pub fn provider_path() -> PathBuf {
    let built = env::current_exe().unwrap().with_file_name("libweftline_fi.so");
    assert!(built.exists(), "{} is missing; build the tests with cargo", built.display());
    let directory = built.with_file_name("provider");
    fs::create_dir_all(&directory).unwrap();
    match std::os::unix::fs::symlink("../libweftline_fi.so", directory.join("libweftline-fi.so")) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => panic!("cannot link: {error}"),
        _ => directory,
    }
}

/// A command that finds the provider and keeps to `transport`, and listens on loopback.
pub fn command(program: impl AsRef<OsStr>, transport: &str) -> Command {
    let mut command = Command::new(program);
    command.env("FI_PROVIDER_PATH", provider_path()).env("FI_PROVIDER", "weftline");
    command.env("WEFTLINE_TRANSPORT", transport).env("WEFTLINE_LISTEN", "127.0.0.1:0");
    command.env("FI_LOG_LEVEL", "warn");
    if transport == "verbs" {
        let devices = env::var("WEFT_TEST_DEVICES").expect("WEFT_TEST_DEVICES names a device");
        command.env("WEFTLINE_DEVICE", devices.split(',').next().unwrap());
    }
    command
}

/// Runs a command that must succeed, and returns what it printed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [out, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {}\n{out}{log}", output.status);
    out.into_owned()
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|it| it.modified()).ok()
}

/// Compiles `source`, a path within this package, unless that was done since it or a header last changed.
/// `flags` come last, so they may name libraries.
pub fn compile(compiler: &str, source: &str, flags: &[&str]) -> PathBuf {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (source, include) = (Path::new(PACKAGE).join(source), Path::new(PACKAGE).join("include"));
    let mut hasher = DefaultHasher::new();
    (compiler, &source, flags).hash(&mut hasher);
    let name = format!("{}-{:016x}", source.file_stem().unwrap().display(), hasher.finish());
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);

    let folders = [source.parent().unwrap(), &include.join("rdma")].map(fs::read_dir);
    let files = folders.into_iter().flat_map(Result::unwrap).map(|entry| entry.unwrap().path());
    let inputs = files.filter(|path| *path == source || path.extension() == Some("h".as_ref()));
    let newest = inputs.filter_map(|path| modified(&path)).max();
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    if modified(&program) > newest {
        return program;
    }
    // Another process may be running the old one, or making the new one too.
    let draft = program.with_extension(process::id().to_string());
    fs::create_dir_all(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut command = Command::new(compiler);
    command.args(["-Wall", "-Wextra", "-Werror", "-I"]).arg(include).arg(&source);
    let output = command.arg("-o").arg(&draft).args(flags).output();
    let output =
        output.unwrap_or_else(|error| panic!("cannot run {compiler}: {error}; install it"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    fs::rename(draft, &program).unwrap();
    program
}
