//! One product with all its options, and its check against the f64 reference.

use crate::support::{Array, Coverage, Placed, Placement, Tolerance};
use warpsmith::*;

/// The lines of `a` and of `b` repeat with these periods, so that the reference of a large product is cheap.
/// Both are prime, so no tile is mistaken for another.
const PERIODS: [usize; 2] = [61, 59];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Addend {
    None,
    Whole,
    /// One row for all.
    Row,
    /// What the output holds.
    Output,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// m, n and k.
    pub size: [usize; 3],
    /// The batch axes of `a` and `b`, of one rank.
    pub batches: [&'static [usize]; 2],
    /// Whether each factor's memory has a row for each k.
    pub transposed: [bool; 2],
    pub factors: Placement,
    /// Of all other operands.
    pub results: Placement,
    pub alpha: f64,
    pub addend: Addend,
    pub bias: bool,
    pub activation: Option<Activation>,
    pub saves: bool,
    pub tf32: bool,
    pub batch_invariant: bool,
}

pub const LAYOUTS: [[bool; 2]; 4] = [[false, false], [false, true], [true, false], [true, true]];
const BETA: f64 = -0.75;

pub fn activate(activation: Option<Activation>, x: f64) -> f64 {
    match activation {
        None => x,
        Some(Activation::Relu) => x.max(0.0),
        Some(Activation::Gelu) => 0.5 * x * libm::erfc(-x * 0.5f64.sqrt()),
        Some(Activation::GeluTanh) => {
            0.5 * x * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Some(Activation::Silu) => x / (1.0 + (-x).exp()),
        // The enum is non-exhaustive, so the compiler cannot point out a new activation.
        Some(other) => panic!("{other:?} needs a reference here"),
    }
}

impl Case {
    pub fn plain(size: [usize; 3]) -> Self {
        Self {
            size,
            batches: [&[], &[]],
            transposed: [false; 2],
            factors: Placement::Padded,
            results: Placement::Padded,
            alpha: 0.125,
            addend: Addend::None,
            bias: false,
            activation: None,
            saves: false,
            tf32: false,
            batch_invariant: false,
        }
    }

    /// With every part of the epilogue.
    pub fn fused(self) -> Self {
        Self { addend: Addend::Whole, bias: true, activation: Some(Activation::Relu), saves: true, ..self }
    }

    /// With every part of the epilogue but the addend.
    pub fn activated(self) -> Self {
        Self { addend: Addend::None, activation: Some(Activation::Gelu), ..self.fused() }
    }

    /// The kernels that it would launch, if its operands were aligned.
    pub fn kernels<T: Float, O: Float>(&self, stream: &Stream) -> Vec<&'static str> {
        let plan = stream.plan(|| {
            let ([a, b], [m, n, _]) = ([0, 1].map(|i| stream.zeros::<T>(self.stored_shape(i))), self.size);
            let (a, b, bias) = (a?, b?, stream.zeros::<T>([n])?);
            let (a, b) = self.oriented(a.view(), b.view());
            let mut matmul = Matmul::new()
                .tf32(self.tf32)
                .batch_invariant(self.batch_invariant)
                .accumulate(f64::from(self.addend != Addend::None));
            matmul = if self.bias { matmul.bias(&bias) } else { matmul };
            matmul = self.activation.map_or(matmul, |activation| matmul.activation(activation));
            matmul.forward_into(stream, a, b, &mut stream.zeros::<O>([m, n])?)
        });
        plan.unwrap().kernels().filter(|kernel| kernel.starts_with("matmul")).collect()
    }

    /// With factors of type `T`, and all other operands of type `O`.
    pub fn check<T: Float, O: Float>(&self, coverage: &Coverage) {
        let (stream, [_, n, k], shape) = (coverage.stream, self.size, self.shape());
        let context = format!("{} {} to {} {self:?}", stream.device(), T::DTYPE, O::DTYPE);
        // TF32 holds every f16 exactly.
        let random = if self.tf32 { Array::random::<f16> } else { Array::random::<T> };
        let lines = [0, 1].map(|i| random(&[PERIODS[i], k], i as u64));
        let [a, b] = [0, 1].map(|i| Placed::<T>::new(stream, &self.stored(i, &lines[i]), self.factors));
        let (a, b) = self.oriented(a.view(), b.view());

        let place = |array: &Array| Placed::<O>::new(stream, array, self.results);
        let is_whole = matches!(self.addend, Addend::Whole | Addend::Output);
        let (c, bias) = (
            Array::random::<O>(if is_whole { &shape } else { &shape[shape.len() - 1..] }, 2),
            Array::random::<O>(&[n], 3),
        );
        let (placed_c, placed_bias) = (place(&c), place(&bias));
        let blank = || Placed::<O>::output(stream, &shape, self.results);
        let (mut out, mut saved) =
            (if self.addend == Addend::Output { place(&c) } else { blank() }, self.saves.then(blank));

        let mut matmul =
            Matmul::new().alpha(self.alpha).tf32(self.tf32).batch_invariant(self.batch_invariant);
        matmul = match self.addend {
            Addend::None => matmul,
            Addend::Whole | Addend::Row => matmul.add(BETA, placed_c.view()),
            Addend::Output => matmul.accumulate(BETA),
        };
        matmul = if self.bias { matmul.bias(placed_bias.view()) } else { matmul };
        matmul = self.activation.map_or(matmul, |activation| matmul.activation(activation));
        coverage.run(|| match &mut saved {
            Some(saved) => matmul.forward_saving_into(stream, a, b, out.view_mut(), saved.view_mut()),
            None => matmul.forward_into(stream, a, b, out.view_mut()),
        });

        let mut want = self.product(&lines);
        for (i, value) in want.values.iter_mut().enumerate() {
            *value *= self.alpha;
            *value += if self.addend == Addend::None { 0.0 } else { BETA * c.values[i % c.values.len()] };
            *value += if self.bias { bias.values[i % n] } else { 0.0 };
        }
        let tolerance = Tolerance::of::<O>(1.0 + self.alpha * (k as f64).sqrt());
        if let Some(saved) = saved {
            saved.read(stream).assert_close(&want, tolerance, &format!("pre-activation, {context}"));
        }
        out.read(stream).assert_close(&want.map(|x| activate(self.activation, x)), tolerance, &context);
    }

    fn shape(&self) -> Vec<usize> {
        let batch = self.batches[0].iter().zip(self.batches[1]).map(|(&a, &b)| if a == 1 { b } else { a });
        batch.chain([self.size[0], self.size[1]]).collect()
    }

    fn stored_shape(&self, factor: usize) -> Vec<usize> {
        let (lines, k) = (self.size[factor], self.size[2]);
        [self.batches[factor], &if self.transposed[factor] { [k, lines] } else { [lines, k] }].concat()
    }

    /// A factor as it lies in memory, going round and round its distinct `lines`.
    fn stored(&self, factor: usize, lines: &Array) -> Array {
        let (shape, count, k) = (self.stored_shape(factor), self.size[factor], self.size[2]);
        let value = |i: usize| {
            let (line, step) = if self.transposed[factor] {
                (i / (count * k) * count + i % count, i / count % k)
            } else {
                (i / k, i % k)
            };
            lines.values[line % PERIODS[factor] * k + step]
        };
        Array::new(&shape, (0..shape.iter().product()).map(value).collect())
    }

    fn oriented<'a, T: Float>(&self, a: View<'a, T>, b: View<'a, T>) -> (View<'a, T>, View<'a, T>) {
        (if self.transposed[0] { a.t() } else { a }, if self.transposed[1] { b } else { b.t() })
    }

    fn product(&self, [a, b]: &[Array; 2]) -> Array {
        let (shape, [m, n, k]) = (self.shape(), self.size);
        let mut dots = vec![None; PERIODS[0] * PERIODS[1]];
        let mut dot = |i: usize, j: usize| -> f64 {
            let terms = || (0..k).map(|step| a.values[i * k + step] * b.values[j * k + step]).sum();
            *dots[i * PERIODS[1] + j].get_or_insert_with(terms)
        };
        let (batch, mut values) = (&shape[..shape.len() - 2], Vec::new());
        for matrix in 0..batch.iter().product() {
            let [of_a, of_b] = self.batches.map(|own| {
                let index = |axis: usize| matrix / batch[axis + 1..].iter().product::<usize>() % own[axis];
                (0..own.len()).fold(0, |flat, axis| flat * own[axis] + index(axis))
            });
            for row in 0..m {
                values.extend(
                    (0..n).map(|column| dot((of_a * m + row) % PERIODS[0], (of_b * n + column) % PERIODS[1])),
                );
            }
        }
        Array::new(&shape, values)
    }
}
