use crate::support::{DEVICES, closed_pipe, exits_with, fails_saying, program};
use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::tempdir;
use warpsmith::{bf16, f16};
use warpsmith_demos::{HostTensor, TensorFile};

struct Case(TensorFile);

impl Case {
    fn new(op: &str, args: Value) -> Self {
        let metadata = [("op".into(), op.into()), ("args".into(), args.to_string())].into();
        Self(TensorFile { metadata, ..Default::default() })
    }

    fn input(self, name: &str, elements: &[f32], shape: &[usize]) -> Self {
        self.tensor(name, HostTensor::new(elements, shape))
    }

    fn tensor(mut self, name: &str, tensor: HostTensor) -> Self {
        self.0.tensors.insert(format!("in.{name}"), tensor);
        self
    }

    fn views(mut self, views: Value) -> Self {
        self.0.metadata.insert("views".into(), views.to_string());
        self
    }

    fn write(&self, path: PathBuf) -> PathBuf {
        self.0.write(&path).unwrap();
        path
    }
}

fn negation() -> Case {
    Case::new("neg", json!({})).input("x", &[1.0, -2.0], &[2])
}

fn lookup(ids: &[i64]) -> Case {
    let case = Case::new("embedding", json!({})).input("table", &[1.0, 2.0, 3.0, 4.0], &[2, 2]);
    case.tensor("ids", HostTensor::new(ids, &[ids.len()]))
}

fn replay(device: &str, out: &Path, cases: &[PathBuf]) -> Command {
    let mut replay = program("replay");
    replay.args(["--device", device]).arg(out).args(cases);
    replay
}

/// The cases' results, for each device.
fn results<const N: usize>(cases: [Case; N]) -> impl Iterator<Item = [TensorFile; N]> {
    DEVICES.iter().map(move |device| {
        let (folder, out) = (tempdir().unwrap(), tempdir().unwrap());
        let paths: Vec<_> =
            (0..N).map(|index| cases[index].write(folder.path().join(index.to_string()))).collect();
        exits_with(0, &mut replay(device, out.path(), &paths));
        std::array::from_fn(|index| TensorFile::read(&out.path().join(index.to_string())).unwrap())
    })
}

#[track_caller]
fn assert_output(result: &TensorFile, name: &str, elements: &[f32], shape: &[usize]) {
    let tensor = &result.tensors[&format!("out.{name}")];
    assert_eq!((&*tensor.elements::<f32>().unwrap(), tensor.shape()), (elements, shape), "{name}");
}

#[test]
fn matmul_takes_views_and_sums_the_gradients_of_what_it_broadcasts() {
    let case = Case::new("matmul", json!({"alpha": 2, "beta": 3}))
        .input("a", &[1.0, 2.0, 3.0, 4.0], &[2, 1, 2])
        .input("b", &[f32::NAN, 1.0, 10.0, 100.0, 1000.0], &[5])
        .views(json!({"b": {"shape": [2, 2], "strides": [1, 2], "offset": 1}}))
        .input("c", &[1.0, -1.0], &[2])
        .input("dy", &[1.0, 0.0, 1.0, 1.0], &[2, 1, 2]);
    for [result] in results([case]) {
        assert_output(&result, "y", &[45.0, 4197.0, 89.0, 8597.0], &[2, 1, 2]);
        assert_output(&result, "da", &[2.0, 20.0, 202.0, 2020.0], &[2, 1, 2]);
        assert_output(&result, "db", &[8.0, 6.0, 12.0, 8.0], &[2, 2]);
        assert_output(&result, "dc", &[6.0, 3.0], &[2]);
    }
}

