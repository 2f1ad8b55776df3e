//! A linear layer with any kind of weight, with or without groups, and its reference.

use super::case::activate;
use crate::support::{Array, Coverage, Placed, PlacedFp8, Placement, Tolerance, random_bits};
use std::collections::BTreeSet;
use warpsmith::*;

/// The most multiplications of a reference. Of a larger result it checks a sample, and that all of it is written.
const MOST_WORK: usize = 1 << 24;

#[derive(Clone, Copy, Debug)]
pub enum Weight {
    /// Of 16 bits, contiguous along k or `by_k`.
    Plain {
        by_k: bool,
    },
    /// Both factors are FP8.
    Fp8([Scaling; 2]),
    Int {
        bits: u32,
        group: Option<usize>,
        zeros: bool,
    },
    /// FP8, beside 16-bit rows.
    OnlyFp8(Scaling),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Plain,
    /// A factor, a bias, an addend and an activation.
    Fused,
    Gated,
}

#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub size: [usize; 3],
    pub weight: Weight,
    pub ending: Ending,
    /// The offsets, in hundredths of the rows.
    pub groups: Option<&'static [usize]>,
    pub is_invariant: bool,
    pub placement: Placement,
}

enum Factor<T> {
    Plain(Placed<T>),
    Fp8(PlacedFp8),
    Quantized(QuantizedWeight<T>),
}

