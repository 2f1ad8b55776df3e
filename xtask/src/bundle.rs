//! Writes `dist`, which runs on a GPU machine that has no Rust.
//!
//! Every executable embeds the same PTX and CPU kernels. So they travel in one solid archive, which holds those
//! once, beside the scripts of `xtask/bundle`, which unpack and start them.

use crate::process::Run;
use crate::toolchain;
use crate::workspace::{OPTIMIZED, Workspace};
use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

const MIB: f64 = (1 << 20) as f64;
const LIMIT_MIB: f64 = 40.0;
/// The integration tests that never use a GPU.
const CPU_TESTS: &[&str] = &["rehearsal"];
/// Repeats are found within one thread's window, which must reach back over the largest executable.
const XZ_FLAGS: &[&str] = &["--stdout", "--threads=1", "--lzma2=preset=1,dict=64MiB"];

pub fn write(workspace: &Workspace) -> Result<()> {
    let xz = toolchain::xz(workspace)?;
    let mut cargo = toolchain::cargo(workspace)?;
    cargo.args(["build", "--profile", OPTIMIZED, "--bins"]).args(workspace.cuda_packages());
    let tests = workspace.cuda_tests().filter(|name| !CPU_TESTS.contains(name));
    let build = workspace.build_with_cuda(cargo.args(tests.map(|name| format!("--test={name}"))))?;

    let (dist, stage) = (workspace.root.join("dist"), workspace.scratch.join("bundle"));
    for folder in [&dist, &stage].into_iter().filter(|folder| folder.exists()) {
        fs::remove_dir_all(folder)?;
    }
    let (scripts, files) = (workspace.root.join("xtask/bundle"), stage.join("files"));
    copy(&scripts.join("unpack.sh"), &dist.join("unpack"))?;
    copy(&scripts.join("test.sh"), &dist.join("test"))?;
    for executable in &build.executables {
        let place = match executable.is_test {
            true => format!("tests/{}-{}", executable.package, executable.target),
            false => format!("bin/{}", executable.target),
        };
        eprintln!("{:6.1} MiB  {place}", mebibytes(&executable.path)?);
        copy(&executable.path, &files.join(&place))?;
        if !executable.is_test {
            copy(&scripts.join("launch.sh"), &dist.join(&place))?;
        }
    }
    for script in fs::read_dir(workspace.root.join("bench"))? {
        let place = Path::new("bench").join(script?.file_name());
        if place.extension().is_some_and(|extension| extension == "py") {
            copy(&workspace.root.join(&place), &files.join(place))?;
        }
    }

    let (tar, archive) = (stage.join("files.tar"), dist.join("programs.tar.xz"));
    Command::new("tar").arg("-cf").arg(&tar).arg("-C").arg(&files).arg(".").run()?;
    Command::new(xz).args(XZ_FLAGS).arg(&tar).stdout(File::create(&archive)?).read()?;
    fs::remove_dir_all(stage)?;

    let size = mebibytes(&archive)?;
    eprintln!("{size:6.1} MiB  packed, in {}", dist.display());
    ensure!(size < LIMIT_MIB, "the bundle has {size:.1} MiB, and must stay under {LIMIT_MIB}");
    Ok(())
}

fn copy(source: &Path, place: &Path) -> Result<()> {
    fs::create_dir_all(place.parent().context("a file is in a folder")?)?;
    fs::copy(source, place).map(drop).with_context(|| format!("cannot copy {}", source.display()))
}

fn mebibytes(file: &Path) -> Result<f64> {
    Ok(fs::metadata(file)?.len() as f64 / MIB)
}
