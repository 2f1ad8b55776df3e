//! Writes `dist`, which runs on a GPU machine that has no Rust.

use crate::process::Run;
use crate::toolchain;
use crate::workspace::{Executable, OPTIMIZED, Workspace};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const MIB: f64 = (1 << 20) as f64;
const LIMIT_MIB: f64 = 40.0;

pub fn write(workspace: &Workspace) -> Result<()> {
    let mut cargo = toolchain::cargo(workspace)?;
    cargo.args(["build", "--profile", OPTIMIZED, "--bins", "--tests"]).args(workspace.cuda_packages());
    let build = workspace.build_with_cuda(&mut cargo)?;

    // Each file's source, and its place in the bundle.
    let mut files = vec![(workspace.root.join("xtask/bundle-test.sh"), PathBuf::from("test"))];
    for executable in build.executables {
        if !executable.is_test {
            files.push((executable.path, Path::new("bin").join(executable.target)));
        } else if has_tests(workspace, &executable)? {
            let mut place = Path::new("tests").join(format!("{}-{}", executable.package, executable.target));
            // A program's unit tests and an integration test may share a name.
            while files.iter().any(|(_, taken)| *taken == place) {
                place.as_mut_os_string().push("_");
            }
            files.push((executable.path, place));
        }
    }
    for script in fs::read_dir(workspace.root.join("bench")).into_iter().flatten() {
        let place = Path::new("bench").join(script?.file_name());
        if place.extension().is_some_and(|extension| extension == "py") {
            files.push((workspace.root.join(&place), place));
        }
    }
    copy(&files, &workspace.root.join("dist"))
}

fn has_tests(workspace: &Workspace, executable: &Executable) -> Result<bool> {
    let mut list = Command::new(&executable.path);
    toolchain::provide_driver(workspace, &mut list)?;
    Ok(list.arg("--list").read()?.lines().any(|line| line.ends_with(": test")))
}

fn copy(files: &[(PathBuf, PathBuf)], dist: &Path) -> Result<()> {
    if dist.exists() {
        fs::remove_dir_all(dist)?;
    }
    let mut total = 0.0;
    for (source, place) in files {
        let copy = dist.join(place);
        fs::create_dir_all(copy.parent().unwrap_or(dist))?;
        let size =
            fs::copy(source, copy).with_context(|| format!("cannot copy {}", source.display()))? as f64 / MIB;
        eprintln!("{size:6.1} MiB  {}", place.display());
        total += size;
    }
    eprintln!("{total:6.1} MiB  in {}", dist.display());
    ensure!(total < LIMIT_MIB, "the bundle has {total:.1} MiB, and must stay under {LIMIT_MIB}");
    Ok(())
}
