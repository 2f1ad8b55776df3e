//! How tokens are drawn, and when a request ends: the command line, over the model's `generation_config.json`.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::Path;
use warpsmith::{Sampler, Stream};
use warpsmith_demos::model_files::{CONFIG, Object, expect_values, read_json, typed};

pub const GENERATION_CONFIG: &str = "generation_config.json";
const USUAL_TOKENS: usize = 256;
/// The keys that are obeyed, and then those that change no token.
const KNOWN: &str = "do_sample temperature top_k top_p min_p max_new_tokens max_length eos_token_id \
    bos_token_id pad_token_id transformers_version _from_model_config _commit_hash use_cache attn_implementation \
    early_stopping length_penalty renormalize_logits output_scores output_logits return_dict_in_generate \
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold assistant_lookbehind target_lookbehind";
/// The keys that are not implemented, by the value at which they do nothing.
const ONES: &str = "repetition_penalty encoder_repetition_penalty typical_p guidance_scale num_beams num_beam_groups num_return_sequences";
const ZEROS: &str = "min_length min_new_tokens no_repeat_ngram_size encoder_no_repeat_ngram_size diversity_penalty epsilon_cutoff \
    eta_cutoff penalty_alpha";
const NULLS: &str = "bad_words_ids suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id sequence_bias \
    exponential_decay_length_penalty stop_strings max_time top_h force_words_ids constraints dola_layers watermarking_config";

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
        let neutral = [
            (ONES, json!([1, 1.0, null])),
            (ZEROS, json!([0, 0.0, null])),
            (NULLS, json!([null, []])),
            ("token_healing", json!([false, null])),
            ("cache_implementation", json!([null, "dynamic", "static", "hybrid", "sliding_window", "paged"])),
        ];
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
            top_k: flags.top_k.or(own.top_k).or((do_sample == Some(true)).then_some(50)),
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
    pub fn tokens(&self, prompt: usize) -> Result<usize> {
        match (self.flags.tokens, self.max_length) {
            (None, Some(length)) if length <= prompt => {
                bail!("it has {prompt} tokens, and the model's max_length is {length}: give --tokens")
            }
            (tokens, length) => Ok(tokens.or_else(|| Some(length? - prompt)).unwrap_or(USUAL_TOKENS)),
        }
    }

    /// Has the library refuse a setting that is out of range, before any weights are fetched.
    pub fn check(&self, stream: &Stream) -> warpsmith::Result<()> {
        let (ids, logits) = (stream.empty::<u32>([0])?, stream.empty::<f32>([0, 1])?);
        self.apply(Sampler::new(&ids, &ids)).forward::<_, u32>(stream, &logits).map(drop)
    }

    pub fn apply<'a>(&self, sampler: Sampler<'a>) -> Sampler<'a> {
        let Flags { temperature, top_k, top_p, min_p, .. } = self.flags;
        let filtered =
            sampler.top_k(top_k.unwrap_or(0)).top_p(top_p.unwrap_or(1.0)).min_p(min_p.unwrap_or(0.0));
        filtered.temperature(temperature.unwrap_or(1.0))
    }
}
