//! From sentences to token ids.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::path::Path;
use tokenizers::{PostProcessor, TruncationParams};
use warpsmith_demos::model_files::{TOKENIZER, guarded, read_json};

pub const SETTINGS_FILE: &str = "sentence_bert_config.json";

/// The rows of a model's tables.
pub struct Limits {
    pub words: usize,
    pub positions: usize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    max_seq_length: Option<usize>,
    do_lower_case: bool,
}

pub struct Tokenizer {
    tokenizer: tokenizers::Tokenizer,
    lower_case: bool,
    limits: Limits,
}

impl Tokenizer {
    pub fn read(folder: &Path, limits: Limits) -> Result<Self> {
        let mut tokenizer = guarded(|| tokenizers::Tokenizer::from_file(folder.join(TOKENIZER)))?;
        let settings: Settings = read_json(folder, SETTINGS_FILE)?.unwrap_or_default();
        let max_length = settings.max_seq_length.map(|length| length.min(limits.positions));
        let special = tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(false));
        ensure!(
            max_length.is_none_or(|length| length > special),
            "{SETTINGS_FILE} leaves no room for a word"
        );

        // The file's own padding and truncation are left over from training.
        let truncation = max_length.map(|max_length| TruncationParams { max_length, ..Default::default() });
        tokenizer.with_padding(None).with_truncation(truncation).map_err(anyhow::Error::from_boxed)?;
        Ok(Self { tokenizer, lower_case: settings.do_lower_case, limits })
    }

    /// Each sentence's ids, with the special tokens and no padding.
    pub fn encode(&self, sentences: &[String]) -> Result<Vec<Vec<u32>>> {
        let encode = |(number, sentence): (usize, &String)| {
            self.encode_one(number, sentence).with_context(|| format!("sentence {number}"))
        };
        (1..).zip(sentences).map(encode).collect()
    }

    fn encode_one(&self, number: usize, sentence: &str) -> Result<Vec<u32>> {
        let text = if self.lower_case { sentence.to_lowercase() } else { sentence.to_owned() };
        let encoding = guarded(|| self.tokenizer.encode(text, true))?;
        let (length, Limits { words, positions }) = (encoding.len(), &self.limits);
        ensure!(encoding.get_special_tokens_mask().contains(&0), "it has no tokens");
        ensure!(length <= *positions, "it has {length} tokens, and the model takes at most {positions}");
        for (&id, token) in encoding.get_ids().iter().zip(encoding.get_tokens()) {
            ensure!((id as usize) < *words, "`{token}` has the id {id}, but the word table has {words} rows");
        }
        if !encoding.get_overflowing().is_empty() {
            eprintln!("warning: sentence {number} is cut to the model's limit of {length} tokens");
        }
        Ok(encoding.get_ids().to_vec())
    }
}
