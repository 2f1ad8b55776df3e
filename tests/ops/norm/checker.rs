//! Runs a [`Case`] between guards, and checks every element of every result.

use super::case::{Case, with_norm};
use super::reference::{EPS, Kind, Reference};
use crate::support::{Array, Coverage, Placed, Tolerance};
use warpsmith::*;

/// `W` is the type of the parameters and of their gradients.
pub struct Checker<'a, W> {
    case: &'a Case,
    coverage: &'a Coverage<'a>,
    weight: Option<Operand<W>>,
    bias: Option<Operand<W>>,
}

/// An input, on the host and on the device.
struct Operand<T> {
    array: Array,
    placed: Placed<T>,
}

/// What a backward pass takes from the forward one.
struct Saved<T: Float> {
    input: Placed<T>,
    statistics: NormStatistics<T>,
    reference: Reference,
}

impl<'a, W: Float> Checker<'a, W> {
    pub fn new(case: &'a Case, coverage: &'a Coverage<'a>) -> Self {
        let (bare, shape) =
            (Self { case, coverage, weight: None, bias: None }, case.kind.parameter_shape(&case.shape));
        let weight = case.weight.then(|| bare.operand(&shape, 2, 0.0));
        Self { weight, bias: case.bias.then(|| bare.operand(&shape, 3, 0.0)), ..bare }
    }

    pub fn check<T: Float>(&self) {
        self.backward(self.forward::<T>());
    }

    fn forward<T: Float>(&self) -> Saved<T> {
        let (case, stream, [weight, bias]) = (self.case, self.coverage.stream, self.parameters());
        // With a mean of 0, padding that was counted or centring that was missed would hardly show.
        let x = self.operand::<T>(&case.shape, 1, 0.5);
        let mut y = self.target::<T>(&case.shape, case.in_place.then_some(&x.array));
        let shape = case.kind.statistics_shape(&case.shape);
        let nans = vec![T::Accumulator::from_f64(f64::NAN); shape.iter().product()];
        let unset = || stream.upload(&nans, &shape).unwrap();
        let mut statistics = NormStatistics::new(case.kind.is_centred().then(unset), unset());

        let (input, exact) = if let Some(norm) = case.fused(weight, bias, 0) {
            let residual = self.operand::<T>(&case.shape, 6, 0.0);
            let mut sum = self.target::<T>(&case.shape, case.in_place.then_some(&residual.array));
            self.coverage.run(|| {
                let (x, residual) = (self.input(&x), self.input(&residual));
                norm.forward_saving_into(stream, x, residual, y.view_mut(), sum.view_mut(), &mut statistics)
            });
            let exact = self.dropout(x.array).zip(&residual.array, |x, residual| x + residual);
            self.expect::<T>("sum", sum.read(stream), &exact, 1.0);
            (sum, exact)
        } else {
            self.coverage.run(|| {
                let (x, y) = (self.input(&x), y.view_mut());
                with_norm!(case.kind, weight, bias, |norm| norm.forward_saving_into(
                    stream,
                    x,
                    y,
                    &mut statistics
                ))
            });
            (x.placed, x.array)
        };

        let reference = Reference::new(case.kind, &exact);
        let [weight, bias] = [&self.weight, &self.bias].map(|operand| Some(&operand.as_ref()?.array));
        self.expect::<T>("y", y.read(stream), &reference.y(weight, bias), 1.0);
        self.expect::<T::Accumulator>(
            "rstd",
            Array::download(stream, &statistics.rstd),
            &reference.rstd,
            1.0,
        );
        if let Some(mean) = &statistics.mean {
            self.expect::<T::Accumulator>("mean", Array::download(stream, mean), &reference.mean, 1.0);
        }
        let reference =
            if case.residual.is_some() { reference.restored(&input.read(stream)) } else { reference };
        Saved { input, statistics, reference }
    }

