//! One problem, and the check of both its passes.

use super::reference::reference;
use crate::support::{Array, Coverage, Placed, Placement, Tolerance};
use warpsmith::*;

#[derive(Clone, Debug)]
pub struct Case {
    pub batches: usize,
    pub key_heads: usize,
    /// The query heads for each key head.
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub scale: Option<f64>,
    pub causal: bool,
    pub query_lengths: Option<Vec<u32>>,
    pub key_lengths: Option<Vec<i64>>,
    pub placement: Placement,
    /// Which of `dq`, `dk` and `dv` to ask for.
    pub wanted: [bool; 3],
    pub accumulate: bool,
}

pub struct Inputs {
    pub q: Array,
    pub k: Array,
    pub v: Array,
    pub dy: Array,
}

impl Case {
    pub fn new(queries: usize, keys: usize, width: usize) -> Self {
        Self {
            batches: 1,
            key_heads: 1,
            group: 1,
            queries,
            keys,
            width,
            scale: None,
            causal: false,
            query_lengths: None,
            key_lengths: None,
            placement: Placement::Padded,
            wanted: [true; 3],
            accumulate: false,
        }
    }

    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    pub fn forward_only(self) -> Self {
        Self { wanted: [false; 3], ..self }
    }

    /// A batch for each pair of a query length and a key length.
    pub fn lengths(self, pairs: &[(u32, i64)]) -> Self {
        let (queries, keys) = pairs.iter().copied().unzip();
        Self { batches: pairs.len(), query_lengths: Some(queries), key_lengths: Some(keys), ..self }
    }

    fn lengths_of(&self, batch: usize) -> [usize; 2] {
        let queries = self.query_lengths.as_ref().map_or(self.queries, |lengths| lengths[batch] as usize);
        [queries, self.key_lengths.as_ref().map_or(self.keys, |lengths| lengths[batch] as usize)]
    }

    pub fn keys_seen(&self, batch: usize, query: usize) -> usize {
        let [queries, keys] = self.lengths_of(batch);
        (0..keys).filter(|key| query < queries && (!self.causal || key + queries <= query + keys)).count()
    }

    /// Random, with NaN in every row past a length.
    pub fn inputs<T: Float>(&self) -> Inputs {
        let random = |side: usize, seed| {
            let (heads, positions) =
                [(self.key_heads * self.group, self.queries), (self.key_heads, self.keys)][side];
            let mut array = Array::random::<T>(&[self.batches, heads, positions, self.width], seed);
            for (index, row) in array.values.chunks_mut(self.width).enumerate() {
                if index % positions >= self.lengths_of(index / positions / heads)[side] {
                    row.fill(f64::NAN);
                }
            }
            array
        };
        Inputs { q: random(0, 1), k: random(1, 2), v: random(1, 3), dy: random(0, 4) }
    }

    pub fn check<T: Float>(&self, coverage: &Coverage) {
        self.check_with::<T>(coverage, &self.inputs::<T>());
    }

    /// Checks the forward pass of one batch, repeated so many `times` for each multiprocessor. That must get it tall tiles.
    pub fn check_repeated<T: Float>(&self, coverage: &Coverage, times: usize) {
        let (stream, inputs) = (coverage.stream, self.inputs::<T>());
        let batches = times * stream.device().multiprocessors() as usize;
        let placed =
            [&inputs.q, &inputs.k, &inputs.v].map(|array| Placed::<T>::new(stream, array, self.placement));
        let [q, k, v] = placed.each_ref().map(|placed| {
            let view = placed.view();
            view.broadcast([&[batches], &view.shape()[1..]].concat()).unwrap()
        });
        let [queries, keys] =
            self.lengths_of(0).map(|len| stream.upload(&vec![len as u32; batches], [batches]).unwrap());
        let op = Attention::new().causal(self.causal).query_lengths(&queries).key_lengths(&keys);
        let mut y = stream.zeros::<T>(q.shape()).unwrap();
        coverage.run(|| op.forward_into(stream, q, k, v, &mut y));
        let plan = stream.plan(|| op.forward_into(stream, q, k, v, &mut y)).unwrap();
        assert!(plan.kernels().any(|name| name.contains("tall") || name.contains("hopper")), "{self:?}");
        let last = Array::download(stream, y.slice(0, batches - 1..).unwrap());
        let context = format!("repeated {self:?} in {} on {}", T::DTYPE, stream.device());
        reference::<T>(self, &inputs).y.assert_matches(&last, None, &context);
    }

    pub fn check_with<T: Float>(&self, coverage: &Coverage, inputs: &Inputs) {
        let (stream, want) = (coverage.stream, reference::<T>(self, inputs));
        let context = |name| format!("{name} of {self:?} in {} on {}", T::DTYPE, stream.device());
        let place = |array: &Array| Placed::<T>::new(stream, array, self.placement);
        let [q, k, v, dy] = [&inputs.q, &inputs.k, &inputs.v, &inputs.dy].map(place);
        let (q, k, v, dy) = (q.view(), k.view(), v.view(), dy.view());

        let query_lengths = self.query_lengths.as_ref().map(|it| stream.upload(it, [self.batches]).unwrap());
        let key_lengths = self.key_lengths.as_ref().map(|it| stream.upload(it, [self.batches]).unwrap());
        let op = Attention::new().causal(self.causal);
        let op = self.scale.map_or(op, |scale| op.scale(scale));
        let op = query_lengths.as_ref().map_or(op, |lengths| op.query_lengths(lengths));
        let op = key_lengths.as_ref().map_or(op, |lengths| op.key_lengths(lengths));

        let mut y = Placed::<T>::output(stream, q.shape(), self.placement);
        let mut lse = Placed::<f32>::output(stream, &q.shape()[..3], self.placement);
        coverage.run(|| op.forward_saving_into(stream, q, k, v, y.view_mut(), lse.view_mut()));
        want.y.assert_matches(&y.read(stream), None, &context("y"));
        lse.read(stream).assert_close(&want.lse, Tolerance::of::<f32>(1.0), &context("lse"));

        // From the reference's `y`, so that the errors of the two passes do not add up.
        let y = place(&want.y.values);
        let old = [q, k, v].map(|input| Array::random::<T>(input.shape(), 5));
        let mut gradients = old.each_ref().map(place);
        coverage.run(|| {
            let setters = [AttentionGradientsMut::dq, AttentionGradientsMut::dk, AttentionGradientsMut::dv];
            let mut targets = AttentionGradientsMut::new();
            for (i, gradient) in gradients.iter_mut().enumerate().filter(|(i, _)| self.wanted[*i]) {
                let view = gradient.view_mut();
                let target: Gradient<T> = if self.accumulate { Accumulate(view).into() } else { view.into() };
                targets = setters[i](targets, target);
            }
            op.backward_into(stream, dy, q, k, v, y.view(), lse.view(), targets)
        });
        for (i, name) in ["dq", "dk", "dv"].into_iter().enumerate().filter(|(i, _)| self.wanted[*i]) {
            let old = self.accumulate.then_some(&old[i]);
            want.gradients[i].assert_matches(&gradients[i].read(stream), old, &context(name));
        }
    }
}