#[test]
fn the_training_ops_take_what_pytorch_dumps() {
    let loss = Case::new("cross_entropy", json!({"reduction": "none", "ignore_index": -100}))
        .tensor("x", HostTensor::new(&[bf16::ZERO, bf16::NEG_INFINITY, bf16::ONE, bf16::ONE], &[2, 2]))
        .tensor("targets", HostTensor::new(&[1i64, -100], &[2]))
        .input("dy", &[3.0, 5.0], &[2]);
    let rope = Case::new("rope", json!({"base": 100, "position": 1, "interleaved": false})).input(
        "x",
        &[1.0, 0.0],
        &[1, 1, 1, 2],
    );
    let settings = json!({"lr": 0.5, "beta1": 0.5, "beta2": 0.75, "eps": 0, "weight_decay": 0.5, "step": 1});
    let inputs = [("x", 4.0), ("grad", 2.0), ("m", 0.0), ("v", 0.0)];
    let adamw =
        inputs.iter().fold(Case::new("adamw", settings), |case, (name, x)| case.input(name, &[*x], &[]));

    for [loss, rope, adamw] in results([loss, rope, adamw]) {
        assert_output(&loss, "y", &[f32::INFINITY, 0.0], &[2]);
        assert_eq!(
            loss.tensors["out.dx"].elements::<bf16>().unwrap(),
            [3.0, -3.0, 0.0, 0.0].map(bf16::from_f32)
        );
        let first = |file: &TensorFile| file.tensors["out.y"].elements::<f32>().unwrap()[0];
        assert!((first(&rope) - 1f32.cos()).abs() < 1e-6 && (first(&adamw) - 2.5).abs() < 1e-6);
        assert_output(&adamw, "m", &[1.0], &[]);
        assert_output(&adamw, "v", &[1.0], &[]);
    }
}

#[test]
fn attention_gives_its_output_and_three_gradients() {
    let rows =
        |values: &[f32]| values.iter().flat_map(|&value| [f16::from_f32(value); 8]).collect::<Vec<_>>();
    let inputs: [(_, &[f32]); 4] =
        [("q", &[0.0]), ("k", &[0.0, 1.0, f32::NAN]), ("v", &[1.0, 3.0, f32::NAN]), ("dy", &[1.0])];
    let case = Case::new("attention", json!({"causal": true, "scale": 0.25}))
        .tensor("key_lengths", HostTensor::new(&[2u32], &[1]));
    let case = inputs.iter().fold(case, |case, (name, values)| {
        case.tensor(name, HostTensor::new(&rows(values), &[1, 1, values.len(), 8]))
    });
    let outputs: [(_, &[f32]); 4] =
        [("y", &[2.0]), ("dq", &[1.0]), ("dk", &[0.0; 3]), ("dv", &[0.5, 0.5, 0.0])];
    for [result] in results([case]) {
        for (name, values) in outputs {
            assert_eq!(
                result.tensors[&format!("out.{name}")].elements::<f16>().unwrap(),
                rows(values),
                "{name}"
            );
        }
    }
}

#[test]
fn each_family_gives_its_outputs_and_gradients() {
    let norm = Case::new("residual_layer_norm", json!({"axes": 1, "eps": 0}))
        .input("x", &[1.0, 2.0], &[1, 2])
        .input("residual", &[0.0, 1.0], &[1, 2])
        .input("bias", &[10.0, 20.0], &[2])
        .input("dy", &[1.0, 3.0], &[1, 2])
        .input("dsum", &[5.0, 7.0], &[1, 2]);
    let dropout = Case::new("dropout", json!({"p": 0.5, "seed": 42, "subsequence": 0, "offset": 0}))
        .input("x", &[1.0; 4], &[4])
        .input("dy", &[3.0; 4], &[4]);
    let masked = Case::new("masked_softmax", json!({"causal": false, "scale": 2}))
        .input("x", &[1.0, 1.0, 9.0], &[1, 1, 1, 3])
        .tensor("key_lengths", HostTensor::new(&[2u32], &[1]))
        .input("dy", &[2.0, 0.0, 9.0], &[1, 1, 1, 3]);
    let gated = Case::new("gated_silu", json!({})).input("x", &[4.0, 0.0], &[2]).input("dy", &[3.0], &[1]);
    let lookup = lookup(&[1, 1]).input("dy", &[1.0, 2.0, 10.0, 20.0], &[2, 2]);
    let window = json!({"kernel": [1, 2], "stride": [1, 1], "padding": [0, 0], "dilation": [1, 1]});
    let unfold = Case::new("im2col", window).input("x", &[1.0, 2.0, 3.0], &[1, 1, 1, 3]).input(
        "dy",
        &[1.0; 4],
        &[1, 2, 2],
    );

    for [norm, dropout, masked, gated, lookup, unfold] in
        results([norm, dropout, masked, gated, lookup, unfold])
    {
        assert_output(&norm, "y", &[9.0, 21.0], &[1, 2]);
        assert_output(&norm, "sum", &[1.0, 3.0], &[1, 2]);
        assert_output(&norm, "dresidual", &[5.0, 7.0], &[1, 2]);
        assert_output(&norm, "dbias", &[1.0, 3.0], &[2]);
        assert_eq!(dropout.tensors["out.mask"].elements::<u8>().unwrap(), [1, 0, 0, 0]);
        assert_output(&dropout, "dx", &[6.0, 0.0, 0.0, 0.0], &[4]);
        assert_output(&masked, "y", &[0.5, 0.5, 0.0], &[1, 1, 1, 3]);
        assert_output(&masked, "dx", &[1.0, -1.0, 0.0], &[1, 1, 1, 3]);
        assert_output(&gated, "dx", &[0.0, 6.0], &[2]);
        assert_output(&lookup, "y", &[3.0, 4.0, 3.0, 4.0], &[2, 2]);
        assert_output(&lookup, "dtable", &[0.0, 0.0, 11.0, 22.0], &[2, 2]);
        assert_output(&unfold, "y", &[1.0, 2.0, 2.0, 3.0], &[1, 2, 2]);
        assert_output(&unfold, "dx", &[1.0, 2.0, 1.0], &[1, 1, 1, 3]);
    }
}

