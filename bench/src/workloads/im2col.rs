//! Unfolding and folding, for a 3 x 3 window with a padding of 1. The shape is that of the images.

use super::{Workload, workload};
use crate::check::{Checker, Tolerance, samples};
use crate::data::Data;
use anyhow::Result;
use warpsmith::{Float, Tensor, Window, col2im_into, im2col_into};

const TAPS: usize = 9;

fn window() -> Window {
    Window::new([3, 3]).padding([1, 1])
}

fn columns_shape(images: &[usize]) -> [usize; 3] {
    [images[0], images[1] * TAPS, images[2] * images[3]]
}

/// For each element of one plane's columns, the pixel that it stands for, unless that is padding.
fn pixels(height: usize, width: usize) -> impl Iterator<Item = Option<usize>> {
    (0..TAPS * height * width).map(move |index| {
        let (tap, place) = (index / (height * width), index % (height * width));
        let (down, across) =
            ((place / width + tap / 3).checked_sub(1)?, (place % width + tap % 3).checked_sub(1)?);
        (down < height && across < width).then_some(down * width + across)
    })
}

/// Checks some of the `planes`, which are the images' channels.
fn check_planes<T: Float>(
    checker: &mut Checker,
    planes: usize,
    (x, y): &(Tensor<T>, Tensor<T>),
    reference: impl Fn(&[f64]) -> Vec<f64>,
) -> Result<()> {
    let (x, y) = (x.reshape([planes, x.len() / planes])?, y.reshape([planes, y.len() / planes])?);
    samples(planes).into_iter().try_for_each(|plane| {
        let (found, expected) =
            (checker.read(y.select(0, plane)?)?, reference(&checker.read(x.select(0, plane)?)?));
        checker.compare(&format!("y, plane {plane}"), &found, &expected, Tolerance::of::<T>())
    })
}

pub fn unfold<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    let (planes, height, width) = (shape[0] * shape[1], shape[2], shape[3]);
    workload(
        (data.input::<T>(shape)?, data.output::<T>(&columns_shape(shape))?),
        |stream, (x, y)| im2col_into(stream, &*x, window(), y),
        move |checker, operands| {
            check_planes(checker, planes, operands, |image| {
                pixels(height, width).map(|pixel| pixel.map_or(0.0, |pixel| image[pixel])).collect()
            })
        },
    )
}

pub fn fold<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    let (planes, height, width) = (shape[0] * shape[1], shape[2], shape[3]);
    workload(
        (data.input::<T>(&columns_shape(shape))?, data.output::<T>(shape)?),
        |stream, (x, y)| col2im_into(stream, &*x, window(), y),
        move |checker, operands| {
            check_planes(checker, planes, operands, |columns| {
                let mut image = vec![0.0; height * width];
                let terms =
                    pixels(height, width).zip(columns).filter_map(|(pixel, value)| Some((pixel?, value)));
                terms.for_each(|(pixel, value)| image[pixel] += value);
                image
            })
        },
    )
}
