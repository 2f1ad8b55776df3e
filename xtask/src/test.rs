//! Every check of the project, as named steps.

use crate::process::Run;
use crate::workspace::{Driver, KIT_TESTS, LIBRARY_TESTS, Workspace, cargo};
use crate::{adoption, assemble, example, overlap, semver, systems, toolchain};
use anyhow::{Result, bail, ensure};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

type Step = fn(&Workspace) -> Result<()>;

/// The quick ones come first.
const STEPS: &[(&str, Step)] = &[
    ("format", |workspace| format(workspace, &["--check"])),
    ("python", python),
    ("clippy", clippy),
    ("docs", docs),
    ("assemble", assemble::check_all),
    ("overlap", |workspace| overlap::check(workspace, overlap::Entries::OneOfEachFamily)),
    ("cpu", cpu_tests),
    ("cuda", cuda_tests),
    ("example", example::check),
    ("package", adoption::from_packages),
    ("source", adoption::from_source),
    ("systems", systems::check),
    ("semver", semver::check),
];

/// They run only when named.
const LONG_STEPS: &[(&str, Step)] = &[
    ("overlap-all", |workspace| overlap::check(workspace, overlap::Entries::All)),
    ("reproducible", adoption::reproducibly),
];

const RUFF_RELEASE: &str = "0.16";
const MYPY_RELEASE: &str = "2.3";

/// Runs the `chosen` steps, or the usual ones if none is. A failure does not stop the later ones.
pub fn run(workspace: &Workspace, chosen: &[&str]) -> Result<()> {
    let known = STEPS.iter().chain(if chosen.is_empty() { &[] } else { LONG_STEPS });
    let names: Vec<&str> = known.clone().map(|(name, _)| *name).collect();
    if let Some(unknown) = chosen.iter().find(|name| !names.contains(name)) {
        bail!("`{unknown}` is not a step. The steps are: {}", names.join(", "));
    }
    std::env::set_current_dir(&workspace.root)?;
    let (mut summary, mut failed) = (String::new(), Vec::new());
    for (name, step) in known.filter(|(name, _)| chosen.is_empty() || chosen.contains(name)) {
        eprintln!("\n==== {name}");
        let start = Instant::now();
        let outcome = step(workspace).inspect_err(|error| eprintln!("error: {error:#}"));
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        summary += &format!("{name:<12} {verdict:<6} {:>4} s\n", start.elapsed().as_secs());
        failed.extend(outcome.is_err().then_some(*name));
    }
    eprint!("\n{summary}");
    ensure!(failed.is_empty(), "to repeat what failed: cargo xtask test {}", failed.join(" "));
    Ok(())
}

/// `cargo fmt`, in the workspace and in the example outside it.
pub fn format(workspace: &Workspace, flags: &[&str]) -> Result<()> {
    let in_example = workspace.root.join(example::FOLDER);
    cargo().current_dir(&workspace.root).args(["fmt", "--all"]).args(flags).run()?;
    cargo().current_dir(in_example).arg("fmt").args(flags).run()
}

fn python(workspace: &Workspace) -> Result<()> {
    let ruff = toolchain::python_program(workspace, "ruff", RUFF_RELEASE)?;
    let files = Command::new(&ruff).args(["check", "--show-files"]).read()?;
    let files: Vec<&str> = files.lines().filter(|file| file.ends_with(".py")).collect();
    if files.is_empty() {
        return Ok(());
    }
    Command::new(&ruff).arg("check").args(&files).run()?;
    Command::new(&ruff).args(["format", "--diff"]).args(&files).run()?;
    let is_test = |file: &str| {
        Path::new(file).file_name().is_some_and(|name| name.to_string_lossy().starts_with("test_"))
    };
    let mypy = toolchain::python_program(workspace, "mypy", MYPY_RELEASE)?;
    Command::new(mypy).args(files.into_iter().filter(|file| !is_test(file))).run()
}

/// With no feature, and with all that need no nvcc under each driver. Then the build scripts also lint the device crates.
fn clippy(workspace: &Workspace) -> Result<()> {
    let lint = |cargo: &mut Command, features: &str| {
        cargo.args(["clippy", "--workspace", "--all-targets", features, "--", "-Dwarnings"]).run()
    };
    lint(&mut cargo(), "--no-default-features")?;
    let linter = toolchain::sysroot()?.join("bin/clippy-driver");
    [Driver::Dynamic, Driver::Linked].into_iter().try_for_each(|driver| {
        let mut cargo = toolchain::cargo(workspace, driver)?;
        lint(cargo.env("WARPSMITH_DEVICE_LINTER", &linter), &workspace.features(driver))
    })
}

/// With no feature, as docs.rs has it. None adds a public item.
fn docs(_: &Workspace) -> Result<()> {
    cargo().args(["doc", "--workspace", "--no-deps"]).env("RUSTDOCFLAGS", "-Dwarnings").run()
}

/// What plain `cargo test` runs, doctests included, in every package.
fn cpu_tests(_: &Workspace) -> Result<()> {
    cargo().args(["test", "--workspace", "--no-fail-fast"]).run()
}

/// The library's and the kit's tests again, on the GPU if there is one. Otherwise they find no driver, or its stub.
fn cuda_tests(workspace: &Workspace) -> Result<()> {
    let has_driver = toolchain::driver().is_some();
    let packages = [workspace.library()?, "warpsmith-runtime", KIT_TESTS];
    for (driver, targets) in
        [(Driver::Dynamic, "--tests"), (Driver::Linked, &format!("--test={LIBRARY_TESTS}"))]
    {
        let mut cargo = toolchain::cargo(workspace, driver)?;
        // With the same packages under both drivers, the kernels are compiled for the host only once.
        cargo.arg("build").args(packages.map(|name| format!("--package={name}"))).arg(targets);
        cargo.arg(format!("--features={KIT_TESTS}/{}", driver.feature()));
        for executable in
            workspace.build(&mut cargo, driver)?.executables.iter().filter(|found| found.is_test)
        {
            let mut tests = Command::new(&executable.path);
            tests.envs(toolchain::variables(workspace, driver)?);
            // With no GPU, the ops' tests would only repeat `cpu_tests`.
            tests.args((!has_driver && executable.target == LIBRARY_TESTS).then_some("runtime::"));
            // Those that need a GPU.
            tests.args(has_driver.then_some("--include-ignored"));
            // Captured, the word that the GPU was skipped would be lost.
            tests.arg("--nocapture").run()?;
        }
    }
    if !has_driver {
        eprintln!("No NVIDIA driver is installed, so no test ran on a GPU. See `cargo xtask gpu-bundle`.");
    }
    Ok(())
}
