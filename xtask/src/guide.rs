//! Follows the guide to a new op, in a copy of the source.

use crate::markdown::code_blocks;
use crate::mirror::{self, Files};
use crate::process::Run;
use crate::workspace::{Workspace, cargo};
use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

const PAGE: &str = "docs/new-op.md";
const OP: &str = "gated_rms_norm";
/// The tests that fail for an op that the suite does not know, or that changes its bits in a graph.
const TESTS_OF_EVERY_OP: [&str; 3] = ["every_kernel_belongs", "the_table_reaches", "a_replay_gives_the_bits"];

pub fn check(workspace: &Workspace) -> Result<()> {
    let mut files = mirror::source(&workspace.root)?;
    apply(&fs::read_to_string(workspace.root.join(PAGE))?, &mut files)?;
    let (source, target) = (workspace.scratch.join("guide/source"), workspace.scratch.join("guide/target"));
    mirror::write(&source, &files)?;
    let in_copy = |mut command: Command, arguments: &[&str]| {
        command.current_dir(&source).env("CARGO_TARGET_DIR", &target).args(arguments);
        command
    };

    let runs = [
        [&["test", "--test=ops", "--", OP][..], &TESTS_OF_EVERY_OP].concat(),
        vec!["test", "--doc", OP],
        vec!["run", "--package=warpsmith-bench", "--", "--device", "cpu", OP],
    ];
    for arguments in runs {
        let output = in_copy(cargo(), &arguments).read()?;
        ensure!(output.contains(OP), "`cargo {}` ran nothing of {OP}:\n{output}", arguments.join(" "));
    }
    in_copy(Command::new(env::current_exe()?), &["test", "format", "assemble"]).run()?;
    in_copy(cargo(), &["clippy", "--all-targets", "--", "-Dwarnings"]).run()
}

/// A block labelled `create=PATH` is a new file. One labelled `list=PATH` ends the list that ends that file.
fn apply(page: &str, files: &mut Files) -> Result<()> {
    for (label, code) in code_blocks(page) {
        if let Some(path) = label.strip_prefix("rust create=") {
            ensure!(files.insert(path.into(), code.into()).is_none(), "{PAGE} creates {path}, which exists");
        } else if let Some(path) = label.strip_prefix("rust list=") {
            let file = files.get_mut(Path::new(path)).with_context(|| format!("{path} of {PAGE} is gone"))?;
            let open = file.strip_suffix(b"}\n").with_context(|| format!("{path} does not end in a list"))?;
            *file = [open, code.as_bytes(), b"}\n"].concat();
        }
    }
    Ok(())
}
