//! `CudaMemory`. What can be checked depends on whether the host has NVIDIA's driver, and the test
//! says which it did.

#![cfg(feature = "cuda")]

use std::path::Path;
use std::time::Duration;

use weftline::{CudaMemory, Endpoint, ErrorKind, Memory, Rights, WindowOptions};

const PATIENCE: Duration = Duration::from_secs(30);

#[test]
fn a_gpu_takes_notified_puts_and_a_missing_driver_is_named() {
    let gpu = CudaMemory::allocate(0, 1 << 20);
    if !Path::new("/dev/nvidiactl").exists() {
        let error = gpu.unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Resources));
        assert!(error.to_string().contains("CUDA"), "{error}");
        return eprintln!("this host has NO GPU, so only the refusal was checked: {error}");
    }
    let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).open().unwrap();
    let myself = endpoint.insert(&endpoint.address()).unwrap();
    let mut context = endpoint.token(0).unwrap().open().unwrap();
    let memory = Memory::on_device(gpu.unwrap());
    let options = WindowOptions::new(Rights::READ | Rights::WRITE).counters(1);
    let window = context.window(&memory, options).unwrap();
    let remote = context.attach(myself, &window.key()).unwrap();

    let bytes: Vec<u8> = (0..100_000).map(|index| (index % 251) as u8).collect();
    context.write(remote, 3, bytes.clone()).notify(0).post().unwrap();
    context.wait_counter(&window.counter(0).unwrap(), 1, PATIENCE).unwrap();

    let other = Memory::on_device(CudaMemory::allocate(0, bytes.len()).unwrap());
    let read = context.read(remote, 3, &other).post().unwrap();
    context.wait(read, PATIENCE).unwrap().ok().unwrap();
    let mut copied = vec![0; bytes.len()];
    other.read(0, &mut copied).unwrap();
    assert!(copied == bytes);
}