#[test]
fn the_ops_on_images_give_their_outputs_and_gradients() {
    let row = |op, args, values: &[f32]| Case::new(op, args).input("x", values, &[1, 1, 1, values.len()]);
    let ones = |case: Case, len| case.input("dy", &vec![1.0; len], &[1, 1, 1, len]);
    let geometry = json!({"stride": [1, 2], "padding": [0, 1], "output_padding": [0, 1], "dilation": [1, 1], "groups": 1});
    let conv = ones(row("conv_transpose2d", geometry, &[1.0, 2.0]), 4).input(
        "weight",
        &[1.0, 2.0, 3.0],
        &[1, 1, 1, 3],
    );
    let norm = row("batch_norm", json!({"training": true, "momentum": 0.5, "eps": 0}), &[1.0, 3.0]);
    let norm = ones(norm, 2).input("bias", &[5.0], &[1]).input("running_mean", &[0.0], &[1]).input(
        "running_var",
        &[1.0],
        &[1],
    );
    let window = json!({"kernel": [1, 2], "stride": [1, 2], "padding": [0, 1]});
    let [largest, mean] =
        ["max_pool2d", "avg_pool2d"].map(|op| ones(row(op, window.clone(), &[-2.0, -6.0, -4.0]), 2));
    let wider = ones(row("upsample2d", json!({"size": [1, 4], "mode": "bilinear"}), &[0.0, 4.0]), 4);

    for [conv, norm, largest, mean, wider] in results([conv, norm, largest, mean, wider]) {
        for (result, name, expected) in [
            (&conv, "y", &[2.0, 5.0, 4.0, 6.0][..]),
            (&conv, "dweight", &[2.0, 3.0, 3.0]),
            (&norm, "y", &[4.0, 6.0]),
            (&largest, "y", &[-2.0, -4.0]),
            (&largest, "dx", &[1.0, 0.0, 1.0]),
            (&mean, "y", &[-1.0, -5.0]),
            (&wider, "y", &[0.0, 1.0, 3.0, 4.0]),
            (&wider, "dx", &[2.0, 2.0]),
        ] {
            assert_output(result, name, expected, &[1, 1, 1, expected.len()]);
        }
        for (name, expected) in [("running_mean", 1.0), ("running_var", 1.5), ("dbias", 2.0)] {
            assert_output(&norm, name, &[expected], &[1]);
        }
    }
}

#[test]
fn results_have_the_types_that_their_ops_give() {
    let x = || HostTensor::new(&[1.0, 3.0, 3.0].map(bf16::from_f32), &[3]);
    let cases =
        [("sum", json!({"axis": null})), ("argmax", json!({"axis": 0})), ("cast", json!({"to": "F16"}))];
    for [sum, argmax, cast] in results(cases.map(|(op, args)| Case::new(op, args).tensor("x", x()))) {
        assert_eq!(sum.tensors["out.y"].elements::<bf16>().unwrap(), [bf16::from_f32(7.0)]);
        assert_eq!(argmax.tensors["out.y"].elements::<u32>().unwrap(), [1]);
        assert_eq!(cast.tensors["out.y"].elements::<f16>().unwrap(), [1.0, 3.0, 3.0].map(f16::from_f32));
    }
}

