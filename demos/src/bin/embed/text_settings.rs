//! `sentence_bert_config.json`: how sentence-transformers calls the tokenizer and the encoder.

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::Path;
use warpsmith_demos::model_files::{Object, expect_values, read_json, typed};

pub const FILE: &str = "sentence_bert_config.json";
/// Early releases named the file after the architecture.
const FAMILIES: [&str; 7] = ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct TextSettings {
    pub do_lower_case: bool,
    pub max_seq_length: Option<usize>,
    /// These overrule `tokenizer_config.json`.
    #[serde(alias = "tokenizer_args")]
    pub processor_kwargs: Object,
    processing_kwargs: Option<Calls>,
}

/// The arguments of each call of the tokenizer.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Calls {
    common: Call,
    text: Call,
}

#[derive(Default, Deserialize)]
struct Call {
    max_length: Option<usize>,
    #[serde(flatten)]
    others: Object,
}

impl TextSettings {
    pub fn read(folder: &Path) -> Result<Self> {
        for file in FAMILIES.map(|family| format!("sentence_{family}_config.json")) {
            if let Some(json) = read_json::<Object>(folder, &file)?.filter(|json| !json.is_empty()) {
                return Self::from_json(json).context(file);
            }
        }
        Ok(Self::default())
    }

    /// A limit on the tokens that overrules every other.
    pub fn length_of_each_call(&self) -> Option<usize> {
        let Calls { common, text } = self.processing_kwargs.as_ref()?;
        common.max_length.or(text.max_length)
    }

    fn from_json(json: Object) -> Result<Self> {
        let last_layer = json!({"text": {"method": "forward", "method_output_name": "last_hidden_state"}});
        let implemented = [
            ("transformer_task", json!(["feature-extraction"])),
            ("modality_config", json!([last_layer])),
            ("module_output_name", json!(["token_embeddings"])),
            ("tokenizer_name_or_path", json!([null])),
        ];
        for (key, value) in &json {
            match key.as_str() {
                "do_lower_case" | "max_seq_length" | "processor_kwargs" | "tokenizer_args"
                | "processing_kwargs" => {}
                // These choose kernels, or apply only to a text that is declared a query or a document.
                "backend" | "unpad_inputs" | "query_length" | "document_length" | "query_expansion" => {}
                "model_args" | "model_kwargs" | "config_args" | "config_kwargs" => {
                    let harmless = [
                        "trust_remote_code",
                        "attn_implementation",
                        "add_pooling_layer",
                        "dtype",
                        "torch_dtype",
                    ];
                    typed(value)
                        .and_then(|arguments| expect_only(&arguments, &harmless))
                        .context(key.clone())?;
                }
                _ if implemented.iter().any(|(known, _)| known == key) => {}
                _ => bail!("{key} is not implemented"),
            }
        }
        let json = Value::Object(json);
        expect_values(&json, &implemented)?;
        let settings: Self = typed(&json)?;
        for call in settings.processing_kwargs.iter().flat_map(|calls| [&calls.common, &calls.text]) {
            call.check().context("processing_kwargs")?;
        }
        Ok(settings)
    }
}

impl Call {
    fn check(&self) -> Result<()> {
        let implemented = [
            ("truncation", json!([true, "longest_first", "only_first"])),
            ("add_special_tokens", json!([true])),
        ];
        expect_values(&self.others.clone().into(), &implemented)?;
        // Padding is masked.
        expect_only(
            &self.others,
            &["truncation", "add_special_tokens", "padding", "pad_to_multiple_of", "return_tensors"],
        )
    }
}

fn expect_only(arguments: &Object, known: &[&str]) -> Result<()> {
    match arguments.keys().find(|key| !known.contains(&key.as_str())) {
        Some(key) => bail!("{key} is not implemented"),
        None => Ok(()),
    }
}
