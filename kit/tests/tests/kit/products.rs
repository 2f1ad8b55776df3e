use std::collections::BTreeSet;
use warpsmith::kit::blocks::divisor::ShortDivisor;
use warpsmith::kit::blocks::element::Type;
use warpsmith::kit::blocks::gemm::{epilogue, hopper, portable};
use warpsmith::kit::blocks::tile::{PATCH_ROWS, specialized};
use warpsmith::*;
use warpsmith_kit_tests::products::*;
use warpsmith_testing::*;

const STEP: f64 = 0.25;

/// `batch` products of `[m, k]` and one `[n, k]`, transposed. The factors are stored transposed, or not.
#[derive(Clone, Copy, Debug)]
struct Case {
    is_layered: bool,
    batch: usize,
    size: [usize; 3],
    transposed: [bool; 2],
    placement: Placement,
}

/// A matrix whose lines repeat with a prime `period`, so that the reference of a large product is cheap.
struct Factor {
    distinct: Array,
    period: usize,
}

impl Factor {
    fn new<T: Float>(period: usize, k: usize) -> Self {
        Self { distinct: Array::random::<T>(&[period, k], period as u64), period }
    }

    fn line(&self, index: usize) -> &[f64] {
        let k = self.distinct.shape[1];
        &self.distinct.values[index % self.period * k..][..k]
    }

    /// `[batch, lines, k]`, or with its last two axes swapped.
    fn stored(&self, [batch, lines]: [usize; 2], transposed: bool) -> Array {
        let k = self.distinct.shape[1];
        let value = |i: usize| match transposed {
            true => self.line(i / (k * lines) * lines + i % lines)[i / lines % k],
            false => self.line(i / k)[i % k],
        };
        let shape = if transposed { [batch, k, lines] } else { [batch, lines, k] };
        Array::new(&shape, (0..batch * lines * k).map(value).collect())
    }

    /// The product of any of its lines with any of `other`'s.
    fn times(&self, other: &Self) -> impl Fn(usize, usize) -> f64 + use<> {
        let dot = |i: usize| self.line(i / other.period).iter().zip(other.line(i)).map(|(a, b)| a * b).sum();
        let (periods, dots) =
            ([self.period, other.period], Vec::<f64>::from_iter((0..self.period * other.period).map(dot)));
        move |row, column| dots[row % periods[0] * periods[1] + column % periods[1]]
    }
}

impl Case {
    fn call<T: Float>(
        &self,
        stream: &Stream,
        [a, b, by_column, shift, d]: [View<T>; 5],
        by_row: View<T::Accumulator>,
        outputs: (ViewMut<T>, ViewMut<T>),
    ) -> Result<()> {
        let factors =
            (if self.transposed[0] { a.t() } else { a }, if self.transposed[1] { b } else { b.t() });
        match self.is_layered {
            true => matmul_map(stream, &LAYERED, factors, (shift, InPlace, by_row, d), [STEP], outputs),
            false => matmul_map(stream, &AFFINE, factors, (by_row, by_column, shift), [STEP], outputs),
        }
    }

    /// The entries that it would launch, if its operands were dense.
    fn kernels<T: Float>(&self, stream: &Stream) -> Vec<&'static str> {
        let ([m, n, k], batch) = (self.size, self.batch);
        let factor = |batch, lines, transposed| {
            stream.empty::<T>(if transposed { [batch, k, lines] } else { [batch, lines, k] })
        };
        let plan = stream.plan(|| {
            let (a, b) = (factor(batch, m, self.transposed[0])?, factor(1, n, self.transposed[1])?);
            let (vector, d, by_row) =
                (stream.empty([n])?, stream.empty([batch, m, n])?, stream.empty([batch, m])?);
            let (mut y, mut saved) = (stream.empty(d.shape())?, stream.empty(d.shape())?);
            let inputs = [&a, &b, &vector, &vector, &d].map(Tensor::view);
            self.call::<T>(stream, inputs, by_row.view(), (y.view_mut(), saved.view_mut()))
        });
        plan.unwrap().kernels().collect()
    }

    fn check<T: Float>(&self, coverage: &Coverage) {
        let (stream, [m, n, k], batch) = (coverage.stream, self.size, self.batch);
        let ([a, b], shape) = ([61, 59].map(|period| Factor::new::<T>(period, k)), [batch, m, n]);
        let [by_column, shift, c, d] = [(&[n][..], 1), (&[n], 2), (&shape, 3), (&shape, 4)]
            .map(|(shape, seed)| Array::random::<T>(shape, seed));
        let by_row = Array::random::<T::Accumulator>(&[batch, m], 5);
        let stored = [a.stored([batch, m], self.transposed[0]), b.stored([1, n], self.transposed[1])];
        let place = |array| Placed::<T>::new(stream, array, self.placement);
        let (inputs, mut y) = ([&stored[0], &stored[1], &by_column, &shift, &d].map(place), place(&c));
        let (placed_by_row, mut saved) =
            (Placed::new(stream, &by_row, self.placement), Placed::output(stream, &shape, self.placement));
        let inputs = inputs.each_ref().map(Placed::view);
        coverage
            .run(|| self.call::<T>(stream, inputs, placed_by_row.view(), (y.view_mut(), saved.view_mut())));

        let product = a.times(&b);
        let outputs = |i: usize| {
            let (sum, by_row, shift) = (product(i / n, i % n), by_row.values[i / n], shift.values[i % n]);
            match self.is_layered {
                true => [sum * by_row + c.values[i] * d.values[i] + shift, sum * STEP - d.values[i]],
                false => [sum * by_row * by_column.values[i % n] + shift, sum * STEP],
            }
        };
        for (output, found) in [y, saved].iter().enumerate() {
            let want = Array::new(&shape, (0..batch * m * n).map(|i| outputs(i)[output]).collect());
            let context = format!("y{output} on {}, {}, {self:?}", stream.device(), T::DTYPE);
            found.read(stream).assert_close(&want, Tolerance::of::<T>(16.0 * (k as f64).sqrt()), &context);
        }
    }
}

