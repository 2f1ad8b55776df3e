//! A call of every public op, on inputs that any number of streams can share.

use super::{narrow, vision};
use crate::row_ops;
use crate::support::{Array, bits};
use warpsmith::*;

/// Whatever an op returns.
pub trait Output {
    fn bits(&self, stream: &Stream) -> Vec<u8>;
}

impl<T: Element> Output for Tensor<T> {
    fn bits(&self, stream: &Stream) -> Vec<u8> {
        bits(stream, self)
    }
}

impl<O: Output> Output for Option<O> {
    fn bits(&self, stream: &Stream) -> Vec<u8> {
        self.as_ref().map_or(Vec::new(), |output| output.bits(stream))
    }
}

impl<A: Output, B: Output> Output for (A, B) {
    fn bits(&self, stream: &Stream) -> Vec<u8> {
        [self.0.bits(stream), self.1.bits(stream)].concat()
    }
}

macro_rules! struct_outputs {
    ($($name:ident { $($field:ident),* })*) => {$(
        impl<T: Float> Output for $name<T> {
            fn bits(&self, stream: &Stream) -> Vec<u8> {
                [$(self.$field.bits(stream)),*].concat()
            }
        }
    )*};
}
struct_outputs! {
    CrossEntropyOutput { loss, dlogits }
    LinearGradients { dx, dweight, dbias }
    AttentionGradients { dq, dk, dv }
    GatedGradients { dvalue, dgate }
    NormGradients { dx, dresidual, dweight, dbias }
    NormStatistics { mean, rstd }
    ResidualNormOutput { y, sum, statistics }
}

type Run = dyn Fn(&Stream) -> Result<Box<dyn Output>> + Send + Sync;

pub struct Call {
    pub name: String,
    pub run: Box<Run>,
}

struct Inputs<T: Float> {
    /// `[rows, width]`, as is `dy`.
    x: Tensor<T>,
    dy: Tensor<T>,
    weight: Tensor<T>,
    /// One for every 8 elements of `x`, each below `rows`.
    ids: Tensor<u32>,
    mask: Tensor<u8>,
    statistics: NormStatistics<T>,
    philox: Philox,
    reordered: QuantizedWeight<bf16>,
}

impl<T: Float> Inputs<T> {
    fn new(stream: &Stream, shape @ [rows, width]: [usize; 2]) -> Result<Self> {
        let random =
            |shape: &[usize], seed| stream.upload(&Array::random::<T>(shape, seed).elements(), shape);
        let ids: Vec<_> = (0..rows * width / 8).map(|i| (i * i % rows) as u32).collect();
        let (x, philox) = (random(&shape, 1)?, Generator::new(stream, 7)?.draw(stream)?);
        Ok(Self {
            dy: random(&shape, 2)?,
            weight: random(&[width], 3)?,
            ids: stream.upload(&ids, [ids.len()])?,
            mask: Dropout::new(0.5, philox.clone()).forward_saving(stream, &x)?.1,
            statistics: LayerNorm::new(1e-5).forward_saving(stream, &x)?.1,
            x,
            philox,
            reordered: narrow::reordered_weight(stream)?,
        })
    }

