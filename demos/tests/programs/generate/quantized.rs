//! Quantised folders, and `--quantize`.

use super::model::Model;
use super::{answers, generate, generate_on, prompts};
use crate::support::{DEVICES, fails_saying};
use serde_json::{Value, json};
use warpsmith::{F8E4M3, f16};
use warpsmith_demos::{HostTensor, TensorFile};

const GROUP: usize = 32;

/// The tensors of a layer of `[n, k]`, whose `weights` become what those stand for.
fn quantized(
    settings: &Value,
    name: &str,
    [n, k]: [usize; 2],
    weights: &mut [f64],
) -> Vec<(&'static str, HostTensor)> {
    if settings["quant_method"] == "fp8" {
        let scale = 1.0 / (200 + name.len() * 8) as f32;
        let values = Vec::from_iter(weights.iter().map(|&weight| F8E4M3::from_f32(weight as f32 / scale)));
        weights.iter_mut().zip(&values).for_each(|(weight, value)| *weight = (value.to_f32() * scale).into());
        return vec![
            ("weight", HostTensor::new(&values, &[n, k])),
            ("weight_scale_inv", HostTensor::new(&[scale], &[1, 1])),
        ];
    }
    let (groups, step) = (k.div_ceil(GROUP), if settings["desc_act"] == true { 7 } else { 1 });
    let g_idx = Vec::from_iter((0..k).map(|column| (column * step % k / GROUP) as i32));
    let (scale, zero) = (
        |group: usize, row: usize| (4 + (group + row) % 2) as f64 / 64.0,
        |group: usize, row: usize| (7 + (group + row) % 3) as i32,
    );
    let code = |(i, weight): (usize, &mut f64)| {
        let (scale, zero) = (scale(g_idx[i % k] as usize, i / k), zero(g_idx[i % k] as usize, i / k));
        let steps = (*weight / scale).round();
        *weight = steps * scale;
        steps as i32 + zero
    };
    let codes = Vec::from_iter(weights.iter_mut().enumerate().map(code));
    let is_awq = settings["quant_method"] == "awq";
    let words = |[rows, columns]: [usize; 2], code: &dyn Fn(usize, usize, usize) -> i32| {
        let order = if is_awq { [0, 2, 4, 6, 1, 3, 5, 7] } else { [0, 1, 2, 3, 4, 5, 6, 7] };
        let word = |i: usize| {
            (0..8).fold(0, |word, place| word | code(i / columns, i % columns, order[place]) << (4 * place))
        };
        HostTensor::new(&Vec::from_iter((0..rows * columns).map(word)), &[rows, columns])
    };
    let less = i32::from(!is_awq && settings["checkpoint_format"] != "gptq_v2");
    let scales = Vec::from_iter((0..groups * n).map(|i| f16::from_f64(scale(i / n, i % n))));
    let mut tensors = vec![
        ("qzeros", words([groups, n / 8], &|group, word, place| zero(group, 8 * word + place) - less)),
        ("scales", HostTensor::new(&scales, &[groups, n])),
    ];
    tensors.extend(match is_awq {
        true => vec![(
            "qweight",
            words([k, n / 8], &|column, word, place| codes[(8 * word + place) * k + column]),
        )],
        false => vec![
            ("qweight", words([k / 8, n], &|word, row, place| codes[row * k + 8 * word + place])),
            ("g_idx", HostTensor::new(&g_idx, &[k])),
        ],
    });
    tensors
}

/// A model of the `family`, stored with these `settings`. One layer stays in 16 bits.
fn stored(family: &str, settings: Value) -> Model {
    let (mut model, mut file) = (Model::new(family), TensorFile::default());
    for (name, (shape, values)) in &mut model.weights {
        match name
            .strip_suffix(".weight")
            .filter(|layer| layer.ends_with("_proj") && !layer.ends_with("0.self_attn.o_proj"))
        {
            Some(layer) => {
                let tensors = quantized(&settings, layer, [shape[0], shape[1]], values);
                file.tensors
                    .extend(tensors.into_iter().map(|(kind, tensor)| (format!("{layer}.{kind}"), tensor)));
            }
            None => {
                let elements = Vec::from_iter(values.iter().map(|&value| f16::from_f64(value)));
                file.tensors.insert(name.clone(), HostTensor::new(&elements, shape));
            }
        }
    }
    file.write(&model.file("model.safetensors")).unwrap();
    model.config["quantization_config"] = settings;
    model.write("config.json", &model.config);
    model
}

