//! The folder that a run saves in. It replaces only the files of that run, and each of them whole or not at all.

use crate::checkpoint::{self, CHECKPOINT, Run};
use crate::model::Model;
use crate::options::Options;
use crate::trainer::State;
use anyhow::{Context, Result, bail, ensure};
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use tempfile::TempDir;
use warpsmith::Stream;
use warpsmith_demos::model_files::{CONFIG, TOKENIZER, WEIGHTS};

/// In the order in which they appear. A folder that has the last has the others.
const FILES: [&str; 4] = [TOKENIZER, CONFIG, WEIGHTS, CHECKPOINT];

pub struct Output {
    folder: PathBuf,
    /// Whether the folder has this run's files.
    is_saved: bool,
    /// The open folder, which no other run can lock meanwhile.
    lock: File,
}

impl Output {
    /// Claims the folder that the options name, if they name one.
    pub fn of(Options { out, resume, .. }: &Options) -> Result<Option<Self>> {
        let Some(folder) = out.as_ref().or(resume.as_ref()) else { return Ok(None) };
        let place = |folder: &Path| folder.canonicalize().ok();
        let is_saved =
            resume.as_deref().and_then(place).is_some_and(|resumed| Some(resumed) == place(folder));
        Self::claim(folder, is_saved)
            .map(Some)
            .with_context(|| format!("cannot save in {}", folder.display()))
    }

    pub fn save(&mut self, stream: &Stream, model: &Model, run: &Run, state: &State) -> Result<()> {
        let saved = self.replace(|draft| {
            fs::write(draft.join(TOKENIZER), &model.tokenizer.json)?;
            fs::write(draft.join(CONFIG), format!("{:#}\n", model.config.to_json(run.settings.dropout)))?;
            model.to_file(stream, &state.weights)?.write(&draft.join(WEIGHTS))?;
            checkpoint::to_file(stream, &model.layout()?, run, state)?.write(&draft.join(CHECKPOINT))
        });
        saved.with_context(|| format!("cannot save in {}", self.folder.display()))?;
        eprintln!("Saved step {} in {}.", state.step, self.folder.display());
        Ok(())
    }

    fn claim(folder: &Path, is_saved: bool) -> Result<Self> {
        fs::create_dir_all(folder)?;
        let lock = File::open(folder)?;
        // Not every file system has locks.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another run is saving there");
        }
        let output = Self { folder: folder.into(), is_saved, lock };
        output.expect_room()?;
        // A folder that cannot be written shows now, and not after the training.
        output.new_draft()?;
        Ok(output)
    }

    /// Has `write` put the files in a draft, and moves them from there once all are on the disk.
    fn replace(&mut self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let draft = self.new_draft()?;
        write(draft.path())?;
        // The safetensors crate lets only the owner read its files.
        let usual_permissions = fs::metadata(draft.path().join(CONFIG))?.permissions();
        for name in FILES {
            let file = File::open(draft.path().join(name))?;
            file.set_permissions(usual_permissions.clone())?;
            file.sync_all()?;
        }
        if let Err(error) = self.expect_room() {
            bail!("{error}. This run's files are in {}", draft.keep().display());
        }
        // The config and the tokenizer never change. The checkpoint has its own copy of the weights, so it does no
        // harm if only one of the other two is replaced.
        for name in if self.is_saved { &FILES[2..] } else { &FILES } {
            fs::rename(draft.path().join(name), self.folder.join(name))?;
        }
        self.is_saved = true;
        Ok(self.lock.sync_all()?)
    }

    fn expect_room(&self) -> Result<()> {
        for name in FILES {
            let is_free = self.is_saved || fs::symlink_metadata(self.folder.join(name)).is_err();
            ensure!(is_free, "it has a {name} already: choose another --out, or --resume that run");
        }
        Ok(())
    }

    /// Inside the folder, since a file can be renamed only within its file system.
    fn new_draft(&self) -> Result<TempDir> {
        Ok(TempDir::with_prefix_in("saving-", &self.folder)?)
    }
}
