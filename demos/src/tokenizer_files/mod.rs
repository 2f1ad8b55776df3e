//! A model's tokenizer, as `transformers` puts it together from `tokenizer.json` and the files beside it.

mod added;
mod class;

use crate::model_files::{Object, TOKENIZER, expect_values, read_json, read_text, typed};
use anyhow::{Context, Result, anyhow};
use class::Class;
use serde_json::{Value, json};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use tokenizers::Tokenizer;

/// The settings that overrule `tokenizer.json`.
pub const SETTINGS: &str = "tokenizer_config.json";
/// All the files that can amend it.
pub const AMENDMENTS: [&str; 3] = [SETTINGS, added::SPECIAL_TOKENS, added::ADDED_TOKENS];

/// What a folder says about its tokenizer.
pub struct TokenizerFiles {
    /// With the padding and truncation of its file.
    pub tokenizer: Tokenizer,
    /// The text of `tokenizer.json`, unless another file has changed the tokenizer.
    pub unamended: Option<String>,
    /// The object in `tokenizer_config.json`.
    pub settings: Value,
}

impl TokenizerFiles {
    /// `config` is the model's, or null. `overrides` replace keys of the settings.
    pub fn read(folder: &Path, config: &Value, overrides: Object) -> Result<Self> {
        let text = read_text(folder, TOKENIZER)?.with_context(|| format!("{TOKENIZER} is missing"))?;
        let written = Value::Object(serde_json::from_str(&text).context(TOKENIZER)?);
        let mut tokenizer = parse(&written)?;

        let mut settings: Object = read_json(folder, SETTINGS)?.unwrap_or_default();
        settings.extend(overrides);
        let mut settings = Value::Object(settings);
        let class = Class::of(&settings, config).context(SETTINGS)?;
        let unused = ["auto_map", "fast_tokenizer_files", "fix_mistral_regex", "split_special_tokens"];
        expect_values(&settings, &unused.map(|key| (key, json!([false, null])))).context(SETTINGS)?;
        let added = added::Tokens::read(folder, &mut settings)?;

        let mut json = written.clone();
        class.amend(&mut json, &settings).context(SETTINGS)?;
        let is_rebuilt = json != written;
        if is_rebuilt {
            tokenizer = parse(&json)?;
        }
        let has_grown = added.add_to(&mut tokenizer)?;
        Ok(Self { tokenizer, unamended: (!is_rebuilt && !has_grown).then_some(text), settings })
    }
}

/// The tokenizer that the contents of a `tokenizer.json` describe.
pub fn parse(json: &Value) -> Result<Tokenizer> {
    guarded(|| Ok(typed(json)?))
}

/// Calls the tokenizers crate, which panics on some corrupt files, as it reads them or later.
pub fn guarded<R>(call: impl FnOnce() -> tokenizers::Result<R>) -> Result<R> {
    let usual_hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    panic::set_hook(usual_hook);
    outcome.map_err(|_| anyhow!("{TOKENIZER} is corrupt"))?.map_err(|error| anyhow!("{TOKENIZER}: {error}"))
}
