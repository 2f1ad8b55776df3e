//! Drives rustc's NVPTX back end. Calling rustc directly needs no registry, so vendored builds work.

use super::cache::{digest, lock, unless_built};
use super::{Result, path_from_env, write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Names the folder that holds `core/src/lib.rs`, where that is not in the sysroot.
const SOURCE_VARIABLE: &str = "WARPSMITH_RUST_SRC";
/// Names a `clippy-driver` to lint the device crates with, in place of compiling them.
const LINTER_VARIABLE: &str = "WARPSMITH_DEVICE_LINTER";
/// Names an absolute folder to compile in, so that profiles and cargo commands share `core` and the PTX.
const CACHE_VARIABLE: &str = "WARPSMITH_BUILD_CACHE";
/// The release whose unstable flags and intrinsics this build is tested with.
const TESTED_RELEASE: &str = "1.95";
/// `1` lets another release try.
const ANY_RELEASE_VARIABLE: &str = "WARPSMITH_ANY_RUSTC";

const FLAGS: &[&str] = &[
    "--edition=2024",
    "--target=nvptx64-nvidia-cuda",
    "-Copt-level=3",
    "--crate-type=rlib",
    "-Zunstable-options",
    "-Cpanic=immediate-abort",
    // Jump threading copies a barrier into both arms of a branch, which is undefined on a GPU.
    "-Zmir-enable-passes=-JumpThreading",
    // Each kernel gets its own copy of all that it calls, so nothing needs linking.
    "-Zcross-crate-inline-threshold=always",
];

const DEVICE_CRATE_FLAGS: &[&str] = &[
    // An array stays in registers only if every call is inlined and every counted loop unrolled.
    "-Cllvm-args=-inline-threshold=10000000",
    "-Cllvm-args=-unroll-threshold=100000",
    // A loop with a run-time count stays as it is written.
    "-Cllvm-args=-unroll-runtime=false",
    // These two copy calls into both arms of a branch, before inlining shows LLVM the barrier inside one.
    "-Cllvm-args=-simplifycfg-max-small-block-size=0",
    "-Cllvm-args=-opt-disable=callsite-splitting",
];

const ENTRY_ABI: &str = "-Zcrate-attr=feature(abi_ptx)";
const LIBRARY_FLAGS: &[&str] = &["--cap-lints=allow"];
const KERNEL_FLAGS: &[&str] = &["--cap-lints=allow", "-Clto=off", "--emit=asm", ENTRY_ABI];
/// A unit for each op, so that ops compile on all cores, and an edit compiles again only the ops that it reaches.
const UNIT_FLAGS: &[&str] = &["-Ccodegen-units=256", "-Cincremental=incremental", "--out-dir=units"];
const LINT_FLAGS: &[&str] = &["--emit=metadata", "-Dwarnings", "-Dclippy::undocumented_unsafe_blocks"];

pub struct Target {
    cpu: &'static str,
    flags: &'static [&'static str],
}

pub static TARGETS: [Target; 2] = [
    Target { cpu: "sm_80", flags: &["-Ctarget-feature=+ptx80"] },
    Target { cpu: "sm_90a", flags: &["-Ctarget-feature=+ptx81", "--cfg=hopper"] },
];

pub struct Compiler {
    rustc: PathBuf,
    version: String,
    linter: Option<PathBuf>,
    core: PathBuf,
    simt: PathBuf,
    kernels: PathBuf,
    source_digest: u64,
    work: PathBuf,
}

impl Compiler {
    pub fn find(out: &Path) -> Result<Self> {
        for variable in [SOURCE_VARIABLE, LINTER_VARIABLE, CACHE_VARIABLE, ANY_RELEASE_VARIABLE] {
            println!("cargo::rerun-if-env-changed={variable}");
        }
        let linter = env::var_os(LINTER_VARIABLE).map(PathBuf::from);
        if linter.is_some() {
            println!(
                "cargo::warning={LINTER_VARIABLE} is set, so this build lints the kernels and embeds none"
            );
        }
        let rustc = path_from_env("RUSTC")?;
        let version = run(Command::new(&rustc).arg("--version"))?;
        check_release(&version)?;
        let source = |variable| {
            let folder = path_from_env(variable)?.join("src");
            println!("cargo::rerun-if-changed={}", folder.display());
            Result::Ok(folder)
        };
        let (simt, kernels) = (source("DEP_WARPSMITH_SIMT_DIR")?, source("DEP_WARPSMITH_KERNELS_DIR")?);
        Ok(Self {
            core: find_core(&rustc)?,
            source_digest: digest(&[&simt, &kernels])?,
            simt: simt.join("lib.rs"),
            kernels: kernels.join("lib.rs"),
            work: out.join(env::var_os(CACHE_VARIABLE).unwrap_or_default()),
            linter,
            rustc,
            version,
        })
    }

