//! The files of a model in the layout of `transformers`.

use crate::note;
use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use std::borrow::Cow;
use std::path::Path;
use std::{fs, io};
use warpsmith::Activation;

/// Its architecture and sizes.
pub const CONFIG: &str = "config.json";
/// Its tokenizer.
pub const TOKENIZER: &str = "tokenizer.json";
/// Its parameters.
pub const WEIGHTS: &str = "model.safetensors";
/// Where there is one, `transformers` adds an adapter's weights to the model's.
pub const ADAPTER: &str = "adapter_config.json";

/// The key of the config that says how the weights are quantised.
pub const QUANTIZATION: &str = "quantization_config";

/// A JSON object.
pub type Object = Map<String, Value>;

/// The text in a file's bytes: UTF-8, or what a byte-order mark says.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, "it is not {}", encoding.name());
    Ok(text)
}

/// `None` if there is no such file.
pub fn read_text(folder: &Path, name: &str) -> Result<Option<String>> {
    let read = || match fs::read(folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => anyhow::Ok(Some(decode(&bytes?)?.into_owned())),
    };
    read().with_context(|| name.to_owned())
}

/// `None` if there is no such file.
pub fn read_json<J: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<J>> {
    let parse = |text: String| typed(&serde_json::from_str(&text)?);
    read_text(folder, name)?.map(parse).transpose().with_context(|| name.to_owned())
}

/// An error names the key of the value that does not fit.
pub fn typed<J: DeserializeOwned>(json: &Value) -> Result<J> {
    Ok(serde_path_to_error::deserialize(json)?)
}

/// Each of these keys is absent from `json`, or has one of the values in its array.
pub fn expect_values(json: &Value, keys: &[(&str, Value)]) -> Result<()> {
    for (key, implemented) in keys {
        let Some(value) = json.get(key) else { continue };
        let is_known = implemented.as_array().is_some_and(|all| all.contains(value));
        ensure!(is_known, "{key} is {value}, and only {} is implemented", implemented[0]);
    }
    Ok(())
}

/// The config of a model of one of these types, which asks for no code or weights but the usual ones.
pub fn read_config(folder: &Path, model_types: &[&str]) -> Result<Value> {
    let config = read_quantized_config(folder, model_types)?;
    expect_values(&config, &[(QUANTIZATION, json!([null, {}]))]).context(CONFIG)?;
    Ok(config)
}

/// The same, for a caller that obeys its [`QUANTIZATION`].
pub fn read_quantized_config(folder: &Path, model_types: &[&str]) -> Result<Value> {
    let config: Object = read_json(folder, CONFIG)?.with_context(|| format!("{CONFIG} is missing"))?;
    let config = Value::Object(config);
    let found = &config["model_type"];
    ensure!(
        model_types.iter().any(|known| found == known),
        "{CONFIG}: the model_type {found} is not implemented: expected \"{}\"",
        model_types.join("\" or \"")
    );
    let unused = ["auto_map", "configuration_files", "per_layer_config", "pruned_heads"];
    expect_values(&config, &unused.map(|key| (key, json!([null, {}])))).context(CONFIG)?;
    expect_values(&config, &[("transformers_weights", json!([WEIGHTS, null]))]).context(CONFIG)?;
    ensure!(
        !folder.join(ADAPTER).exists(),
        "{ADAPTER}: adapters are not implemented: merge it into the weights"
    );
    Ok(config)
}

/// What a config's `hidden_act` names.
pub fn activation(name: &str) -> Result<Activation> {
    Ok(match name {
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_pytorch_tanh" => Activation::GeluTanh,
        "relu" => Activation::Relu,
        "silu" | "swish" => Activation::Silu,
        other => {
            bail!("the hidden_act `{other}` is not implemented: expected gelu, gelu_new, relu or silu")
        }
    })
}

/// Names the tensors of the weights file that the config has no place for. `transformers` skips them too.
pub fn warn_of_unused<'a>(mut names: impl Iterator<Item = &'a String>) {
    if let Some(first) = names.next() {
        let others = match names.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        note(format!("warning: the model of {CONFIG} does not use `{first}`{others} of {WEIGHTS}"));
    }
}
