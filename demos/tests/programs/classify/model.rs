//! A tiny random ResNet: its files, and its forward pass in f64.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use std::fs;
use std::path::PathBuf;
use tempfile::{TempDir, tempdir};
use warpsmith_demos::{HostTensor, TensorFile};

pub const CLASSES: usize = 7;
const STEM: usize = 8;
const WIDTHS: [usize; 2] = [8, 12];
const DEPTHS: [usize; 2] = [1, 2];

/// By channel, row and column.
pub type Image = Vec<Vec<Vec<f64>>>;

/// Each parameter is drawn when the first forward pass asks for it.
pub struct Model {
    pub folder: TempDir,
    pub weights: TensorFile,
    config: Value,
    rng: SmallRng,
}

impl Model {
    /// With these `settings` in its config.
    pub fn new(settings: &Value) -> Self {
        let labels = serde_json::Map::from_iter(
            (0..CLASSES).map(|class| (class.to_string(), json!(format!("class {class}")))),
        );
        let mut config = json!({"model_type": "resnet", "embedding_size": STEM, "hidden_sizes": WIDTHS, "depths": DEPTHS, "id2label": labels});
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        let mut model = Self {
            folder: tempdir().unwrap(),
            weights: TensorFile::default(),
            config,
            rng: SmallRng::seed_from_u64(1),
        };
        model.logits(&vec![vec![vec![0.0]]; 3]);
        model.weights.write(&model.file("model.safetensors")).unwrap();
        model.write("config.json", &model.config);
        model.write("preprocessor_config.json", &json!({"do_resize": false}));
        model
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, json: &Value) {
        fs::write(self.file(name), json.to_string()).unwrap();
    }

    pub fn logits(&mut self, image: &Image) -> Vec<f64> {
        let activation =
            if self.config["hidden_act"] == "silu" { |x: f64| x / (1.0 + (-x).exp()) } else { relu };
        let x = map(self.layer("resnet.embedder.embedder", image, [STEM, 7, 2]), activation);
        let mut x: Image = x
            .iter()
            .map(|plane| slide(plane, 3, 2, |taps| taps.iter().fold(f64::MIN, |most, tap| most.max(tap.1))))
            .collect();
        for (stage, (width, depth)) in WIDTHS.into_iter().zip(DEPTHS).enumerate() {
            for index in 0..depth {
                let halves = index == 0 && (stage > 0 || self.config["downsample_in_first_stage"] == true);
                x = map(
                    self.block(
                        &format!("resnet.encoder.stages.{stage}.layers.{index}"),
                        &x,
                        width,
                        1 + usize::from(halves),
                    ),
                    activation,
                );
            }
        }
        let means = Vec::from_iter(
            x.iter().map(|plane| plane.concat()).map(|all| all.iter().sum::<f64>() / all.len() as f64),
        );
        let (weight, bias) = (
            self.get("classifier.1.weight", &[CLASSES, means.len()]),
            self.get("classifier.1.bias", &[CLASSES]),
        );
        weight
            .chunks(means.len())
            .zip(bias)
            .map(|(row, bias)| row.iter().zip(&means).map(|(a, b)| a * b).sum::<f64>() + bias)
            .collect()
    }

    fn block(&mut self, name: &str, x: &Image, width: usize, stride: usize) -> Image {
        let layers = match () {
            () if self.config["layer_type"] == "basic" => vec![[width, 3, stride], [width, 3, 1]],
            () if self.config["downsample_in_bottleneck"] == true => {
                vec![[width / 4, 1, stride], [width / 4, 3, 1], [width, 1, 1]]
            }
            () => vec![[width / 4, 1, 1], [width / 4, 3, stride], [width, 1, 1]],
        };
        let mut y = x.clone();
        for (index, sizes) in layers.into_iter().enumerate() {
            y = self.layer(
                &format!("{name}.layer.{index}"),
                &if index > 0 { map(y, relu) } else { y },
                sizes,
            );
        }
        let is_plain = x.len() == width && stride == 1;
        let shortcut =
            if is_plain { x.clone() } else { self.layer(&format!("{name}.shortcut"), x, [width, 1, stride]) };
        y.iter_mut().zip(&shortcut).for_each(|(plane, other)| add(plane, other));
        y
    }

    fn layer(&mut self, name: &str, x: &Image, [outputs, window, stride]: [usize; 3]) -> Image {
        let weight = self.get(&format!("{name}.convolution.weight"), &[outputs, x.len(), window, window]);
        let [scale, shift, mean, variance] = ["weight", "bias", "running_mean", "running_var"]
            .map(|part| self.get(&format!("{name}.normalization.{part}"), &[outputs]));
        let output = |(k, filter): (usize, &[f64])| {
            let planes = x.iter().zip(filter.chunks(window * window));
            let mut parts = planes.map(|(plane, weights)| {
                slide(plane, window, stride, |taps| taps.iter().map(|&(tap, x)| weights[tap] * x).sum())
            });
            let mut sums = parts.next().unwrap();
            parts.for_each(|part| add(&mut sums, &part));
            map(vec![sums], |sum| (sum - mean[k]) / (variance[k] + 1e-5).sqrt() * scale[k] + shift[k])
                .remove(0)
        };
        weight.chunks(weight.len() / outputs).enumerate().map(output).collect()
    }

    fn get(&mut self, name: &str, shape: &[usize]) -> Vec<f64> {
        let spread = 2.0 / (shape[1..].iter().product::<usize>() as f32).sqrt();
        let range = if name.ends_with("_var") { 1.0..3.0 } else { -spread..spread };
        let tensor = self.weights.tensors.entry(name.into()).or_insert_with(|| {
            HostTensor::new(
                &Vec::from_iter(
                    (0..shape.iter().product()).map(|_: usize| self.rng.random_range(range.clone())),
                ),
                shape,
            )
        });
        tensor.to_f32().unwrap().into_iter().map(f64::from).collect()
    }
}

fn relu(x: f64) -> f64 {
    x.max(0.0)
}

fn map(mut image: Image, f: impl Fn(f64) -> f64) -> Image {
    image.iter_mut().flatten().flatten().for_each(|x| *x = f(*x));
    image
}

fn add(plane: &mut [Vec<f64>], other: &[Vec<f64>]) {
    plane.iter_mut().flatten().zip(other.iter().flatten()).for_each(|(x, other)| *x += other);
}

/// Shows `f` the taps of each window that lie in the `plane`, and their pixels. The padding is half the window.
fn slide(
    plane: &[Vec<f64>],
    window: usize,
    stride: usize,
    f: impl Fn(&[(usize, f64)]) -> f64,
) -> Vec<Vec<f64>> {
    let at = |y: usize, x: usize| {
        let pixel = |tap: usize| {
            plane
                .get((y + tap / window).checked_sub(window / 2)?)?
                .get((x + tap % window).checked_sub(window / 2)?)
        };
        f(&Vec::from_iter((0..window * window).filter_map(|tap: usize| Some((tap, *pixel(tap)?)))))
    };
    (0..plane.len())
        .step_by(stride)
        .map(|y| (0..plane[0].len()).step_by(stride).map(|x| at(y, x)).collect())
        .collect()
}
