//! Declares libfabric's types, and those of our extension, from their headers.

use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=include");
    println!("cargo::rustc-link-lib=fabric");
    // libfabric unloads its providers at exit, when a thread of an unclosed endpoint may still run.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    let headers =
        "fi_cm fi_collective fi_errno fi_tagged providers/fi_log providers/fi_prov".split(' ');
    let text = String::from_iter(headers.map(|name| format!("#include <rdma/{name}.h>\n")));
    let bindings = bindgen::builder()
        .header_contents("all.h", &(text + "#include <rdma/fi_ext_weftline.h>\n"))
        .clang_arg("-Iinclude")
        .allowlist_file(".*/rdma/.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .wrap_unsafe_ops(true)
        .generate()
        .expect("the provider needs libfabric's headers, 1.17 or later; install libfabric-dev");
    let out = std::env::var_os("OUT_DIR").expect("cargo sets it");
    bindings.write_to_file(Path::new(&out).join("libfabric.rs")).expect("OUT_DIR is writable");
}
