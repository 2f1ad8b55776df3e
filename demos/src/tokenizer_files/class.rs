//! What a tokenizer's class in `transformers` builds from its settings, whatever `tokenizer.json` says.

use super::added::Token;
use crate::model_files::{TOKENIZER, typed};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

/// These have the steps of BERT's tokenizer.
const LIKE_BERT: [&str; 7] =
    ["Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "MPNet", "SqueezeBert"];

pub enum Class {
    /// It takes `tokenizer.json` as it is.
    Plain,
    Bert,
    Gpt2,
    Llama,
    Other(String),
}

#[derive(Deserialize)]
struct Settings {
    #[serde(default = "yes")]
    do_lower_case: bool,
    #[serde(default = "yes")]
    tokenize_chinese_chars: bool,
    strip_accents: Option<bool>,
    add_prefix_space: Option<bool>,
    legacy: Option<bool>,
    unk_token: Option<Token>,
    cls_token: Option<Token>,
    sep_token: Option<Token>,
}

impl Class {
    /// The one that is named. Settings that name none are for that of the model's type.
    pub fn of(settings: &Value, config: &Value) -> Result<Self> {
        let named =
            [settings, config].map(|json| &json["tokenizer_class"]).into_iter().find(|name| !name.is_null());
        let Some(name) = named else {
            return Ok(match config["model_type"].as_str() {
                _ if *settings == json!({}) => Self::Plain,
                Some("bert") => Self::Bert,
                Some("gpt2") => Self::Gpt2,
                Some("llama") => Self::Llama,
                _ => Self::Plain,
            });
        };
        let name: String = typed(name).context("tokenizer_class")?;
        Ok(match name.trim_end_matches("Fast").trim_end_matches("Tokenizer") {
            "PreTrained" | "TokenizersBackend" => Self::Plain,
            "GPT2" | "Roberta" => Self::Gpt2,
            "Llama" => Self::Llama,
            family if LIKE_BERT.contains(&family) => Self::Bert,
            _ => Self::Other(name),
        })
    }

    /// `json` is a valid `tokenizer.json`.
    pub fn amend(&self, json: &mut Value, settings: &Value) -> Result<()> {
        // Old files do not name their model's type.
        let is_word_piece = json["model"].get("max_input_chars_per_word").is_some();
        match self {
            Self::Plain => Ok(()),
            Self::Bert if is_word_piece => rebuild_bert(json, &typed(settings)?),
            Self::Bert if json["normalizer"]["type"] == "BertNormalizer" => {
                json["normalizer"] = bert_normalizer(&typed(settings)?);
                Ok(())
            }
            // Multilingual models name BERT's class and its settings, though their SentencePiece has no use for them.
            Self::Bert if json["model"]["vocab"].is_array() => Ok(()),
            Self::Other(name) if is_word_piece => bail!("the tokenizer_class {name} is not implemented"),
            Self::Llama if is_word_piece => bail!("Llama's tokenizer_class is not implemented for WordPiece"),
            // Byte-level tokenizers name the class too, and have no use for its steps.
            Self::Llama if json["model"]["byte_fallback"] == true => {
                rebuild_llama(json, &typed(settings)?);
                Ok(())
            }
            Self::Gpt2 => {
                let wanted = typed::<Settings>(settings)?.add_prefix_space.unwrap_or(false);
                for step in pre_tokenizers(json).iter_mut().filter(|step| step["type"] == "ByteLevel") {
                    step["add_prefix_space"] = wanted.into();
                }
                expect_prefix_space(json, settings)
            }
            Self::Bert | Self::Llama | Self::Other(_) => {
                expect_normalizer(json, settings)?;
                expect_prefix_space(json, settings)
            }
        }
    }
}

fn rebuild_bert(json: &mut Value, settings: &Settings) -> Result<()> {
    let find = |key: &str, token: &Option<Token>, usual: &str| {
        let content = token.as_ref().map_or(usual, Token::content);
        let mut added = json["added_tokens"].as_array().into_iter().flatten();
        let added = added.find(|token| token["content"] == content).map(|token| &token["id"]);
        let id = json["model"]["vocab"].get(content).or(added);
        id.map(|id| json!([content, id]))
            .with_context(|| format!("the {key} {content} is not in {TOKENIZER}"))
    };
    let unknown = find("unk_token", &settings.unk_token, "[UNK]")?;
    let first = find("cls_token", &settings.cls_token, "[CLS]")?;
    let last = find("sep_token", &settings.sep_token, "[SEP]")?;
    json["normalizer"] = bert_normalizer(settings);
    json["pre_tokenizer"] = json!({"type": "BertPreTokenizer"});
    json["post_processor"] = json!({"type": "BertProcessing", "cls": first, "sep": last});
    json["model"]["unk_token"] = unknown[0].clone();
    json["model"]["continuing_subword_prefix"] = "##".into();
    json["model"]["max_input_chars_per_word"] = 100.into();
    Ok(())
}

fn rebuild_llama(json: &mut Value, settings: &Settings) {
    let (scheme, stripped) = match (settings.add_prefix_space, settings.legacy) {
        (Some(false), _) => ("never", 0),
        (_, Some(true)) => ("always", 1),
        _ => ("first", 1),
    };
    json["normalizer"] = Value::Null;
    json["pre_tokenizer"] =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    json["decoder"] = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": stripped, "stop": 0},
    ]});
}

fn bert_normalizer(settings: &Settings) -> Value {
    json!({
        "type": "BertNormalizer",
        "clean_text": true,
        "handle_chinese_chars": settings.tokenize_chinese_chars,
        "strip_accents": settings.strip_accents,
        "lowercase": settings.do_lower_case,
    })
}

fn expect_normalizer(json: &Value, settings: &Value) -> Result<()> {
    let normalizer = json["normalizer"].to_string();
    for (key, step) in [("do_lower_case", "Lowercase"), ("strip_accents", "StripAccents")] {
        let has_step = normalizer.contains(&format!("\"{step}\""));
        ensure!(settings[key] != true || has_step, "{key} is true, but {TOKENIZER} has no {step} step");
    }
    Ok(())
}

fn expect_prefix_space(json: &mut Value, settings: &Value) -> Result<()> {
    let Some(wanted) = typed::<Settings>(settings)?.add_prefix_space else { return Ok(()) };
    for step in pre_tokenizers(json) {
        let found = step["prepend_scheme"].as_str().map(|scheme| scheme != "never");
        let found = found.or(step["add_prefix_space"].as_bool());
        ensure!(found != Some(!wanted), "add_prefix_space is {wanted}, but not in {TOKENIZER}");
    }
    Ok(())
}

fn pre_tokenizers(json: &mut Value) -> &mut [Value] {
    match json.get_mut("pre_tokenizer") {
        Some(sequence) if sequence["type"] == "Sequence" => {
            sequence["pretokenizers"].as_array_mut().map_or(&mut [], Vec::as_mut_slice)
        }
        single => single.map_or(&mut [], std::slice::from_mut),
    }
}

fn yes() -> bool {
    true
}
