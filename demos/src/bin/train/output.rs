//! Where a run saves. It replaces only the files of that run.

use crate::checkpoint::{CHECKPOINT, Checkpoint, Run};
use crate::folder::{self, FILES, Folder};
use crate::model::Model;
use crate::options::Options;
use crate::trainer::State;
use anyhow::{Context, Result, bail};
use std::fs::{self, File};
use std::path::Path;
use warpsmith::Stream;
use warpsmith_demos::model_files::{CONFIG, TOKENIZER, WEIGHTS};
use warpsmith_demos::note;

pub struct Output {
    pub folder: Folder,
    /// Whether the folder has this run's files.
    is_saved: bool,
}

impl Output {
    /// Claims the resumed folder if the run saves there too. That must come before anything in it is read, or
    /// another run could save a later step meanwhile.
    pub fn resumed(Options { out, resume, .. }: &Options) -> Result<Option<Self>> {
        let Some(path) = resume else { return Ok(None) };
        let place = path.canonicalize().with_context(|| path.display().to_string())?;
        let is_output = out.as_ref().is_none_or(|out| out.canonicalize().is_ok_and(|out| out == place));
        // A folder that is only read needs no lock, since each file changes at once.
        if !is_output && folder::has(path, CHECKPOINT) {
            return Ok(None);
        }
        let folder = in_folder(path, || {
            let folder = Folder::lock(path)?;
            folder.finish_first_save().map(|()| folder)
        })?;
        Ok(is_output.then_some(Self { folder, is_saved: true }))
    }

    /// Claims a folder that has no model yet.
    pub fn new(path: &Path) -> Result<Self> {
        in_folder(path, || {
            fs::create_dir_all(path)?;
            let folder = Folder::lock(path)?;
            folder.finish_first_save()?;
            folder.expect_room()?;
            folder.remove_drafts(None);
            Ok(Self { folder, is_saved: false })
        })
    }

    /// So that it shows now, and not after the training.
    pub fn expect_writable(&self) -> Result<()> {
        in_folder(&self.folder.path, || self.folder.new_draft().map(drop))
    }

    pub fn save(&mut self, stream: &Stream, model: &Model, run: &Run, state: &State) -> Result<()> {
        let Self { folder, is_saved } = self;
        in_folder(&folder.path, || {
            let draft = folder.new_draft()?;
            let write =
                |name, contents: &dyn Fn(&Path) -> Result<()>| write_to_disk(draft.path(), name, contents);
            let config = format!("{:#}\n", model.config_json(run.settings.dropout));
            write(TOKENIZER, &|path| Ok(fs::write(path, &model.tokenizer.json)?))?;
            write(CONFIG, &|path| Ok(fs::write(path, &config)?))?;
            write(WEIGHTS, &|path| model.to_file(stream, &state.weights)?.write(path))?;
            write(CHECKPOINT, &|path| Checkpoint::download(stream, model, run, state)?.write(path))?;
            if !*is_saved && let Err(error) = folder.expect_room() {
                bail!("{error}. This run's files are in {}", folder::set_aside(draft).display());
            }
            // The config and the tokenizer never change. The checkpoint has its own copy of the weights, so it does
            // no harm if only one of the other two is replaced.
            folder.move_in(&draft.keep(), if *is_saved { &FILES[2..] } else { &FILES })
        })?;
        *is_saved = true;
        note(format!("Saved step {} in {}.", state.step, folder.path.display()));
        Ok(())
    }
}

fn in_folder<R>(path: &Path, work: impl FnOnce() -> Result<R>) -> Result<R> {
    work().with_context(|| format!("cannot save in {}", path.display()))
}

fn write_to_disk(draft: &Path, name: &str, contents: &dyn Fn(&Path) -> Result<()>) -> Result<()> {
    let path = draft.join(name);
    contents(&path)?;
    // Windows flushes only a handle that can write.
    let file = File::options().write(true).open(path)?;
    // The safetensors crate lets only the owner read its files.
    file.set_permissions(fs::metadata(draft.join(FILES[0]))?.permissions())?;
    Ok(file.sync_all()?)
}
