//! Norms, linear layers and feed-forward networks, with weights of any kind.

use warpsmith::*;

pub struct Norm<T> {
    pub eps: f64,
    pub weight: NormWeight<T>,
}

pub enum NormWeight<T> {
    Plain(Tensor<T>),
    /// Gemma's, which `T` would round.
    PlusOne(Tensor<f32>),
}

impl<T: Float> Norm<T> {
    /// With a result of `T`, and one of FP8.
    fn ops(&self) -> (RmsNorm<'_>, QuantizeFp8<'_>) {
        match &self.weight {
            NormWeight::Plain(weight) => {
                (RmsNorm::new(self.eps).weight(weight), QuantizeFp8::rms_norm(self.eps, weight))
            }
            NormWeight::PlusOne(weight) => {
                (RmsNorm::new(self.eps).weight(weight), QuantizeFp8::rms_norm(self.eps, weight))
            }
        }
    }

    pub fn forward(&self, stream: &Stream, x: &Tensor<T>) -> Result<Tensor<T>> {
        self.ops().0.forward(stream, x)
    }
}

/// `[n, k]`, or `[experts, n, k]`.
pub enum Weight<T> {
    Plain(Tensor<T>),
    Fp8(Fp8Tensor),
    Quantized(QuantizedWeight<T>),
}

/// What a weight is multiplied by: FP8 for FP8.
pub enum Rows<T> {
    Plain(Tensor<T>),
    Fp8(Fp8Tensor),
}

