//! Tells the `warpsmith` build script where this crate's source is, so that it can compile it to PTX.

fn main() {
    println!("cargo::metadata=dir={}", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rerun-if-changed=build.rs");
}
