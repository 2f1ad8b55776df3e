//! The files of a model in the layout of `transformers`.

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::{fs, io};

/// Its architecture and sizes.
pub const CONFIG: &str = "config.json";
/// Its tokenizer.
pub const TOKENIZER: &str = "tokenizer.json";
/// Its parameters.
pub const WEIGHTS: &str = "model.safetensors";

/// `None` if there is no such file.
pub fn read_json<J: DeserializeOwned>(folder: &Path, name: &'static str) -> Result<Option<J>> {
    match fs::read(folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => serde_json::from_slice(&bytes.context(name)?).map(Some).context(name),
    }
}

/// Calls the tokenizers crate, which panics on some corrupt files, as it reads them or later.
pub fn guarded<R>(call: impl FnOnce() -> tokenizers::Result<R>) -> Result<R> {
    let usual_hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    panic::set_hook(usual_hook);
    outcome.map_err(|_| anyhow!("{TOKENIZER} is corrupt"))?.map_err(|error| anyhow!("{TOKENIZER}: {error}"))
}
