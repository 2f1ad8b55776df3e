//! A run's folder on the disk: its lock, and the drafts through which files get there whole or not at all.

use crate::checkpoint::{CHECKPOINT, Checkpoint};
use anyhow::{Result, bail, ensure};
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use tempfile::TempDir;
use warpsmith_demos::model_files::{CONFIG, TOKENIZER, WEIGHTS};
use warpsmith_demos::note;

/// In the order in which they are written, and moved. A draft or a folder that has the last has had the others.
pub const FILES: [&str; 4] = [TOKENIZER, CONFIG, WEIGHTS, CHECKPOINT];
/// A draft's name is this, and random letters.
const DRAFT: &str = "saving-";
const RANDOM_LETTERS: usize = 6;
/// Windows can neither lock a folder nor flush one.
const LOCK_FILE: Option<&str> = if cfg!(windows) { Some("train.lock") } else { None };

/// While it lives, no other run can lock the folder.
pub struct Folder {
    pub path: PathBuf,
    lock: File,
    /// Not every file system has locks.
    is_locked: bool,
}

impl Folder {
    pub fn lock(path: &Path) -> Result<Self> {
        let lock = match LOCK_FILE {
            Some(name) => File::options().write(true).create(true).truncate(false).open(path.join(name))?,
            None => File::open(path)?,
        };
        let outcome = lock.try_lock();
        ensure!(!matches!(outcome, Err(TryLockError::WouldBlock)), "another run is saving there");
        Ok(Self { path: path.into(), lock, is_locked: outcome.is_ok() })
    }

    /// Inside the folder, since a file can be renamed only within its file system.
    pub fn new_draft(&self) -> Result<TempDir> {
        Ok(tempfile::Builder::new().prefix(DRAFT).rand_bytes(RANDOM_LETTERS).tempdir_in(&self.path)?)
    }

    pub fn move_in(&self, draft: &Path, names: &[&str]) -> Result<()> {
        for name in names {
            fs::rename(draft.join(name), self.path.join(name))?;
        }
        if LOCK_FILE.is_none() {
            self.lock.sync_all()?;
        }
        Ok(fs::remove_dir_all(draft)?)
    }

    pub fn expect_room(&self) -> Result<()> {
        match FILES.into_iter().find(|name| has(&self.path, name)) {
            Some(name) => bail!("it has a {name} already: choose another --out, or --resume that run"),
            None => Ok(()),
        }
    }

    /// Moves in the rest of a first save that was whole when its run was killed.
    pub fn finish_first_save(&self) -> Result<()> {
        let moved = FILES.iter().take_while(|name| has(&self.path, name)).count();
        let (there, missing) = FILES.split_at(moved);
        if missing.is_empty() || missing.iter().any(|name| has(&self.path, name)) {
            return Ok(());
        }
        for draft in self.drafts()? {
            let is_the_rest =
                missing.iter().all(|name| has(&draft, name)) && !there.iter().any(|name| has(&draft, name));
            if is_the_rest && let Ok(checkpoint) = Checkpoint::read(&draft) {
                self.move_in(&draft, missing)?;
                note(format!("Finished saving step {} in {}.", checkpoint.step(), self.path.display()));
                break;
            }
        }
        Ok(())
    }

    /// Deletes what killed runs have left. A whole checkpoint stays, unless it follows the folder's `own`.
    pub fn remove_drafts(&self, own: Option<&Checkpoint>) {
        // Without a lock, a draft may be in use.
        for draft in self.drafts().into_iter().flatten().filter(|_| self.is_locked) {
            let is_spare =
                Checkpoint::read(&draft).map_or(true, |left| own.is_some_and(|own| left.follows(own)));
            if is_spare && let Err(error) = fs::remove_dir_all(&draft) {
                note(format!("warning: cannot remove {}: {error}", draft.display()));
            }
        }
    }

    /// The folders that have a draft's name, and nothing but a draft's files.
    fn drafts(&self) -> io::Result<Vec<PathBuf>> {
        let is_draft = |name: OsString| {
            let letters = name.as_encoded_bytes().strip_prefix(DRAFT.as_bytes());
            letters
                .is_some_and(|all| all.len() == RANDOM_LETTERS && all.iter().all(u8::is_ascii_alphanumeric))
        };
        // The safetensors crate writes through a temporary file.
        let is_ours = |file: io::Result<fs::DirEntry>| {
            let name = file.map(|file| file.file_name()).unwrap_or_default();
            FILES.iter().any(|ours| name == *ours) || name.as_encoded_bytes().starts_with(b".tmp")
        };
        let mut drafts = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if is_draft(entry.file_name())
                && entry.file_type()?.is_dir()
                && fs::read_dir(entry.path()).is_ok_and(|mut files| files.all(is_ours))
            {
                drafts.push(entry.path());
            }
        }
        Ok(drafts)
    }
}

/// Takes a draft out of the reach of [`Folder::remove_drafts`], and says where it is now.
pub fn set_aside(draft: TempDir) -> PathBuf {
    let draft = draft.keep();
    let kept = draft.with_extension("kept");
    if fs::rename(&draft, &kept).is_ok() { kept } else { draft }
}

pub fn has(folder: &Path, name: &str) -> bool {
    fs::symlink_metadata(folder.join(name)).is_ok()
}
