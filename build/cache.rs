//! Skips work whose inputs have not changed. Cargo tracks the build script only as a whole.

use super::{Result, write};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::Path;

/// Runs `build` unless `folder` holds its finished work on the same `inputs`.
pub fn unless_built(folder: &Path, inputs: &str, build: impl FnOnce() -> Result<()>) -> Result<()> {
    let stamp = folder.join("stamp");
    if fs::read_to_string(&stamp).is_ok_and(|built_from| built_from == inputs) {
        return Ok(());
    }
    // A build that is cut short must not pass for the one before it.
    write(&stamp, b"")?;
    build()?;
    write(&stamp, inputs.as_bytes())
}

/// Keeps other builds out of `folder` until the result is dropped.
pub fn lock(folder: &Path) -> Result<File> {
    let file = fs::create_dir_all(folder).and_then(|()| File::create(folder.join("lock")));
    let file = file.map_err(|error| format!("cannot write in {}: {error}", folder.display()))?;
    // Some network file systems have no locks. Like cargo, go on without one there.
    _ = file.lock();
    Ok(file)
}

/// A hash of the names and contents of the Rust files under `folders`.
pub fn digest(folders: &[&Path]) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    for folder in folders {
        hash_sources(folder, &mut hasher)
            .map_err(|error| format!("cannot read {}: {error}", folder.display()))?;
    }
    Ok(hasher.finish())
}

fn hash_sources(folder: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        if path.is_dir() {
            hash_sources(&path, hasher)?;
        } else if path.is_file() && path.extension().is_some_and(|extension| extension == "rs") {
            (&path, fs::read(&path)?).hash(hasher);
        }
    }
    Ok(())
}
