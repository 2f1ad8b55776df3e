//! One problem, and the check of both its passes.

use super::form::{Arrangement, Form};
use super::reference::reference;
use crate::dropout::reference::Sequence;
use crate::support::{Array, Coverage, Placed, Placement, Tolerance};
use std::ops::Range;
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
    pub window: Option<usize>,
    pub soft_cap: Option<f64>,
    /// Along which of the batches, heads, queries and keys a bias varies, if there is one.
    pub bias: Option<[bool; 4]>,
    /// Its probability, and its words.
    pub dropout: Option<(f64, Sequence)>,
    /// Of the queries, and of the keys.
    pub forms: [Form; 2],
    pub batch_invariant: bool,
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
    pub bias: Option<Array>,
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
            window: None,
            soft_cap: None,
            bias: None,
            dropout: None,
            forms: [Form::Dense; 2],
            batch_invariant: false,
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

    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    pub fn packed(self) -> Self {
        Self { forms: [Form::Packed; 2], ..self }
    }

    /// With packed queries.
    pub fn paged(self, page_size: usize) -> Self {
        Self { forms: [Form::Packed, Form::Paged(page_size)], ..self.forward_only() }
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

    pub fn keys_seen(&self, batch: usize, query: usize) -> Range<usize> {
        let [queries, keys] = self.lengths_of(batch);
        let after_own = (query + keys + 1).saturating_sub(queries);
        let end = if query >= queries {
            0
        } else if self.causal {
            after_own
        } else {
            keys
        };
        self.window.map_or(0, |window| after_own.saturating_sub(window)).min(end)..end
    }

    /// Of the queries, and of the keys.
    pub fn arrangements(&self) -> [Arrangement; 2] {
        [(0, self.queries), (1, self.keys)].map(|(side, positions)| {
            let needed = |batch| side * self.keys_seen(batch, 0).start..self.lengths_of(batch)[side];
            Arrangement::new(self.forms[side], positions, &Vec::from_iter((0..self.batches).map(needed)))
        })
    }

    /// What dropout multiplies a weight by, from its batch, head, query and key.
    pub fn dropout_factors(&self) -> impl Fn([usize; 4]) -> f64 {
        let sides = self.arrangements();
        move |[batch, head, query, key]| {
            let Some((p, words)) = self.dropout else { return 1.0 };
            let [[queries, first_query], [keys, first_key]] =
                sides.each_ref().map(|side| side.among_weights(batch));
            let matrix =
                if self.forms[0] == Form::Packed { 0 } else { batch } * self.key_heads * self.group + head;
            let word = words.word((matrix * queries + first_query + query) * keys + first_key + key);
            if f64::from(word) >= (p * 2f64.powi(32)).floor() { (1.0 - p).recip() } else { 0.0 }
        }
    }

    /// Calls `run` with the op, whose operands are then on the device.
    pub fn with_op<T: Float, R>(
        &self,
        stream: &Stream,
        bias: Option<&Array>,
        run: impl FnOnce(Attention) -> R,
    ) -> R {
        let query_lengths = self.query_lengths.as_ref().map(|it| stream.upload(it, [self.batches]).unwrap());
        let all_keys = matches!(self.forms[1], Form::Paged(_)).then(|| vec![self.keys as i64; self.batches]);
        let key_lengths =
            self.key_lengths.clone().or(all_keys).map(|it| stream.upload(&it, [self.batches]).unwrap());
        let [query_ids, key_ids] = self.arrangements().map(|it| stream.upload(&it.ids.0, &it.ids.1).ok());
        let bias = bias.map(|bias| Placed::<T>::new(stream, bias, self.placement));

        let dropout = self.dropout.map(|(p, words)| Dropout::new(p, words.philox()));

        let op = Attention::new().causal(self.causal).batch_invariant(self.batch_invariant);
        let op = dropout.iter().fold(op, Attention::dropout);
        let op = self.scale.into_iter().fold(op, Attention::scale);
        let op = self.window.into_iter().fold(op, Attention::window);
        let op = self.soft_cap.into_iter().fold(op, Attention::soft_cap);
        let op = bias.iter().map(Placed::view).fold(op, Attention::bias);
        let op = match self.forms[0] {
            Form::Dense => query_lengths.iter().fold(op, Attention::query_lengths),
            _ => query_ids.iter().fold(op, Attention::query_offsets),
        };
        run(match self.forms[1] {
            Form::Dense => key_lengths.iter().fold(op, Attention::key_lengths),
            Form::Packed => key_ids.iter().fold(op, Attention::key_offsets),
            Form::Paged(_) => key_lengths
                .iter()
                .fold(key_ids.iter().fold(op, Attention::page_table), Attention::key_lengths),
        })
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
        let sizes = [self.batches, self.key_heads * self.group, self.queries, self.keys];
        let bias = self.bias.map(|varies| {
            Array::random::<T>(&[0, 1, 2, 3].map(|axis| if varies[axis] { sizes[axis] } else { 1 }), 6)
        });
        Inputs { q: random(0, 1), k: random(1, 2), v: random(1, 3), dy: random(0, 4), bias }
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
        self.with_op::<T, _>(coverage.stream, inputs.bias.as_ref(), |op| {
            self.check_op::<T>(coverage, inputs, op)
        });
    }

    fn check_op<T: Float>(&self, coverage: &Coverage, inputs: &Inputs, op: Attention) {
        let (stream, want, sides) = (coverage.stream, reference::<T>(self, inputs), self.arrangements());
        let context = |name| format!("{name} of {self:?} in {} on {}", T::DTYPE, stream.device());
        let place = |side: usize, array: &Array, filler| {
            Placed::<T>::new(stream, &sides[side].pack(array, filler), self.placement)
        };
        let dense = [(0, &inputs.q), (1, &inputs.k), (1, &inputs.v), (0, &inputs.dy)];
        let placed = dense.map(|(side, array)| place(side, array, f64::NAN));
        let [q, k, v, dy] = placed.each_ref().map(Placed::view);

        let mut y = Placed::<T>::output(stream, q.shape(), self.placement);
        let mut lse = Placed::<f32>::output(stream, &q.shape()[..q.shape().len() - 1], self.placement);
        coverage.run(|| op.forward_saving_into(stream, q, k, v, y.view_mut(), lse.view_mut()));
        want.y.assert_matches(
            &sides[0].unpack(y.read(stream), inputs.q.map(|_| 0.0), 0.0),
            None,
            &context("y"),
        );
        let got = sides[0].unpack(lse.read(stream), want.lse.map(|_| f64::NEG_INFINITY), f64::NEG_INFINITY);
        got.assert_close(&want.lse, Tolerance::of::<f32>(1.0), &context("lse"));
        if matches!(self.forms[1], Form::Paged(_)) {
            return;
        }

        // From the reference's `y`, so that the errors of the two passes do not add up.
        let y = place(0, &want.y.values, f64::NAN);
        let old = [0, 1, 2].map(|i| Array::random::<T>(&dense[i].1.shape, 5));
        let mut gradients = [0, 1, 2].map(|i| place(dense[i].0, &old[i], 1.0));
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
            let kept = f64::from(self.accumulate);
            let got = sides[dense[i].0].unpack(gradients[i].read(stream), old[i].map(|old| old * kept), kept);
            want.gradients[i].assert_matches(&got, self.accumulate.then_some(&old[i]), &context(name));
        }
    }
}
