mod model;
mod quantized;

use crate::support::{DEVICES, closed_pipe, exits_with, fails_saying, program};
use model::{Model, WORDS};
use serde::Deserialize;
use serde_json::{Value, json};
use std::fs;
use std::process::Command;

#[derive(Debug, Deserialize, PartialEq)]
struct Answer {
    tokens: Vec<u32>,
    logits: Vec<Vec<f64>>,
}

fn generate_on(device: &str, model: &Model, flags: &str) -> Command {
    let mut generate = program("generate");
    generate.args(["--device", device, "--model"]).arg(model.folder()).args(flags.split_whitespace());
    generate
}

fn generate(model: &Model, flags: &str) -> Command {
    generate_on(DEVICES[0], model, flags)
}

fn answers(command: &mut Command) -> Vec<Answer> {
    exits_with(0, command.args(["--json", "--logits"]))
        .stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Prompts of these lengths, and their flags.
fn prompts(lengths: &[usize]) -> (Vec<Vec<u32>>, String) {
    let prompts = Vec::from_iter(
        lengths.iter().map(|&len| Vec::from_iter((0..len).map(|i| ((i * i + len) % WORDS.len()) as u32))),
    );
    let flag =
        |ids: &Vec<u32>| format!(" --ids {}", Vec::from_iter(ids.iter().map(u32::to_string)).join(","));
    let flags = prompts.iter().map(flag).collect();
    (prompts, flags)
}

#[test]
fn each_family_matches_the_reference_however_the_requests_are_scheduled() {
    let (prompts, requests) = prompts(&[41, 1, 18, 3]);
    for (family, limits) in [
        ("llama", ""),
        ("qwen3", "--chunk 7 --batch 3"),
        ("qwen3_moe", "--chunk 30"),
        ("gemma2", "--cache-tokens 64"),
    ] {
        let model = Model::new(family);
        for device in *DEVICES {
            let answers =
                answers(&mut generate_on(device, &model, &format!("--tokens 4 {limits} {requests}")));
            assert_eq!(answers.len(), prompts.len());
            for (prompt, Answer { tokens, logits }) in prompts.iter().zip(answers) {
                let want = model.logits(&[&prompt[..], &tokens[..3]].concat());
                assert_eq!(logits.len(), 4);
                for ((got, want), token) in logits.iter().zip(&want[prompt.len() - 1..]).zip(tokens) {
                    assert!(
                        got.iter().zip(want).all(|(got, want)| (got - want).abs() < 0.03),
                        "{family} on {device}: {got:?}, not {want:?}"
                    );
                    assert!(got.iter().all(|logit| *logit <= got[token as usize]));
                }
            }
        }
    }
}

#[test]
fn with_batch_invariance_a_request_s_answer_depends_on_its_seed_alone() {
    let (model, (_, own), (_, others)) = (Model::new("qwen3"), prompts(&[70]), prompts(&[2, 35]));
    for device in *DEVICES {
        let last = |flags: String| {
            let flags = format!("--batch-invariant --tokens 6 --temperature 3 --top-p 0.95 {flags} {own}");
            answers(&mut generate_on(device, &model, &flags)).pop().unwrap()
        };
        let alone = last("--seed 7".into());
        assert_eq!(last(format!("--seed 5 --chunk 19 {others}")), alone);
        assert_ne!(last("--seed 8".into()).tokens, alone.tokens);
    }
}

#[test]
fn the_model_s_generation_config_is_obeyed_and_flags_overrule_it() {
    let model = Model::new("gemma2");
    let tokens =
        |flags: &str| answers(&mut generate(&model, &format!("--ids 5,6,7 {flags}"))).remove(0).tokens;
    let (greedy, sampled) = (tokens("--tokens 5"), tokens("--tokens 5 --temperature 9 --top-k 8"));
    assert_ne!(greedy, sampled);
    let with = |settings: Value| model.write("generation_config.json", &settings);
    with(
        json!({"do_sample": true, "temperature": 9, "top_k": 8, "max_new_tokens": 5, "repetition_penalty": 1.0}),
    );
    assert_eq!([tokens(""), tokens("--temperature 0")], [sampled, greedy.clone()]);
    with(json!({"temperature": 9, "max_length": 5}));
    assert_eq!(tokens(""), greedy[..2]);
    with(json!({"eos_token_id": [99, greedy[0]]}));
    assert_eq!(tokens("--tokens 5"), greedy[..1]);
    assert!(tokens("--tokens 0").is_empty());
}

#[test]
fn a_prompt_goes_through_the_chat_template_and_its_answer_is_text() {
    let model = Model::new("llama").with_tokenizer();
    let answer =
        |flags: &str, prompt: &[&str]| answers(generate(&model, &format!("--tokens 3 {flags}")).args(prompt));
    let plain = answer("--ids 0,6,7", &[]);
    assert_eq!(answer("", &["red fox"]), plain);
    let words =
        Vec::from_iter(plain[0].tokens.iter().filter(|&&id| id > 1).map(|&id| WORDS[id as usize])).join(" ");
    assert_eq!(
        exits_with(0, generate(&model, "--tokens 3").args(["red fox"; 2])).stdout,
        format!("{words}\n{words}\n")
    );
    fails_saying("--system", &mut generate(&model, "--system a fox"));

    let template = "{% for message in messages %}\n{{ message.role }} {{ message['content'].lower() }} {{ eos_token }}\n{% endfor %}\n\
                    {% if add_generation_prompt %}bot{% endif %}";
    model.write(
        "tokenizer_config.json",
        &json!({"chat_template": template, "eos_token": {"content": "</s>"}}),
    );
    assert_eq!(answer("--system hen", &["RED fox"]), answer("--ids 3,10,1,2,6,7,1,4", &[]));
    assert_eq!(answer("--raw", &["red fox"]), plain);
    fs::write(model.file("chat_template.jinja"), "{{ raise_exception('Roles must alternate') }}").unwrap();
    fails_saying("Roles must alternate", &mut generate(&model, "fox"));
}

#[test]
fn a_template_is_read_as_jinja_in_transformers_reads_it() {
    let model = Model::new("llama").with_tokenizer();
    let answer = |flags: &str| answers(&mut generate(&model, &format!("--tokens 1 {flags}")));
    model.write("tokenizer_config.json", &json!({"tokenizer_class": "LlamaTokenizer", "eos_token": null}));
    let template = "{{ bos_token }}{{ eos_token }} re{% if true %}\r\n{% endif %}d {% generation %}a{%- endgeneration %} \
                    {% if tools is iterable %}{{ tools | tojson }}{% endif %} {{ messages[0].content }}";
    fs::write(model.file("chat_template.jinja"), template).unwrap();
    assert_eq!(answer("fox"), answer("--ids 0,6,5,7"));
    fs::write(model.file("chat_template.jinja"), "{{ messages | tojson }}").unwrap();
    fails_saying("tojson", &mut generate(&model, "fox"));
}

#[test]
fn llama_s_tokenizer_puts_a_space_where_its_settings_say() {
    let model = Model::new("llama");
    let first = json!({"id": 0, "content": "<s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [first], "normalizer": {"type": "Prepend", "prepend": "▁"},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": {"<s>": 0, "▁": 1, "a": 2}, "merges": []},
    });
    model.write("tokenizer.json", &tokenizer);
    let answer = |flags: &str| answers(&mut generate(&model, &format!("--tokens 1 {flags}")));
    for (key, value, ids) in
        [("legacy", false, "1,2,0,2"), ("legacy", true, "1,2,0,1,2"), ("add_prefix_space", false, "2,0,2")]
    {
        model.write("tokenizer_config.json", &json!({"tokenizer_class": "LlamaTokenizer", key: value}));
        assert_eq!(answer("a<s>a"), answer(&format!("--ids {ids}")), "{key}: {value}");
    }
}