#[test]
fn a_refusal_is_a_result_and_leaves_the_next_case_alone() {
    let cases = [
        negation().views(json!({"x": {"shape": [2], "strides": [2], "offset": 0}})),
        Case::new("rms_norm", json!({"axes": 1, "eps": -1})).input("x", &[1.0], &[1]),
        Case::new("gated_gelu", json!({})).input("x", &[1.0], &[1]),
        Case::new("gated_gelu", json!({})).input("x", &[1.0], &[]),
        Case::new("relu", json!({})).input("x", &[1.0], &[1]).input("dy", &[1.0], &[]),
        lookup(&[-1]),
        lookup(&[2]),
        negation(),
    ];
    for [refused @ .., last] in results(cases) {
        for (result, words) in refused.iter().zip(["view of `x`", "eps", "even", "even", "dy", "-1", "id 2"])
        {
            assert!(
                result.metadata["error"].contains(words) && result.tensors.is_empty(),
                "{:?}",
                result.metadata
            );
        }
        assert_output(&last, "y", &[-1.0, 2.0], &[2]);
    }
}

#[test]
fn a_faulty_file_is_an_error_and_loses_no_other_result() {
    let with_x = |op, args| Case::new(op, args).input("x", &[1.0], &[1]);
    let faulty = [
        ("unknown op `fft`", with_x("fft", json!({}))),
        ("the metadata `args`", with_x("neg", json!([]))),
        ("argument `axis` is missing", with_x("softmax", json!({}))),
        ("argument `axis`: invalid", with_x("softmax", json!({"axis": -1}))),
        ("no argument `axes`", with_x("sum", json!({"axes": 0}))),
        ("input `bias` is missing", with_x("add_bias", json!({}))),
        ("no input `wieght`", with_x("rms_norm", json!({"axes": 1, "eps": 0})).input("wieght", &[1.0], &[1])),
        ("no view `y`", negation().views(json!({"y": {"shape": [], "strides": []}}))),
        ("no backward pass", negation().input("dy", &[1.0, 1.0], &[2])),
        (
            "expected the type f64, found f32",
            with_x("add_bias", json!({})).tensor("bias", HostTensor::new(&[1f64], &[1])),
        ),
        ("expected integers", lookup(&[0]).input("ids", &[0.0], &[1])),
        ("found none", Case::new("neg", json!({}))),
    ];
    let folder = tempdir().unwrap();
    let (path, out) = (|name| folder.path().join(name), folder.path().join("out"));
    let good = negation().write(path("good"));
    let check = |words| {
        fails_saying(words, &mut replay("cpu", &out, &[path("faulty"), good.clone()]));
        assert_output(&TensorFile::read(&out.join("good")).unwrap(), "y", &[-1.0, 2.0], &[2]);
        assert!(!out.join("faulty").exists());
        fs::remove_dir_all(&out).unwrap();
    };

    check("faulty");
    let whole = fs::read(&good).unwrap();
    for length in [0, 7, 20, whole.len() - 1] {
        fs::write(path("faulty"), &whole[..length]).unwrap();
        check("not a valid safetensors file");
    }
    for (words, case) in faulty {
        case.write(path("faulty"));
        check(words);
    }
}

#[test]
fn no_result_replaces_a_case_or_another_result() {
    let (folder, other) = (tempdir().unwrap(), tempdir().unwrap());
    let cases = [&folder, &other].map(|folder| negation().write(folder.path().join("case")));
    let before = fs::read(&cases[0]).unwrap();
    fails_saying("would overwrite", &mut replay("cpu", folder.path(), &cases[..1]));
    fails_saying("would overwrite", &mut replay("cpu", &folder.path().join("new/.."), &cases[..1]));
    fails_saying("two cases", &mut replay("cpu", &folder.path().join("out"), &cases));
    fails_saying("cannot make the folder", &mut replay("cpu", &cases[0], &cases[1..]));
    assert_eq!(fs::read(&cases[0]).unwrap(), before);
}

#[test]
fn a_closed_output_costs_no_result() {
    let (folder, out) = (tempdir().unwrap(), tempdir().unwrap());
    let path = |name| folder.path().join(name);
    let cases = [path("missing"), lookup(&[2]).write(path("refused")), negation().write(path("good"))];
    exits_with(1, replay("cpu", out.path(), &cases).stdout(closed_pipe()).stderr(closed_pipe()));
    let result = |name| TensorFile::read(&out.path().join(name)).unwrap();
    assert!(result("refused").metadata.contains_key("error"));
    assert_eq!(result("good").tensors["out.y"].elements::<f32>().unwrap(), [-1.0, 2.0]);
}
