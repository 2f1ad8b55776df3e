//! Pooling and upsampling.

use crate::support::{
    Array, CHANNELS_LAST, Coverage, Families, Placed, Placement, Tolerance, any_image_placement,
    assert_ends_in, assert_refused, cover_on_each_device, for_each_float, huge, huge_batch_ending_in,
    lone_sample, seeded, streams, target,
};
use proptest::array::uniform;
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

pub const FAMILIES: &[&str] =
    &["resample", "resample_backward", "max_pool", "max_pool_taps", "max_pool_backward"];

/// Along one axis.
#[derive(Clone, Copy, Debug)]
struct Slide {
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Max { slides: [Slide; 2], ceil_mode: bool },
    Average { slides: [Slide; 2], ceil_mode: bool, counts_padding: bool },
    Adaptive([usize; 2]),
    Nearest([usize; 2]),
    Bilinear([usize; 2], bool),
}

fn window(slides: [Slide; 2]) -> Window {
    let of = |field: fn(Slide) -> usize| slides.map(field);
    Window::new(of(|it| it.kernel))
        .stride(of(|it| it.stride))
        .padding(of(|it| it.padding))
        .dilation(of(|it| it.dilation))
}

impl Slide {
    /// Each window's pixels, and their weights in a mean.
    fn taps(self, size: usize, ceil_mode: bool, counts_padding: bool) -> Vec<Vec<(usize, f64)>> {
        let room = size + 2 * self.padding - ((self.kernel - 1) * self.dilation + 1);
        let last = if ceil_mode { room.div_ceil(self.stride) } else { room / self.stride };
        let starts = (0..=last)
            .map(|window| window * self.stride)
            .filter(|&start| start <= room || start < size + self.padding);
        let taps = |start: usize| {
            let padded = (0..self.kernel)
                .map(|tap| start + tap * self.dilation)
                .filter(|&pixel| pixel < size + 2 * self.padding);
            let pixels = Vec::from_iter(
                padded
                    .clone()
                    .filter_map(|pixel| pixel.checked_sub(self.padding))
                    .filter(|&pixel| pixel < size),
            );
            let count = if counts_padding { padded.count() } else { pixels.len() };
            pixels.into_iter().map(|pixel| (pixel, 1.0 / count as f64)).collect()
        };
        starts.map(taps).collect()
    }
}

impl Kind {
    /// For each output along an `axis` of `size`, its pixels and their weights.
    fn taps(self, axis: usize, size: usize) -> Vec<Vec<(usize, f64)>> {
        let each = |outputs: [usize; 2], taps: &dyn Fn(usize, usize) -> Vec<(usize, f64)>| {
            (0..outputs[axis]).map(|i| taps(i, outputs[axis])).collect()
        };
        match self {
            Self::Max { slides, ceil_mode } => slides[axis].taps(size, ceil_mode, false),
            Self::Average { slides, ceil_mode, counts_padding } => {
                slides[axis].taps(size, ceil_mode, counts_padding)
            }
            Self::Adaptive(outputs) => each(outputs, &|i, outputs| {
                let pixels = i * size / outputs..((i + 1) * size).div_ceil(outputs);
                pixels.clone().map(|pixel| (pixel, 1.0 / pixels.len() as f64)).collect()
            }),
            Self::Nearest(outputs) => each(outputs, &|i, outputs| {
                vec![(((i as f32 * (size as f32 / outputs as f32)) as usize).min(size - 1), 1.0)]
            }),
            Self::Bilinear(outputs, aligns) => each(outputs, &|i, outputs| {
                let [i, size_f, outputs] = [i, size, outputs].map(|number| number as f64);
                let place = if aligns {
                    i * (size_f - 1.0) / (outputs - 1.0).max(1.0)
                } else {
                    ((i + 0.5) * size_f / outputs - 0.5).max(0.0)
                };
                vec![
                    (place as usize, 1.0 - place.fract()),
                    ((place as usize + 1).min(size - 1), place.fract()),
                ]
            }),
        }
    }

    fn run<T: Float>(
        self,
        stream: &Stream,
        [x, dy]: [View<T>; 2],
        y: ViewMut<T>,
        dx: Gradient<T>,
    ) -> Result<()> {
        let (pool, upsample) = match self {
            Self::Max { slides, ceil_mode } => {
                let pool = MaxPool::new(window(slides)).ceil_mode(ceil_mode);
                return pool.forward_into(stream, x, y).and_then(|()| pool.backward_into(stream, dy, x, dx));
            }
            Self::Average { slides, ceil_mode, counts_padding } => {
                (Some(AvgPool::new(window(slides)).ceil_mode(ceil_mode).count_padding(counts_padding)), None)
            }
            Self::Adaptive(size) => (Some(AvgPool::adaptive(size)), None),
            Self::Nearest(size) => (None, Some(Upsample::nearest(size))),
            Self::Bilinear(size, aligns) => (None, Some(Upsample::bilinear(size).align_corners(aligns))),
        };
        match (pool, upsample) {
            (Some(op), _) => op.forward_into(stream, x, y).and_then(|()| op.backward_into(stream, dy, dx)),
            (_, op) => op
                .unwrap()
                .forward_into(stream, x, y)
                .and_then(|()| op.unwrap().backward_into(stream, dy, dx)),
        }
    }

