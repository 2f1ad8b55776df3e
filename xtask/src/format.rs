//! rustfmt, on every file.

use crate::process::Run;
use crate::workspace::cargo;
use anyhow::Result;
use std::fs;
use std::path::Path;

/// `cargo fmt` does not see a module that a macro declares, as those of the ops in these folders are.
const OPS: [&str; 2] = ["host/ops", "kernels-gpu/src"];

pub enum Mode {
    Write,
    Check,
}

/// Formats the workspace at `root`.
pub fn run(root: &Path, mode: Mode) -> Result<()> {
    let mut cargo = cargo();
    cargo.current_dir(root).args(["fmt", "--all", "--"]);
    cargo.args(matches!(mode, Mode::Check).then_some("--check"));
    for folder in OPS {
        for entry in fs::read_dir(root.join(folder))? {
            let path = entry?.path();
            let module = if path.is_dir() { path.join("mod.rs") } else { path };
            cargo.args(
                module.is_file().then_some(&module).filter(|path| path.extension() == Some("rs".as_ref())),
            );
        }
    }
    cargo
        .run()
        .map_err(|_| anyhow::anyhow!("rustfmt is not content. `cargo xtask format` formats every file"))
}
