//! The model that the options name or describe.

use crate::config::Config;
use crate::options::{NewModel, Options};
use crate::parameters::{Layout, Named, TOKEN_TABLE};
use crate::tokenizer::Tokenizer;
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use warpsmith::{Stream, Tensor};
use warpsmith_demos::model_files::{ADAPTER, CONFIG, TOKENIZER, WEIGHTS, warn_of_unused};
use warpsmith_demos::tokenizer_files::AMENDMENTS;
use warpsmith_demos::{TensorFile, hub};

/// What `GPT2LMHeadModel` puts before each name. The first GPT-2 files lack it.
const PREFIX: &str = "transformer.";
const HEAD: &str = "lm_head.weight";
/// Old files hold attention's constants.
const MASKS: [&str; 2] = [".attn.bias", ".attn.masked_bias"];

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
            (_, Some(name)) => fetch(name, &[CONFIG, TOKENIZER, WEIGHTS], &[ADAPTER])?,
            (None, None) => return Self::new(&options.new_model, options.context()),
        };
        Self::read(&folder, options.resume.is_some()).with_context(|| folder.display().to_string())
    }

    pub fn layout(&self) -> Result<Layout<'_>> {
        Ok(Layout::new(&self.config)?)
    }

    /// These `tokens`, if there is one, and the model has each.
    pub fn accept(&self, tokens: Vec<u32>) -> Result<Vec<u32>> {
        let vocabulary = self.config.vocabulary;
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
            let weights = self.layout()?.upload(stream, &tensors, prefix)?;
            self.expect_nothing_else(&tensors, prefix).map(|()| weights)
        };
        upload().with_context(|| path.display().to_string())
    }

    /// The contents of its `config.json`, after training with this `dropout`.
    pub fn config_json(&self, dropout: f64) -> Value {
        let mut json = self.config.to_json(dropout);
        // Otherwise `transformers` would keep only the vocabulary, and put GPT-2's steps around it.
        if !self.tokenizer.has_gpt2s_steps() {
            json["tokenizer_class"] = "PreTrainedTokenizerFast".into();
        }
        json
    }

    /// The file that `transformers` loads.
    pub fn to_file(&self, stream: &Stream, weights: &Tensor<f32>) -> Result<TensorFile> {
        let tensors = self.layout()?.download(stream, weights, PREFIX)?;
        Ok(TensorFile { metadata: [("format".into(), "pt".into())].into(), tensors })
    }

    /// No other tensor has a part in the logits.
    fn expect_nothing_else(&self, tensors: &Named, prefix: &str) -> Result<()> {
        let mut unused = self.layout()?.unused(tensors, &[prefix])?;
        unused.retain(|name| *name != HEAD && !MASKS.iter().any(|mask| name.ends_with(mask)));
        for name in &unused {
            let mut parts = name.trim_start_matches(PREFIX).split('.');
            let (module, layer) = (parts.next(), parts.next().and_then(|layer| layer.parse::<usize>().ok()));
            let is_beyond = module == Some("h") && layer >= Some(self.config.layers);
            ensure!(!is_beyond, "it has more layers than the n_layer of {CONFIG}: `{name}`");
            let is_of_logits = matches!(module, Some("h" | "wte" | "wpe" | "ln_f" | "lm_head"));
            ensure!(!is_of_logits, "GPT-2 has no place for `{name}`");
        }
        if let Some(head) = tensors.get(HEAD) {
            let table = &tensors[&format!("{prefix}{TOKEN_TABLE}")];
            let is_tied = head.shape() == table.shape() && head.to_f32().context(HEAD)? == table.to_f32()?;
            ensure!(is_tied, "`{HEAD}` is not `{TOKEN_TABLE}`, and only a tied head is implemented");
        }
        warn_of_unused(unused.into_iter());
        Ok(())
    }

    fn read(folder: &Path, is_resumed: bool) -> Result<Self> {
        let config = Config::read(folder)?;
        let tokenizer =
            if is_resumed { Tokenizer::saved(folder)? } else { Tokenizer::read(folder, &config.json)? };
        Ok(Self { config, tokenizer, folder: Some(folder.into()) })
    }

    fn new(NewModel { layers, width, heads, tokenizer }: &NewModel, positions: usize) -> Result<Self> {
        let tokenizer = match tokenizer {
            Some(name) => {
                let tokenizer = Tokenizer::read(&fetch(name, &[TOKENIZER], &[])?, &Value::Null);
                tokenizer.and_then(Tokenizer::without_template).with_context(|| name.clone())?
            }
            None => Tokenizer::bytes()?,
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

/// With the files that amend the tokenizer.
fn fetch(name: &str, required: &[&str], optional: &[&str]) -> Result<PathBuf> {
    hub::folder_of(name, hub::Files { required, optional: &[optional, &AMENDMENTS].concat() })
}