    /// `x` as `rows` rows.
    fn rows(&self, rows: usize) -> View<'_, T> {
        self.x.reshape([rows, self.x.len() / rows]).unwrap()
    }

    /// `x` with a row for each id.
    fn by_id(&self) -> View<'_, T> {
        self.rows(self.ids.len())
    }

    /// `x` as `[N, C, H, W]`, with a channel for each element of the weight.
    fn images(&self) -> View<'_, T> {
        self.x.reshape([1, self.weight.len(), self.x.shape()[0] / 4, 4]).unwrap()
    }

    fn dropout(&self) -> Dropout {
        Dropout::new(0.25, self.philox.clone())
    }

    fn layer_norm(&self) -> LayerNorm<'_> {
        LayerNorm::new(1e-5).weight(&self.weight).bias(&self.weight)
    }

    /// `x` after two steps of AdamW along `dy`, clipped: one for it alone, and one as for many tensors.
    fn updated(&self, stream: &Stream) -> Result<Tensor<T::Accumulator>> {
        let (mut x, shape) = (cast(stream, &self.x)?, self.x.shape());
        let (mut m, mut v) = (stream.zeros(shape)?, stream.zeros(shape)?);
        let norm = GlobalNorm::from_iter([&self.dy, &self.weight]).forward(stream)?;
        let adamw = AdamW::new().clip(&norm, 1.0);
        adamw.update(stream, &self.dy, &mut x, &mut m, &mut v)?;
        adamw.update_all(stream, AdamWTensors::new().include(&self.dy, &mut x, &mut m, &mut v))?;
        Ok(x)
    }

    /// A product with an addend. Its k is too short to be split, and its rows too many for a skinny tile.
    fn residual_product(&self, stream: &Stream) -> Result<Tensor<T>> {
        let a = self.by_id().slice(0, ..40)?;
        Matmul::new().add(1.0, &matmul(stream, a, a.t())?).forward(stream, a, a.t())
    }

    /// So many rows of 512 that repeat `x`, for the two factors of a product.
    fn long_rows(&self, stream: &Stream, m: usize, n: usize) -> Result<(Tensor<T>, Tensor<T>)> {
        let rows = |count| copy(stream, self.rows(1).slice(1, ..512)?.broadcast([count, 512])?);
        Ok((rows(m)?, rows(n)?))
    }

    /// Products of `a` with itself, each times an activation's derivative at the last.
    fn dact_products(&self, stream: &Stream, a: View<T>) -> Result<Tensor<T>> {
        let step = |x: Tensor<T>, activation| {
            Matmul::new().activation_backward(activation, &x).forward(stream, a, a.t())
        };
        let activations = [Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu];
        activations.into_iter().try_fold(matmul(stream, a, a.t())?, step)
    }

    /// `x` over and over, as one row that no GPU holds. The executor's small `x` is only doubled.
    fn vast_row(&self, stream: &Stream) -> Result<Tensor<T>> {
        let copies = if self.x.len() < 1 << 14 { 2 } else { (1usize << 21).div_ceil(self.x.len()) };
        let x = self.rows(1).broadcast([copies, self.x.len()])?;
        copy(stream, x)?.into_shape([1, 1, copies * self.x.len()])
    }

    /// A product of the first rows of `x`, gated by `dy`.
    fn gated(&self, stream: &Stream, columns: usize) -> Result<Tensor<T>> {
        let (value, gate) =
            (self.by_id().slice(0, ..columns)?, self.dy.reshape(self.by_id().shape())?.slice(0, ..columns)?);
        GatedMatmul::new(Activation::Silu).forward(stream, self.by_id().slice(0, ..40)?, value.t(), gate.t())
    }

    /// `x` as the queries, keys and values of one head, some of which share a slot.
    fn cached(&self, stream: &Stream) -> Result<impl Output + use<T>> {
        let (x, rows) = (self.x.reshape([self.x.shape()[0], 1, self.weight.len()])?, self.x.shape()[0]);
        let (mut keys, mut values) =
            (stream.zeros([rows / 4, 4, 1, x.shape()[2]])?, stream.zeros([rows / 4, 4, 1, x.shape()[2]])?);
        let op = CacheWrite::new(self.ids.slice(0, ..rows)?).rope(Rope::new(1e4)).qk_norm(
            1e-5,
            &self.weight,
            &self.weight,
        );
        Ok((op.forward(stream, x, x, x, (&mut keys, &mut values))?, (keys, values)))
    }

    fn sampler(&self) -> Sampler<'_> {
        let ids = self.ids.slice(0, ..self.x.shape()[0]).unwrap();
        Sampler::new(ids, ids).top_k(20).top_p(0.8)
    }

    /// What `write` makes of a copy of `dy`.
    fn written(&self, stream: &Stream, write: impl Fn(&mut Tensor<T>) -> Result<()>) -> Result<Tensor<T>> {
        copy(stream, &self.dy).and_then(|mut tensor| write(&mut tensor).map(|()| tensor))
    }
}

