//! A config's `quantization_config`, and the flag `--quantize`.

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};
use warpsmith::{GptqZeros, IntFormat};
use warpsmith_demos::model_files::{expect_values, typed};

/// These say how the weights were made, or which kernels another library should take.
const INERT: &str = "act_group_aware backend batch_size block_name_to_quantize cache_block_outputs damp_auto_increment \
    damp_percent dataset disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length meta model_file_base_name \
    model_name_or_path model_seqlen module_name_preceding_first_block modules_to_fuse mse pack_impl pad_token_id static_groups \
    tokenizer true_sequential use_cuda_fp16 use_exllama";
/// The tensors say the same: which layers are quantised, and what their zero points are.
const IN_THE_TENSORS: &str = "ignored_layers modules_in_block_to_quantize modules_to_not_convert sym";

/// What a 16-bit model's layers become as they load.
#[derive(Clone, Copy, ValueEnum)]
pub enum Rounding {
    /// In blocks of 128 x 128
    Fp8,
    /// In groups of 128
    Int8,
    /// In groups of 64, with zero points
    Int4,
}

/// How a folder's layers are stored.
#[derive(Clone, Copy)]
pub enum Quantization {
    BlockFp8,
    Integers(Integers),
}

#[derive(Clone, Copy)]
pub struct Integers {
    bits: usize,
    pub group: Option<usize>,
    pub has_zeros: bool,
    /// `None` for AWQ.
    pub gptq: Option<GptqZeros>,
    /// Whether each layer must have a `g_idx`.
    pub is_reordered: bool,
}

impl Integers {
    pub fn in_a_word(&self) -> usize {
        32 / self.bits
    }

    pub fn format(&self) -> IntFormat {
        let format = if self.bits == 4 { IntFormat::int4() } else { IntFormat::int8() };
        self.group.into_iter().fold(format, IntFormat::group).zero_points(self.has_zeros)
    }
}

impl Quantization {
    pub fn read(json: &Value) -> Result<Option<Self>> {
        if [Value::Null, json!({})].contains(json) {
            return Ok(None);
        }
        let (method, no) = (json["quant_method"].as_str(), || json!([false, null]));
        let (formats, gemm) = (json!(["gptq", "gptq_v2", null]), json!(["gemm", "GEMM", null]));
        let (implemented, read) = match method {
            Some("fp8") => (
                vec![
                    ("fmt", json!(["e4m3", null])),
                    ("activation_scheme", json!(["dynamic"])),
                    ("weight_block_size", json!([[128, 128]])),
                    ("scale_fmt", json!(["float", null])),
                    ("expert_dtype", json!(["fp8", null])),
                    ("dequantize", no()),
                ],
                "",
            ),
            Some("gptq") => (
                vec![
                    ("bits", json!([4, 8])),
                    ("checkpoint_format", formats.clone()),
                    ("format", formats),
                    ("pack_dtype", json!(["int32", null])),
                    ("dynamic", json!([null, {}])),
                    ("is_marlin_format", no()),
                    ("lm_head", no()),
                ],
                "group_size desc_act",
            ),
            Some("awq") => (
                vec![
                    ("bits", json!([4])),
                    ("version", gemm.clone()),
                    ("format", gemm.clone()),
                    ("checkpoint_format", gemm),
                    ("desc_act", no()),
                ],
                "group_size zero_point",
            ),
            _ => bail!(
                "the quant_method {} is not implemented: expected fp8, gptq or awq",
                json["quant_method"]
            ),
        };
        expect_values(json, &implemented)?;
        let known = [INERT, IN_THE_TENSORS, read, "quant_method"].into_iter().flat_map(str::split_whitespace);
        let known = Vec::from_iter(known.chain(implemented.iter().map(|(key, _)| *key)));
        for (key, value) in json.as_object().into_iter().flatten() {
            ensure!(value.is_null() || known.contains(&key.as_str()), "{key} is not implemented");
        }
        if method == Some("fp8") {
            return Ok(Some(Self::BlockFp8));
        }

        let flag = |key: &str| typed::<Option<bool>>(&json[key]).context(key.to_owned());
        let group = match typed::<Option<i64>>(&json["group_size"]).context("group_size")?.unwrap_or(128) {
            -1 => None,
            group @ 1.. if group == 32 || group == 64 || group % 128 == 0 => Some(group as usize),
            other => bail!("group_size is {other}, and only -1, 32, 64 and multiples of 128 are implemented"),
        };
        let format =
            if json["checkpoint_format"].is_null() { &json["format"] } else { &json["checkpoint_format"] };
        Ok(Some(Self::Integers(Integers {
            bits: if json["bits"] == 8 { 8 } else { 4 },
            group,
            has_zeros: flag("zero_point")?.unwrap_or(true),
            gptq: (method == Some("gptq"))
                .then(|| if format == "gptq_v2" { GptqZeros::Exact } else { GptqZeros::LessOne }),
            is_reordered: flag("desc_act")?.unwrap_or(false),
        })))
    }
}
