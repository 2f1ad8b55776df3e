//! Drives rustc's NVPTX back end. Calling rustc directly needs no registry, so vendored builds work.

use super::cache::{DEP_INFO, lock, unless_built};
use super::device_crate::DeviceCrate;
use super::rustc::{Rustc, run};
use super::{convergence, path_from_env, write};
use crate::Result;
use crate::kit::Kit;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Names a `clippy-driver` to lint the device crates with, in place of compiling them.
const LINTER_VARIABLE: &str = "WARPSMITH_DEVICE_LINTER";
/// Names an absolute folder to compile in, so that profiles and cargo commands share `core` and the PTX.
const CACHE_VARIABLE: &str = "WARPSMITH_BUILD_CACHE";
/// `1` lets a compiler that fails the convergence check try.
const UNCHECKED_VARIABLE: &str = "WARPSMITH_ANY_RUSTC";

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
/// A unit for each module, so that they compile on all cores, and an edit compiles again only those that it reaches.
const UNIT_FLAGS: &[&str] =
    &["-Clto=off", "--emit=asm", "-Ccodegen-units=256", "-Cincremental=incremental", "--out-dir=units"];
const LINT_FLAGS: &[&str] = &["-Dwarnings", "-Dclippy::undocumented_unsafe_blocks"];

/// Stands in for `warpsmith` and its runtime, of which a kernel can use these two parts.
const FACADE: &str =
    "#![no_std] pub mod kit { pub use warpsmith_blocks as blocks; pub use warpsmith_simt as simt; }";

pub struct Target {
    cpu: &'static str,
    flags: &'static [&'static str],
}

pub static TARGETS: [Target; 2] = [
    Target { cpu: "sm_80", flags: &["-Ctarget-feature=+ptx81"] },
    Target { cpu: "sm_90a", flags: &["-Ctarget-feature=+ptx81", "--cfg=hopper"] },
];

pub struct Compiler {
    rustc: Rustc,
    linter: Option<PathBuf>,
    kit: Kit,
    shared_cache: Option<PathBuf>,
}

impl Compiler {
    pub fn find(kit: Kit) -> Result<Self> {
        for variable in [LINTER_VARIABLE, CACHE_VARIABLE, UNCHECKED_VARIABLE] {
            println!("cargo::rerun-if-env-changed={variable}");
        }
        let [linter, shared_cache] = [LINTER_VARIABLE, CACHE_VARIABLE].map(|name| path_from_env(name).ok());
        if linter.is_some() {
            println!(
                "cargo::warning={LINTER_VARIABLE} is set, so this build lints the kernels and embeds none"
            );
        }
        Ok(Self { rustc: Rustc::find()?, linter, kit, shared_cache })
    }

    pub fn only_lints(&self) -> bool {
        self.linter.is_some()
    }

    /// The PTX of each unit of `kernels`. With a linter there is none: the crates are only checked.
    pub fn compile(&self, kernels: &DeviceCrate, target: &Target, out: &Path) -> Result<Vec<String>> {
        let sysroot = self.kit.cache.join(self.shared_cache.clone().unwrap_or_default()).join(target.cpu);
        let (flags, kit_digest) =
            self.build_kit(&sysroot, target).map_err(|fault| self.rustc.refusal(&fault))?;
        let home = if self.shared_cache.is_some() { sysroot } else { out.join(target.cpu) };
        let work = self.work_folder(&home, kernels);
        let _lock = lock(&work)?;
        if self.only_lints() {
            return self.build(kernels, &work, &flags, &["--emit=metadata"], kit_digest).map(|_| Vec::new());
        }
        self.build(kernels, &work, &flags, UNIT_FLAGS, kit_digest)?;
        units(&work)
    }

