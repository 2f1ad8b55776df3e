//! The norms' formulas, in f64.

use crate::support::Array;

/// Large enough that leaving it out shows in 16 bits, and that no short row is ill-conditioned.
pub const EPS: f64 = 0.0625;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Rms { axes: usize },
    Layer { axes: usize },
    Group { groups: usize },
}

pub const RMS: Kind = Kind::Rms { axes: 1 };
pub const LAYER: Kind = Kind::Layer { axes: 1 };

impl Kind {
    pub fn is_centred(self) -> bool {
        !matches!(self, Self::Rms { .. })
    }

    pub fn statistics_shape(self, x: &[usize]) -> Vec<usize> {
        match self {
            Self::Rms { axes } | Self::Layer { axes } => x[..x.len() - axes].to_vec(),
            Self::Group { groups } => vec![x[0], groups],
        }
    }

    pub fn parameter_shape(self, x: &[usize]) -> Vec<usize> {
        match self {
            Self::Rms { axes } | Self::Layer { axes } => x[x.len() - axes..].to_vec(),
            Self::Group { .. } => vec![x[1]],
        }
    }

    /// Elements in a row that share an element of the weight.
    fn channel_len(self, x: &[usize]) -> usize {
        if let Self::Group { .. } = self { x[2..].iter().product() } else { 1 }
    }
}

pub struct Reference {
    pub mean: Array,
    pub rstd: Array,
    kind: Kind,
    standard: Array,
    width: usize,
}

impl Reference {
    pub fn new(kind: Kind, x: &Array) -> Self {
        let shape = kind.statistics_shape(&x.shape);
        let width = (x.values.len() / shape.iter().product::<usize>().max(1)).max(1);
        let (mut means, mut rstds, mut standard) = (Vec::new(), Vec::new(), x.clone());
        for row in standard.values.chunks_mut(width) {
            let mean = if kind.is_centred() { sum(row.iter().copied()) / width as f64 } else { 0.0 };
            let variance = sum(row.iter().map(|x| (x - mean) * (x - mean))) / width as f64;
            let rstd = (variance + EPS).sqrt().recip();
            row.iter_mut().for_each(|x| *x = (*x - mean) * rstd);
            means.push(mean);
            rstds.push(rstd);
        }
        Self { mean: Array::new(&shape, means), rstd: Array::new(&shape, rstds), kind, standard, width }
    }

    /// The same statistics, applied to the `x` that a backward pass is given, which may have been rounded since.
    pub fn restored(mut self, x: &Array) -> Self {
        let row = |i: usize| (self.mean.values[i / self.width], self.rstd.values[i / self.width]);
        self.standard.values = x.values.iter().enumerate().map(|(i, x)| (x - row(i).0) * row(i).1).collect();
        self
    }

    pub fn y(&self, weight: Option<&Array>, bias: Option<&Array>) -> Array {
        let scaled = self.by_parameter(self.standard.clone(), weight, |x, weight| x * weight);
        self.by_parameter(scaled, bias, |x, bias| x + bias)
    }

    pub fn dx(&self, dy: &Array, weight: Option<&Array>) -> Array {
        let mut dx = self.by_parameter(dy.clone(), weight, |dy, weight| dy * weight);
        let rows = dx.values.chunks_mut(self.width).zip(self.standard.values.chunks(self.width));
        for ((row, standard), rstd) in rows.zip(&self.rstd.values) {
            let along = sum(row.iter().zip(standard).map(|(g, x)| g * x)) / self.width as f64;
            let mean =
                if self.kind.is_centred() { sum(row.iter().copied()) / self.width as f64 } else { 0.0 };
            row.iter_mut().zip(standard).for_each(|(g, x)| *g = (*g - mean - x * along) * rstd);
        }
        dx
    }

    pub fn dweight(&self, dy: &Array) -> Array {
        self.dbias(&dy.zip(&self.standard, |dy, x| dy * x))
    }

    pub fn dbias(&self, dy: &Array) -> Array {
        let shape = self.kind.parameter_shape(&dy.shape);
        let (len, channel_len) = (shape.iter().product(), self.kind.channel_len(&dy.shape));
        let mut sums = vec![0.0; len];
        for (i, channel) in dy.values.chunks(channel_len.max(1)).enumerate() {
            sums[i % len] += sum(channel.iter().copied());
        }
        Array::new(&shape, sums)
    }

    fn by_parameter(&self, mut x: Array, parameter: Option<&Array>, f: fn(f64, f64) -> f64) -> Array {
        if let Some(Array { values, .. }) = parameter {
            let channel_len = self.kind.channel_len(&x.shape);
            x.values
                .iter_mut()
                .enumerate()
                .for_each(|(i, x)| *x = f(*x, values[i / channel_len % values.len()]));
        }
        x
    }
}

/// With Kahan's compensation. A plain sum of millions of terms would be less exact than the f64 kernels.
fn sum(terms: impl Iterator<Item = f64>) -> f64 {
    let (mut total, mut excess) = (0.0f64, 0.0);
    for term in terms {
        let next = total + (term - excess);
        excess = if next.is_finite() { (next - total) - (term - excess) } else { 0.0 };
        total = next;
    }
    total
}