/// Both passes of attention on `x` as rows of 8, in so many `heads` of so many `queries`, with a key head for each two.
fn attention<T: Float>(
    stream: &Stream,
    x: &Tensor<T>,
    op: Attention,
    heads: usize,
    queries: usize,
) -> Result<impl Output + use<T>> {
    // It takes 16-bit types alone.
    let x = cast::<T, bf16>(stream, x)?;
    let rows = x.reshape([1, heads, x.len() / 8 / heads, 8])?;
    let (q, keys) = (rows.slice(2, ..queries.min(rows.shape()[2]))?, rows.slice(1, ..heads.div_ceil(2))?);
    let op = op.causal(true);
    let (y, lse) = op.forward_saving(stream, q, keys, keys)?;
    Ok((op.backward(stream, q, q, keys, keys, &y, &lse)?, y))
}

/// Both passes of a norm.
macro_rules! both_passes {
    ($stream:expr, $norm:expr, $x:expr) => {
        $norm
            .forward_saving($stream, $x)
            .and_then(|(y, statistics)| Ok(($norm.backward($stream, &y, $x, &statistics)?, y)))
    };
}

/// The calls for each float type. `shape` is that of their main input: rows in fours, and a width in eights.
pub fn tables(stream: &Stream, shape: [usize; 2]) -> [Vec<Call>; 4] {
    [table::<f16>, table::<bf16>, table::<f32>, table::<f64>].map(|table| table(stream, shape))
}