#[derive(Clone, Copy)]
enum FactorView<'a, T> {
    Plain(View<'a, T>),
    Fp8(Fp8View<'a>),
    Quantized(&'a QuantizedWeight<T>),
}

impl<T: Float> Factor<T> {
    fn view(&self) -> FactorView<'_, T> {
        match self {
            Self::Plain(placed) => FactorView::Plain(placed.view()),
            Self::Fp8(placed) => FactorView::Fp8(placed.view()),
            Self::Quantized(weight) => FactorView::Quantized(weight),
        }
    }
}

pub fn int_format(bits: u32, group: Option<usize>, zeros: bool) -> IntFormat {
    let format = if bits == 4 { IntFormat::int4() } else { IntFormat::int8() };
    group.into_iter().fold(format, IntFormat::group).zero_points(zeros)
}

impl Layer {
    pub fn new(size: [usize; 3], weight: Weight) -> Self {
        Self {
            size,
            weight,
            ending: Ending::Plain,
            groups: None,
            is_invariant: false,
            placement: Placement::Dense,
        }
    }

    pub fn offsets(&self) -> Option<Vec<u32>> {
        self.groups.map(|groups| groups.iter().map(|share| (share * self.size[0] / 100) as u32).collect())
    }

    /// That of the weight, with these `sides`.
    fn shape(&self, sides: [usize; 2]) -> Vec<usize> {
        self.groups.map(|offsets| offsets.len() - 1).into_iter().chain(sides).collect()
    }

    fn rows<T: Float>(&self, stream: &Stream) -> (Factor<T>, Array) {
        let shape = [self.size[0], self.size[2]];
        if let Weight::Fp8([scaling, _]) = self.weight {
            return fp8(PlacedFp8::random(stream, &shape, scaling, self.placement, 1));
        }
        let rows = Array::random::<T>(&shape, 1).map(|value| value / 4.0).rounded::<T>();
        (Factor::Plain(Placed::new(stream, &rows, self.placement)), rows)
    }

    /// A weight, and what the tensor cores are to see of it, with k last.
    fn weights<T: Float>(&self, stream: &Stream, seed: u64) -> (Factor<T>, Array) {
        let ([_, n, k], placement) = (self.size, self.placement);
        let (shape, round) = (self.shape([n, k]), |value| T::from_f64(value).to_f64());
        match self.weight {
            Weight::Plain { by_k } => {
                let weights = Array::random::<T>(&shape, seed).map(|value| value / 4.0).rounded::<T>();
                let at = |i: usize| {
                    weights.values[if by_k { i / (n * k) * n * k + i % n * k + i / n % k } else { i }]
                };
                let stored = self.shape(if by_k { [k, n] } else { [n, k] });
                let stored = Array::new(&stored, (0..weights.values.len()).map(at).collect());
                (Factor::Plain(Placed::new(stream, &stored, placement)), weights)
            }
            Weight::Fp8([_, scaling]) => fp8(PlacedFp8::random(stream, &shape, scaling, placement, seed)),
            Weight::OnlyFp8(scaling) => {
                let placed = PlacedFp8::random(stream, &shape, scaling, placement, seed);
                let weights =
                    placed.parts[0].zip(&placed.parts[1], |value, scale| round(value * round(scale)));
                (Factor::Quantized(QuantizedWeight::from_fp8(stream, placed.view()).unwrap()), weights)
            }
            Weight::Int { bits, group, zeros: has_zeros } => {
                let (len, codes) = (group.unwrap_or(k), 1u32 << bits);
                let groups = self.shape([n, k.div_ceil(len)]);
                let [values, zeros] = [(&shape, seed), (&groups, !seed)].map(|(shape, seed)| {
                    Vec::from_iter(random_bits::<u8>(shape, seed).iter().map(|code| code >> (8 - bits)))
                });
                let scales = Array::random::<f32>(&groups, seed)
                    .map(|scale| (1.0 + scale.tanh() / 2.0) / f64::from(codes));
                let scales = scales.rounded::<f32>();
                let weight = |(i, &code): (usize, &u8)| {
                    let group = i / k * k.div_ceil(len) + i % k / len;
                    let zero = if has_zeros { zeros[group].into() } else { f64::from(codes / 2) };
                    round((f64::from(code) - zero) * round(scales.values[group]))
                };
                let weights = Array::new(&shape, values.iter().enumerate().map(weight).collect());
                let [values, zeros] = [(&shape, &values), (&groups, &zeros)]
                    .map(|(shape, codes)| Placed::holding(stream, shape, codes, placement));
                let (scales, format) =
                    (Placed::<f32>::new(stream, &scales, placement), int_format(bits, group, has_zeros));
                let packed = QuantizedWeight::from_codes(
                    stream,
                    values.view(),
                    scales.view(),
                    has_zeros.then(|| zeros.view()),
                    format,
                );
                (Factor::Quantized(packed.unwrap()), weights)
            }
        }
    }

    /// `factors` are the rows, the weight and the gate.
    fn multiply<T: Float>(
        &self,
        stream: &Stream,
        factors: [FactorView<T>; 3],
        offsets: Option<&Tensor<u32>>,
        [bias, addend]: [View<T>; 2],
        y: ViewMut<T>,
    ) -> Result<()> {
        use FactorView::{Fp8, Plain, Quantized};
        let by_k = matches!(self.weight, Weight::Plain { by_k: true });
        let oriented = |weights| if by_k { weights } else { View::t(weights) };
        let grouped = offsets.map(|offsets| GroupedMatmul::new(offsets).batch_invariant(self.is_invariant));
        let gated = GatedMatmul::new(Activation::Silu).batch_invariant(self.is_invariant);
        let gated = grouped.map_or(gated, |grouped| grouped.gated(Activation::Silu));
        let mut matmul = Matmul::new().batch_invariant(self.is_invariant);
        if self.ending == Ending::Fused {
            matmul = matmul.alpha(0.5).bias(bias).add(2.0, addend).activation(Activation::Gelu);
        }
        match (factors, self.ending == Ending::Gated, grouped) {
            ([Plain(a), Plain(b), Plain(gate)], true, _) => {
                gated.forward_into(stream, a, oriented(b), oriented(gate), y)
            }
            ([Plain(a), Quantized(b), Quantized(gate)], true, _) => {
                gated.forward_quantized_into(stream, a, b, gate, y)
            }
            ([Plain(a), Plain(b), _], _, Some(grouped)) => grouped.forward_into(stream, a, oriented(b), y),
            ([Plain(a), Quantized(b), _], _, Some(grouped)) => {
                grouped.forward_quantized_into(stream, a, b, y)
            }
            ([Plain(a), Quantized(b), _], _, None) => matmul.forward_quantized_into(stream, a, b, y),
            ([Fp8(a), Fp8(b), _], false, Some(grouped)) => grouped.forward_fp8_into(stream, a, b, y),
            ([Fp8(a), Fp8(b), _], false, None) => matmul.forward_fp8_into(stream, a, b, y),
            _ => panic!("there is no such call as {self:?}"),
        }
    }

    /// Those that it would launch on dense operands.
    pub fn kernels<T: Float>(&self, stream: &Stream) -> Vec<&'static str> {
        let [m, n, k] = self.size;
        let plan = stream.plan(|| {
            let by_k = matches!(self.weight, Weight::Plain { by_k: true });
            let (a, b) =
                (stream.empty::<T>([m, k])?, stream.empty(self.shape(if by_k { [k, n] } else { [n, k] }))?);
            let (mut y, addend, bias) = (stream.empty([m, n])?, stream.empty([m, n])?, stream.empty([n])?);
            let offsets = self.groups.map(|offsets| stream.empty([offsets.len()])).transpose()?;
            let mut multiply = |a: FactorView<T>, b: FactorView<T>| {
                self.multiply(stream, [a, b, b], offsets.as_ref(), [bias.view(), addend.view()], y.view_mut())
            };
            let (rows, in_fp8) =
                (FactorView::Plain(a.view()), |shape, scaling| stream.allocate_fp8("test", shape, scaling));
            let quantized = match self.weight {
                Weight::Plain { .. } => return multiply(rows, FactorView::Plain(b.view())),
                Weight::Fp8([of_a, of_b]) => {
                    let (a, b) = (in_fp8(a.shape(), of_a)?, in_fp8(b.shape(), of_b)?);
                    return multiply(FactorView::Fp8((&a).into()), FactorView::Fp8((&b).into()));
                }
                Weight::OnlyFp8(scaling) => QuantizedWeight::from_fp8(stream, &in_fp8(b.shape(), scaling)?)?,
                Weight::Int { bits, group, zeros } => {
                    QuantizedWeight::quantize(stream, &b, int_format(bits, group, zeros))?
                }
            };
            multiply(rows, FactorView::Quantized(&quantized))
        });
        plan.unwrap().kernels().collect()
    }

    /// Checks it at each of `sizes` that launches a kernel which the earlier ones have not.
    pub fn check_each_kernel<T: Float>(self, coverage: &Coverage, sizes: &[[usize; 3]]) {
        let mut seen = BTreeSet::new();
        for layer in sizes.iter().map(|&size| Self { size, ..self }) {
            if layer.kernels::<T>(coverage.stream).into_iter().filter(|kernel| seen.insert(*kernel)).count()
                > 0
            {
                layer.check::<T>(coverage);
            }
        }
    }

    /// It returns the result.
    pub fn check<T: Float>(&self, coverage: &Coverage) -> Array {
        let (stream, [m, n, k], is_gated) = (coverage.stream, self.size, self.ending == Ending::Gated);
        let ((a, rows), (b, weights)) = (self.rows::<T>(stream), self.weights::<T>(stream, 2));
        let gate = is_gated.then(|| self.weights::<T>(stream, 3));
        let [bias, addend] = [&[n][..], &[m, n]].map(|shape| Array::random::<T>(shape, 4));
        let terms = [&bias, &addend].map(|term| Placed::<T>::new(stream, term, self.placement));
        let (offsets, mut y) = (self.offsets(), Placed::<T>::output(stream, &[m, n], self.placement));
        let on_device = offsets.as_ref().map(|offsets| stream.upload(offsets, [offsets.len()]).unwrap());
        let factors = [&a, &b, gate.as_ref().map_or(&b, |(gate, _)| gate)].map(Factor::view);
        coverage.run(|| {
            self.multiply(
                stream,
                factors,
                on_device.as_ref(),
                terms.each_ref().map(Placed::view),
                y.view_mut(),
            )
        });

        let want = |index: usize| {
            let (row, column) = (index / n, index % n);
            let holds = |span: &[u32]| (span[0]..span[1]).contains(&(row as u32));
            let Some(group) = offsets.as_ref().map_or(Some(0), |offsets| offsets.windows(2).position(holds))
            else {
                return 0.0;
            };
            let dot = |weights: &Array| -> f64 {
                rows.values[row * k..][..k]
                    .iter()
                    .zip(&weights.values[(group * n + column) * k..])
                    .map(|(a, b)| a * b)
                    .sum()
            };
            match (&gate, self.ending) {
                (Some((_, gates)), _) => dot(&weights) * activate(Some(Activation::Silu), dot(gates)),
                (_, Ending::Plain) => dot(&weights),
                _ => activate(
                    Some(Activation::Gelu),
                    0.5 * dot(&weights) + bias.values[column] + 2.0 * addend.values[index],
                ),
            }
        };
        let (got, context) = (y.read(stream), format!("{self:?} in {} on {}", T::DTYPE, stream.device()));
        assert!(got.values.iter().all(|value| value.is_finite()), "{context}: an element is not written");
        let every = (1 + m * n * k / MOST_WORK..)
            .find(|&every| every == 1 || every % 2 == 1 && n % every != 0)
            .unwrap();
        let sample = |value: &dyn Fn(usize) -> f64| {
            Array::new(&[(m * n).div_ceil(every)], (0..m * n).step_by(every).map(value).collect())
        };
        let mut tolerance = Tolerance::of::<T>(1.0 + k as f64 / 64.0);
        match self.weight {
            // Within a step, Hopper keeps 14 bits of sums whose terms are about 1/16.
            Weight::Fp8(_) => tolerance.absolute += (k as f64).sqrt() / 8192.0,
            // Both products may be rounded, and then theirs.
            Weight::Int { .. } | Weight::OnlyFp8(_) if is_gated => tolerance.relative *= 3.0,
            _ => {}
        }
        sample(&|index| got.values[index]).assert_close(&sample(&want), tolerance, &context);
        got
    }
}

fn fp8<T>(placed: PlacedFp8) -> (Factor<T>, Array) {
    let numbers = placed.parts[0].zip(&placed.parts[1], |value, scale| value * scale);
    (Factor::Fp8(placed), numbers)
}

/// Ragged sizes that reach every tile, from the least work up.
pub fn sizes_for_each_tile() -> Vec<[usize; 3]> {
    let (rows, columns) = (
        [3, 7, 13, 27, 56, 88, 120, 152, 184, 248, 504, 632, 1016, 2040, 4088],
        [56, 120, 184, 248, 376, 504, 760, 1016, 1528, 2040, 3064, 4088],
    );
    let results = rows.iter().flat_map(|&m| columns.map(|n| (m, n)));
    let mut sizes = Vec::from_iter(results.flat_map(|(m, n)| [336, 1152].map(|k| [m, n, k])));
    sizes.push([56, 56, 6016]);
    sizes.sort_by_key(|[m, n, k]| m * n * k);
    sizes
}
