//! Each setting of a model's folder is obeyed as sentence-transformers obeys it, or refused by name.

use super::model::{Model, POSITIONS, config, dot, gelu, tokenizer};
use super::{assert_close, embed, vectors};
use crate::support::{DEVICES, exits_with, fails_saying, with_byte_order_marks};
use serde_json::{Value, json};
use std::fs;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SENTENCE_BERT: &str = "sentence_bert_config.json";
const SETTINGS: &str = "config_sentence_transformers.json";
const MODULES: &str = "modules.json";
const POOLING: &str = "1_Pooling/config.json";
const LONG: &str = "the red fox saw a hen the hen saw a red fox saw";

/// A model with these files. An object for one of the two that it has already replaces only those keys.
fn model_with(files: &[(&str, Value)]) -> Model {
    let model = Model::new();
    for (name, json) in files {
        let mut whole = match *name {
            CONFIG => config(),
            TOKENIZER => tokenizer(),
            _ => json.clone(),
        };
        json.as_object().into_iter().flatten().for_each(|(key, value)| whole[key] = value.clone());
        model.write(name, &whole);
    }
    model
}

/// Each is a class and its path.
fn modules(list: &[(&str, &str)]) -> Value {
    let name = |class| format!("sentence_transformers.models.{class}");
    list.iter().map(|(class, path)| json!({"type": name(class), "path": path})).collect()
}

/// With these files, `sentence` has the vector that the bare model gives `equivalent`.
#[track_caller]
fn reads_as(files: &[(&str, Value)], sentence: &str, equivalent: &str) {
    let model = model_with(files);
    assert_close(&vectors(embed(&model, DEVICES[0]).arg(sentence)), &[model.embed(equivalent, gelu)], 2e-6);
}

#[test]
fn the_length_limit_comes_from_whichever_file_has_it() {
    let limit = |length: f64| (TOKENIZER_CONFIG, json!({"model_max_length": length}));
    let positions = (CONFIG, json!({"max_position_embeddings": POSITIONS}));
    let sentence_bert = |json| (SENTENCE_BERT, json);
    for (files, words) in [
        (vec![limit(8.0)], 6),
        (vec![(TOKENIZER_CONFIG, json!({"max_len": 7}))], 5),
        (vec![positions.clone()], POSITIONS - 2),
        (vec![limit(1e30), positions], POSITIONS - 2),
        (vec![limit(5.0), sentence_bert(json!({"max_seq_length": 9}))], 7),
        (vec![limit(5.0), sentence_bert(json!({"max_seq_length": null}))], 3),
        (vec![sentence_bert(json!({"max_seq_length": 9, "tokenizer_args": {"model_max_length": 4}}))], 2),
        (vec![limit(9.0), sentence_bert(json!({"processing_kwargs": {"text": {"max_length": 6}}}))], 4),
        (vec![("sentence_roberta_config.json", json!({"max_seq_length": 5}))], 3),
    ] {
        reads_as(&files, LONG, &LONG.split(' ').take(words).collect::<Vec<_>>().join(" "));
    }
}

#[test]
fn a_text_is_cut_on_the_side_that_is_named() {
    let left = json!({"truncation": {"direction": "Left", "max_length": 4, "strategy": "LongestFirst", "stride": 0}});
    let settings = |side: Value| (TOKENIZER_CONFIG, json!({"model_max_length": 5, "truncation_side": side}));
    reads_as(&[settings(json!("left"))], LONG, "red fox saw");
    reads_as(&[settings(json!(null)), (TOKENIZER, left.clone())], LONG, "red fox saw");
    reads_as(&[settings(json!("right")), (TOKENIZER, left)], LONG, "the red fox");
}