/// How far the logits are from the reference's, as a share of those, on each device.
fn errors(model: &Model, flags: &str) -> Vec<f64> {
    let (prompts, requests) = prompts(&[37, 1, 6]);
    let error = |device: &&str| {
        let answers = answers(&mut generate_on(device, model, &format!("--tokens 2 {flags} {requests}")));
        let (mut errors, mut squares) = (0.0, 0.0);
        for (prompt, answer) in prompts.iter().zip(answers) {
            let want = model.logits(&[&prompt[..], &answer.tokens[..1]].concat());
            for (got, want) in answer.logits.iter().flatten().zip(want[prompt.len() - 1..].iter().flatten()) {
                (errors, squares) = (errors + (got - want).powi(2), squares + want * want);
            }
        }
        (errors / squares).sqrt()
    };
    DEVICES.iter().map(error).collect()
}

fn gptq(desc_act: bool, format: &str) -> Value {
    json!({"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": desc_act, "checkpoint_format": format, "damp_percent": 0.1})
}

#[test]
fn a_quantised_folder_gives_the_logits_of_the_weights_that_it_stands_for() {
    let (awq, fp8) = (
        json!({"quant_method": "awq", "bits": 4, "group_size": GROUP}),
        json!({"quant_method": "fp8", "expert_dtype": "fp8", "scale_fmt": "float"}),
    );
    for (family, settings) in [
        ("llama", gptq(true, "gptq")),
        ("qwen3_moe", gptq(false, "gptq_v2")),
        ("gemma2", awq.clone()),
        ("qwen3_moe", awq),
        ("llama", fp8.clone()),
        ("qwen3_moe", fp8),
    ] {
        // FP8 tensor cores take rounded rows.
        let most = if settings["quant_method"] == "fp8" { 0.15 } else { 0.005 };
        let errors = errors(&stored(family, settings.clone()), "");
        assert!(errors.iter().all(|error| *error < most), "{family}, {settings}: {errors:?}");
    }
}

#[test]
fn fewer_bits_move_the_logits_further() {
    let model = Model::new("gemma2");
    let errors =
        ["", "--quantize int8", "--quantize fp8", "--quantize int4"].map(|flags| errors(&model, flags));
    for device in 0..DEVICES.len() {
        let errors = errors.each_ref().map(|errors| errors[device]);
        assert!(
            errors.is_sorted() && errors[1] > 2.0 * errors[0] && errors[1] < 0.02 && errors[3] < 0.3,
            "{errors:?}"
        );
    }
}

#[test]
fn with_batch_invariance_quantised_experts_give_a_request_the_same_answer_beside_others() {
    let (model, (_, own), (_, others)) = (Model::new("qwen3_moe"), prompts(&[20]), prompts(&[2, 35]));
    for (device, rounding) in DEVICES.iter().flat_map(|device| [(device, "fp8"), (device, "int4")]) {
        let last = |flags: &str| {
            let flags = format!("--batch-invariant --tokens 2 --quantize {rounding} {flags} {own}");
            answers(&mut generate_on(device, &model, &flags)).pop().unwrap()
        };
        assert_eq!(last(&format!("--chunk 19 {others}")), last(""));
    }
}

#[test]
fn what_does_not_fit_or_is_not_implemented_is_named() {
    let model = stored("llama", gptq(true, "gptq"));
    fails_saying("--quantize", &mut generate(&model, "--ids 1 --quantize int4"));
    for (key, value, words) in [
        ("bits", json!(3), "bits"),
        ("bits", json!(8), "q_proj.qweight"),
        ("group_size", json!(48), "group_size"),
        ("group_size", json!(64), "down_proj.qzeros"),
        ("checkpoint_format", json!("marlin"), "checkpoint_format"),
        ("dynamic", json!({"-:.*mlp.*": {}}), "dynamic"),
        ("rotation", json!("hadamard"), "rotation"),
    ] {
        let mut config = model.config.clone();
        config["quantization_config"][key] = value;
        model.write("config.json", &config);
        fails_saying(words, &mut generate(&model, "--ids 1 --tokens 1"));
    }
    for (settings, words) in [
        (json!({"quant_method": "fp8", "weight_block_size": [64, 64]}), "weight_block_size"),
        (json!({"quant_method": "fp8", "activation_scheme": "static"}), "activation_scheme"),
        (json!({"quant_method": "awq", "version": "gemv"}), "version"),
        (json!(null), "no tensor `model.layers.0.self_attn.q_proj.weight`"),
    ] {
        let mut config = model.config.clone();
        config["quantization_config"] = settings;
        model.write("config.json", &config);
        fails_saying(words, &mut generate(&model, "--ids 1 --tokens 1"));
    }

    let model = Model::new("qwen3_moe");
    for (key, value) in [("num_experts", 4), ("num_experts_per_tok", 6), ("decoder_sparse_step", 0)] {
        let mut config = model.config.clone();
        config[key] = value.into();
        model.write("config.json", &config);
        fails_saying(key, &mut generate(&model, "--ids 1 --tokens 1"));
    }
}
