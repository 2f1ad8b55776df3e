//! How tokens are drawn, and when a request ends: the command line, over the model's `generation_config.json`.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::Path;
use warpsmith::Sampler;
use warpsmith_demos::model_files::{CONFIG, Object, expect_values, read_json, typed};

pub const GENERATION_CONFIG: &str = "generation_config.json";
const USUAL_TOKENS: usize = 256;
/// The keys that are obeyed, and then those that change no token.
const KNOWN: &str = "do_sample temperature top_k top_p min_p max_new_tokens max_length eos_token_id \
    bos_token_id pad_token_id transformers_version _from_model_config cache_implementation use_cache";

#[derive(Clone, Copy, clap::Args, Deserialize)]
pub struct Flags {
    /// The most new tokens of each request [default: the model's, or 256]
    #[arg(long, value_name = "N")]
    #[serde(rename = "max_new_tokens")]
    tokens: Option<usize>,
    /// 0 always takes the likeliest token. The defaults of this and the next three are the model's
    #[arg(long)]
    temperature: Option<f64>,
    /// Keep so many of the likeliest tokens, or all for 0
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens until their probabilities reach this
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Keep the tokens that are at least this share as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f64>,
}

#[derive(Deserialize)]
struct File {
    do_sample: Option<bool>,
    max_length: Option<usize>,
}

pub struct Sampling {
    flags: Flags,
    max_length: Option<usize>,
    /// The tokens that end a request.
    pub stops: Vec<u32>,
}

impl Sampling {
    /// A model with no file for them has these settings in its `config`.
    pub fn read(folder: &Path, config: &Value, flags: Flags) -> Result<Self> {
        match read_json::<Object>(folder, GENERATION_CONFIG)? {
            Some(file) => Self::from_json(&file.into(), true, flags).context(GENERATION_CONFIG),
            None => Self::from_json(config, false, flags).context(CONFIG),
        }
    }

    fn from_json(json: &Value, is_its_own_file: bool, flags: Flags) -> Result<Self> {
        let ones = "repetition_penalty encoder_repetition_penalty length_penalty typical_p num_beams num_beam_groups num_return_sequences";
        let zeros = "min_length min_new_tokens no_repeat_ngram_size encoder_no_repeat_ngram_size diversity_penalty epsilon_cutoff eta_cutoff";
        let nulls = "bad_words_ids suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty";
        let neutral = [(ones, json!([1, 1.0, null])), (zeros, json!([0, 0.0, null])), (nulls, json!([null]))];
        let neutral = Vec::from_iter(
            neutral.iter().flat_map(|(keys, values)| keys.split(' ').map(move |key| (key, values.clone()))),
        );
        expect_values(json, &neutral)?;
        for (key, value) in json.as_object().into_iter().flatten().filter(|_| is_its_own_file) {
            let is_known =
                KNOWN.split(' ').chain(neutral.iter().map(|(key, _)| *key)).any(|known| known == key);
            ensure!(is_known || value.is_null() || *value == false, "{key} is not implemented");
        }

        let (own, File { do_sample, max_length }): (Flags, _) = (typed(json)?, typed(json)?);
        let is_filtered = flags.top_k.is_some() || flags.top_p.or(flags.min_p).is_some();
        let samples = do_sample == Some(true) || is_filtered;
        let flags = Flags {
            tokens: flags.tokens.or(own.tokens),
            temperature: flags.temperature.or(if samples { own.temperature } else { Some(0.0) }),
            // That is the default of `transformers`.
            top_k: flags
                .top_k
                .or(own.top_k)
                .or((do_sample == Some(true) && json.get("top_k").is_none()).then_some(50)),
            top_p: flags.top_p.or(own.top_p),
            min_p: flags.min_p.or(own.min_p),
        };
        let stops = match &json["eos_token_id"] {
            Value::Null => Ok(Vec::new()),
            one @ Value::Number(_) => typed(&json!([one])),
            several => typed(several),
        };
        Ok(Self { flags, max_length, stops: stops.context("eos_token_id")? })
    }

    /// The most new tokens after a `prompt` of so many.
    pub fn tokens(&self, prompt: usize) -> usize {
        self.flags
            .tokens
            .or(self.max_length.map(|length| length.saturating_sub(prompt)))
            .unwrap_or(USUAL_TOKENS)
    }

    pub fn apply<'a>(&self, sampler: Sampler<'a>) -> Sampler<'a> {
        let Flags { temperature, top_k, top_p, min_p, .. } = self.flags;
        let filtered =
            sampler.top_k(top_k.unwrap_or(0)).top_p(top_p.unwrap_or(1.0)).min_p(min_p.unwrap_or(0.0));
        filtered.temperature(temperature.unwrap_or(1.0))
    }
}
