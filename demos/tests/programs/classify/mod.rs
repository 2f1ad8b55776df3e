mod model;

use crate::support::{DEVICES, closed_pipe, exits_with, fails_saying, program};
use image::{DynamicImage, Rgb, RgbImage};
use model::{CLASSES, Image, Model};
use serde_json::{Value, json};
use std::fs;
use std::process::Command;

const PREPROCESSOR: &str = "preprocessor_config.json";

fn pattern(width: u32, height: u32) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| {
        Rgb([3, 5, 11].map(|step| ((x * x * step + y * 37 + step) % 256) as u8))
    })
}

fn planes(image: &RgbImage, scaled: impl Fn(usize, f64) -> f64) -> Image {
    let plane = |channel| {
        image.rows().map(|row| row.map(|pixel| scaled(channel, pixel[channel].into())).collect()).collect()
    };
    (0..3).map(plane).collect()
}

/// As a preprocessor with no settings scales it.
fn usual(image: &RgbImage) -> Image {
    planes(image, |_, byte| byte / 127.5 - 1.0)
}

fn classify(model: &Model, device: &str, files: &[&str]) -> Command {
    let mut command = program("classify");
    command.current_dir(&model.folder).args(["--device", device, "--model", "."]).args(files);
    command
}

#[track_caller]
fn assert_logits(command: &mut Command, expected: &[Vec<f64>], tolerance: f64) {
    let printed = exits_with(0, command.arg("--json")).stdout;
    assert_eq!(printed.lines().count(), expected.len());
    for (line, expected) in printed.lines().zip(expected) {
        let found: Vec<f64> =
            serde_json::from_value(serde_json::from_str::<Value>(line).unwrap()["logits"].take()).unwrap();
        let is_close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance * (1.0 + b.abs()));
        assert!(found.len() == CLASSES && is_close, "{command:?}: {found:?}, and not {expected:?}");
    }
}

#[test]
fn each_kind_of_resnet_gives_the_logits_of_the_reference() {
    let images = [
        ("a.png", pattern(21, 18)),
        ("b.png", image::imageops::rotate180(&pattern(21, 18))),
        ("c.png", pattern(9, 30)),
    ];
    for settings in [
        json!({}),
        json!({"layer_type": "basic", "downsample_in_first_stage": true}),
        json!({"downsample_in_bottleneck": true, "hidden_act": "silu"}),
    ] {
        let mut model = Model::new(&settings);
        let expected = images.each_ref().map(|(name, image)| {
            image.save(model.file(name)).unwrap();
            model.logits(&usual(image))
        });
        for device in *DEVICES {
            let command = || classify(&model, device, &["a.png", "b.png", "c.png"]);
            assert_logits(&mut command(), &expected, 2e-5);
            assert_logits(command().args(["--dtype", "f16", "--batch", "1"]), &expected, 1e-2);
        }
    }
}

#[test]
fn the_preprocessor_is_obeyed() {
    let (mut model, image) = (Model::new(&json!({})), pattern(24, 16));
    image.save(model.file("a.png")).unwrap();
    let settings = json!({"size": {"shortest_edge": 12}, "crop_pct": 0.75, "image_mean": [1, 2, 3], "image_std": 2, "rescale_factor": 0.02});
    model.write(PREPROCESSOR, &settings);
    let centre = image::imageops::crop_imm(&image, 6, 2, 12, 12).to_image();
    let expected =
        [model.logits(&planes(&centre, |channel, byte| (byte * 0.02 - (channel + 1) as f64) / 2.0))];
    assert_logits(&mut classify(&model, DEVICES[0], &["a.png"]), &expected, 2e-5);

    // A flat image stays flat at any size, and one that is grey has three equal channels.
    DynamicImage::from(RgbImage::from_pixel(40, 50, Rgb([200; 3])))
        .into_luma_alpha8()
        .save(model.file("a.png"))
        .unwrap();
    model.write(
        "processor_config.json",
        &json!({"image_processor": {"size": 10, "resample": 2, "do_normalize": false}}),
    );
    let expected =
        [model.logits(&planes(&RgbImage::from_pixel(10, 10, Rgb([200; 3])), |_, byte| byte / 255.0))];
    assert_logits(&mut classify(&model, DEVICES[0], &["a.png"]), &expected, 2e-5);
}

#[test]
fn a_file_that_is_no_image_is_named_and_the_others_are_classified() {
    let (mut model, image) = (Model::new(&json!({})), pattern(16, 16));
    image.save(model.file("a.png")).unwrap();
    image.save_with_format(model.file("photo"), image::ImageFormat::Jpeg).unwrap();
    fs::write(model.file("text.jpg"), "no image").unwrap();
    fs::write(model.file("cut.png"), &fs::read(model.file("a.png")).unwrap()[..60]).unwrap();
    let printed = exits_with(
        1,
        &mut classify(&model, DEVICES[0], &["text.jpg", "a.png", "cut.png", "absent", "photo", "."]),
    );
    let named = Vec::from_iter(printed.stderr.lines().map(|line| line.split(": ").nth(1).unwrap()));
    assert_eq!(named, ["text.jpg", "cut.png", "absent", "."]);

    let (logits, lines) = (model.logits(&usual(&image)), Vec::from_iter(printed.stdout.lines()));
    assert_eq!((lines.len(), lines[0], lines[6]), (12, "a.png", "photo"));
    let (mut classes, total) =
        (Vec::from_iter(0..CLASSES), logits.iter().map(|logit| logit.exp()).sum::<f64>());
    classes.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    for (line, class) in lines[1..6].iter().zip(classes) {
        let (percent, label) = line.trim().split_once("%  ").unwrap();
        assert_eq!(label, format!("class {class}"));
        assert!(
            (percent.parse::<f64>().unwrap() - 100.0 * logits[class].exp() / total).abs() < 0.06,
            "{line}"
        );
    }
    assert!(
        exits_with(1, classify(&model, DEVICES[0], &["a.png"]).stdout(closed_pipe()))
            .stderr
            .contains("cannot print")
    );
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    for (file, key, value) in [
        ("config.json", "model_type", json!("vit")),
        ("config.json", "num_channels", json!(1)),
        ("config.json", "hidden_act", json!("mish")),
        ("config.json", "layer_type", json!("wide")),
        ("config.json", "depths", json!([1])),
        ("config.json", "id2label", json!({"1": "one"})),
        ("config.json", "problem_type", json!("regression")),
        (PREPROCESSOR, "image_processor_type", json!("ViTImageProcessor")),
        (PREPROCESSOR, "size", json!({"height": 8, "width": 8})),
        (PREPROCESSOR, "crop_pct", json!(0)),
        (PREPROCESSOR, "resample", json!(0)),
        (PREPROCESSOR, "do_center_crop", json!(true)),
        (PREPROCESSOR, "image_std", json!([1, 0, 1])),
    ] {
        let model = Model::new(&json!({}));
        let mut settings: Value = serde_json::from_slice(&fs::read(model.file(file)).unwrap()).unwrap();
        settings[key] = value;
        model.write(file, &settings);
        fails_saying(key, &mut classify(&model, DEVICES[0], &["a.png"]));
    }
    let mut model = Model::new(&json!({}));
    model.weights.tensors.remove("classifier.1.bias");
    model.weights.write(&model.file("model.safetensors")).unwrap();
    fails_saying("`classifier.1.bias`", &mut classify(&model, DEVICES[0], &["a.png"]));
}
