//! `checkpoint.safetensors`, which holds all that changes during a run. `docs/train.md` gives its format.

use crate::model::Model;
use crate::options::Settings;
use crate::parameters::Named;
use crate::trainer::State;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::Path;
use warpsmith::Stream;
use warpsmith_demos::TensorFile;
use warpsmith_demos::model_files::{CONFIG, TOKENIZER, typed};

pub const CHECKPOINT: &str = "checkpoint.safetensors";
const VERSION: u64 = 1;
/// The one key of the metadata. Several would be written in an order that varies.
const KEY: &str = "warpsmith_train";
const PREFIXES: [&str; 3] = ["weights.", "first_moment.", "second_moment."];

/// What a run is to do.
pub struct Run {
    pub settings: Settings,
    /// The step to stop after.
    pub steps: u64,
    pub text_fingerprint: String,
}

/// The first files of this version lack the optional fields. Unknown ones are refused, or a flipped bit in the
/// checksum's name would turn it off.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Header {
    version: u64,
    step: u64,
    settings: Settings,
    steps: u64,
    text_fingerprint: String,
    model: Option<BTreeMap<String, Value>>,
    vocabulary_fingerprint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    checksum: Option<String>,
}

pub struct Checkpoint {
    header: Header,
    tensors: Named,
}

impl Checkpoint {
    pub fn download(stream: &Stream, model: &Model, run: &Run, state: &State) -> Result<Self> {
        let (layout, mut tensors) = (model.layout()?, Named::new());
        for (prefix, flat) in
            PREFIXES.into_iter().zip([&state.weights, &state.first_moment, &state.second_moment])
        {
            tensors.extend(layout.download(stream, flat, prefix)?);
        }
        let header = Header {
            version: VERSION,
            step: state.step,
            settings: run.settings,
            steps: run.steps,
            text_fingerprint: run.text_fingerprint.clone(),
            model: Some(model.config.sizes()),
            vocabulary_fingerprint: Some(model.tokenizer.fingerprint()),
            checksum: None,
        };
        Ok(Self { header, tensors })
    }

    pub fn write(mut self, path: &Path) -> Result<()> {
        self.header.checksum = Some(self.checksum()?);
        let metadata = [(KEY.into(), serde_json::to_string(&self.header)?)].into();
        TensorFile { metadata, tensors: self.tensors }.write(path)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let TensorFile { metadata, tensors } = TensorFile::read(&folder.join(CHECKPOINT))?;
        let header: Value = serde_json::from_str(metadata.get(KEY).context("`train` did not write it")?)?;
        // First, since other versions may have other fields.
        let version = &header["version"];
        ensure!(version == VERSION, "it has version {version}, and this program reads version {VERSION}");
        let checkpoint = Self { header: typed(&header)?, tensors };
        if let Some(stored) = &checkpoint.header.checksum {
            let found = checkpoint.checksum()?;
            ensure!(
                found == *stored,
                "it is corrupt: its contents have the checksum {found}, and not {stored}"
            );
        }
        Ok(checkpoint)
    }

    pub fn step(&self) -> u64 {
        self.header.step
    }

    pub fn run(&self) -> Run {
        let Header { settings, steps, text_fingerprint, .. } = self.header.clone();
        Run { settings, steps, text_fingerprint }
    }

    /// Whether resuming from the `earlier` one leads to this.
    pub fn follows(&self, Self { header: earlier, .. }: &Self) -> bool {
        let Header { step, settings, text_fingerprint, .. } = &self.header;
        *step >= earlier.step
            && *settings == earlier.settings
            && *text_fingerprint == earlier.text_fingerprint
    }

    /// The `model` is the one that was saved: nothing of this is dropped, or read in another way.
    pub fn expect_fit(&self, model: &Model) -> Result<()> {
        let Header { model: sizes, vocabulary_fingerprint, settings, .. } = &self.header;
        for (key, found) in model.config.sizes() {
            if let Some(saved) = sizes.as_ref().and_then(|sizes| sizes.get(&key)) {
                ensure!(found == *saved, "it was saved with {key} {saved}, but {CONFIG} has {found}");
            }
        }
        let has_same_words =
            vocabulary_fingerprint.as_ref().is_none_or(|saved| *saved == model.tokenizer.fingerprint());
        ensure!(has_same_words, "it was saved with another vocabulary than that of {TOKENIZER}");
        if let Some(name) = model.layout()?.unused(&self.tensors, &PREFIXES)?.first() {
            bail!("it has `{name}`, for which the n_layer of {CONFIG} leaves no place");
        }
        settings.check(&model.config)
    }

    pub fn upload(&self, stream: &Stream, model: &Model) -> Result<State> {
        let layout = model.layout()?;
        let [weights, first_moment, second_moment] = PREFIXES.map(|prefix| {
            layout.upload(stream, &self.tensors, prefix).with_context(|| format!("it does not fit {CONFIG}"))
        });
        Ok(State {
            step: self.step(),
            weights: weights?,
            first_moment: first_moment?,
            second_moment: second_moment?,
        })
    }

    fn checksum(&self) -> Result<String> {
        let mut crc = crc32fast::Hasher::new();
        crc.update(&serde_json::to_vec(&Header { checksum: None, ..self.header.clone() })?);
        for (name, tensor) in &self.tensors {
            crc.update(name.as_bytes());
            crc.update(tensor.bytes());
        }
        Ok(format!("{:08x}", crc.finalize()))
    }
}
