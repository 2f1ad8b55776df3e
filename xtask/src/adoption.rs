//! Builds and runs the READMEs' programs as a new user would: from the packaged crates, and from git.

use crate::dependent::{Dependent, wrapped_rustc};
use crate::mirror;
use crate::package::{self, PACKAGES, PREBUILT, WITH_KERNELS};
use crate::process::Run;
use crate::toolchain::{self, NewerRust};
use crate::workspace::{CANDLE, Driver, Workspace};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

const NO_DRIVER: &str = "no NVIDIA driver";
const INSTALL_SOURCE: &str = "rustup component add rust-src";
const MOST_PROGRAM_BYTES: usize = 5_000_000;
/// Families that the README's program calls, and some that it does not.
const LINKED: [&str; 3] = ["norm", "matmul", "softmax"];
const NOT_LINKED: [&str; 9] = [
    "adamw",
    "attention",
    "conv_direct",
    "gelu",
    "log_softmax",
    "matmul_fp8",
    "matmul_grouped",
    "norm_backward",
    "rope",
];

/// What must not reach the kernels' compiler, nor upset it.
const ODD_FLAGS: &str = "-Cforce-frame-pointers=yes -Dwarnings";
const ODD_PROFILE: &str = "[profile.release]\npanic = 'abort'\nopt-level = 1\noverflow-checks = true\n";
/// A compiler with nothing unstable to offer.
const STABLE_ONLY: &str = r#"[ -z "$RUSTC_BOOTSTRAP" ] && exec rustc "$@""#;
/// One that copies barriers, as it would if it ignored these flags.
const DIVERGENT: &str = r#"for flag; do [[ $flag =~ JumpThreading|small-block-size|callsite-splitting ]] || kept+=("$flag"); done
exec rustc "${kept[@]}""#;

/// The packaged crates, unpacked in a folder outside the checkout.
struct Release(TempDir);

impl Release {
    fn new(workspace: &Workspace) -> Result<Self> {
        let release = Self(outside()?);
        for (archive, name) in package::write(workspace)?.iter().zip(PACKAGES) {
            Command::new("tar").arg("-xzf").arg(archive).arg("-C").arg(release.0.path()).run()?;
            for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
                ensure!(release.folder(name).join(file).is_file(), "the package {name} has no {file}");
            }
        }
        Ok(release)
    }

    fn folder(&self, package: &str) -> PathBuf {
        self.0.path().join(format!("{package}-{}", env!("CARGO_PKG_VERSION")))
    }

    /// The end of a manifest that has these crates in place of the registry's.
    fn patches(&self) -> String {
        let patch = |name| format!("{name}.path = '{}'\n", self.folder(name).display());
        format!("[patch.crates-io]\n{}", PACKAGES.map(patch).concat())
    }
}

fn outside() -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix("a dependent ").tempdir()?)
}

fn from_git(workspace: &Workspace, driver: Driver) -> Result<String> {
    let repository = mirror::commit(&workspace.root, &workspace.scratch.join("adoption/repository"))?;
    Ok(format!(
        "warpsmith = {{ git = 'file://{}', features = ['{}'] }}\n",
        repository.display(),
        driver.feature()
    ))
}