    /// The PTX of each unit. With a linter there is none: the crates are only checked.
    pub fn compile(&self, target: &Target) -> Result<Vec<String>> {
        let sysroot = self.work.join(target.cpu);
        let _lock = lock(&sysroot)?;
        let mut flags: Vec<String> = [FLAGS, target.flags].concat().into_iter().map(String::from).collect();
        flags.extend([format!("-Ctarget-cpu={}", target.cpu), format!("--sysroot={}", sysroot.display())]);
        self.build_core(&sysroot, &flags)?;

        flags.extend(DEVICE_CRATE_FLAGS.iter().copied().map(String::from));
        match &self.linter {
            Some(linter) => self.lint(linter, &sysroot.join("lint"), &flags).map(|()| Vec::new()),
            None => self.build_kernels(&sysroot, &flags),
        }
    }

    /// `core` changes only with the compiler.
    fn build_core(&self, sysroot: &Path, flags: &[String]) -> Result<()> {
        let libraries = sysroot.join("lib/rustlib/nvptx64-nvidia-cuda/lib");
        unless_built(&libraries, &format!("{} {FLAGS:?}", self.version), || {
            let builtins = libraries.join("compiler_builtins.rs");
            write(&builtins, b"#![feature(compiler_builtins)] #![compiler_builtins] #![no_std]")?;
            for (name, source) in [("core", &self.core), ("compiler_builtins", &builtins)] {
                run(command(&self.rustc, name, source, &libraries).args(flags).args(LIBRARY_FLAGS))?;
            }
            Ok(())
        })
    }

    fn build_kernels(&self, folder: &Path, flags: &[String]) -> Result<Vec<String>> {
        let simt = format!("--extern=warpsmith_simt={}", folder.join("libwarpsmith_simt.rlib").display());
        let arguments = [flags.join("\n"), KERNEL_FLAGS.join("\n"), simt].join("\n");
        let units = folder.join("units");
        unless_built(folder, &format!("{} {:x} {arguments}", self.version, self.source_digest), || {
            run(command(&self.rustc, "warpsmith_simt", &self.simt, folder).args(flags).args(LIBRARY_FLAGS))?;
            // In a file, so that `cargo xtask test` can compile its fixture exactly as the kernels are.
            write(&folder.join("kernels.args"), arguments.as_bytes())?;
            _ = fs::remove_dir_all(&units);
            let mut kernels = command(&self.rustc, "warpsmith_kernels", &self.kernels, folder);
            run(kernels.arg("@kernels.args").args(UNIT_FLAGS)).map(drop)
        })?;
        fs::read_dir(&units)
            .and_then(|files| files.map(|file| fs::read_to_string(file?.path())).collect())
            .map_err(|error| format!("cannot read {}: {error}", units.display()))
    }

    fn lint(&self, linter: &Path, folder: &Path, flags: &[String]) -> Result<()> {
        unless_built(
            folder,
            &format!("{} {:x} {flags:?} {LINT_FLAGS:?}", self.version, self.source_digest),
            || {
                run(command(linter, "warpsmith_simt", &self.simt, folder).args(flags).args(LINT_FLAGS))?;
                let mut kernels = command(linter, "warpsmith_kernels", &self.kernels, folder);
                kernels.args([ENTRY_ABI, "--extern=warpsmith_simt=libwarpsmith_simt.rmeta"]);
                run(kernels.args(flags).args(LINT_FLAGS)).map(drop)
            },
        )
    }
}

/// A compiler that runs in `folder` and writes there.
fn command(program: &Path, name: &str, source: &Path, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.env("RUSTC_BOOTSTRAP", "1").env_remove("CLIPPY_ARGS").current_dir(folder);
    command.args(["--crate-name", name]).arg(source);
    command
}

/// Cargo hides a dependency's warnings, and another release may build kernels that are wrong, so this is an error.
fn check_release(version: &str) -> Result<()> {
    let is_tested = version.starts_with(&format!("rustc {TESTED_RELEASE}."));
    if is_tested || env::var_os(ANY_RELEASE_VARIABLE).is_some_and(|value| value == "1") {
        return Ok(());
    }
    Err(format!(
        "the feature `cuda` uses unstable flags of the compiler, and is tested with Rust {TESTED_RELEASE} alone; \
         this is {version}.\n\
         Build with `cargo +{TESTED_RELEASE}`, or set {ANY_RELEASE_VARIABLE}=1 to try this one and check the results."
    ))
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
