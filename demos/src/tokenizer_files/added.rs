//! The tokens that other files add to those of `tokenizer.json`.

use super::{SETTINGS, guarded};
use crate::model_files::{Object, TOKENIZER, read_json, typed};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::Path;
use tokenizers::{AddedToken, Tokenizer};

pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
/// In the settings, it takes the place of both files.
const BY_ID: &str = "added_tokens_decoder";

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's text, or an object with its `content`")]
pub enum Token {
    Text(String),
    Described(Description),
}

#[derive(Deserialize)]
pub struct Description {
    content: String,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    normalized: Option<bool>,
    #[serde(default)]
    special: bool,
}

impl Token {
    pub fn content(&self) -> &str {
        let (Self::Text(content) | Self::Described(Description { content, .. })) = self;
        content
    }

    fn to_added(&self, is_special: bool) -> AddedToken {
        let Self::Described(token) = self else { return AddedToken::from(self.content(), is_special) };
        let added = AddedToken::from(self.content(), is_special || token.special);
        let normalized = token.normalized.unwrap_or(added.normalized);
        added.single_word(token.single_word).lstrip(token.lstrip).rstrip(token.rstrip).normalized(normalized)
    }
}

pub struct Tokens {
    numbered: BTreeMap<u32, Token>,
    /// The file that numbers them.
    source: &'static str,
    /// Those that have a role, such as `mask_token`.
    special: Vec<Token>,
}

impl Tokens {
    /// It also moves the roles of the old file into the `settings`.
    pub fn read(folder: &Path, settings: &mut Value) -> Result<Self> {
        if let Some(numbered) = settings.get(BY_ID) {
            let numbered = typed(numbered).context(BY_ID).context(SETTINGS)?;
            return Ok(Self { numbered, source: SETTINGS, special: special(settings).context(SETTINGS)? });
        }
        special(settings).context(SETTINGS)?;
        for (key, value) in read_json::<Object>(folder, SPECIAL_TOKENS)?.unwrap_or_default() {
            settings[key] = value;
        }
        let ids: BTreeMap<String, u32> = read_json(folder, ADDED_TOKENS)?.unwrap_or_default();
        let numbered = ids.into_iter().map(|(content, id)| (id, Token::Text(content))).collect();
        Ok(Self { numbered, source: ADDED_TOKENS, special: special(settings).context(SPECIAL_TOKENS)? })
    }

    /// Says whether any was new.
    pub fn add_to(&self, tokenizer: &mut Tokenizer) -> Result<bool> {
        let is_added = |tokenizer: &Tokenizer, token: &Token| {
            tokenizer.get_added_vocabulary().get_vocab().contains_key(token.content())
        };
        let is_special = |token: &Token| self.special.iter().any(|other| other.content() == token.content());
        // Only a description overrules that of `tokenizer.json`.
        let is_news = |token: &&Token| matches!(token, Token::Described(_)) || !is_added(tokenizer, token);
        let numbered = self.numbered.values().filter(is_news).map(|token| token.to_added(is_special(token)));
        let numbered: Vec<_> = numbered.collect();
        let mut count = guarded(|| tokenizer.add_tokens(numbered))?;
        for (&id, token) in &self.numbered {
            let (content, source) = (token.content(), self.source);
            let fits = tokenizer.token_to_id(content) == Some(id);
            ensure!(fits, "{source}: the added token `{content}` cannot have the id {id} in {TOKENIZER}");
        }
        let special = self.special.iter().filter(|token| !is_added(tokenizer, token));
        let special: Vec<_> = special.map(|token| token.to_added(true)).collect();
        count += guarded(|| tokenizer.add_tokens(special))?;
        Ok(count > 0)
    }
}

/// In the order in which `transformers` numbers those that are new.
fn special(settings: &Value) -> Result<Vec<Token>> {
    let usual = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"].map(|role| format!("{role}_token"));
    let all = settings.as_object().into_iter().flatten();
    let unusual =
        all.filter(|(key, value)| key.ends_with("_token") && value.is_string() && !usual.contains(key));
    let mut values: Vec<(&str, &Value)> = usual.iter().map(|key| (key.as_str(), &settings[key])).collect();
    values.extend(unusual.map(|(key, value)| (key.as_str(), value)));
    for key in ["additional_special_tokens", "extra_special_tokens"] {
        match &settings[key] {
            Value::Array(list) => values.extend(list.iter().map(|value| (key, value))),
            Value::Object(by_role) => values.extend(by_role.values().map(|value| (key, value))),
            other => values.push((key, other)),
        }
    }
    values.retain(|(_, value)| !value.is_null());
    values.into_iter().map(|(key, value)| typed(value).with_context(|| key.to_owned())).collect()
}
