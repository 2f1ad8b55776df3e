//! From sentences to token ids.

use crate::config::Config;
use crate::text_settings::TextSettings;
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::path::Path;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{Encoding, PostProcessor, TruncationDirection, TruncationParams};
use warpsmith_demos::model_files::{TOKENIZER, typed};
use warpsmith_demos::note;
use warpsmith_demos::tokenizer_files::{SETTINGS, TokenizerFiles, guarded};

/// The rows of a model's tables.
pub struct Limits {
    pub words: usize,
    pub positions: usize,
}

/// What `tokenizer_config.json` says of a text that is too long. Its lengths are about 1e30 for "any".
#[derive(Deserialize)]
struct Cutting {
    model_max_length: Option<f64>,
    /// The old name.
    max_len: Option<f64>,
    truncation_side: Option<Side>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Side {
    Left,
    Right,
}

pub struct Tokenizer {
    tokenizer: tokenizers::Tokenizer,
    limits: Limits,
}

impl Tokenizer {
    pub fn read(folder: &Path, config: &Config, limits: Limits) -> Result<Self> {
        let text = TextSettings::read(folder)?;
        let TokenizerFiles { mut tokenizer, settings, .. } =
            TokenizerFiles::read(folder, &config.json, text.processor_kwargs.clone())?;
        if text.do_lower_case {
            let steps = [Lowercase.into()].into_iter().chain(tokenizer.get_normalizer().cloned()).collect();
            guarded(|| tokenizer.with_normalizer(Some(Sequence::new(steps))).map(drop))?;
        }

        let cutting: Cutting = typed(&settings).context(SETTINGS)?;
        let direction = match cutting.truncation_side {
            Some(Side::Left) => TruncationDirection::Left,
            Some(Side::Right) => TruncationDirection::Right,
            None => tokenizer.get_truncation().map(|truncation| truncation.direction).unwrap_or_default(),
        };
        let mut truncation = None;
        if let Some((key, length)) = length_limit(&text, &cutting, config, &limits) {
            let special = tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(false));
            let max_length = length.min(limits.positions);
            ensure!(max_length > special, "a {key} of {length} leaves no room for a word");
            truncation = Some(TruncationParams { max_length, direction, ..Default::default() });
        }
        // The padding and the length in `tokenizer.json` are left over from training.
        tokenizer.with_padding(None).with_truncation(truncation).map_err(anyhow::Error::from_boxed)?;
        Ok(Self { tokenizer, limits })
    }

    /// Each sentence's ids, with the prompt's, the special tokens and no padding.
    pub fn encode(&self, prompt: &str, sentences: &[String]) -> Result<Vec<Vec<u32>>> {
        let encode = |(number, sentence): (usize, &String)| {
            let encoding = self.encode_one(&format!("{prompt}{sentence}"));
            let encoding = encoding.with_context(|| format!("sentence {number}"))?;
            if !encoding.get_overflowing().is_empty() {
                note(format!(
                    "warning: sentence {number} is cut to the model's limit of {} tokens",
                    encoding.len()
                ));
            }
            Ok(encoding.get_ids().to_vec())
        };
        (1..).zip(sentences).map(encode).collect()
    }

    /// How many of a sentence's first tokens belong to the prompt, or come before it.
    pub fn prompt_length(&self, prompt: &str) -> Result<usize> {
        if prompt.is_empty() {
            return Ok(0);
        }
        let encoding = self.encode_one(prompt).context("the prompt")?;
        Ok(encoding.len() - usize::from(encoding.get_special_tokens_mask().last() == Some(&1)))
    }

    fn encode_one(&self, text: &str) -> Result<Encoding> {
        let encoding = guarded(|| self.tokenizer.encode(text, true))?;
        let (length, Limits { words, positions }) = (encoding.len(), &self.limits);
        ensure!(length <= *positions, "it has {length} tokens, and the model takes at most {positions}");
        for (&id, token) in encoding.get_ids().iter().zip(encoding.get_tokens()) {
            ensure!((id as usize) < *words, "`{token}` has the id {id}, but the word table has {words} rows");
        }
        let is_one_segment = encoding.get_type_ids().iter().all(|&id| id == 0);
        ensure!(is_one_segment, "{TOKENIZER}: its post_processor gives a type_id, and only 0 is implemented");
        Ok(encoding)
    }
}

/// The most tokens of a sentence, and the key that says so. The order is that of sentence-transformers.
fn length_limit(
    text: &TextSettings,
    cutting: &Cutting,
    config: &Config,
    limits: &Limits,
) -> Option<(&'static str, usize)> {
    let named = |key, length: Option<usize>| Some((key, length?));
    let tokenizers =
        named("model_max_length", cutting.model_max_length.or(cutting.max_len).map(|length| length as usize));
    let positions = config.max_position_embeddings.and_then(|positions| positions.try_into().ok());
    // A config that claims more positions than the table has is no guide.
    let encoders =
        named("max_position_embeddings", positions.filter(|&positions| positions <= limits.positions));
    named("max_length", text.length_of_each_call())
        .or(tokenizers.filter(|_| text.processor_kwargs.contains_key("model_max_length")))
        .or(named("max_seq_length", text.max_seq_length))
        .or(tokenizers.into_iter().chain(encoders).min_by_key(|&(_, length)| length))
}
