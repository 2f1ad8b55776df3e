//! The model that the options name or describe.

use crate::config::Config;
use crate::options::{NewModel, Options};
use crate::parameters::Layout;
use crate::tokenizer::Tokenizer;
use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use std::path::{Path, PathBuf};
use warpsmith::{Stream, Tensor};
use warpsmith_demos::model_files::{CONFIG, TOKENIZER, WEIGHTS};
use warpsmith_demos::{TensorFile, hub};

/// What `GPT2LMHeadModel` puts before each name. The first GPT-2 files lack it.
const PREFIX: &str = "transformer.";

pub struct Model {
    pub config: Config,
    pub tokenizer: Tokenizer,
    /// `None` for a new model.
    folder: Option<PathBuf>,
}

impl Model {
    pub fn open(options: &Options) -> Result<Self> {
        let folder = match (&options.resume, &options.model) {
            (Some(folder), _) => folder.clone(),
            (_, Some(name)) => fetch(name, &[CONFIG, TOKENIZER, WEIGHTS])?,
            (None, None) => return Self::new(&options.new_model, options.context()),
        };
        Self::read(&folder).with_context(|| folder.display().to_string())
    }

    pub fn layout(&self) -> Result<Layout<'_>> {
        Ok(Layout::new(&self.config)?)
    }

    /// At least one token, each of which the model has.
    pub fn encode(&self, text: &[u8]) -> Result<Vec<u32>> {
        let (tokens, vocabulary) = (self.tokenizer.encode(text)?, self.config.vocabulary);
        let Some(&largest) = tokens.iter().max() else { bail!("it has no tokens") };
        ensure!(
            (largest as usize) < vocabulary,
            "it has the token {largest}, but the vocab_size is {vocabulary}"
        );
        Ok(tokens)
    }

    /// Those of its file, or random ones.
    pub fn initial_weights(&self, stream: &Stream, seed: u64) -> Result<Tensor<f32>> {
        let Some(folder) = &self.folder else { return Ok(self.layout()?.random(stream, seed)?) };
        let path = folder.join(WEIGHTS);
        let upload = || {
            let TensorFile { tensors, .. } = TensorFile::read(&path)?;
            let prefix = if tensors.keys().any(|name| name.starts_with(PREFIX)) { PREFIX } else { "" };
            let beyond = format!("{prefix}h.{}.ln_1.weight", self.config.layers);
            ensure!(!tensors.contains_key(&beyond), "it has more layers than the n_layer of {CONFIG}");
            self.layout()?.upload(stream, &tensors, prefix)
        };
        upload().with_context(|| path.display().to_string())
    }

    /// The file that `transformers` loads.
    pub fn to_file(&self, stream: &Stream, weights: &Tensor<f32>) -> Result<TensorFile> {
        let tensors = self.layout()?.download(stream, weights, PREFIX)?;
        Ok(TensorFile { metadata: [("format".into(), "pt".into())].into(), tensors })
    }

    fn read(folder: &Path) -> Result<Self> {
        Ok(Self {
            config: Config::read(folder)?,
            tokenizer: Tokenizer::read(folder)?,
            folder: Some(folder.into()),
        })
    }

    fn new(NewModel { layers, width, heads, tokenizer }: &NewModel, positions: usize) -> Result<Self> {
        let tokenizer = match tokenizer {
            Some(name) => Tokenizer::read(&fetch(name, &[TOKENIZER])?).with_context(|| name.clone())?,
            None => Tokenizer::bytes(),
        };
        let config = Config::from_json(json!({
            "model_type": "gpt2",
            "n_layer": layers,
            "n_embd": width,
            "n_head": heads.unwrap_or(width.div_ceil(if width.is_multiple_of(64) { 64 } else { 32 })),
            "n_positions": positions,
            "vocab_size": tokenizer.vocabulary(),
            "bos_token_id": tokenizer.end_of_text(),
            "eos_token_id": tokenizer.end_of_text(),
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
        }))?;
        Ok(Self { config, tokenizer, folder: None })
    }
}

fn fetch(name: &str, required: &[&'static str]) -> Result<PathBuf> {
    hub::folder_of(name, hub::Files { required, optional: &[] })
}