#[test]
fn each_spelling_of_a_rope_gives_the_same_logits() {
    let model = Model::new("qwen3");
    let answer = |settings: Value| {
        let mut config = model.config.clone();
        settings.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
        model.write("config.json", &config);
        answers(&mut generate(&model, "--ids 5,6,7,8 --tokens 1"))
    };
    let open = json!({"rope_type": "llama3", "rope_theta": 50, "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4});
    let mut whole = open.clone();
    whole["original_max_position_embeddings"] = 10.into();
    let expected = answer(json!({"rope_scaling": whole}));
    assert_eq!(answer(json!({"rope_scaling": {}, "rope_parameters": whole})), expected);
    assert_eq!(answer(json!({"rope_parameters": open, "original_max_position_embeddings": 10})), expected);
    assert_eq!(answer(json!({"rope_parameters": open, "max_position_embeddings": 10})), expected);
    assert_ne!(answer(json!({"rope_parameters": open})), expected);
}

#[test]
fn an_overflow_is_an_error() {
    let model = Model::new("llama").with_weights_times(300.0);
    fails_saying("not finite in f16", &mut generate(&model, "--ids 1,2,3 --tokens 1"));
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let model = Model::new("llama");
    for (key, value) in [
        ("model_type", json!("mistral")),
        ("architectures", json!(["LlamaForSequenceClassification"])),
        ("dtype", json!("float32")),
        ("mlp_bias", json!(true)),
        ("hidden_act", json!("mish")),
        ("head_dim", json!(12)),
        ("num_key_value_heads", json!(3)),
        ("num_attention_heads", json!(0)),
        ("sliding_window", json!(4)),
        ("layer_types", json!(["full_attention", "sliding_attention"])),
        ("partial_rotary_factor", json!(0.5)),
        ("rope_scaling", json!({"rope_type": "yarn", "factor": 4})),
        ("rope_scaling", json!({"rope_type": "linear", "factor": 0})),
        ("quantization_config", json!({"quant_method": "bitsandbytes"})),
        ("repetition_penalty", json!(1.1)),
        ("stop_strings", json!(["hen"])),
        ("rms_norm_eps", json!(-1)),
    ] {
        let mut config = model.config.clone();
        config[key] = value;
        model.write("config.json", &config);
        fails_saying(key, &mut generate(&model, "--ids 1 --tokens 1"));
    }
    model.write("config.json", &model.config);
    for (key, value) in [
        ("num_beams", json!(4)),
        ("cache_implementation", json!("quantized")),
        ("top_p", json!("high")),
        ("min_p", json!(2)),
        ("max_length", json!(1)),
        ("novelty", json!(1)),
    ] {
        model.write("generation_config.json", &json!({key: value}));
        fails_saying(key, &mut generate(&model, "--ids 1"));
    }
}

#[test]
fn bad_requests_and_files_are_named() {
    let (model, (_, long)) = (Model::new("llama"), prompts(&[3, 101]));
    for (flags, words) in [
        ("--ids 1,12", "the id 12"),
        (&format!("--tokens 1 {long}"), "request 2 has 101 tokens"),
        ("--ids 1 --tokens 20 --cache-tokens 31", "room for 16"),
        ("--ids 1 --tokens 1 --top-p 1.5", "top_p"),
        ("fox", "tokenizer.json"),
    ] {
        fails_saying(words, &mut generate(&model, flags));
    }
    let cut = exits_with(0, &mut generate(&model, &format!("--tokens 9 {}", prompts(&[99]).1)));
    assert!(
        cut.stdout.split(',').count() == 2 && cut.stderr.contains("max_position_embeddings"),
        "{}",
        cut.stderr
    );
    assert!(
        exits_with(1, generate(&model, "--ids 1 --tokens 1").stdout(closed_pipe()))
            .stderr
            .contains("cannot print")
    );

    for (key, words) in
        [("num_hidden_layers", "no tensor `model.layers.2."), ("vocab_size", "expected shape")]
    {
        let mut config = model.config.clone();
        config[key] = (1u64 << 50).into();
        model.write("config.json", &config);
        fails_saying(words, &mut generate(&model, "--ids 1 --tokens 1"));
    }
    model.write("config.json", &model.config);

    let index = "model.safetensors.index.json";
    for (file, words) in [
        ("one.safetensors", "no tensor"),
        ("three.safetensors", "three.safetensors"),
        ("../one", index),
        ("config.json", "not a valid"),
    ] {
        model.write(index, &json!({"weight_map": {"any": file}}));
        fails_saying(words, &mut generate(&model, "--ids 1 --tokens 1"));
    }
}
