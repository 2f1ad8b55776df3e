//! One call of any norm, forward and backward, checked element by element.

use super::reference::{EPS, Kind, Reference};
use crate::support::{Array, Coverage, Placed, Placement, Tolerance, bits};
use warpsmith::*;

/// Evaluates `$body` with `$norm` bound to the builder of a [`Kind`], which has an optional weight and bias.
macro_rules! with_norm {
    ($kind:expr, $weight:expr, $bias:expr, |$norm:ident| $body:expr) => {
        match $kind {
            Kind::Rms { axes } => with_norm!(@ RmsNorm::new(EPS).axes(axes), $weight, $bias, $norm, $body),
            Kind::Layer { axes } => with_norm!(@ LayerNorm::new(EPS).axes(axes), $weight, $bias, $norm, $body),
            Kind::Group { groups } => with_norm!(@ GroupNorm::new(groups, EPS), $weight, $bias, $norm, $body),
        }
    };
    (@ $new:expr, $weight:expr, $bias:expr, $norm:ident, $body:expr) => {{
        let $norm = $weight.into_iter().fold($new, |norm, weight| norm.weight(weight));
        let $norm = $bias.into_iter().fold($norm, |norm, bias| norm.bias(bias));
        $body
    }};
}

#[derive(Clone, Debug)]
pub struct Case {
    pub kind: Kind,
    pub shape: Vec<usize>,
    pub placement: Placement,
    pub weight: bool,
    pub bias: bool,
    /// Whether `dx`, `dweight` and `dbias` are asked for.
    pub gradients: [bool; 3],
    pub accumulate: bool,
    pub in_place: bool,
}

impl Case {
    pub fn new(kind: Kind, shape: &[usize]) -> Self {
        Self {
            kind,
            shape: shape.to_vec(),
            placement: Placement::Dense,
            weight: true,
            bias: true,
            gradients: [true; 3],
            accumulate: false,
            in_place: false,
        }
    }

    /// This case with each choice of optional operands and of gradients, and each way to write them.
    pub fn variations(&self) -> Vec<Self> {
        let mut cases = Vec::new();
        for (weight, bias) in [(false, false), (true, false), (false, true)] {
            cases.push(Self { weight, bias, ..self.clone() });
        }
        for wanted in 0..7 {
            cases.push(Self { gradients: [1, 2, 4].map(|bit| wanted & bit != 0), ..self.clone() });
        }
        for (accumulate, in_place) in [(true, false), (false, true), (true, true)] {
            for placement in [Placement::Dense, Placement::Interleaved] {
                cases.push(Self { accumulate, in_place, placement, ..self.clone() });
            }
        }
        cases
    }

    /// With parameters and their gradients of the activations' type, and then of the wider one.
    pub fn check_both_widths<T: Float>(&self, coverage: &Coverage) {
        self.check::<T, T>(coverage);
        if size_of::<T>() == 2 {
            self.check::<T, T::Accumulator>(coverage);
        }
    }

    /// `W` is the type of the parameters and of their gradients.
    pub fn check<T: Float, W: Float>(&self, coverage: &Coverage) {
        let stream = coverage.stream;
        let context =
            |name| format!("{name} on {} in {} and {}: {self:?}", stream.device(), T::DTYPE, W::DTYPE);
        let parameter_shape = self.kind.parameter_shape(&self.shape);
        // With a mean of 0, padding that was counted or centring that was missed would hardly show.
        let x = Array::random::<T>(&self.shape, 1).map(|x| x + 0.5).rounded::<T>();
        let weight = self.weight.then(|| Array::random::<W>(&parameter_shape, 2));
        let bias = self.bias.then(|| Array::random::<W>(&parameter_shape, 3));
        let reference = Reference::new(self.kind, &x);

        let placed_x = Placed::<T>::new(stream, &x, self.placement);
        let placed =
            [&weight, &bias].map(|array| Some(Placed::<W>::new(stream, array.as_ref()?, self.placement)));
        let [weight_view, bias_view] = placed.each_ref().map(|placed| placed.as_ref().map(Placed::view));
        let mut y = self.target::<T>(stream, &self.shape, self.in_place.then_some(&x));
        let mut statistics = self.statistics::<T>(stream);
        coverage.run(|| {
            let (x, y) = (self.input(&placed_x), y.view_mut());
            with_norm!(self.kind, weight_view, bias_view, |norm| norm.forward_saving_into(
                stream,
                x,
                y,
                &mut statistics
            ))
        });
        let want = reference.y(weight.as_ref(), bias.as_ref());
        y.read(stream).assert_close(&want, Tolerance::of::<T>(1.0), &context("y"));
        let tolerance = Tolerance::of::<T::Accumulator>(1.0);
        Array::download(stream, &statistics.rstd).assert_close(&reference.rstd, tolerance, &context("rstd"));
        if let Some(mean) = &statistics.mean {
            Array::download(stream, mean).assert_close(&reference.mean, tolerance, &context("mean"));
        }

        let dy = Array::random::<T>(&self.shape, 4).map(|dy| dy + 0.0625).rounded::<T>();
        let placed_dy = Placed::<T>::new(stream, &dy, self.placement);
        let old_dx = (self.in_place || self.accumulate).then_some(&dy);
        let old_parameter = self.accumulate.then(|| Array::random::<W>(&parameter_shape, 5));
        let mut dx = self.target::<T>(stream, &self.shape, old_dx);
        let [mut dweight, mut dbias] =
            [(); 2].map(|()| self.target::<W>(stream, &parameter_shape, old_parameter.as_ref()));
        let [wants_dx, wants_dweight, wants_dbias] = self.gradients;
        coverage.run(|| {
            let mut gradients = NormGradientsMut::new();
            gradients = if wants_dx { gradients.dx(self.gradient(&mut dx)) } else { gradients };
            gradients =
                if wants_dweight { gradients.dweight(self.gradient(&mut dweight)) } else { gradients };
            gradients = if wants_dbias { gradients.dbias(self.gradient(&mut dbias)) } else { gradients };
            let (dy, x) = (self.input(&placed_dy), placed_x.view());
            with_norm!(self.kind, weight_view, bias_view, |norm| norm.backward_into(
                stream,
                dy,
                x,
                &statistics,
                gradients
            ))
        });
        let total = |new: Array, old: Option<&Array>| match old {
            Some(old) if self.accumulate => new.zip(old, |new, old| new + old),
            _ => new,
        };
        if wants_dx {
            let want = total(reference.dx(&dy, weight.as_ref()), old_dx);
            dx.read(stream).assert_close(&want, Tolerance::of::<T>(2.0), &context("dx"));
        }
        let terms = x.values.len() / parameter_shape.iter().product::<usize>().max(1);
        let tolerance = Tolerance::of::<W>((terms as f64).sqrt());
        if wants_dweight {
            let want = total(reference.dweight(&dy), old_parameter.as_ref());
            dweight.read(stream).assert_close(&want, tolerance, &context("dweight"));
        }
        if wants_dbias {
            let want = total(reference.dbias(&dy), old_parameter.as_ref());
            dbias.read(stream).assert_close(&want, tolerance, &context("dbias"));
        }
    }