#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "it lives for one call")]
enum Product<'a> {
    Whole(Matmul<'a>),
    Grouped(GroupedMatmul<'a>),
}

impl<T: Float> Weight<T> {
    fn outputs(&self) -> usize {
        let shape = match self {
            Self::Plain(weight) => weight.shape(),
            Self::Fp8(weight) => weight.values.shape(),
            Self::Quantized(weight) => weight.shape(),
        };
        shape[shape.len() - 2]
    }

    pub fn rows(&self, stream: &Stream, x: Tensor<T>) -> Result<Rows<T>> {
        match self {
            Self::Fp8(_) => quantize_fp8(stream, &x, Scaling::RowBlocks).map(Rows::Fp8),
            _ => Ok(Rows::Plain(x)),
        }
    }

    pub fn normed_rows(&self, stream: &Stream, norm: &Norm<T>, x: &Tensor<T>) -> Result<Rows<T>> {
        match self {
            Self::Fp8(_) => norm.ops().1.forward(stream, x, Scaling::RowBlocks).map(Rows::Fp8),
            _ => norm.forward(stream, x).map(Rows::Plain),
        }
    }

    fn multiply_into(&self, stream: &Stream, product: Product, rows: &Rows<T>, y: ViewMut<T>) -> Result<()> {
        use Product::{Grouped, Whole};
        match (product, rows, self) {
            (Whole(op), Rows::Plain(x), Self::Plain(weight)) => op.forward_into(stream, x, weight.t(), y),
            (Whole(op), Rows::Plain(x), Self::Quantized(weight)) => {
                op.forward_quantized_into(stream, x, weight, y)
            }
            (Whole(op), Rows::Fp8(x), Self::Fp8(weight)) => op.forward_fp8_into(stream, x, weight, y),
            (Grouped(op), Rows::Plain(x), Self::Plain(weight)) => op.forward_into(stream, x, weight.t(), y),
            (Grouped(op), Rows::Plain(x), Self::Quantized(weight)) => {
                op.forward_quantized_into(stream, x, weight, y)
            }
            (Grouped(op), Rows::Fp8(x), Self::Fp8(weight)) => op.forward_fp8_into(stream, x, weight, y),
            _ => unreachable!("weights that share their rows are of one kind"),
        }
    }

    fn multiply(&self, stream: &Stream, product: Product, rows: &Rows<T>) -> Result<Tensor<T>> {
        let mut y = stream.empty([rows.count(), self.outputs()])?;
        self.multiply_into(stream, product, rows, y.view_mut()).map(|()| y)
    }
}

impl<T: Float> Rows<T> {
    pub fn count(&self) -> usize {
        match self {
            Self::Plain(rows) => rows.shape()[0],
            Self::Fp8(rows) => rows.values.shape()[0],
        }
    }
}

pub struct Linear<T> {
    /// Their results lie side by side. There are several only where their scales or groups do not line up.
    pub parts: Vec<Weight<T>>,
    pub bias: Option<Tensor<T>>,
}

impl<T: Float> Linear<T> {
    pub fn forward_into(&self, stream: &Stream, op: Matmul, rows: &Rows<T>, y: &mut Tensor<T>) -> Result<()> {
        let mut first = 0;
        self.parts.iter().try_for_each(|part| {
            let own = first..first + part.outputs();
            first = own.end;
            let op = self
                .bias
                .iter()
                .try_fold(op, |op, bias| bias.slice(0, own.clone()).map(|bias| op.bias(bias)))?;
            part.multiply_into(stream, Product::Whole(op), rows, y.view_mut().slice(1, own)?)
        })
    }
}

pub struct FeedForward<T> {
    /// Up and gate: in FP8 as one weight, if their blocks line up.
    pub widening: Vec<Weight<T>>,
    pub down: Weight<T>,
    pub activation: Activation,
    /// If the weights are those of experts: how they are chosen, and the weight that gives their logits.
    pub routing: Option<(Router, Tensor<T>)>,
}

impl<T: Float> FeedForward<T> {
    /// Its result for `norm(x)`: added to `x`, or written to `apart`.
    pub fn forward(
        &self,
        stream: &Stream,
        is_invariant: bool,
        norm: &Norm<T>,
        x: &mut Tensor<T>,
        apart: Option<&mut Tensor<T>>,
    ) -> Result<()> {
        let (up, down, op) = (&self.widening[0], &self.down, Matmul::new().batch_invariant(is_invariant));
        let Some((router, chooser)) = &self.routing else {
            let gated = GatedMatmul::new(self.activation).batch_invariant(is_invariant);
            let hidden = self.hidden(stream, Product::Whole(op), gated, &up.normed_rows(stream, norm, x)?)?;
            let op = op.accumulate(f64::from(apart.is_none()));
            return down.multiply_into(stream, Product::Whole(op), &hidden, apart.unwrap_or(x).view_mut());
        };
        let (normed, experts) = (norm.forward(stream, x)?, chooser.shape()[0]);
        let mut logits = stream.empty::<f32>([x.shape()[0], experts])?;
        op.forward_into(stream, &normed, chooser.t(), &mut logits)?;
        let routing = router.forward(stream, &logits)?;
        let groups = ExpertGroups::new(stream, &routing.experts, experts)?;
        let op = GroupedMatmul::new(groups.offsets()).batch_invariant(is_invariant);
        let rows = up.rows(stream, embedding(stream, &normed, groups.tokens())?)?;
        let hidden = self.hidden(stream, Product::Grouped(op), op.gated(self.activation), &rows)?;
        let y = apart.map_or(Accumulate(x).into(), Gradient::from);
        groups.combine_into(
            stream,
            &down.multiply(stream, Product::Grouped(op), &hidden)?,
            &routing.weights,
            y,
        )
    }

    fn hidden(
        &self,
        stream: &Stream,
        product: Product,
        gated: GatedMatmul,
        rows: &Rows<T>,
    ) -> Result<Rows<T>> {
        match (rows, &self.widening[..]) {
            (Rows::Plain(x), [Weight::Plain(up), Weight::Plain(gate)]) => {
                gated.forward(stream, x, up.t(), gate.t()).map(Rows::Plain)
            }
            (Rows::Plain(x), [Weight::Quantized(up), Weight::Quantized(gate)]) => {
                gated.forward_quantized(stream, x, up, gate).map(Rows::Plain)
            }
            (_, weights) => {
                let results = weights
                    .iter()
                    .map(|weight| weight.multiply(stream, product, rows))
                    .collect::<Result<Vec<_>>>()?;
                let (values, gates) = match &results[..] {
                    [values, gates] => (values.view(), gates.view()),
                    _ => results[0].view().split_at(1, results[0].shape()[1] / 2)?,
                };
                QuantizeFp8::gated(self.activation, gates)
                    .forward(stream, values, Scaling::RowBlocks)
                    .map(Rows::Fp8)
            }
        }
    }
}
