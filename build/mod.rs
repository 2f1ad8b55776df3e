//! Kernel source to PTX: a compressed table with a module for each entry, and their texts in `OUT_DIR`.

mod cache;
mod rustc;
mod split;

use rustc::{Compiler, TARGETS};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

type Result<T> = std::result::Result<T, String>;

pub fn build() -> Result<()> {
    let out = path_from_env("OUT_DIR")?;
    let compiler = Compiler::find(&out)?;
    let outputs = thread::scope(|scope| {
        let jobs = TARGETS.each_ref().map(|target| scope.spawn(|| compiler.compile(target)));
        jobs.map(|job| job.join().expect("the compiler's thread panicked"))
    });
    let mut modules = Vec::new();
    for ptx in outputs.into_iter().collect::<Result<Vec<_>>>()?.concat() {
        modules.extend(split::modules(&ptx)?);
    }
    modules.sort_by(|a, b| a.entry.cmp(&b.entry));

    let folders = ["ptx", "overlapping-ptx"].map(|name| out.join(name));
    // An entry that was renamed must not outlive its source.
    folders.iter().for_each(|folder| _ = fs::remove_dir_all(folder));
    let (mut table, mut packed) = (String::from("&[\n"), Vec::new());
    for split::Module { entry, head, overlapping_head, body } in &modules {
        for (folder, head) in folders.iter().zip([head, overlapping_head]) {
            write(&folder.join(entry).with_extension("ptx"), format!("{head}{body}").as_bytes())?;
        }
        let places = [head, overlapping_head, body].map(|text| {
            let start = packed.len();
            packed.extend(miniz_oxide::deflate::compress_to_vec(text.as_bytes(), 4));
            start..packed.len()
        });
        _ = writeln!(table, "({entry:?}, {places:?}),");
    }
    write(&out.join("modules.rs"), (table + "]").as_bytes())?;
    write(&out.join("modules.bin"), &packed)
}

fn path_from_env(name: &str) -> Result<PathBuf> {
    env::var_os(name).map(PathBuf::from).ok_or_else(|| format!("cargo did not set {name}"))
}

fn write(path: &Path, contents: &[u8]) -> Result<()> {
    let folder = path.parent().expect("every path is inside a folder");
    fs::create_dir_all(folder)
        .and_then(|()| fs::write(path, contents))
        .map_err(|error| format!("cannot write {}: {error}", path.display()))
}