#[test]
fn the_tokenizers_settings_overrule_its_file() {
    let plain = json!({"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": true});
    let added = json!({"added_tokens_decoder": {"9": {"content": "hen", "special": false}}});
    for (file, json, sentence, equivalent) in [
        (TOKENIZER_CONFIG, json!({"do_lower_case": true}), "Red HÉN", "red hen"),
        (TOKENIZER_CONFIG, json!({"tokenizer_class": "BertTokenizerFast"}), "Red", "red"),
        (TOKENIZER_CONFIG, json!({"do_lower_case": false, "strip_accents": true}), "Red hén", "[UNK] hen"),
        (TOKENIZER_CONFIG, json!({"tokenize_chinese_chars": false}), "a灯", "[UNK]"),
        (TOKENIZER_CONFIG, json!({"unk_token": "[PAD]"}), "zebra", "[PAD]"),
        (TOKENIZER_CONFIG, plain, "Red", "[UNK]"),
        (TOKENIZER_CONFIG, added, "redhen", "red hen"),
        ("added_tokens.json", json!({"hen": 9}), "redhen", "red hen"),
        ("special_tokens_map.json", json!({"mask_token": {"content": "[PAD]"}}), "a [PAD]", "a [PAD]"),
    ] {
        reads_as(&[(file, json)], sentence, equivalent);
    }
}

#[test]
fn a_default_prompt_goes_in_front_and_may_be_left_out_of_the_mean() {
    let prompts =
        |name: Value| (SETTINGS, json!({"prompts": {"ask": "the red "}, "default_prompt_name": name}));
    reads_as(&[prompts(json!("ask"))], "fox", "the red fox");
    reads_as(&[prompts(json!(null)), (POOLING, json!({"include_prompt": false}))], "fox", "fox");

    let list = modules(&[("Transformer", ""), ("Pooling", "mean")]);
    let model = model_with(&[
        prompts(json!("ask")),
        (MODULES, list),
        ("mean/config.json", json!({"include_prompt": false})),
    ]);
    let expected = ["the red fox saw", "the red"].map(|whole| model.mean(whole, 3, gelu));
    assert_close(&vectors(embed(&model, DEVICES[0]).args(["fox saw", ""])), &expected, 1e-5);
}

