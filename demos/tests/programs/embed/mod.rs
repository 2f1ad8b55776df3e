mod hub;
mod model;
mod settings;

use crate::support::{DEVICES, closed_pipe, exits_with, fails_saying, program};
use model::{Model, POSITIONS, config, dot, gelu, tokenizer};
use serde_json::json;
use std::fs;
use std::process::Command;
use warpsmith::f16;
use warpsmith_demos::{HostTensor, TensorFile};

const SENTENCES: [&str; 3] = ["the red fox saw a hen", "hen", "a red zebra"];

fn embed(model: &Model, device: &str) -> Command {
    let mut embed = program("embed");
    embed.env("HF_HUB_OFFLINE", "1").args(["--device", device, "--model"]).arg(model.folder());
    embed
}

fn vectors(embed: &mut Command) -> Vec<Vec<f64>> {
    serde_json::from_str(&exits_with(0, embed.arg("--json")).stdout).unwrap()
}

#[track_caller]
fn assert_close(found: &[Vec<f64>], expected: &[Vec<f64>], tolerance: f64) {
    assert!(found.iter().map(Vec::len).eq(expected.iter().map(Vec::len)));
    for (found, expected) in found.concat().into_iter().zip(expected.concat()) {
        assert!((found - expected).abs() <= tolerance, "{found} is not within {tolerance} of {expected}");
    }
}

#[test]
fn a_padded_batch_matches_each_sentence_alone_in_f64() {
    let model = Model::new();
    let expected = SENTENCES.map(|sentence| model.embed(sentence, gelu));
    for device in *DEVICES {
        for (dtype, tolerance) in [("f32", 2e-6), ("f16", 2e-3), ("bf16", 2e-2)] {
            assert_close(
                &vectors(embed(&model, device).args(["--dtype", dtype]).args(SENTENCES)),
                &expected,
                tolerance,
            );
        }
    }
}

#[test]
fn a_vector_depends_on_neither_its_padding_nor_its_batch() {
    let model = Model::new();
    let alone = SENTENCES.map(|sentence| vectors(embed(&model, DEVICES[0]).arg(sentence)).concat());
    let many: Vec<_> = SENTENCES.into_iter().cycle().take(35).collect();
    let expected: Vec<_> = alone.into_iter().cycle().take(many.len()).collect();
    assert_close(&vectors(embed(&model, DEVICES[0]).args(many)), &expected, 1e-6);
}

#[test]
fn the_table_holds_the_cosines() {
    let model = Model::new();
    let [first, second, _] = SENTENCES;
    let cosine = dot(&model.embed(first, gelu), &model.embed(second, gelu));
    let table = exits_with(0, embed(&model, DEVICES[0]).args([first, second])).stdout;
    assert_eq!(
        table,
        format!("         1      2\n  1  1.000{cosine:7.3}  {first}\n  2{cosine:7.3}  1.000  {second}\n")
    );
}

#[test]
fn other_activations_names_and_stored_types_load() {
    let model = Model::new();
    let mut stored = TensorFile::default();
    for (name, tensor) in &model.weights.tensors {
        let halves: Vec<_> = tensor.elements().unwrap().into_iter().map(f16::from_f32).collect();
        let name =
            name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta");
        stored.tensors.insert(format!("bert.{name}"), HostTensor::new(&halves, tensor.shape()));
    }
    stored.write(&model.file("model.safetensors")).unwrap();
    let mut config = config();
    config["hidden_act"] = json!("relu");
    model.write("config.json", &config);
    let expected = SENTENCES.map(|sentence| model.embed(sentence, |x| x.max(0.0)));
    assert_close(&vectors(embed(&model, DEVICES[0]).args(SENTENCES)), &expected, 2e-3);
}

#[test]
fn a_long_sentence_is_cut_only_where_the_model_says_so() {
    let model = Model::new();
    let hens = |count| vec!["hen"; count].join(" ");
    let longest = hens(POSITIONS - 2);
    assert_close(&vectors(embed(&model, DEVICES[0]).arg(&longest)), &[model.embed(&longest, gelu)], 2e-6);
    fails_saying("13 tokens, and the model takes at most 12", embed(&model, "cpu").arg(hens(POSITIONS - 1)));

    for (max_seq_length, kept) in [(5, 3), (1000, POSITIONS - 2)] {
        model.write(
            "sentence_bert_config.json",
            &json!({"max_seq_length": max_seq_length, "do_lower_case": true}),
        );
        let printed = exits_with(
            0,
            embed(&model, DEVICES[0]).args(["--json", &hens(kept), &hens(2000).to_uppercase()]),
        );
        assert_eq!(
            printed.stderr,
            format!("warning: sentence 2 is cut to the model's limit of {} tokens\n", kept + 2)
        );
        let found: Vec<_> = serde_json::from_str(&printed.stdout).unwrap();
        assert_close(&found, &vec![model.embed(&hens(kept), gelu); 2], 2e-6);
    }
}

