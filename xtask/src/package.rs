//! Makes the crates of a release, with the kernels compiled.

use crate::mirror::{self, Files};
use crate::process::Run;
use crate::toolchain;
use crate::workspace::{CANDLE, Driver, Workspace, cargo};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};

pub const PACKAGES: [&str; 10] = [
    "warpsmith-pack",
    "warpsmith-build",
    "warpsmith-simt",
    "warpsmith-blocks",
    "warpsmith-runtime",
    "warpsmith-testing",
    "warpsmith-kernels",
    "warpsmith",
    "warpsmith-nccl",
    CANDLE,
];
/// Where `warpsmith-build` looks for a crate's packs.
pub const PREBUILT: &str = "prebuilt-packs";
/// The packages with kernels, and their folders.
pub const WITH_KERNELS: [(&str, &str); 2] =
    [("warpsmith-runtime", "kit/runtime"), ("warpsmith-kernels", "kernels-gpu")];
/// Its script looks for a compiler, unless it has such a folder too.
const BLOCKS: &str = "kit/blocks";
/// What crates.io accepts.
const MOST_BYTES: u64 = 10_000_000;

/// Writes each of [`PACKAGES`] into `target/package`, and returns their paths.
pub fn write(workspace: &Workspace) -> Result<Vec<PathBuf>> {
    // The packs go into a copy, so that the checkout never holds any.
    let (stage, mut files) = (workspace.scratch.join("release/source"), mirror::source(&workspace.root)?);
    mirror::write(&stage, &files)?;
    files.extend(packs(workspace, &stage)?);
    files.insert(
        Path::new(BLOCKS).join(PREBUILT).join("README"),
        b"This crate has no kernels of its own.\n".into(),
    );
    mirror::write(&stage, &files)?;

    let target = workspace.scratch.parent().context("the scratch is in the target folder")?;
    let mut cargo = cargo();
    cargo.current_dir(&stage).env("CARGO_TARGET_DIR", target).args([
        "package",
        "--no-verify",
        "--allow-dirty",
    ]);
    cargo.args(PACKAGES.map(|name| format!("--package={name}"))).run()?;
    let archive = |name: &&str| {
        let path = target.join(format!("package/{name}-{}.crate", env!("CARGO_PKG_VERSION")));
        let bytes = fs::metadata(&path)?.len();
        eprintln!("{:6.2} MB  {}", bytes as f64 / 1e6, path.display());
        ensure!(bytes < MOST_BYTES, "{name} is too large for crates.io");
        Ok(path)
    };
    PACKAGES.iter().map(archive).collect()
}

/// Compiles the kernels of the source in `stage`, and returns the files to add to it.
fn packs(workspace: &Workspace, stage: &Path) -> Result<Files> {
    for (_, folder) in WITH_KERNELS {
        fs::create_dir_all(stage.join(folder).join(PREBUILT))?;
    }
    let mut cargo = toolchain::cargo(workspace, Driver::Dynamic)?;
    cargo.current_dir(stage).env("CARGO_TARGET_DIR", workspace.scratch.join("release/target")).arg("check");
    // Neither a check that is skipped nor a lint may stand in for the compile.
    cargo.env_remove("WARPSMITH_ANY_RUSTC").env_remove("WARPSMITH_DEVICE_LINTER");
    let (build, mut files) = (Workspace::around(stage)?.build(&mut cargo, Driver::Dynamic)?, Files::new());
    for (package, folder) in WITH_KERNELS {
        let out = build.out_folders.get(package).with_context(|| format!("{package} ran no build script"))?;
        let packs = mirror::read(&out.join("packs"))?;
        ensure!(!packs.is_empty(), "{package} has no packs");
        files.extend(
            packs.into_iter().map(|(name, pack)| (Path::new(folder).join(PREBUILT).join(name), pack)),
        );
    }
    Ok(files)
}
