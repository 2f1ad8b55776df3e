//! One call of any norm, forward and backward.

use super::checker::Checker;
use super::reference::{EPS, Kind};
use crate::dropout::SEQUENCE;
use crate::dropout::reference::Sequence;
use crate::support::{Array, Coverage, Placed, Placement, bits};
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
pub(super) use with_norm;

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
    pub residual: Option<Residual>,
}

/// How a norm is fused with a residual.
#[derive(Clone, Copy, Debug)]
pub struct Residual {
    /// Dropout's probability.
    pub p: Option<f64>,
    pub dsum: bool,
    pub dresidual: bool,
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
            residual: None,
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
        Checker::<W>::new(self, coverage).check::<T>();
    }

    /// The words of a fused dropout, which start in the middle of a Philox block.
    pub fn sequence() -> Sequence {
        Sequence { offset: 5, ..SEQUENCE }
    }

    /// The fused norm, if this is one, for a shard that starts at element `first`.
    pub fn fused<'a, W: Float>(
        &self,
        weight: Option<View<'a, W>>,
        bias: Option<View<'a, W>>,
        first: usize,
    ) -> Option<ResidualNorm<'a>> {
        let (Residual { p, .. }, sequence) = (self.residual?, Self::sequence());
        let norm = match self.kind {
            Kind::Rms { axes } => {
                with_norm!(@ RmsNorm::new(EPS).axes(axes), weight, bias, norm, norm.residual())
            }
            Kind::Layer { axes } => {
                with_norm!(@ LayerNorm::new(EPS).axes(axes), weight, bias, norm, norm.residual())
            }
            Kind::Group { .. } => panic!("GroupNorm adds no residual"),
        };
        let philox = sequence.philox().offset(sequence.offset + first as u64);
        Some(p.into_iter().fold(norm, |norm, p| norm.dropout(Dropout::new(p, philox.clone()))))
    }

    /// Both passes on zeros, for a plan.
    pub fn calls<T: Float>(&self, stream: &Stream) -> Result<[Tensor<T>; 5]> {
        let (x, parameter) =
            (stream.zeros::<T>(&self.shape)?, stream.zeros::<T>(self.kind.parameter_shape(&self.shape))?);
        self.allocating_forms(stream, [x.view(); 2], parameter.view(), 0)
    }

    /// Every placement gives the dense batch's bits, and so does its last sample alone.
    pub fn check_bits<T: Float>(&self, stream: &Stream) {
        let arrays = [1, 2].map(|seed| Array::random::<T>(&self.shape, seed));
        let parameter = Array::random::<T>(&self.kind.parameter_shape(&self.shape), 3);
        let results = |placement, sample: usize| {
            let placed = arrays.each_ref().map(|array| Placed::<T>::new(stream, array, placement));
            let inputs = placed.each_ref().map(|placed| placed.view().slice(0, sample..).unwrap());
            let parameter = Placed::<T>::new(stream, &parameter, placement);
            let first = sample * self.shape[1..].iter().product::<usize>();
            self.allocating_forms(stream, inputs, parameter.view(), first)
                .unwrap()
                .map(|result| bits(stream, &result))
        };
        let (dense, context) =
            (results(Placement::Dense, 0), format!("{} {} {self:?}", stream.device(), T::DTYPE));
        assert!(dense[0] == dense[1], "saving changes the result: {context}");
        for placement in &Placement::ALL[1..] {
            assert!(results(*placement, 0) == dense, "{placement:?} differs: {context}");
        }
        let alone = results(Placement::Dense, self.shape[0] - 1);
        assert!(
            (1..3).all(|result| dense[result].ends_with(&alone[result])),
            "a row alone differs: {context}"
        );
    }

    /// `y` without and with saving, `dx`, `dweight` and `dbias`. `dy` serves as the residual too.
    fn allocating_forms<T: Float>(
        &self,
        stream: &Stream,
        [x, dy]: [View<T>; 2],
        parameter: View<T>,
        first: usize,
    ) -> Result<[Tensor<T>; 5]> {
        let parameter = Some(parameter);
        let (plain, y, gradients) = match self.fused(parameter, parameter, first) {
            Some(norm) => {
                let ResidualNormOutput { y, sum, statistics, .. } = norm.forward_saving(stream, x, dy)?;
                (norm.forward(stream, x, dy)?, y, norm.backward(stream, dy, Some(x), &sum, &statistics)?)
            }
            None => with_norm!(self.kind, parameter, parameter, |norm| {
                let (y, statistics) = norm.forward_saving(stream, x)?;
                (norm.forward(stream, x)?, y, norm.backward(stream, dy, x, &statistics)?)
            }),
        };
        assert_eq!(gradients.dresidual.is_some(), self.residual.is_some());
        Ok([plain, y, gradients.dx, gradients.dweight.unwrap(), gradients.dbias.unwrap()])
    }
}
