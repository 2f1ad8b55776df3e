//! What sentence-transformers puts around the encoder: a prompt before it, and modules after it.

use crate::pooling::Pooling;
use crate::similarity::Similarity;
use crate::text_settings;
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::json;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Component, Path, PathBuf};
use warpsmith_demos::model_files::{ADAPTER, CONFIG, Object, TOKENIZER, WEIGHTS, expect_values, read_json};
use warpsmith_demos::{hub, tokenizer_files};

const MODULES: &str = "modules.json";
const SETTINGS: &str = "config_sentence_transformers.json";
/// Where the pooling is looked for if no list of modules says.
const USUAL_POOLING: &str = "1_Pooling/config.json";

pub struct Pipeline {
    /// The folder of the encoder and its tokenizer.
    pub encoder: PathBuf,
    /// What goes before each sentence.
    pub prompt: String,
    pub pooling: Pooling,
    /// A vector is cut to so many elements, last of all.
    pub dimensions: usize,
    pub similarity: Similarity,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    model_type: Option<String>,
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<NonZeroUsize>,
    similarity_fn_name: Option<Similarity>,
}

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
    #[serde(default)]
    path: String,
}

/// Where the files of each stage are, within the model's folder.
struct Stages {
    /// Empty, or a folder's name and a slash.
    encoder: String,
    pooling: String,
    /// Whether a list of modules has said all this.
    are_listed: bool,
    normalizers: Vec<String>,
}

impl Pipeline {
    /// `model` is a folder, or a name on the hub.
    pub fn open(model: &str) -> Result<Self> {
        let folder = hub::folder_of(model, hub::Files { required: &[CONFIG], optional: &[MODULES] })?;
        // The list of modules says which other files there are.
        let folder = Stages::read(&folder).with_context(|| model.to_owned())?.fetch(model)?;
        Self::read(&folder).with_context(|| model.to_owned())
    }

    fn read(folder: &Path) -> Result<Self> {
        let stages = Stages::read(folder)?;
        let settings: Settings = read_json(folder, SETTINGS)?.unwrap_or_default();
        if let Some(kind) = settings.model_type.filter(|kind| kind != "SentenceTransformer") {
            bail!("{SETTINGS}: the model_type {kind} is not implemented: expected SentenceTransformer");
        }
        let prompt = match (settings.default_prompt_name, settings.prompts.unwrap_or_default()) {
            (Some(name), mut prompts) if prompts.contains_key(&name) => prompts.remove(&name).flatten(),
            // These two are empty unless the model has them.
            (Some(name), _) if name != "query" && name != "document" => {
                bail!("{SETTINGS}: the default_prompt_name `{name}` is not among the prompts")
            }
            _ => None,
        };
        for file in &stages.normalizers {
            let json = read_json::<Object>(folder, file)?.unwrap_or_default().into();
            let keys = ["module_input_name", "module_output_name"];
            expect_values(&json, &keys.map(|key| (key, json!(["sentence_embedding", null]))))
                .with_context(|| file.clone())?;
        }
        let (file, pooling) = (&stages.pooling, read_json(folder, &stages.pooling)?);
        ensure!(
            pooling.is_some() || !stages.are_listed,
            "{file} is missing, though {MODULES} lists its pooling"
        );
        let normalizes = !stages.are_listed || !stages.normalizers.is_empty();
        Ok(Self {
            encoder: folder.join(&stages.encoder),
            prompt: prompt.unwrap_or_default(),
            pooling: Pooling::new(pooling.unwrap_or_default(), normalizes).with_context(|| file.clone())?,
            dimensions: settings.truncate_dim.map_or(usize::MAX, NonZeroUsize::get),
            similarity: settings.similarity_fn_name.unwrap_or_default(),
        })
    }
}

impl Stages {
    fn usual() -> Self {
        Self {
            encoder: String::new(),
            pooling: USUAL_POOLING.into(),
            are_listed: false,
            normalizers: Vec::new(),
        }
    }

    fn read(folder: &Path) -> Result<Self> {
        read_json(folder, MODULES)?.map_or_else(|| Ok(Self::usual()), Self::of).context(MODULES)
    }

    fn of(modules: Vec<Module>) -> Result<Self> {
        let mut folders = Vec::new();
        for (index, Module { class, path }) in modules.iter().enumerate() {
            let expected = ["Transformer", "Pooling", "Normalize"][index.min(2)];
            let is_expected =
                class.starts_with("sentence_transformers.") && class.ends_with(&format!(".{expected}"));
            ensure!(
                is_expected,
                "the module {class} is not implemented in place {index}: expected {expected}"
            );
            let mut folder = String::new();
            for part in Path::new(path).components().filter(|part| *part != Component::CurDir) {
                let Component::Normal(name) = part else {
                    bail!("the path {path} leaves the model's folder")
                };
                folder += &format!("{}/", name.display());
            }
            folders.push(folder);
        }
        let [encoder, pooling, normalizers @ ..] = &folders[..] else { bail!("it lists no Pooling module") };
        ensure!(pooling != encoder, "the Pooling module has no path of its own");
        let config = |folder: &String| format!("{folder}{CONFIG}");
        let normalizers = normalizers.iter().map(config).collect();
        Ok(Self { encoder: encoder.clone(), pooling: config(pooling), are_listed: true, normalizers })
    }

    fn fetch(&self, model: &str) -> Result<PathBuf> {
        let of_encoder = |name: &&str| format!("{}{name}", self.encoder);
        let mut required = vec![CONFIG.to_owned()];
        required.extend([CONFIG, TOKENIZER, WEIGHTS].iter().map(of_encoder));
        let mut optional = vec![MODULES.into(), SETTINGS.into(), self.pooling.clone()];
        optional.extend(self.normalizers.clone());
        optional.extend(
            [text_settings::FILE, ADAPTER].iter().chain(&tokenizer_files::AMENDMENTS).map(of_encoder),
        );
        let [required, optional] =
            [&required, &optional].map(|all| all.iter().map(String::as_str).collect::<Vec<_>>());
        hub::folder_of(model, hub::Files { required: &required, optional: &optional })
    }
}
