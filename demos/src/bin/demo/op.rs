//! The calls into the library.

use warpsmith::*;

pub const EPS: f64 = 1e-5;
pub const DROPOUT_P: f64 = 0.1;
pub const DROPOUT_SEED: u32 = 42;

/// An op from `[rows, columns]` to the same shape.
#[derive(Clone, Copy)]
pub enum Op {
    RmsNorm,
    LayerNorm,
    Dropout,
    Softmax,
    Matmul,
}

/// All that any op reads, on the device or on the host.
pub struct Inputs<Array> {
    pub x: Array,
    pub dy: Array,
    /// `[columns]`
    pub gain: Array,
    /// `[columns]`
    pub bias: Array,
    /// `[columns, columns]`, with a row for each output.
    pub matrix: Array,
}

/// A forward pass's result, and what else its backward pass needs.
pub struct Saved<T: Float> {
    pub y: Tensor<T>,
    statistics: Option<NormStatistics<T>>,
}

impl<T: Float> Inputs<Tensor<T>> {
    pub fn random(stream: &Stream, [rows, columns]: [usize; 2]) -> Result<Self> {
        let mut generator = Generator::new(stream, 1)?;
        let mut normal = |shape: &[usize], mean, deviation| -> Result<Tensor<T>> {
            let mut tensor = stream.zeros(shape)?;
            fill_normal(stream, mean, deviation, &generator.draw(stream)?, &mut tensor)?;
            Ok(tensor)
        };
        Ok(Self {
            x: normal(&[rows, columns], 0.5, 1.0)?,
            dy: normal(&[rows, columns], 0.0, 1.0)?,
            gain: normal(&[columns], 1.0, 0.2)?,
            bias: normal(&[columns], 0.0, 0.2)?,
            matrix: normal(&[columns, columns], 0.0, 0.1)?,
        })
    }

    pub fn try_map<B, E>(&self, f: impl Fn(&Tensor<T>) -> Result<B, E>) -> Result<Inputs<B>, E> {
        let Self { x, dy, gain, bias, matrix } = self;
        Ok(Inputs { x: f(x)?, dy: f(dy)?, gain: f(gain)?, bias: f(bias)?, matrix: f(matrix)? })
    }

    fn rms_norm(&self) -> RmsNorm<'_> {
        RmsNorm::new(EPS).weight(&self.gain)
    }

    fn layer_norm(&self) -> LayerNorm<'_> {
        LayerNorm::new(EPS).weight(&self.gain).bias(&self.bias)
    }
}

impl Op {
    pub const ALL: [Self; 5] = [Self::RmsNorm, Self::LayerNorm, Self::Dropout, Self::Softmax, Self::Matmul];

    pub fn name(self) -> &'static str {
        match self {
            Self::RmsNorm => "rms_norm",
            Self::LayerNorm => "layer_norm",
            Self::Dropout => "dropout",
            Self::Softmax => "softmax",
            Self::Matmul => "matmul",
        }
    }

    pub fn forward<T: Float>(self, stream: &Stream, inputs: &Inputs<Tensor<T>>) -> Result<Saved<T>> {
        let alone = |y| Saved { y, statistics: None };
        let with_statistics = |(y, statistics)| Saved { y, statistics: Some(statistics) };
        let x = &inputs.x;
        match self {
            Self::RmsNorm => inputs.rms_norm().forward_saving(stream, x).map(with_statistics),
            Self::LayerNorm => inputs.layer_norm().forward_saving(stream, x).map(with_statistics),
            Self::Dropout => dropout().forward(stream, x).map(alone),
            Self::Softmax => softmax(stream, x, 1).map(alone),
            Self::Matmul => matmul(stream, x, inputs.matrix.t()).map(alone),
        }
    }

    /// The gradient of `x`, and then those of the op's parameters.
    pub fn backward<T: Float>(
        self,
        stream: &Stream,
        inputs: &Inputs<Tensor<T>>,
        saved: &Saved<T>,
    ) -> Result<Vec<Tensor<T>>> {
        let Inputs { x, dy, matrix, .. } = inputs;
        let statistics = || saved.statistics.as_ref().expect("a norm saves its statistics");
        let listed =
            |all: NormGradients<T>| [Some(all.dx), all.dweight, all.dbias].into_iter().flatten().collect();
        Ok(match self {
            Self::RmsNorm => listed(inputs.rms_norm().backward(stream, dy, x, statistics())?),
            Self::LayerNorm => listed(inputs.layer_norm().backward(stream, dy, x, statistics())?),
            Self::Dropout => vec![dropout().backward(stream, dy)?],
            Self::Softmax => vec![softmax_backward(stream, dy, &saved.y, 1)?],
            Self::Matmul => vec![matmul(stream, dy, matrix)?, matmul(stream, dy.t(), x)?],
        })
    }
}

fn dropout() -> Dropout {
    Dropout::new(DROPOUT_P, Philox::new(DROPOUT_SEED.into(), 0))
}
