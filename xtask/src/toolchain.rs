//! Finds what the GPU build and its checks need, and installs what is missing.

use crate::install::{self, Dependencies};
use crate::process::{Run, find_in, folders_in, on_path};
use crate::systems;
use crate::workspace::{self, Driver, Workspace};
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The release of NVIDIA's tools to install.
pub const CUDA_RELEASE: &str = "13.0";
const NEWER_RUST_RELEASE: &str = "1.96.0";
const SEMVER_CHECKS_RELEASE: &str = "0.51.0";
const RUST_SOURCE: &str = "lib/rustlib/src/rust/library";
/// Where `cust` looks for the driver's stub, under a toolkit's root.
const STUB: &str = "lib64/stubs/libcuda.so";
/// The name that a program asks the loader for.
const DRIVER: &str = "libcuda.so.1";

/// Cargo, able to compile the kernels, and to link and start programs that reach the `driver` in that way.
pub fn cargo(workspace: &Workspace, driver: Driver) -> Result<Command> {
    let mut cargo = workspace::cargo();
    cargo.envs(variables(workspace, driver)?).env("WARPSMITH_BUILD_CACHE", workspace.scratch.join("device"));
    Ok(cargo)
}

/// What such a build and its programs need.
pub fn variables(workspace: &Workspace, driver: Driver) -> Result<Vec<(&'static str, OsString)>> {
    let mut variables = vec![("WARPSMITH_RUST_SRC", rust_source(workspace)?.into())];
    if driver == Driver::Linked {
        variables.push(("CUDA_LIBRARY_PATH", link_root(workspace)?.into()));
        // On the stub, every call fails as if there were no GPU.
        if let Some(folder) = driver_stub(workspace)? {
            let folders = [folder].into_iter().chain(folders_in("LD_LIBRARY_PATH"));
            variables.push(("LD_LIBRARY_PATH", env::join_paths(folders)?));
        }
    }
    Ok(variables)
}

/// conda-forge's newest Rust, with the source of `core`, and `std` for [`systems::TARGETS`].
pub struct NewerRust(PathBuf);

impl NewerRust {
    pub fn find(workspace: &Workspace) -> Result<Self> {
        let host = format!("{}-unknown-linux-gnu", env::consts::ARCH);
        let standard =
            [&*host].into_iter().chain(systems::TARGETS).map(|target| format!("rust-std-{target}"));
        let packages = ["rust".into(), "rust-src".into()].into_iter().chain(standard);
        let packages = Vec::from_iter(packages.map(|name| format!("{name}={NEWER_RUST_RELEASE}"))).join(" ");
        let folder = install::from_conda(&workspace.scratch, &packages, Dependencies::Without)?;
        folder
            .map(Self)
            .context("this step tries another Rust, from conda-forge. Put micromamba or conda on PATH")
    }

    pub fn rustc(&self) -> PathBuf {
        self.0.join("bin/rustc")
    }
}

pub fn rustc() -> Command {
    Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
}

pub fn sysroot() -> Result<PathBuf> {
    Ok(rustc().arg("--print=sysroot").read()?.into())
}

/// The NVIDIA driver's library, if the loader would find one.
pub fn driver() -> Option<PathBuf> {
    find_in(folders_in("LD_LIBRARY_PATH"), DRIVER).or_else(|| {
        let cache =
            Command::new(on_path("ldconfig").unwrap_or("/sbin/ldconfig".into())).arg("-p").output().ok()?;
        driver_in_loader_cache(&String::from_utf8_lossy(&cache.stdout))
    })
}

fn driver_in_loader_cache(listing: &str) -> Option<PathBuf> {
    let mut libraries = listing.lines().filter_map(|line| line.trim().split_once(" => "));
    libraries.find(|(name, _)| name.starts_with(DRIVER) && name.contains("64")).map(|(_, path)| path.into())
}

/// With no driver installed, a folder that has the stub under the driver's name.
pub fn driver_stub(workspace: &Workspace) -> Result<Option<PathBuf>> {
    driver().is_none().then(|| link(workspace, "stub", DRIVER, &link_root(workspace)?.join(STUB))).transpose()
}

/// The `library` folder of the component rust-src.
pub fn rust_source(workspace: &Workspace) -> Result<PathBuf> {
    if let Some(folder) = env::var_os("WARPSMITH_RUST_SRC") {
        return Ok(std::path::absolute(folder)?);
    }
    let in_sysroot = sysroot()?.join(RUST_SOURCE);
    if in_sysroot.join("core/src/lib.rs").is_file() {
        return Ok(in_sysroot);
    }
    let version = rustc().arg("--version").read()?;
    let package = format!("rust-src={}", version.split(' ').nth(1).context("rustc printed no version")?);
    if let Some(folder) = install::from_conda(&workspace.scratch, &package, Dependencies::Without)? {
        return Ok(folder.join(RUST_SOURCE));
    }
    let advice = "Rust's source is missing. Put micromamba, conda or a working rustup on PATH, \
                  or set WARPSMITH_RUST_SRC to the `library` folder of rust-src";
    Command::new("rustup").args(["component", "add", "rust-src"]).run().context(advice)?;
    Ok(in_sysroot)
}

/// Where a CUDA toolkit may be.
pub fn toolkits() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_LIBRARY_PATH", "CUDA_PATH", "CUDA_HOME"].into_iter().flat_map(folders_in);
    named.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from))
}

