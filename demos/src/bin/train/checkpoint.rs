//! `checkpoint.safetensors`, which holds all that changes during a run. `docs/train.md` gives its format.

use crate::options::Settings;
use crate::parameters::Layout;
use crate::trainer::State;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::path::Path;
use warpsmith::Stream;
use warpsmith_demos::TensorFile;

pub const CHECKPOINT: &str = "checkpoint.safetensors";
const VERSION: u64 = 1;
/// The one key of the metadata. Several would be written in an order that varies.
const KEY: &str = "warpsmith_train";
const PREFIXES: [&str; 3] = ["weights.", "first_moment.", "second_moment."];

/// What a run is to do.
#[derive(Deserialize, Serialize)]
pub struct Run {
    pub settings: Settings,
    /// The step to stop after.
    pub steps: u64,
    pub text_fingerprint: String,
}

#[derive(Deserialize, Serialize)]
struct Header<R> {
    version: u64,
    step: u64,
    #[serde(flatten)]
    run: R,
}

pub fn read(stream: &Stream, layout: &Layout, folder: &Path) -> Result<(Run, State)> {
    let file = TensorFile::read(&folder.join(CHECKPOINT))?;
    let header: Value = serde_json::from_str(file.metadata.get(KEY).context("`train` did not write it")?)?;
    // First, since other versions may have other fields.
    let version = &header["version"];
    ensure!(version == VERSION, "it has version {version}, and this program reads version {VERSION}");
    let Header { step, run, .. } = Header::<Run>::deserialize(header)?;
    run.settings.check(layout.config)?;
    let [weights, first_moment, second_moment] =
        PREFIXES.map(|prefix| layout.upload(stream, &file.tensors, prefix));
    Ok((run, State { step, weights: weights?, first_moment: first_moment?, second_moment: second_moment? }))
}

pub fn to_file(stream: &Stream, layout: &Layout, run: &Run, state: &State) -> Result<TensorFile> {
    let mut file = TensorFile::default();
    file.metadata
        .insert(KEY.into(), serde_json::to_string(&Header { version: VERSION, step: state.step, run })?);
    for (prefix, flat) in
        PREFIXES.into_iter().zip([&state.weights, &state.first_moment, &state.second_moment])
    {
        file.tensors.extend(layout.download(stream, flat, prefix)?);
    }
    Ok(file)
}
