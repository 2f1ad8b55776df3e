//! The network's `config.json`. Whatever would call for another computation is refused.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;
use warpsmith_demos::model_files::{CONFIG, activation, expect_values, read_config, typed};

/// Far more than any classifier has.
const MOST_LABELS: usize = 1 << 24;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum LayerType {
    Basic,
    Bottleneck,
}

#[derive(Deserialize)]
#[serde(default)]
pub struct Config {
    pub embedding_size: usize,
    pub hidden_sizes: Vec<usize>,
    pub depths: Vec<usize>,
    pub layer_type: LayerType,
    pub hidden_act: String,
    pub downsample_in_first_stage: bool,
    pub downsample_in_bottleneck: bool,
    id2label: Option<BTreeMap<usize, String>>,
    num_labels: Option<usize>,
    problem_type: Option<String>,
    #[serde(skip)]
    pub labels: Vec<String>,
}

impl Default for Config {
    /// That of `transformers`.
    fn default() -> Self {
        Self {
            embedding_size: 64,
            hidden_sizes: vec![256, 512, 1024, 2048],
            depths: vec![3, 4, 6, 3],
            layer_type: LayerType::Bottleneck,
            hidden_act: "relu".into(),
            downsample_in_first_stage: false,
            downsample_in_bottleneck: false,
            id2label: None,
            num_labels: None,
            problem_type: None,
            labels: Vec::new(),
        }
    }
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        Self::from_json(&read_config(folder, &["resnet"])?).context(CONFIG)
    }

    /// Each label's probability: among all, or by itself where several can hold at once.
    pub fn scores(&self, logits: &[f32]) -> Vec<f32> {
        if logits.len() == 1 || self.problem_type.as_deref() == Some("multi_label_classification") {
            return logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
        }
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let weights = logits.iter().map(|logit| (logit - largest).exp());
        let total: f32 = weights.clone().sum();
        weights.map(|weight| weight / total).collect()
    }

    fn from_json(json: &Value) -> Result<Self> {
        let implemented = [
            ("num_channels", json!([crate::pixels::CHANNELS])),
            ("problem_type", json!(["single_label_classification", "multi_label_classification", null])),
            ("function_to_apply", json!([null])),
        ];
        expect_values(json, &implemented)?;
        let config: Self = typed(json)?;
        activation(&config.hidden_act)?;
        let Self { depths, hidden_sizes, id2label, num_labels, .. } = &config;
        ensure!(
            depths.len() == hidden_sizes.len() && !depths.is_empty() && !depths.contains(&0),
            "depths is {depths:?}, and must have a number above 0 for each of hidden_sizes, {hidden_sizes:?}"
        );
        let count = num_labels.or(id2label.as_ref().map(BTreeMap::len)).unwrap_or(2);
        ensure!((1..=MOST_LABELS).contains(&count), "num_labels and id2label give {count} labels");
        let labels = match id2label {
            Some(names) => {
                ensure!(
                    names.keys().copied().eq(0..count),
                    "id2label must name the classes from 0 to {}",
                    count - 1
                );
                names.values().cloned().collect()
            }
            None => (0..count).map(|class| format!("LABEL_{class}")).collect(),
        };
        Ok(Self { labels, ..config })
    }
}