fn table<T: Float>(stream: &Stream, shape: [usize; 2]) -> Vec<Call> {
    let inputs = std::sync::Arc::new(Inputs::<T>::new(stream, shape).unwrap());
    let window = Window::new([2, 2]).padding([1, 0]);
    macro_rules! calls {
        (|$stream:ident, $inputs:ident, $x:ident, $dy:ident| $($call:expr;)*) => {
            vec![$({
                let shared = inputs.clone();
                let run = move |$stream: &Stream| {
                    #[allow(unused_variables, reason = "each call picks its own")]
                    let ($inputs, $x, $dy) = (&*shared, &shared.x, &shared.dy);
                    Ok(Box::new($call?) as Box<dyn Output>)
                };
                Call { name: format!("{} in {}", stringify!($call), T::DTYPE), run: Box::new(run) }
            }),*]
        };
    }
    let row_ops = row_ops::table::all::<T>().into_iter().map(|op| {
        let (inputs, name) = (inputs.clone(), format!("{} in {}", op.name, T::DTYPE));
        let run = move |stream: &Stream| {
            let matrices = [inputs.x.view(), inputs.dy.view()].into_iter().cycle().take(op.matrices);
            let views: Vec<_> = matrices.chain(vec![inputs.weight.view(); op.vectors]).collect();
            let y = inputs.written(stream, |y| (op.call)(stream, &views, y.view_mut()))?;
            Ok(Box::new(y) as Box<dyn Output>)
        };
        Call { name, run: Box::new(run) }
    });
    let others = calls! { |s, inputs, x, dy|
        both_passes!(s, RmsNorm::new(1e-5).weight(&inputs.weight), x);
        both_passes!(s, inputs.layer_norm(), x);
        both_passes!(s, LayerNorm::new(1e-5).bias(inputs.rows(4).select(0, 1)?), inputs.rows(4));
        both_passes!(s, GroupNorm::new(2, 1e-5).weight(&inputs.weight).bias(&inputs.weight), inputs.images());
        both_passes!(s, GroupNorm::new(2, 1e-5).channels_last().weight(&inputs.weight), x.reshape([2, shape[0] / 2, shape[1]])?);
        both_passes!(s, GroupNorm::new(1, 1e-5), &inputs.vast_row(s)?);
        both_passes!(s, LayerNorm::new(1e-5), &inputs.vast_row(s)?);
        inputs.layer_norm().residual().dropout(inputs.dropout()).forward_saving(s, x, dy);
        inputs.layer_norm().residual().dropout(inputs.dropout()).backward(s, dy, Some(x.view()), x, &inputs.statistics);
        inputs.layer_norm().residual().forward_saving(s, x, dy);
        inputs.layer_norm().residual().backward(s, dy, None, x, &inputs.statistics);
        inputs.layer_norm().embedding(x).types(dy).forward(s, inputs.ids.slice(0, ..shape[0])?);

        softmax(s, inputs.rows(4), 1);
        log_softmax(s, x, 0);
        log_softmax(s, inputs.rows(1), 1);
        softmax(s, &inputs.vast_row(s)?, 2).and_then(|y| Ok((softmax_backward(s, &y, &y, 2)?, y)));
        softmax_backward(s, dy, x, 1);
        log_softmax_backward(s, dy, x, 1);
        MaskedSoftmax::new().scale(0.5).causal(true).mask(&inputs.weight).forward(s, x);
        MaskedSoftmax::new().scale(0.5).backward(s, dy, x);
        attention(s, x, Attention::new(), 2, 1000);
        attention(s, x, Attention::new(), 1, 2);
        attention(s, x, Attention::new(), x.len() / 128, 16);
        attention(s, x, Attention::new().window(200), 2, 1000);
        attention(s, x, Attention::new().soft_cap(5.0), 1, 2);
        attention(s, x, Attention::new().dropout(&inputs.dropout()), 2, 1000);
        inputs.cached(s);
        inputs.sampler().forward::<T, u32>(s, x);
        top_k::<T, u32>(s, x, 5, 1);
        cumsum(s, inputs.rows(1), 1);
        add_ids(s, &inputs.ids, &inputs.ids);

        inputs.dropout().forward_saving(s, x);
        inputs.dropout().backward(s, dy);
        inputs.dropout().backward_masked(s, dy, &inputs.mask);
        inputs.written(s, |y| fill_uniform(s, -1.0, 1.0, &inputs.philox, y));
        inputs.written(s, |y| fill_normal(s, 0.0, 1.0, &inputs.philox, y));

        CrossEntropy::new().label_smoothing(0.1).linear().chunk_rows(shape[0] / 2 + 1).forward_backward(s, x, dy, inputs.ids.slice(0, ..shape[0])?);
        CrossEntropy::new().ignore_index(1).forward_backward(s, x.t(), inputs.ids.slice(0, ..shape[1])?);
        CrossEntropy::new().forward_backward(s, inputs.rows(4), inputs.ids.slice(0, ..4)?);
        CrossEntropy::new().forward(s, inputs.rows(1), inputs.ids.slice(0, ..1)?);
        Rope::new(1e4).start(5).forward(s, x.reshape([shape[0] / 4, 4, shape[1]])?);
        inputs.updated(s);

        matmul(s, x, dy.t());
        matmul(s, x.slice(1, ..0)?, dy.slice(1, ..0)?.t());
        matmul(s, x.slice(0, ..12)?.slice(1, 1..)?, dy.slice(1, 1..)?.t());
        matmul(s, inputs.rows(8), inputs.rows(8).t());
        matmul(s, inputs.by_id().t(), inputs.by_id());
        matmul(s, inputs.rows(1), inputs.rows(1).t());
        Matmul::new().bias(&inputs.weight).activation(Activation::Gelu).tf32(true).forward_saving(s, x.t(), dy);
        inputs.residual_product(s);
        GatedMatmul::new(Activation::Gelu).forward(s, x.slice(0, ..2)?, x.slice(0, ..8)?.t(), dy.slice(0, ..8)?.t());
        inputs.long_rows(s, 1, 32).and_then(|(a, b)| matmul(s, &a, b.t()));
        inputs.long_rows(s, 1, 16).and_then(|(a, b)| GatedMatmul::new(Activation::Silu).forward(s, &a, b.t(), b.t()));
        inputs.gated(s, 8);
        inputs.gated(s, 7);
        inputs.dact_products(s, inputs.by_id().slice(0, ..40)?);
        inputs.dact_products(s, inputs.by_id().slice(0, ..2)?);
        inputs.dact_products(s, inputs.by_id().t());

        narrow::fp8_product::<T, bf16>(s, x, [32, 160], Scaling::Blocks);
        narrow::fp8_product::<T, f32>(s, x, [32, 160], Scaling::Row);
        narrow::fp8_product::<T, bf16>(s, x, [1, 1024], Scaling::Tensor);
        narrow::int4_product(s, x, 48);
        narrow::int4_product(s, x, 2);
        narrow::product_with(s, x, &inputs.reordered);
        narrow::experts(s, x, 8);
        narrow::experts(s, x, 7);
        narrow::fp8_cache(s, x, &inputs.ids);
        vision::conv(s, x, 1, false); vision::conv(s, x, 1, true); vision::conv(s, x, 2, false); vision::conv(s, x, 16, true);
        vision::depthwise(s, x); vision::pools(s, inputs.images()); vision::batch_norm(s, x, dy); vision::group_norm_silu(s, inputs.images());

        sum(s, x, None);
        sum(s, x, 0);
        mean(s, x, 1);
        mean(s, inputs.by_id(), 1);
        max(s, inputs.by_id(), 0);
        min(s, x, None);
        argmax::<T, i64>(s, inputs.rows(2), 1);

        copy(s, x.t());
        cast::<T, f16>(s, x);
        cast::<T, f64>(s, x);
        inputs.written(s, |y| fill(s, T::from_f64(3.0), y.view_mut().slice(1, 1..)?));
        embedding(s, inputs.by_id(), &inputs.ids);
        embedding_backward(s, inputs.by_id(), &inputs.ids, shape[0]);
        inputs.written(s, |y| write_rows(s, inputs.by_id(), &inputs.ids, y.view_mut().reshape(inputs.by_id().shape())?));
        im2col(s, inputs.images(), window).and_then(|columns| Ok((col2im(s, &columns, window, [shape[0] / 4, 4])?, columns)));

        neg(s, x); abs(s, x); sqrt(s, x); exp(s, x); log(s, x);
        add(s, x, dy); sub(s, x, &inputs.weight); mul(s, x, dy); div(s, x, dy);
        add_scalar(s, x, 2.0); mul_scalar(s, x, 2.0);
        pow_scalar(s, x, 3.0); pow_scalar(s, x, -1.0); pow_scalar(s, x, -0.5); pow_scalar(s, x, 7.0);
        add_bias(s, x, &inputs.weight); tanh_bias(s, x, &inputs.weight);
        relu(s, x); relu_backward(s, dy, x);
        leaky_relu(s, x, 0.1); leaky_relu_backward(s, dy, x, 0.1);
        clamp(s, x, -1.0, 1.0); clamp_backward(s, dy, x, -1.0, 1.0);
        sigmoid(s, x); sigmoid_backward(s, dy, x);
        tanh(s, x); tanh_backward(s, dy, x);
        gelu(s, x); gelu_backward(s, dy, x);
        gelu_tanh(s, x); gelu_tanh_backward(s, dy, x);
        silu(s, x); silu_backward(s, dy, x);
        gated_gelu(s, dy, x); gated_gelu_backward(s, dy, dy, x);
        gated_gelu_tanh(s, dy, x); gated_gelu_tanh_backward(s, dy, dy, x);
        gated_silu(s, dy, x); gated_silu_backward(s, dy, dy, x);
    };
    row_ops.chain(others).collect()
}