    /// Both passes, where the second `adds` to `x`. It returns `y` and `dx`.
    fn check<T: Float>(
        self,
        coverage: &Coverage,
        shape: [usize; 4],
        placement: Placement,
        adds: bool,
    ) -> [Vec<f64>; 2] {
        let (stream, [down, across]) = (coverage.stream, [0, 1].map(|axis| self.taps(axis, shape[2 + axis])));
        // With few values, a maximum has ties.
        let x = Array::random::<T>(&shape, 1).map(|value| (2.0 * value).round() - 3.0);
        let dy = Array::random::<T>(&[shape[0], shape[1], down.len(), across.len()], 2);
        let [placed_x, placed_dy, mut dx] =
            [&x, &dy, &x].map(|array| Placed::<T>::new(stream, array, placement));
        let mut y = Placed::<T>::output(stream, &dy.shape, placement);
        coverage.run(|| {
            self.run(stream, [placed_x.view(), placed_dy.view()], y.view_mut(), target(&mut dx, adds))
        });

        let (mut want_y, mut want_dx) = (dy.map(|_| 0.0), x.map(|old| if adds { old } else { 0.0 }));
        for (index, y) in want_y.values.iter_mut().enumerate() {
            let (plane, rows, columns) = (
                index / across.len() / down.len(),
                &down[index / across.len() % down.len()],
                &across[index % across.len()],
            );
            let in_row = |&(row, a): &(usize, f64)| {
                columns.iter().map(move |(column, b)| ((plane * shape[2] + row) * shape[3] + column, a * b))
            };
            let mut taps = Vec::from_iter(rows.iter().flat_map(in_row));
            if let Self::Max { .. } = self {
                let first = taps.iter().rev().max_by(|a, b| x.values[a.0].total_cmp(&x.values[b.0]));
                taps = Vec::from_iter(first.map(|&(pixel, _)| (pixel, 1.0)));
            }
            for (pixel, weight) in taps {
                *y += weight * x.values[pixel];
                want_dx.values[pixel] += weight * dy.values[index];
            }
        }
        let (found, context) = (
            [y.read(stream), dx.read(stream)],
            format!("{self:?} of {shape:?}, {placement:?}, {} on {}", T::DTYPE, stream.device()),
        );
        found[0].assert_close(&want_y, Tolerance::of::<T>(4.0), &context);
        found[1].assert_close(&want_dx, Tolerance::of::<T>(4.0), &format!("dx of {context}"));
        found.map(|array| array.values)
    }
}

const RESNET: [Slide; 2] = [Slide { kernel: 3, stride: 2, padding: 1, dilation: 1 }; 2];
const VAST: [Slide; 2] = [Slide { kernel: 17, stride: 2, padding: 0, dilation: 1 }; 2];