/// Checks each entry on the smallest of many ragged sizes that this device gives it.
fn check_each_kernel<T: Float>(coverage: &Coverage, is_layered: bool) {
    let sides = [56, 120, 184, 248, 504, 1016, 1528, 2040];
    let mut sizes = Vec::from_iter(sides.iter().flat_map(|&n| sides.map(|m| [m, n, 328])));
    sizes.sort_by_key(|[m, n, _]| m * n);
    sizes.extend([
        [9, 56, 40],
        [9, 56, 6000],
        [248, 504, 2040],
        [120, 376, 2040],
        [2040, 2040, 1000],
        [2040, 2040, 2040],
        [2040, 1528, 2040],
    ]);
    let mut seen = BTreeSet::new();
    for transposed in [[false, false], [false, true], [true, false], [true, true]] {
        // One column less leaves rows that are not aligned.
        for size in sizes.iter().flat_map(|&[m, n, k]| [[m, n, k], [m, n - 1, k]]) {
            let case = Case { is_layered, batch: 1, size, transposed, placement: Placement::Dense };
            let own = case
                .kernels::<T>(coverage.stream)
                .into_iter()
                .rfind(|kernel| ["affine", "layered"].iter().any(|name| kernel.starts_with(name)));
            if seen.insert(own) {
                case.check::<T>(coverage);
            }
        }
    }
}

#[test]
fn every_kernel_of_a_formula_of_vectors() {
    cover_on_each_device(&AFFINE, |coverage| for_each_float!(check_each_kernel(coverage, false)));
}

#[test]
fn every_kernel_of_a_formula_of_matrices() {
    cover_on_each_device(&LAYERED, |coverage| for_each_float!(check_each_kernel(coverage, true)));
}

#[test]
fn a_formula_takes_batches_in_any_layout() {
    fn check<T: Float>(coverage: &Coverage, is_layered: bool) {
        for (placement, transposed) in
            Placement::ALL.into_iter().zip([[false; 2], [true; 2]].into_iter().cycle())
        {
            for (batch, size) in [(2, [24, 40, 24]), (3, [1, 1, 5]), (2, [0, 8, 8])] {
                Case { is_layered, batch, size, transposed, placement }.check::<T>(coverage);
            }
        }
    }
    for stream in streams() {
        for is_layered in [false, true] {
            for_each_float!(check(&Coverage::new(&stream), is_layered));
        }
    }
}

#[test]
fn what_does_not_fit_the_product_is_refused_by_name() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let zeros = |shape: &[usize]| stream.zeros::<f16>(shape).unwrap();
    let (a, b, by_row, vector) = (zeros(&[2, 3]), zeros(&[3, 4]), stream.zeros::<f32>([2])?, zeros(&[4]));
    let (mut y, mut saved) = (zeros(&[2, 4]), zeros(&[2, 4]));
    let refused = |result, operand| assert_refused::<()>(result, "affine", operand);
    let inputs = (&by_row, &vector, &vector);
    refused(matmul_map(&stream, &AFFINE, (&a, &a), inputs, [STEP], (&mut y, &mut saved)), "b");
    refused(matmul_map(&stream, &AFFINE, (&a, &b), inputs, [], (&mut y, &mut saved)), "scalars");
    refused(matmul_map(&stream, &AFFINE, (&a, &b), inputs, [STEP], (&mut y, &mut zeros(&[4, 2]))), "y1");
    let mut with = |inputs: (&Tensor<f32>, &Tensor<f16>, &Tensor<f16>)| {
        matmul_map(&stream, &AFFINE, (&a, &b), inputs, [STEP], (&mut y, &mut saved))
    };
    refused(with((&stream.zeros([4])?, &vector, &vector)), "by_row");
    refused(with((&by_row, &vector, &zeros(&[2]))), "shift");
    Ok(())
}

