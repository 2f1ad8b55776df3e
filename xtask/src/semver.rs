//! Checks that every released path and feature is still there, with cargo-semver-checks.

mod graft;
mod impls;

use crate::mirror::{self, Files};
use crate::process::Run;
use crate::workspace::{CANDLE, Workspace, cargo};
use crate::{install, toolchain};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Each released commit, and those of [`PROMISED`] that were still internal in it.
const RELEASES: &[(&str, &[&str])] = &[("316dc0b6bcbf2ba17b7dd5c2828a0011a219e573", &["warpsmith-simt"])];

/// A release promises those that it has.
const PROMISED: [&str; 8] = [
    LIBRARY,
    CANDLE,
    "warpsmith-nccl",
    RUNTIME,
    "warpsmith-blocks",
    "warpsmith-simt",
    "warpsmith-build",
    "warpsmith-testing",
];
const LIBRARY: &str = "warpsmith";
const RUNTIME: &str = "warpsmith-runtime";

/// Those that cargo-semver-checks uses itself.
const RUSTDOC_FLAGS: &str = "-Zunstable-options --output-format=json --document-private-items \
                             --document-hidden-items --cap-lints=allow";
const FEATURES: &str = "features.json";

/// The names of the features, by package.
type Features = BTreeMap<String, Vec<String>>;

pub fn check(workspace: &Workspace) -> Result<()> {
    let releases = RELEASES.iter().map(|(commit, _)| release(workspace, commit));
    let releases = releases.collect::<Result<Vec<_>>>()?;
    let current = Api(workspace.scratch.join("semver/current"));
    current.write(workspace, &mirror::source(&workspace.root)?)?;
    let checker = toolchain::semver_checks(workspace)?;

    let (kept, mut breaks) = (current.features()?, Vec::new());
    for (released, (commit, internal)) in releases.iter().zip(RELEASES) {
        for (package, features) in released.features()? {
            if internal.contains(&&*package) {
                continue;
            }
            let Some(kept) = kept.get(&package) else {
                breaks.push(format!("{package} of {commit:.7} is gone"));
                continue;
            };
            let lost = features.iter().filter(|feature| !kept.contains(feature));
            breaks.extend(lost.map(|name| format!("{package} of {commit:.7} has lost its feature `{name}`")));

            eprintln!("Comparing {package} with {commit:.7}");
            let mut compare = Command::new(&checker);
            // Left to the version numbers, a step from 0.1 to 0.2 would allow every break.
            compare.args(["semver-checks", "--release-type=minor"]);
            compare.arg("--baseline-rustdoc").arg(released.for_checker(&package)?);
            compare.arg("--current-rustdoc").arg(current.for_checker(&package)?);
            breaks.extend(compare.run().err().map(|error| format!("{package} of {commit:.7}: {error:#}")));
        }
    }
    ensure!(breaks.is_empty(), "a release is not kept:\n{}", breaks.join("\n"));
    Ok(())
}

/// The API of `commit`. It is kept for each compiler, as the format of rustdoc's JSON changes between them.
fn release(workspace: &Workspace, commit: &str) -> Result<Api> {
    let git = || {
        let mut git = Command::new("git");
        git.current_dir(&workspace.root);
        git
    };
    git().args(["cat-file", "-e", commit]).run().with_context(|| {
        format!(
            "the released commit {commit} is not in this clone. Fetch it, as with `git fetch --unshallow`"
        )
    })?;
    let rustc = toolchain::rustc().arg("--version").read()?;
    let rustc = rustc.split(' ').nth(1).context("rustc printed no version")?;
    let api = Api(workspace.scratch.join(format!("semver/{commit}-{rustc}")));
    install::once(&api.0, || {
        let (archive, source) = (tempfile::NamedTempFile::new()?, tempfile::tempdir()?);
        git().args(["archive", "--format=tar", "--output"]).arg(archive.path()).arg(commit).run()?;
        Command::new("tar").arg("-xf").arg(archive.path()).arg("-C").arg(source.path()).run()?;
        api.write(workspace, &mirror::read(source.path())?)
    })?;
    Ok(api)
}

/// A folder with the features and the rustdoc JSON of one tree's promised packages.
struct Api(PathBuf);

impl Api {
    /// Documents `source` with no feature, as none adds a public item and the adapter's `cuda` needs nvcc.
    fn write(&self, workspace: &Workspace, source: &Files) -> Result<()> {
        // Trees share a target folder, so that candle is checked once. Cargo would mistake one tree's crates for
        // another's there, unless they also take turns in one source folder.
        let [tree, target] = ["semver/source", "semver/target"].map(|name| workspace.scratch.join(name));
        mirror::write(&tree, source)?;
        let in_tree = |command: &str| {
            let mut cargo = cargo();
            cargo.arg(command).arg("--manifest-path").arg(tree.join("Cargo.toml"));
            cargo.env("CARGO_TARGET_DIR", &target);
            cargo
        };
        let metadata = in_tree("metadata").args(["--no-deps", "--format-version=1"]).read()?;
        let features = promised_in(&serde_json::from_str(&metadata)?);

        let mut doc = in_tree("doc");
        doc.args(["--lib", "--no-deps"]).args(features.keys().map(|name| format!("--package={name}")));
        doc.env("RUSTC_BOOTSTRAP", "1").env("RUSTDOCFLAGS", RUSTDOC_FLAGS).run()?;

        let mut files = Files::from([(FEATURES.into(), serde_json::to_vec(&features)?)]);
        for file in features.keys().map(|package| json_of(package)) {
            let json = fs::read(target.join("doc").join(&file))
                .with_context(|| format!("rustdoc left no {file}"))?;
            files.insert(file.into(), json);
        }
        mirror::write(&self.0, &files)
    }

    fn features(&self) -> Result<Features> {
        Ok(serde_json::from_slice(&fs::read(self.0.join(FEATURES))?)?)
    }

    /// A file of rustdoc JSON in which cargo-semver-checks sees what `package` exports from other crates.
    fn for_checker(&self, package: &str) -> Result<PathBuf> {
        let mut docs = read(&self.0.join(json_of(package)))?;
        if package == LIBRARY && self.features()?.contains_key(RUNTIME) {
            graft::merge(&mut docs, read(&self.0.join(json_of(RUNTIME)))?)?;
        }
        graft::stand_in_for_foreign_items(&mut docs)?;
        impls::mark_as_derived(&mut docs)?;
        let path = self.0.join(format!("grafted-{}", json_of(package)));
        fs::write(&path, serde_json::to_vec(&docs)?)?;
        Ok(path)
    }
}

fn promised_in(metadata: &Value) -> Features {
    let features_of = |name: &str| {
        let package = metadata["packages"].as_array()?.iter().find(|package| package["name"] == name)?;
        Some((name.to_owned(), package["features"].as_object()?.keys().cloned().collect()))
    };
    PROMISED.into_iter().filter_map(features_of).collect()
}

fn json_of(package: &str) -> String {
    format!("{}.json", package.replace('-', "_"))
}

fn read(path: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}