#[test]
fn a_vector_is_scaled_cut_and_compared_as_the_folder_says() {
    let list = [("Transformer", "0_BERT"), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")];
    let model = model_with(&[(POOLING, json!({"pooling_mode": ["mean"]})), (MODULES, modules(&list))]);
    fs::create_dir(model.file("0_BERT")).unwrap();
    for name in [CONFIG, TOKENIZER, "model.safetensors"] {
        fs::rename(model.file(name), model.file("0_BERT").join(name)).unwrap();
    }
    model.write(SETTINGS, &json!({"truncate_dim": 5}));
    assert_close(
        &vectors(embed(&model, DEVICES[0]).arg("hen")),
        &[model.embed("hen", gelu)[..5].into()],
        2e-6,
    );

    model.write(MODULES, &modules(&list[..2]));
    let [hen, fox] = ["hen", "a fox"].map(|sentence| model.mean(sentence, 0, gelu));
    let gaps: Vec<f64> = hen.iter().zip(&fox).map(|(a, b)| (a - b).abs()).collect();
    for (name, expected) in [
        ("cosine", dot(&hen, &fox) / (dot(&hen, &hen) * dot(&fox, &fox)).sqrt()),
        ("dot", dot(&hen, &fox)),
        ("euclidean", -dot(&gaps, &gaps).sqrt()),
        ("manhattan", -gaps.iter().sum::<f64>()),
    ] {
        model.write(SETTINGS, &json!({"similarity_fn_name": name}));
        let table = exits_with(0, embed(&model, DEVICES[0]).args(["hen", "a fox"])).stdout;
        assert!(table.contains(&format!(" {expected:.3}  hen\n")), "{name} is not {expected} in\n{table}");
    }
}

/// The files of sentence-transformers 6, and the same as editors save them.
#[test]
fn a_folder_in_todays_layout_is_read_with_or_without_byte_order_marks() {
    let module =
        |class: &str, path: &str| json!({"type": format!("sentence_transformers.{class}"), "path": path});
    let list = json!([
        module("base.modules.transformer.Transformer", ""),
        module("sentence_transformer.modules.pooling.Pooling", "1_Pooling"),
        module("base.modules.normalize.Normalize", "2_Normalize"),
    ]);
    let call = json!({
        "transformer_task": "feature-extraction", "module_output_name": "token_embeddings",
        "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    });
    let files = [
        (CONFIG, json!({"is_decoder": false, "add_cross_attention": false})),
        (TOKENIZER, json!({})),
        (
            TOKENIZER_CONFIG,
            json!({"tokenizer_class": "BertTokenizer", "max_length": 4, "model_max_length": 6}),
        ),
        (MODULES, list),
        (SENTENCE_BERT, call),
        (POOLING, json!({"embedding_dimension": 24, "pooling_mode": "mean", "include_prompt": true})),
        ("2_Normalize/config.json", json!({"module_input_name": "sentence_embedding"})),
        (
            SETTINGS,
            json!({"model_type": "SentenceTransformer", "prompts": {"query": ""}, "default_prompt_name": null}),
        ),
    ];
    reads_as(&files, LONG, "the red fox saw");
    for encoding in 0..3 {
        let model = model_with(&files);
        for path in files.iter().map(|(name, _)| model.file(name)) {
            fs::write(&path, &with_byte_order_marks(&fs::read_to_string(&path).unwrap())[encoding]).unwrap();
        }
        assert_close(
            &vectors(embed(&model, DEVICES[0]).arg(LONG)),
            &[model.embed("the red fox saw", gelu)],
            2e-6,
        );
    }
}

#[test]
fn tensors_that_the_config_leaves_out_are_named() {
    let model = model_with(&[(CONFIG, json!({"num_hidden_layers": 1}))]);
    let warning = exits_with(0, embed(&model, DEVICES[0]).arg("hen")).stderr;
    assert!(
        warning.contains("not use `encoder.layer.1.attention.output.LayerNorm.bias` and 15 more"),
        "{warning}"
    );
}

#[test]
fn other_settings_and_bad_values_are_refused_by_name() {
    let listed = |class, path| modules(&[("Transformer", ""), (class, path)]);
    let second_segment = json!([{"Sequence": {"id": "A", "type_id": 1}}]);
    let template =
        json!({"type": "TemplateProcessing", "single": second_segment, "pair": [], "special_tokens": {}});
    for (file, json, words) in [
        (CONFIG, json!({"is_causal": true}), "is_causal is true"),
        (CONFIG, json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        (CONFIG, json!({"hidden_size": "24"}), "config.json: hidden_size: invalid type"),
        ("adapter_config.json", json!({}), "adapter_config.json"),
        (TOKENIZER, json!({"post_processor": template}), "type_id"),
        (TOKENIZER, json!({"normalizer": 3}), "tokenizer.json: normalizer"),
        (TOKENIZER_CONFIG, json!({"tokenizer_class": "BertJapaneseTokenizer"}), "BertJapaneseTokenizer"),
        (TOKENIZER_CONFIG, json!({"split_special_tokens": true}), "split_special_tokens"),
        (TOKENIZER_CONFIG, json!({"cls_token": "<s>"}), "cls_token <s>"),
        (TOKENIZER_CONFIG, json!({"do_lower_case": "yes"}), "tokenizer_config.json: do_lower_case: invalid"),
        (TOKENIZER_CONFIG, json!({"truncation_side": "top"}), "truncation_side"),
        ("added_tokens.json", json!({"zebra": 4}), "`zebra` cannot have the id 4"),
        (SENTENCE_BERT, json!({"transformer_task": "fill-mask"}), "transformer_task"),
        (SENTENCE_BERT, json!({"config_args": {"num_hidden_layers": 1}}), "config_args: num_hidden_layers"),
        (
            SENTENCE_BERT,
            json!({"processing_kwargs": {"text": {"add_special_tokens": false}}}),
            "add_special_tokens",
        ),
        (SENTENCE_BERT, json!({"max_seq_length": -1}), "max_seq_length: invalid value"),
        (SETTINGS, json!({"default_prompt_name": "ask"}), "default_prompt_name `ask`"),
        (SETTINGS, json!({"model_type": "SparseEncoder"}), "SparseEncoder"),
        (SETTINGS, json!({"similarity_fn_name": "maxsim"}), "similarity_fn_name"),
        (MODULES, listed("Pooling", "pool"), "pool/config.json is missing"),
        (MODULES, listed("Pooling", "../pool"), "leaves the model's folder"),
        (MODULES, listed("Normalize", "1_Normalize"), "expected Pooling"),
        (MODULES, modules(&[("Transformer", "")]), "no Pooling"),
        (POOLING, json!({"pooling_mode": ["mean", "max"]}), "pooling_mode"),
    ] {
        fails_saying(words, embed(&model_with(&[(file, json)]), "cpu").arg("hen"));
    }
}