#[test]
fn every_kernel_matches_the_reference_with_the_same_bits_in_each_layout() {
    fn check<T: Float>(coverage: &Coverage) {
        let kinds = [
            Kind::Max { slides: RESNET, ceil_mode: false },
            Kind::Max { slides: VAST, ceil_mode: true },
            Kind::Average { slides: RESNET, ceil_mode: true, counts_padding: true },
            Kind::Adaptive([1, 1]),
            Kind::Adaptive([4, 3]),
            Kind::Nearest([23, 40]),
            Kind::Bilinear([36, 13], false),
            Kind::Bilinear([5, 90], true),
        ];
        for kind in kinds {
            let [last, dense] = [CHANNELS_LAST, Placement::Dense]
                .map(|placement| kind.check::<T>(coverage, [2, 8, 18, 20], placement, false));
            assert!(last == dense, "{kind:?}");
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| for_each_float!(check(coverage)));
}

fn any_kind() -> impl Strategy<Value = Kind> {
    let slides = || {
        let slide = |(kernel, stride, padding, dilation): (usize, _, usize, _)| Slide {
            kernel,
            stride,
            padding: padding.min(kernel / 2),
            dilation,
        };
        uniform((1..6usize, 1..5usize, 0..3usize, select(&[1, 1, 2][..])).prop_map(slide))
    };
    let size = || uniform(1..30usize);
    prop_oneof![
        (slides(), any::<bool>()).prop_map(|(slides, ceil_mode)| Kind::Max { slides, ceil_mode }),
        (slides(), any::<[bool; 2]>()).prop_map(|(slides, [ceil_mode, counts_padding])| Kind::Average {
            slides,
            ceil_mode,
            counts_padding
        }),
        size().prop_map(Kind::Adaptive),
        size().prop_map(Kind::Nearest),
        (size(), any::<bool>()).prop_map(|(size, aligns)| Kind::Bilinear(size, aligns)),
    ]
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn any_resampling_matches_the_reference(
        kind in any_kind(),
        planes in select(&[[1, 1], [1, 20], [4, 4], [3, 5], [9, 4], [0, 4]][..]),
        size in uniform::<_, 2>(1..20usize),
        placement in any_image_placement(),
        adds: bool,
    ) {
        let least = |axis: usize| match kind {
            Kind::Max { slides, .. } | Kind::Average { slides, .. } => slides[axis].kernel * slides[axis].dilation,
            _ => 1,
        };
        for stream in streams() {
            kind.check::<f32>(&Coverage::new(&stream), [planes[0], planes[1], size[0].max(least(0)), size[1].max(least(1))], placement, adds);
        }
    }
}

#[test]
fn the_nearest_pixel_is_the_one_that_f32_finds() {
    let differs = |&(pixels, outputs): &(usize, usize)| {
        let exact = (0..outputs).map(|i| i * pixels / outputs);
        !exact.eq(Kind::Nearest([outputs; 2]).taps(0, pixels).iter().map(|taps| taps[0].0))
    };
    let sizes = Vec::from_iter(
        (2..40).flat_map(|pixels| (2..90).map(move |outputs| (pixels, outputs))).filter(differs).take(8),
    );
    assert_eq!(sizes.len(), 8);
    for (stream, (pixels, outputs)) in
        streams().iter().flat_map(|stream| sizes.iter().map(move |&sizes| (stream, sizes)))
    {
        Kind::Nearest([1, outputs]).check::<f32>(
            &Coverage::new(stream),
            [1, 1, 1, pixels],
            Placement::Dense,
            false,
        );
    }
}

#[test]
fn a_nan_is_the_largest_and_an_infinity_stays_in_its_window() -> Result<()> {
    for stream in streams() {
        let (infinity, halves) = (f32::INFINITY, Window::new([1, 2]).stride([1, 2]));
        let x = stream
            .upload(&[f32::NAN, infinity, -infinity, -infinity, infinity, 1.0, 2.0, 4.0], [1, 1, 1, 8])?;
        let (y, dy) = (
            stream.download(&MaxPool::new(halves).forward(&stream, &x)?)?,
            stream.upload(&[1.0, 2.0, infinity, 4.0], [1, 1, 1, 4])?,
        );
        assert!(y[0].is_nan() && y[1..] == [-infinity, infinity, 4.0]);
        assert_eq!(
            stream.download(&MaxPool::new(halves).backward(&stream, &dy, &x)?)?,
            [1.0, 0.0, 2.0, 0.0, infinity, 0.0, 0.0, 4.0]
        );
        assert_eq!(
            stream.download(&AvgPool::new(halves).forward(&stream, &x)?)?[1..],
            [-infinity, infinity, 3.0]
        );
        assert_eq!(
            stream.download(&AvgPool::new(halves).backward(&stream, &dy, [1, 8])?)?[3..],
            [1.0, infinity, infinity, 2.0, 2.0]
        );
    }
    Ok(())
}

#[test]
fn the_mean_of_equal_pixels_is_exact() -> Result<()> {
    for (stream, side) in streams().iter().flat_map(|stream| [3, 7, 41].map(|side| (stream, side))) {
        let x = stream.upload(&vec![3.0f32; side * side], [1, 1, side, side])?;
        assert_eq!(stream.download(&AvgPool::adaptive([1, 1]).forward(stream, &x)?)?, [3.0]);
    }
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (x, window) = (stream.zeros::<f32>([1, 2, 4, 4])?, Window::new([3, 3]));
    assert_refused(MaxPool::new(Window::new([5, 1])).forward(&stream, &x), "max_pool", "window");
    assert_refused(MaxPool::new(window.padding([2, 0])).forward(&stream, &x), "max_pool", "padding");
    assert_refused(MaxPool::new(window).backward(&stream, &x, &x), "max_pool_backward", "dy");
    assert_refused(AvgPool::new(window.stride([0, 1])).forward(&stream, &x), "avg_pool", "stride");
    assert_refused(AvgPool::adaptive([0, 1]).forward(&stream, &x), "avg_pool", "size");
    assert_refused(AvgPool::new(window).forward(&stream, x.select(0, 0)?), "avg_pool", "x");
    assert_refused(
        Upsample::nearest([8, 8]).align_corners(true).forward(&stream, &x),
        "upsample",
        "align_corners",
    );
    assert_refused(Upsample::bilinear([8, 8]).forward(&stream, x.slice(2, ..0)?), "upsample", "image");
    assert_refused(Upsample::bilinear([8, 8]).backward(&stream, &x, [2, 2]), "upsample_backward", "dy");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn huge_batch_gives_its_last_image_as_that_image_alone() {
    huge(|stream| {
        let (sample, pool) = (lone_sample(stream, &[1, 64, 64]), MaxPool::new(window(RESNET)));
        let [dx, want] = [&huge_batch_ending_in(stream, &sample), &sample]
            .map(|x| pool.backward(stream, &pool.forward(stream, x).unwrap(), x).unwrap());
        assert_ends_in(stream, &dx, &want);
    });
}