/// `y = x @ weights[expert].t()` for each tile of rows in `routing`. All are dense and aligned.
fn experts(
    stream: &Stream,
    x: View<f16>,
    weights: View<f16>,
    routing: View<u32>,
    y: ViewMut<f16>,
) -> Result<()> {
    let ([m, k], n) = ([x.shape()[0], x.shape()[1]], weights.shape()[1]);
    let (x, weights, y) =
        (x.reshape([1, 1, m, k])?, weights.reshape([1, weights.shape()[0], n, k])?, y.reshape([1, 1, m, n])?);
    stream.call("experts", |call| {
        let (x, weights, y) = (call.input("x", x)?, call.input("weights", weights)?, call.output("y", y)?);
        let (across, steps) = (ShortDivisor::of(n.div_ceil(SIDE as usize)), k.div_ceil(64) as u32);
        let schedule = Experts { routing: call.input("routing", routing)?.pointer(), across, steps };
        let epilogue = epilogue::Args::new(y.matrix(y.dtype), [m, n]);
        if call.capabilities().admit(specialized::BOUNDS, specialized::SHARED_BYTES) {
            let map = |operand: &kit::Operand, rows| call.tensor_map(&operand.tensor_layout(rows));
            let ([x_last, last], out) = ([m, n].map(|size| size as u32 % SIDE), map(&y, PATCH_ROWS)?);
            let maps =
                [map(&x, SIDE)?, map(&x, x_last)?, map(&weights, SIDE)?, map(&weights, last)?, out, out];
            let [a, b] = [m, n].map(|size| hopper::Dense {
                size: size as u32,
                lines: SIDE,
                batch_steps: [0, 1],
                transposed: false,
                streams: false,
                is_ready: false,
            });
            let args = HopperArgs { maps, a, b, schedule, streams_results: false, epilogue };
            // SAFETY: the maps keep to the operands, and each tile is one piece of work.
            unsafe { call.launch(EXPERTS_ON_HOPPER, specialized::geometry(2), &args) }
        } else {
            let dense = |factor: kit::Operand, lines| portable::Dense {
                start: factor.pointer(),
                strides: [0, lines * k, k],
                lines,
            };
            let args =
                PortableArgs { a: dense(x, m), b: dense(weights, n), k, stages: 3, schedule, epilogue };
            let geometry =
                PORTABLE_TILE.geometry(Type::F16, (m as u32).div_ceil(SIDE) * across.divisor, args.stages);
            // SAFETY: the tests route only to experts that exist, and each tile is one piece of work.
            unsafe { call.launch(EXPERTS, geometry, &args) }
        }
    })
}

#[test]
fn a_schedule_follows_what_the_previous_kernel_left() -> Result<()> {
    let ([m, n, k], [x, weights]) = ([500, 136, 72], [61, 59].map(|period| Factor::new::<f16>(period, 72)));
    let product = x.times(&weights);
    for stream in streams() {
        let x = stream.upload(&x.stored([1, m], false).elements(), [m, k])?;
        let weights = stream.upload(&weights.stored([3, n], false).elements(), [3, n, k])?;
        for routing in [[4, 2, 0, 2, 1], [1, 1, 0, 0, 0], [0; 5]] {
            let (uploaded, mut y) = (stream.upload(&routing, [5])?, stream.zeros([m, n])?);
            experts(&stream, x.view(), weights.view(), copy(&stream, &uploaded)?.view(), y.view_mut())?;
            let want = |i: usize| match i / n / SIDE as usize {
                tile if tile < routing[0] as usize => product(i / n, routing[1 + tile] as usize * n + i % n),
                _ => 0.0,
            };
            let want = Array::new(&[m, n], (0..m * n).map(want).collect());
            Array::download(&stream, &y).assert_close(
                &want,
                Tolerance::of::<f16>(8.0),
                &format!("{routing:?}"),
            );
        }
    }
    Ok(())
}
