//! With the feature `cuda`, compiles the kernels to PTX and leaves it in `OUT_DIR` for the crate to embed.

#[cfg(feature = "cuda")]
#[path = "build/mod.rs"]
mod ptx;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cuda")]
    if let Err(message) = ptx::build() {
        for line in message.lines() {
            println!("cargo::error={line}");
        }
    }
}