    fn backward<T: Float>(&self, Saved { input, statistics, reference }: Saved<T>) {
        let (case, stream, [weight, bias]) = (self.case, self.coverage.stream, self.parameters());
        let (parameter_shape, keeps) =
            (case.kind.parameter_shape(&case.shape), case.in_place || case.accumulate);
        let dy = self.operand::<T>(&case.shape, 4, 0.0625);
        let dsum =
            case.residual.filter(|residual| residual.dsum).map(|_| self.operand::<T>(&case.shape, 7, 0.0));
        let old_dx = keeps.then_some(&dy.array);
        let old_dresidual = keeps.then(|| &dsum.as_ref().unwrap_or(&dy).array);
        let old_parameter = case.accumulate.then(|| Array::random::<W>(&parameter_shape, 5));

        let [wants_dx, wants_dweight, wants_dbias] = case.gradients;
        let wants_dresidual = case.residual.is_some_and(|residual| residual.dresidual);
        let mut dx = wants_dx.then(|| self.target::<T>(&case.shape, old_dx));
        let mut dresidual = wants_dresidual.then(|| self.target::<T>(&case.shape, old_dresidual));
        let [mut dweight, mut dbias] = [wants_dweight, wants_dbias]
            .map(|wanted| wanted.then(|| self.target::<W>(&parameter_shape, old_parameter.as_ref())));
        self.coverage.run(|| {
            let mut wanted = NormGradientsMut::new();
            wanted = self.gradient(&mut dx).into_iter().fold(wanted, NormGradientsMut::dx);
            wanted = self.gradient(&mut dresidual).into_iter().fold(wanted, NormGradientsMut::dresidual);
            wanted = self.gradient(&mut dweight).into_iter().fold(wanted, NormGradientsMut::dweight);
            wanted = self.gradient(&mut dbias).into_iter().fold(wanted, NormGradientsMut::dbias);
            let (dy, dsum, x) = (self.input(&dy), dsum.as_ref().map(|dsum| self.input(dsum)), input.view());
            match case.fused(weight, bias, 0) {
                Some(norm) => norm.backward_into(stream, dy, dsum, x, &statistics, wanted),
                None => with_norm!(case.kind, weight, bias, |norm| norm.backward_into(
                    stream,
                    dy,
                    x,
                    &statistics,
                    wanted
                )),
            }
        });

        let mut dinput = reference.dx(&dy.array, self.weight.as_ref().map(|weight| &weight.array));
        if let Some(dsum) = &dsum {
            dinput = dinput.zip(&dsum.array, |through_norm, dsum| through_norm + dsum);
        }
        self.expect_gradient("dresidual", dresidual, dinput.clone(), old_dresidual, 2.0);
        self.expect_gradient("dx", dx, self.dropout(dinput), old_dx, 2.0);
        let terms = dy.array.values.len() / parameter_shape.iter().product::<usize>().max(1);
        let (old, scale) = (old_parameter.as_ref(), (terms as f64).sqrt());
        self.expect_gradient("dweight", dweight, reference.dweight(&dy.array), old, scale);
        self.expect_gradient("dbias", dbias, reference.dbias(&dy.array), old, scale);
    }

    fn parameters(&self) -> [Option<View<'_, W>>; 2] {
        [&self.weight, &self.bias].map(|operand| Some(operand.as_ref()?.placed.view()))
    }

    fn dropout(&self, x: Array) -> Array {
        match self.case.residual.and_then(|residual| residual.p) {
            Some(p) => Case::sequence().dropout(p, &x),
            None => x,
        }
    }

    fn operand<T: Float>(&self, shape: &[usize], seed: u64, mean: f64) -> Operand<T> {
        let array = Array::random::<f64>(shape, seed).map(|value| value + mean).rounded::<T>();
        Operand { placed: self.target(shape, Some(&array)), array }
    }

    fn target<T: Float>(&self, shape: &[usize], contents: Option<&Array>) -> Placed<T> {
        match contents {
            Some(contents) => Placed::new(self.coverage.stream, contents, self.case.placement),
            None => Placed::output(self.coverage.stream, shape, self.case.placement),
        }
    }

    fn input<'o, T: Float>(&self, operand: &'o Operand<T>) -> Input<'o, T> {
        if self.case.in_place { InPlace.into() } else { operand.placed.view().into() }
    }

    fn gradient<'o, T: Float>(&self, target: &'o mut Option<Placed<T>>) -> Option<Gradient<'o, T>> {
        let view = target.as_mut()?.view_mut();
        Some(if self.case.accumulate { Accumulate(view).into() } else { view.into() })
    }

    fn expect_gradient<T: Float>(
        &self,
        name: &str,
        got: Option<Placed<T>>,
        new: Array,
        old: Option<&Array>,
        scale: f64,
    ) {
        let Some(got) = got else { return };
        let want = match old {
            Some(old) if self.case.accumulate => new.zip(old, |new, old| new + old),
            _ => new,
        };
        self.expect::<T>(name, got.read(self.coverage.stream), &want, scale);
    }

    fn expect<T: Float>(&self, name: &str, got: Array, want: &Array, scale: f64) {
        let (device, case) = (self.coverage.stream.device(), self.case);
        let context = format!("{name} in {} on {device}, with {} parameters: {case:?}", T::DTYPE, W::DTYPE);
        got.assert_close(want, Tolerance::of::<T>(scale), &context);
    }
}