/// A folder with [`STUB`] in it. The driver itself is as good to link with as its stub.
fn link_root(workspace: &Workspace) -> Result<PathBuf> {
    if let Some(toolkit) = toolkits().find(|toolkit| toolkit.join(STUB).is_file()) {
        return Ok(std::path::absolute(toolkit)?);
    }
    let library = match driver() {
        Some(driver) => driver,
        None => {
            let (platform, target) = platform();
            let folder = nvidia_package(workspace, "libcuda.so", &format!("cuda-driver-dev_{platform}"))?;
            folder.join(format!("targets/{target}/lib/stubs/libcuda.so"))
        }
    };
    link(workspace, "toolkit", STUB, &library)
}

/// What conda and NVIDIA call this kind of machine.
pub fn platform() -> (&'static str, &'static str) {
    match env::consts::ARCH {
        "aarch64" => ("linux-aarch64", "sbsa-linux"),
        _ => ("linux-64", "x86_64-linux"),
    }
}

/// A folder of ours in which `name` is a link to `original`.
pub fn link(workspace: &Workspace, folder: &str, name: &str, original: &Path) -> Result<PathBuf> {
    let folder = workspace.scratch.join(folder);
    let path = folder.join(name);
    if !fs::read_link(&path).is_ok_and(|current| current == original) {
        fs::create_dir_all(path.parent().unwrap_or(&folder))?;
        Command::new("ln").arg("-sf").arg(original).arg(&path).run()?;
    }
    Ok(folder)
}

fn nvidia_package(workspace: &Workspace, needed: &str, package: &str) -> Result<PathBuf> {
    let package = format!("{package}={CUDA_RELEASE}");
    install::from_conda(&workspace.scratch, &package, Dependencies::Without)?.with_context(|| {
        format!(
            "{needed} is missing. Install the CUDA toolkit (12.1 or later), \
             or put micromamba or conda on PATH to have {package} installed from conda-forge"
        )
    })
}

/// A program of the CUDA toolkit, which conda-forge has in `package`.
pub fn cuda_program(workspace: &Workspace, program: &str, package: &str) -> Result<PathBuf> {
    let folders = folders_in("PATH").into_iter().chain(toolkits().map(|toolkit| toolkit.join("bin")));
    let is_recent =
        |path: &PathBuf| reads_our_ptx(&Command::new(path).arg("--version").read().unwrap_or_default());
    match folders.filter_map(|folder| find_in([folder], program)).find(is_recent) {
        Some(installed) => Ok(installed),
        None => Ok(nvidia_package(workspace, program, package)?.join("bin").join(program)),
    }
}

/// Whether a CUDA tool that prints `version` knows PTX 8.1, which came with CUDA 12.1.
fn reads_our_ptx(version: &str) -> bool {
    let release = version.split_once("release ").map_or("", |(_, rest)| rest);
    let numbers = release.split(['.', ',']).map_while(|number| number.parse::<u32>().ok());
    numbers.ge([12, 1])
}

/// The compressor xz.
pub fn xz(workspace: &Workspace) -> Result<PathBuf> {
    if let Some(installed) = on_path("xz") {
        return Ok(installed);
    }
    let folder = install::from_conda(&workspace.scratch, "xz=5", Dependencies::With)?;
    Ok(folder.context("xz is missing. Put it, micromamba or conda on PATH")?.join("bin/xz"))
}

/// A Python tool: the installed one, or else the release `version`.
pub fn python_program(workspace: &Workspace, program: &str, version: &str) -> Result<PathBuf> {
    // A version manager's shim is on PATH even where its tool is not installed.
    let works =
        |path: &PathBuf| Command::new(path).arg("--version").output().is_ok_and(|run| run.status.success());
    if let Some(installed) = on_path(program).filter(works) {
        return Ok(installed);
    }
    let folder =
        match install::from_conda(&workspace.scratch, &format!("{program}={version}"), Dependencies::With)? {
            Some(folder) => folder,
            None => install::from_pip(&workspace.scratch, program, version)?,
        };
    Ok(folder.join("bin").join(program))
}

/// cargo-semver-checks: the installed one, or else one built from source, as conda-forge has none.
pub fn semver_checks(workspace: &Workspace) -> Result<PathBuf> {
    let (program, version) = ("cargo-semver-checks", SEMVER_CHECKS_RELEASE);
    if let Some(installed) = on_path(program) {
        return Ok(installed);
    }
    let folder = workspace.scratch.join(format!("cargo/{program}-{version}"));
    install::once(&folder, || {
        eprintln!("Installing {program} {version} with cargo into {}", folder.display());
        let mut cargo = workspace::cargo();
        cargo.args(["install", program, "--version", version, "--locked", "--root"]).arg(&folder);
        // Optimising it, or its dependencies as its manifest asks, would take longer than it saves.
        cargo.args(["--debug", "--config=profile.dev.package.'*'.opt-level=0"]);
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "false").run()
    })?;
    Ok(folder.join("bin").join(program))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuda_tools_before_12_1_are_passed_over() {
        let accepts =
            |release| reads_our_ptx(&format!("Cuda compilation tools, release {release}, V{release}.88"));
        assert_eq!(["11.8", "12.0", "12.1", "12.10", "13.0"].map(accepts), [false, false, true, true, true]);
        assert!(!reads_our_ptx(""));
    }

    #[test]
    fn only_the_64_bit_driver_counts() {
        let others = "\tlibcudart.so.12 (libc6,x86-64) => /lib64/libcudart.so.12\n\
                      \tlibcuda.so (libc6,x86-64) => /lib64/stubs/libcuda.so\n\
                      \tlibcuda.so.1 (libc6) => /lib32/libcuda.so.1\n";
        assert_eq!(driver_in_loader_cache(others), None);
        let all = format!("{others}\tlibcuda.so.1 (libc6,x86-64) => /lib64/libcuda.so.1\n");
        assert_eq!(driver_in_loader_cache(&all), Some("/lib64/libcuda.so.1".into()));
    }
}
