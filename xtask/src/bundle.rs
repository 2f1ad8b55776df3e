//! Writes `dist` and `dist/candle`, which run on a GPU machine that has no Rust.
//!
//! Every executable embeds the same PTX and CPU kernels. So they travel in one solid archive, which holds those
//! once, beside the scripts of `xtask/bundle`, which unpack and start them.

use crate::nvcc::Toolkit;
use crate::process::Run;
use crate::workspace::{Build, CANDLE, Driver, Executable, LIBRARY_TESTS, OPTIMIZED, Workspace};
use crate::{example, toolchain};
use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

const MIB: f64 = (1 << 20) as f64;
const LIMIT_MIB: f64 = 40.0;
/// The integration tests that never use a GPU.
const CPU_TESTS: &[&str] = &["rehearsal"];
/// Repeats are found within one thread's window, which must reach back over the largest executable.
const XZ_FLAGS: &[&str] = &["--stdout", "--threads=1", "--lzma2=preset=1,dict=64MiB"];
/// The folder in `dist` for the bundle of [`CANDLE`].
const CANDLE_FOLDER: &str = "candle";

/// All has `cuda-dynamic`. The library's tests are there a second time, with `cuda`.
pub fn write(workspace: &Workspace) -> Result<()> {
    let build_with = |driver, targets: Vec<String>| {
        let mut cargo = toolchain::cargo(workspace, driver)?;
        cargo.args(["build", "--profile", OPTIMIZED]).args(workspace.cuda_packages()).args(targets);
        workspace.build(cargo.arg(workspace.features(driver)), driver)
    };
    let tests = workspace.cuda_tests().filter(|name| !CPU_TESTS.contains(name));
    let targets = tests.map(|name| format!("--test={name}")).chain(["--bins".into()]);
    let mut build = build_with(Driver::Dynamic, targets.collect())?;
    for tests in build_with(Driver::Linked, vec![format!("--test={LIBRARY_TESTS}")])?.executables {
        build.executables.push(Executable { target: format!("{}-linked", tests.target), ..tests });
    }

    let example = Workspace::around(&workspace.root.join(example::FOLDER))?;
    let mut cargo = toolchain::cargo(workspace, Driver::Dynamic)?;
    cargo.current_dir(&example.root).env("CARGO_TARGET_DIR", workspace.scratch.join("example/target"));
    cargo.env("CARGO_PROFILE_DEV_STRIP", "true").args([
        "build",
        "--test=kernels",
        "--test=products",
        "--example=speed",
    ]);
    build.executables.extend(example.build(&mut cargo, Driver::Dynamic)?.executables);

    let mut scripts = vec![environment(workspace)];
    for script in fs::read_dir(workspace.root.join("bench"))? {
        let place = Path::new("bench").join(script?.file_name());
        if place.extension().is_some_and(|extension| extension == "py") {
            scripts.push((workspace.root.join(&place), place));
        }
    }
    pack(workspace, &build, &scripts, &workspace.root.join("dist"))
}

/// No step of `test` has nvcc, so this also lints the package's CUDA code, and makes sure that it starts.
pub fn write_candle(workspace: &Workspace) -> Result<()> {
    let toolkit = Toolkit::find(workspace)?;
    // In one profile, both commands share the minutes that nvcc takes over candle's kernels.
    let cargo = |command: &str| -> Result<Command> {
        let mut cargo = toolkit.cargo(workspace)?;
        cargo.args([command, "--profile", OPTIMIZED, "--package", CANDLE, "--features=cuda"]);
        Ok(cargo)
    };
    cargo("clippy")?.args(["--all-targets", "--", "-Dwarnings"]).run()?;
    let build = workspace.build(cargo("build")?.args(["--bins", "--tests"]), Driver::Linked)?;

    let dist = workspace.root.join("dist").join(CANDLE_FOLDER);
    pack(workspace, &build, &[environment(workspace)], &dist)?;

    let mut rehearsal = Command::new(dist.join("bin/candle_bench"));
    toolkit.provide_libraries(workspace, &mut rehearsal)?;
    rehearsal.env("TMPDIR", &workspace.scratch).args(["--cpu", "rms_norm"]).run()
}

/// The script that finds NVIDIA's libraries, and its place in the archive.
fn environment(workspace: &Workspace) -> (PathBuf, PathBuf) {
    (workspace.root.join("xtask/bundle/libraries.sh"), "environment".into())
}

/// Replaces the bundle in `dist`. Each of the `others` is a file, and its place in the archive.
fn pack(workspace: &Workspace, build: &Build, others: &[(PathBuf, PathBuf)], dist: &Path) -> Result<()> {
    let (xz, stage) = (toolchain::xz(workspace)?, workspace.scratch.join("bundle"));
    // The bundle of `CANDLE` may lie inside this one, and stays.
    for folder in [&dist.join("bin"), &stage].into_iter().filter(|folder| folder.exists()) {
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
    for (source, place) in others {
        copy(source, &files.join(place))?;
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