/// The packages need nothing but a compiler, and a program gets only the packs that it calls.
pub fn from_packages(workspace: &Workspace) -> Result<()> {
    let (release, home) = (Release::new(workspace)?, outside()?);
    let packaged = mirror::read(release.0.path())?;
    let tail = format!("warpsmith = {{ version = '*', features = ['cuda-dynamic'] }}\n{}", release.patches());
    let new = |name| {
        Dependent::new(workspace, home.path().join(name), "README.md", &tail).map(Dependent::in_release)
    };

    new("newer")?.with("RUSTC", NewerRust::find(workspace)?.rustc()).run(NO_DRIVER)?;
    let oldest = new("oldest")?.with("RUSTC", wrapped_rustc(home.path(), "stable", STABLE_ONLY)?);
    oldest.run(NO_DRIVER)?;
    ensure!(mirror::read(release.0.path())? == packaged, "a build changed the packages' own files");

    let kept = workspace.scratch.join("release/readme");
    Command::new("strip").arg("-o").arg(&kept).arg(oldest.program()).run()?;
    let program = fs::read(&kept)?;
    eprintln!("Stripped, the README's program has {:.2} MB: {}", program.len() as f64 / 1e6, kept.display());
    ensure!(program.len() <= MOST_PROGRAM_BYTES, "that is more than {MOST_PROGRAM_BYTES} bytes");
    let kernels = release.folder("warpsmith-kernels");
    for family in LINKED.iter().chain(&NOT_LINKED) {
        let pack =
            fs::read(kernels.join(PREBUILT).join(family)).with_context(|| format!("no pack `{family}`"))?;
        let end = &pack[pack.len() - 64..];
        let is_linked = program.windows(end.len()).any(|bytes| bytes == end);
        ensure!(is_linked == LINKED.contains(family), "is `{family}` in the program? {is_linked}");
    }

    // Two arguments trade places, which leaves their size as it is.
    let (source, fields) = (kernels.join("src/softmax/mod.rs"), ["pub y: Rows,", "pub dy: Rows,"]);
    let swap = |line: &str| {
        fields.iter().position(|field| line.trim() == *field).map_or(line, |at| fields[1 - at]).to_owned()
    };
    fs::write(&source, Vec::from_iter(fs::read_to_string(&source)?.lines().map(swap)).join("\n"))?;
    let errors = oldest.refusal()?;
    ensure!(errors.contains("the prebuilt kernels are refused"), "with other arguments:\n{errors}");
    Ok(())
}

/// From git, a newer compiler does too. One that lacks `core`'s source or fails the convergence check is refused.
pub fn from_source(workspace: &Workspace) -> Result<()> {
    let (home, newer) = (outside()?, NewerRust::find(workspace)?);
    let tail = from_git(workspace, Driver::Dynamic)?;
    let dependent = Dependent::new(workspace, home.path().join("dependent"), "README.md", &tail)?;
    let dependent = dependent.with("RUSTC", newer.rustc());

    let errors = dependent.with("WARPSMITH_RUST_SRC", home.path()).refusal()?;
    ensure!(errors.matches(INSTALL_SOURCE).count() == 1, "with no source of `core`:\n{errors}");
    let divergent = dependent.with("WARPSMITH_RUSTC", wrapped_rustc(home.path(), "divergent", DIVERGENT)?);
    let errors = divergent.with("WARPSMITH_RUST_SRC", toolchain::rust_source(workspace)?).refusal()?;
    ensure!(
        errors.contains("the convergence check fails"),
        "with a compiler that copies barriers:\n{errors}"
    );
    dependent.run(NO_DRIVER)
}

/// A build from git with `cuda`, in odd settings, makes the very packs of the release. The adapter builds from its package.
pub fn reproducibly(workspace: &Workspace) -> Result<()> {
    let (release, home) = (Release::new(workspace)?, outside()?);
    let tail = from_git(workspace, Driver::Linked)? + ODD_PROFILE;
    let mut odd = Dependent::new(workspace, home.path().join("odd"), "README.md", &tail)?.in_release();
    for (variable, value) in toolchain::variables(workspace, Driver::Linked)? {
        odd = odd.with(variable, value);
    }
    let odd = odd.with("RUSTFLAGS", ODD_FLAGS);
    // The build script runs under clippy, and the build after it takes what that left.
    odd.cargo("clippy").args(["--", "-Dwarnings"]).run()?;
    odd.run("stub")?;
    for (package, _) in WITH_KERNELS {
        let mut released = mirror::read(&release.folder(package).join(PREBUILT))?;
        released.remove(Path::new("sources.fnv"));
        let runs = fs::read_dir(odd.output().join("build"))?.collect::<Result<Vec<_>, _>>()?;
        let is_same =
            |run: &fs::DirEntry| mirror::read(&run.path().join("out/packs")).is_ok_and(|own| own == released);
        ensure!(runs.iter().any(is_same), "{package} has other packs in another folder");
    }

    let tail = format!("candle-core = '*'\n{CANDLE} = '*'\n{}", release.patches());
    Dependent::new(workspace, home.path().join("adapted"), "adapters/candle/README.md", &tail)?
        .cargo("run")
        .run()
}
