//! The layers of ResNet-50 and of Stable Diffusion, and what stands between them.

use super::{Case, Cases, Method, problem};
use crate::options::Peers;
use crate::targets;

/// Channels, side, outputs, window and stride.
type Layer = [usize; 5];

const RESNET: &[Layer] = &[
    [3, 224, 64, 7, 2],
    [64, 56, 64, 1, 1],
    [64, 56, 64, 3, 1],
    [64, 56, 256, 1, 1],
    [256, 56, 64, 1, 1],
    [256, 56, 128, 1, 1],
    [256, 56, 512, 1, 2],
    [128, 56, 128, 3, 2],
    [128, 28, 128, 3, 1],
    [128, 28, 512, 1, 1],
    [512, 28, 128, 1, 1],
    [512, 28, 256, 1, 1],
    [512, 28, 1024, 1, 2],
    [256, 28, 256, 3, 2],
    [256, 14, 256, 3, 1],
    [256, 14, 1024, 1, 1],
    [1024, 14, 256, 1, 1],
    [1024, 14, 512, 1, 1],
    [1024, 14, 2048, 1, 2],
    [512, 14, 512, 3, 2],
    [512, 7, 512, 3, 1],
    [512, 7, 2048, 1, 1],
    [2048, 7, 512, 1, 1],
];
const UNET: &[Layer] = &[
    [4, 64, 320, 3, 1],
    [320, 64, 320, 3, 1],
    [320, 64, 320, 3, 2],
    [640, 32, 640, 3, 1],
    [1280, 16, 1280, 3, 1],
    [2560, 8, 1280, 3, 1],
    [960, 64, 320, 1, 1],
];
const VAE: &[Layer] =
    &[[512, 64, 512, 3, 1], [256, 256, 256, 3, 1], [128, 512, 128, 3, 1], [128, 512, 3, 3, 1]];
const BATCHES: [(usize, &[Layer]); 4] = [(256, RESNET), (8, RESNET), (8, UNET), (1, VAE)];

/// Of MobileNet and ConvNeXt.
const DEPTHWISE: [[usize; 6]; 3] =
    [[128, 144, 56, 56, 3, 1], [128, 96, 112, 112, 3, 2], [128, 96, 56, 56, 7, 1]];
const RESAMPLED: [(&str, [usize; 4]); 5] = [
    ("max_pool", [128, 64, 112, 112]),
    ("avg_pool", [128, 64, 112, 112]),
    ("global_pool", [1024, 2048, 7, 7]),
    ("upsample_nearest", [2, 256, 256, 256]),
    ("upsample_bilinear", [2, 256, 256, 256]),
];
const NORMALISED: [[usize; 4]; 3] = [[256, 64, 56, 56], [256, 512, 28, 28], [256, 2048, 7, 7]];

impl Cases {
    pub(super) fn add_vision(&mut self) {
        let mut add = |op: &str, shape: &[usize], method, peers, target| {
            self.add(Case::new(problem(op, "bf16", shape), method, peers, Some(target)));
        };
        for (pass, target) in
            [("", targets::CONV), ("_dx", targets::CONV_BACKWARD), ("_dweight", targets::CONV_BACKWARD)]
        {
            for (images, layers) in BATCHES {
                for &[channels, side, outputs, window, stride] in layers {
                    let shape = [images, channels, side, side, outputs, window, stride];
                    add(&format!("conv{pass}"), &shape, Method::Arithmetic, Peers::Eager, target);
                }
            }
            for shape in DEPTHWISE {
                add(
                    &format!("depthwise_conv{pass}"),
                    &shape,
                    Method::Bandwidth,
                    Peers::Eager,
                    targets::WINDOWS,
                );
            }
        }
        for form in ["_nhwc", "_nhwc_backward", "", "_backward"] {
            for (op, shape) in RESAMPLED {
                add(&format!("{op}{form}"), &shape, Method::Bandwidth, Peers::Eager, targets::WINDOWS);
            }
            for shape in NORMALISED {
                add(&format!("batch_norm{form}"), &shape, Method::Bandwidth, Peers::All, targets::BATCH_NORM);
            }
        }
    }
}
