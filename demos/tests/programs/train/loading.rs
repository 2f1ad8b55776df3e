//! A loaded model computes what its folder asks for, or is refused.

use super::model::{Model, WIDTH, WORDS, config, random_tokens};
use super::{field, lines, train};
use crate::support::{DEVICES, exits_with, fails_saying, with_byte_order_marks};
use serde_json::{Value, json};
use std::fs;
use tempfile::TempDir;

const ONLY_LOAD: &str = "text.txt --model . --steps 0 --sample 0";

fn tokens(folder: &TempDir, flags: &str, prompt: &str) -> Vec<usize> {
    let mut train = train(folder, DEVICES[0], &format!("{flags} --steps 0 --sample 0"));
    field(&lines(train.args(["--prompt", prompt])).1, "tokens")
}

fn write(folder: &TempDir, name: &str, json: &Value) {
    fs::write(folder.path().join(name), json.to_string()).unwrap();
}

/// A folder with a new model on bytes.
fn model_of_bytes() -> TempDir {
    let folder = TempDir::new().unwrap();
    exits_with(0, &mut train(&folder, DEVICES[0], "--width 32 --steps 0 --sample 0 --out ."));
    folder
}

#[test]
fn a_tensor_with_a_part_in_the_logits_is_never_dropped() {
    let with = |name: &str, tensor: (Vec<usize>, Vec<f64>)| {
        let mut model = Model::new();
        model.weights.insert(name.into(), tensor);
        model.save(&random_tokens(20))
    };
    let (table, vector) = (Model::new().weights["wte.weight"].clone(), (vec![WORDS], vec![1.0; WORDS]));
    for (name, tensor) in [
        ("lm_head.weight", (vec![WORDS, WIDTH], vec![1.0; WORDS * WIDTH])),
        ("lm_head.bias", vector.clone()),
        ("h.0.attn.c_attn.lora_A.weight", vector.clone()),
        ("h.7.mlp.c_fc.bias", vector.clone()),
    ] {
        fails_saying(name, &mut train(&with(name, tensor), "cpu", ONLY_LOAD));
    }
    for (name, tensor, warns) in [
        ("lm_head.weight", table, false),
        ("h.0.attn.bias", vector.clone(), false),
        ("score.weight", vector, true),
    ] {
        let printed = exits_with(0, &mut train(&with(name, tensor), DEVICES[0], ONLY_LOAD));
        assert_eq!(printed.stderr.contains(name), warns, "{}", printed.stderr);
    }
}

#[test]
fn the_tokenizers_settings_are_obeyed_and_saved() {
    let folder = model_of_bytes();
    write(&folder, "tokenizer_config.json", &json!({"add_prefix_space": true}));
    for flags in ["--model . --out copy", "--model copy", "--resume copy"] {
        assert_eq!(tokens(&folder, flags, "ab"), [32, 97, 98], "{flags}");
    }
    let config = fs::read_to_string(folder.path().join("copy/config.json")).unwrap();
    assert!(config.contains("PreTrainedTokenizerFast"), "{config}");

    // Only the text's start gets a space, and not each piece that the tokenizer is given.
    fs::write(folder.path().join("text.txt"), "abcdefg\n".repeat(5000)).unwrap();
    let flags = "text.txt --model copy --context 2 --batch 1 --steps 1 --sample 0";
    let printed = exits_with(0, &mut train(&folder, DEVICES[0], flags));
    assert!(printed.stderr.contains("on 40001 tokens"), "{}", printed.stderr);

    write(&folder, "tokenizer_config.json", &json!({}));
    write(&folder, "added_tokens.json", &json!({"<new>": 256}));
    assert_eq!(tokens(&folder, "--tokenizer . --width 32", "a<new>"), [97, 256]);
}

#[test]
fn a_prompt_gets_the_tokens_of_a_loaded_models_template() {
    let folder = Model::new().save(&random_tokens(20));
    let mut tokenizer: Value =
        serde_json::from_slice(&fs::read(folder.path().join("tokenizer.json")).unwrap()).unwrap();
    tokenizer["post_processor"] = json!({
        "type": "TemplateProcessing", "pair": [],
        "single": [{"SpecialToken": {"id": "7", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "special_tokens": {"7": {"id": "7", "ids": [7], "tokens": ["7"]}},
    });
    write(&folder, "tokenizer.json", &tokenizer);
    assert_eq!(tokens(&folder, "text.txt --model .", "1 2"), [7, 1, 2]);
    assert_eq!(tokens(&folder, "text.txt --tokenizer . --width 32", "1 2"), [1, 2]);
}

#[test]
fn files_may_have_byte_order_marks() {
    let text = random_tokens(10);
    for encoding in 0..3 {
        let folder = Model::new().save(&text);
        for path in ["config.json", "tokenizer.json", "text.txt"].map(|name| folder.path().join(name)) {
            fs::write(&path, &with_byte_order_marks(&fs::read_to_string(&path).unwrap())[encoding]).unwrap();
        }
        assert_eq!(lines(&mut train(&folder, DEVICES[0], ONLY_LOAD)).1["tokens"], json!(text));
    }
}

#[test]
fn a_config_that_calls_for_another_computation_is_refused() {
    let folder = Model::new().save(&random_tokens(20));
    for (key, value, words) in [
        ("model_type", json!("bert"), "\"bert\" is not implemented"),
        ("activation_function", json!("relu"), "activation_function is \"relu\""),
        ("tie_word_embeddings", json!(false), "tie_word_embeddings is false"),
        ("scale_attn_by_inverse_layer_idx", json!(true), "scale_attn_by_inverse_layer_idx is true"),
        ("scale_attn_weights", json!(null), "scale_attn_weights is null"),
        ("is_causal", json!(false), "is_causal is false"),
        ("num_attention_heads", json!(1), "num_attention_heads is 1, but n_head is 2"),
        ("n_inner", json!(64), "expected shape [64, 64], found [64, 48]"),
        ("n_embd", json!(64.5), "config.json: n_embd: invalid type"),
        ("layer_norm_epsilon", json!(-1), "layer_norm_epsilon is -1"),
        ("n_head", json!(4), "32, 64 or 128"),
        ("n_layer", json!(1), "more layers"),
        ("n_layer", json!(3), "no tensor `h.2.ln_1.weight`"),
        ("vocab_size", json!(12), "expected shape [12, 64], found [11, 64]"),
    ] {
        let mut config = config();
        config[key] = value;
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        fails_saying(words, &mut train(&folder, "cpu", "text.txt --model ."));
    }
}