#[test]
fn an_empty_text_has_the_vector_of_its_special_tokens_or_else_zeros() {
    let (model, mut tokenizer) = (Model::new(), tokenizer());
    let found = vectors(embed(&model, DEVICES[0]).args(["red hen", "", " \n", "\u{7}"]));
    assert_close(&found, &["red hen", "", "", ""].map(|sentence| model.embed(sentence, gelu)), 2e-6);

    tokenizer["post_processor"].take();
    model.write("tokenizer.json", &tokenizer);
    assert_eq!(vectors(embed(&model, DEVICES[0]).arg("")), [[0.0; 24]]);
    assert_eq!(vectors(embed(&model, DEVICES[0]).args(["", "hen"]))[0], [0.0; 24]);
}

#[test]
fn a_token_with_no_row_is_refused() {
    let words = "sentence 2: `stray` has the id 10, but the word table has 10 rows";
    fails_saying(words, embed(&Model::new(), "cpu").args(["hen", "a stray hen"]));
}

/// The scores pass f16's range, or come close enough to lose their differences.
#[test]
fn a_large_bias_of_queries_and_keys_costs_f16_no_accuracy() {
    for (query, key) in [(300.0, 300.0), (200.0, 200.0), (3.0, -50_000.0)] {
        let mut model = Model::new();
        for (name, tensor) in &mut model.weights.tensors {
            let mut bias: Vec<f32> = tensor.elements().unwrap();
            match name.rsplit_once("self.") {
                Some((_, "query.bias")) => bias[0] = query,
                Some((_, "key.bias")) => bias[0] = key,
                _ => continue,
            }
            *tensor = HostTensor::new(&bias, &[bias.len()]);
        }
        model.weights.write(&model.file("model.safetensors")).unwrap();
        for device in *DEVICES {
            let found = vectors(embed(&model, device).args(["--dtype", "f16"]).args(SENTENCES));
            for (vector, sentence) in found.iter().zip(SENTENCES) {
                let cosine = dot(vector, &model.embed(sentence, gelu));
                assert!(cosine >= 0.9999, "{device}: {cosine} with biases of {query} and {key}");
            }
        }
    }
}

#[test]
fn a_closed_stderr_costs_no_vector() {
    let model = Model::new();
    model.write("sentence_bert_config.json", &json!({"max_seq_length": 3}));
    let found = vectors(embed(&model, DEVICES[0]).arg("red hen").stderr(closed_pipe()));
    assert_close(&found, &[model.embed("red", gelu)], 2e-6);
}

#[test]
fn models_that_compute_something_else_are_refused() {
    let refuses = |file, json, words| {
        let model = Model::new();
        model.write(file, &json);
        fails_saying(words, embed(&model, "cpu").arg("hen"));
    };
    for (key, value, words) in [
        ("model_type", json!("mpnet"), "mpnet"),
        ("hidden_act", json!("mish"), "mish"),
        ("position_embedding_type", json!("relative_key"), "relative_key"),
        ("is_decoder", json!(true), "is_decoder"),
        ("num_attention_heads", json!(0), "0 heads"),
        ("num_attention_heads", json!(5), "5 heads"),
        ("num_hidden_layers", json!(u64::MAX), "no tensor `encoder.layer.2."),
        ("hidden_size", json!(48), "expected shape [10, 48], found [10, 24]"),
        ("layer_norm_eps", json!(-1), "eps"),
    ] {
        let mut config = config();
        config[key] = value;
        refuses("config.json", config, words);
    }
    refuses("1_Pooling/config.json", json!({"pooling_mode_cls_token": true}), "only mean pooling");
    refuses("modules.json", json!([{"type": "sentence_transformers.models.Dense"}]), "Dense");
    refuses("sentence_bert_config.json", json!({"max_seq_length": 1}), "no room");
}

#[test]
fn missing_and_corrupt_files_are_named() {
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        let model = Model::new();
        let whole = fs::read(model.file(name)).unwrap();
        fs::write(model.file(name), &whole[..whole.len() / 2]).unwrap();
        fails_saying(name, embed(&model, "cpu").arg("hen"));
        fs::remove_file(model.file(name)).unwrap();
        fails_saying(name, embed(&model, "cpu").arg("hen"));
    }
    let corrupt = [
        (HostTensor::new(&[0i32; 24], &[24]), "found i32"),
        (HostTensor::new(&[f32::NAN; 24], &[24]), "not finite"),
    ];
    for (bias, words) in corrupt {
        let mut model = Model::new();
        model.weights.tensors.insert("embeddings.LayerNorm.bias".into(), bias);
        model.weights.write(&model.file("model.safetensors")).unwrap();
        fails_saying(words, embed(&model, "cpu").arg("hen"));
    }
}

#[test]
fn files_that_the_tokenizer_panics_on_are_errors() {
    let (model, mut tokenizer) = (Model::new(), tokenizer());
    fs::write(model.file("tokenizer.json"), r#"{"decoder": {"type""#).unwrap();
    fails_saying("tokenizer.json", embed(&model, "cpu").arg("hen"));

    let undefined = json!([{"SpecialToken": {"id": "[CLS]", "type_id": 0}}]);
    tokenizer["post_processor"] =
        json!({"type": "TemplateProcessing", "single": undefined, "pair": [], "special_tokens": {}});
    model.write("tokenizer.json", &tokenizer);
    fails_saying("tokenizer.json", embed(&model, "cpu").arg("hen"));
}