    /// Both passes on zeros, for a plan.
    pub fn calls<T: Float>(&self, stream: &Stream) -> Result<NormGradients<T>> {
        let (x, parameter) =
            (stream.zeros::<T>(&self.shape)?, stream.zeros::<T>(self.kind.parameter_shape(&self.shape))?);
        with_norm!(self.kind, Some(&parameter), Some(&parameter), |norm| {
            let (y, statistics) = norm.forward_saving(stream, &x)?;
            norm.backward(stream, &y, &x, &statistics)
        })
    }

    /// Every placement gives the dense batch's bits, and so does its last sample alone.
    pub fn check_bits<T: Float>(&self, stream: &Stream) {
        let arrays = [1, 2].map(|seed| Array::random::<T>(&self.shape, seed));
        let weight = Array::random::<T>(&self.kind.parameter_shape(&self.shape), 3);
        let results = |placement, first: usize| {
            let placed = arrays.each_ref().map(|array| Placed::<T>::new(stream, array, placement));
            let [x, dy] = placed.each_ref().map(|placed| placed.view().slice(0, first..).unwrap());
            let weight = Placed::<T>::new(stream, &weight, placement);
            with_norm!(self.kind, Some(weight.view()), Some(weight.view()), |norm| {
                let (y, statistics) = norm.forward_saving(stream, x).unwrap();
                assert!(bits(stream, &norm.forward(stream, x).unwrap()) == bits(stream, &y), "{self:?}");
                let gradients = norm.backward(stream, dy, x, &statistics).unwrap();
                [y, gradients.dx, gradients.dweight.unwrap(), gradients.dbias.unwrap()]
                    .map(|result| bits(stream, &result))
            })
        };
        let (dense, context) =
            (results(Placement::Dense, 0), format!("{} {} {self:?}", stream.device(), T::DTYPE));
        for placement in &Placement::ALL[1..] {
            assert!(results(*placement, 0) == dense, "{placement:?} differs: {context}");
        }
        let alone = results(Placement::Dense, self.shape[0] - 1);
        assert!(
            dense[0].ends_with(&alone[0]) && dense[1].ends_with(&alone[1]),
            "a row alone differs: {context}"
        );
    }

    fn statistics<T: Float>(&self, stream: &Stream) -> NormStatistics<T> {
        let shape = self.kind.statistics_shape(&self.shape);
        let nans = || {
            stream.upload(&vec![T::Accumulator::from_f64(f64::NAN); shape.iter().product()], &shape).unwrap()
        };
        NormStatistics::new(self.kind.is_centred().then(nans), nans())
    }

    fn target<T: Float>(&self, stream: &Stream, shape: &[usize], contents: Option<&Array>) -> Placed<T> {
        match contents {
            Some(contents) => Placed::new(stream, contents, self.placement),
            None => Placed::output(stream, shape, self.placement),
        }
    }

    fn input<'a, T: Float>(&self, placed: &'a Placed<T>) -> Input<'a, T> {
        if self.in_place { InPlace.into() } else { placed.view().into() }
    }

    fn gradient<'a, T: Float>(&self, placed: &'a mut Placed<T>) -> Gradient<'a, T> {
        if self.accumulate { Accumulate(placed.view_mut()).into() } else { placed.view_mut().into() }
    }
}