    /// Builds what kernels depend on, and checks the compiler. It returns the flags for them, and a hash of all that went into it.
    fn build_kit(&self, sysroot: &Path, target: &Target) -> Result<(Vec<String>, u64)> {
        let _lock = lock(sysroot)?;
        let mut flags: Vec<String> = [FLAGS, target.flags].concat().into_iter().map(String::from).collect();
        flags.extend([format!("-Ctarget-cpu={}", target.cpu), format!("--sysroot={}", sysroot.display())]);
        let mut digest = self.build_core(sysroot, &flags)?;

        flags.extend(DEVICE_CRATE_FLAGS.iter().copied().map(String::from));
        let (emit, extension) =
            if self.only_lints() { ("--emit=metadata", "rmeta") } else { ("--emit=link", "rlib") };
        // Incremental crates have no MIR inlining. Nor have the blocks, so that code compiles alike on either side.
        let as_kernels = &[emit, "-Zinline-mir=no"][..];
        for (library, names, own_flags) in [
            (DeviceCrate::library("warpsmith_simt", &self.kit.simt), &["warpsmith_simt"][..], &[emit][..]),
            (DeviceCrate::library("warpsmith_blocks", &self.kit.blocks), &["warpsmith_blocks"], as_kernels),
            (
                DeviceCrate::from_text("warpsmith", sysroot, FACADE),
                &["warpsmith", "warpsmith_runtime"],
                &[emit],
            ),
        ] {
            let work = self.work_folder(sysroot, &library);
            digest = self.build(&library, &work, &flags, own_flags, digest)?;
            let file = work.join(format!("lib{}.{extension}", library.name));
            flags.push(format!("-Ldependency={}", work.display()));
            flags.extend(names.iter().map(|name| format!("--extern={name}={}", file.display())));
        }
        flags.push(ENTRY_ABI.into());

        if !self.only_lints() && env::var_os(UNCHECKED_VARIABLE).is_none_or(|value| value != "1") {
            let fixture = DeviceCrate::from_text("convergence", sysroot, convergence::FIXTURE);
            let work = self.work_folder(sysroot, &fixture);
            self.build(&fixture, &work, &flags, UNIT_FLAGS, digest)?;
            convergence::check(&units(&work)?.concat())?;
        }
        Ok((flags, digest))
    }

    /// `core` changes only with the compiler.
    fn build_core(&self, sysroot: &Path, flags: &[String]) -> Result<u64> {
        let libraries = sysroot.join("lib/rustlib/nvptx64-nvidia-cuda/lib");
        unless_built(&libraries, sysroot, &format!("{:?} {flags:?}", self.rustc), || {
            let builtins = libraries.join("compiler_builtins.rs");
            write(&builtins, b"#![feature(compiler_builtins)] #![compiler_builtins] #![no_std]")?;
            for (name, source) in [("core", &self.rustc.core), ("compiler_builtins", &builtins)] {
                run(command(&self.rustc.program, name, source, &libraries)
                    .args(flags)
                    .arg("--cap-lints=allow"))?;
            }
            Ok(())
        })
    }

    fn work_folder(&self, home: &Path, device_crate: &DeviceCrate) -> PathBuf {
        home.join(if self.only_lints() { "linted" } else { "crates" }).join(&device_crate.name)
    }

    /// Compiles or lints a crate in `work`, against dependencies with this hash, and returns its own.
    fn build(
        &self,
        device_crate: &DeviceCrate,
        work: &Path,
        flags: &[String],
        output_flags: &[&str],
        dependencies: u64,
    ) -> Result<u64> {
        let DeviceCrate { name, folder, features, .. } = device_crate;
        let (program, lint_flags) = match &self.linter {
            Some(linter) => (linter, LINT_FLAGS),
            None => (&self.rustc.program, &["--cap-lints=allow"][..]),
        };
        let settings = (dependencies, flags, output_flags, lint_flags, features, device_crate.generated());
        unless_built(work, folder, &format!("{settings:?}"), || {
            _ = fs::remove_dir_all(work.join("units"));
            let mut command = command(program, name, &device_crate.root_file(work)?, work);
            command.args(flags).args(output_flags).args(lint_flags).args(features);
            run(command.arg(format!("--emit=dep-info={DEP_INFO}"))).map(drop).map_err(|errors| {
                format!(
                    "the kernels of `{name}` do not compile for the GPU, where there is no `std`: {errors}"
                )
            })
        })
    }
}

/// A compiler that runs in `folder` and writes there.
fn command(program: &Path, name: &str, source: &Path, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.env("RUSTC_BOOTSTRAP", "1").env_remove("CLIPPY_ARGS").current_dir(folder);
    command.args(["--crate-name", name]).arg(source);
    command
}

/// The PTX of each unit that a build left in `work`.
fn units(work: &Path) -> Result<Vec<String>> {
    fs::read_dir(work.join("units"))
        .and_then(|files| files.map(|file| fs::read_to_string(file?.path())).collect())
        .map_err(|error| format!("cannot read the PTX in {}: {error}", work.display()))
}
