//! Drives rustc's NVPTX back end. Calling rustc directly needs no registry, so vendored builds work.

use super::{Result, path_from_env, write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Names the folder that holds `core/src/lib.rs`, where that is not in the sysroot.
const SOURCE_VARIABLE: &str = "WARPSMITH_RUST_SRC";
/// Names a `clippy-driver` to lint the device crates with as they are compiled.
const LINTER_VARIABLE: &str = "WARPSMITH_DEVICE_LINTER";
/// The release whose unstable flags and intrinsics this build is tested with.
const TESTED_RELEASE: &str = "1.95.";

const FLAGS: &[&str] = &[
    "--edition=2024",
    "--target=nvptx64-nvidia-cuda",
    "-Copt-level=3",
    "-Ccodegen-units=1",
    "-Zunstable-options",
    "-Cpanic=immediate-abort",
    // Jump threading copies a barrier into both arms of a branch, which is undefined on a GPU.
    "-Zmir-enable-passes=-JumpThreading",
];

const DEVICE_CRATE_FLAGS: &[&str] = &[
    // An array stays in registers only if every call is inlined and every counted loop unrolled.
    "-Zcross-crate-inline-threshold=always",
    "-Cllvm-args=-inline-threshold=10000000",
    "-Cllvm-args=-unroll-threshold=100000",
    // A loop with a run-time count stays as it is written.
    "-Cllvm-args=-unroll-runtime=false",
];

pub struct Target {
    cpu: &'static str,
    flags: &'static [&'static str],
}

pub static TARGETS: [Target; 2] = [
    Target { cpu: "sm_80", flags: &["-Ctarget-feature=+ptx80"] },
    Target { cpu: "sm_90a", flags: &["-Ctarget-feature=+ptx80", "--cfg=hopper"] },
];

pub struct Compiler {
    rustc: PathBuf,
    version: String,
    linter: Option<PathBuf>,
    core: PathBuf,
    simt: PathBuf,
    kernels: PathBuf,
    out: PathBuf,
}

impl Compiler {
    pub fn find(out: &Path) -> Result<Self> {
        println!("cargo::rerun-if-env-changed={SOURCE_VARIABLE}");
        println!("cargo::rerun-if-env-changed={LINTER_VARIABLE}");
        let rustc = path_from_env("RUSTC")?;
        let version = run(Command::new(&rustc).arg("--version"))?;
        if !version.contains(TESTED_RELEASE) {
            println!("cargo::warning=the kernels are tested with Rust {TESTED_RELEASE}x; this is {version}");
        }
        let source = |variable| {
            let folder = path_from_env(variable)?.join("src");
            println!("cargo::rerun-if-changed={}", folder.display());
            Result::Ok(folder.join("lib.rs"))
        };
        Ok(Self {
            core: find_core(&rustc)?,
            simt: source("DEP_WARPSMITH_SIMT_DIR")?,
            kernels: source("DEP_WARPSMITH_KERNELS_DIR")?,
            linter: env::var_os(LINTER_VARIABLE).map(PathBuf::from),
            out: out.to_owned(),
            rustc,
            version,
        })
    }

    /// The PTX of all kernels, as one module.
    pub fn compile(&self, target: &Target) -> Result<String> {
        let sysroot = self.out.join(target.cpu);
        let libraries = sysroot.join("lib/rustlib/nvptx64-nvidia-cuda/lib");
        let command = |program: &Path, name: &str, kind: &str, source: &Path| {
            let mut command = Command::new(program);
            command.env("RUSTC_BOOTSTRAP", "1").env_remove("CLIPPY_ARGS").current_dir(&self.out);
            command.args(FLAGS).args(target.flags).arg(format!("-Ctarget-cpu={}", target.cpu));
            command.arg("--sysroot").arg(&sysroot).args(["--crate-name", name, "--crate-type", kind]);
            command.arg(source);
            command
        };

        // `core` takes longer than the kernels, and changes only with the compiler.
        let (stamp, built_from) = (libraries.join("stamp"), format!("{} {FLAGS:?}", self.version));
        if fs::read_to_string(&stamp).ok().as_ref() != Some(&built_from) {
            let builtins = libraries.join("compiler_builtins.rs");
            write(&builtins, b"#![feature(compiler_builtins)] #![compiler_builtins] #![no_std]")?;
            for (name, source) in [("core", &self.core), ("compiler_builtins", &builtins)] {
                let mut library = command(&self.rustc, name, "rlib", source);
                run(library.arg("--cap-lints=allow").arg("--out-dir").arg(&libraries))?;
            }
            write(&stamp, built_from.as_bytes())?;
        }

        let device_crate = |name, kind, source| {
            let mut command = command(self.linter.as_ref().unwrap_or(&self.rustc), name, kind, source);
            command.args(DEVICE_CRATE_FLAGS).arg("--out-dir").arg(&sysroot);
            match self.linter {
                Some(_) => command.args(["-Dwarnings", "-Dclippy::undocumented_unsafe_blocks"]),
                None => command.arg("--cap-lints=allow"),
            };
            command
        };
        run(&mut device_crate("warpsmith_simt", "rlib", &self.simt))?;
        // Without `link`, rustc skips LTO and leaves calls into `core` unresolved.
        run(device_crate("warpsmith_kernels", "staticlib", &self.kernels)
            .args(["-Clto=fat", "--emit=asm,link", "-Zcrate-attr=feature(abi_ptx)"])
            .args(["--extern=warpsmith_simt", "-L"])
            .arg(&sysroot))?;
        let ptx = sysroot.join("warpsmith_kernels.s");
        fs::read_to_string(&ptx).map_err(|error| format!("cannot read {}: {error}", ptx.display()))
    }
}

fn find_core(rustc: &Path) -> Result<PathBuf> {
    let library = match env::var_os(SOURCE_VARIABLE) {
        Some(folder) => PathBuf::from(folder),
        None => {
            Path::new(&run(Command::new(rustc).arg("--print=sysroot"))?).join("lib/rustlib/src/rust/library")
        }
    };
    let core = library.join("core/src/lib.rs");
    core.canonicalize().map_err(|_| {
        format!(
            "the feature `cuda` compiles Rust's `core` for the GPU, but its source is not at {}.\n\
             Run `rustup component add rust-src`, or set {SOURCE_VARIABLE} to the `library` folder of rust-src.",
            core.display()
        )
    })
}

/// What the command printed, if it succeeded.
fn run(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
