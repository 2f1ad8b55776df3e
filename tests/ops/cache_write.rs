use crate::support::{
    Array, Coverage, Families, Placed, Placement, Tolerance, any_placement, assert_out_of_range,
    assert_refused, cover_on_each_device, for_each_float, seeded, streams,
};
use proptest::prelude::*;
use warpsmith::*;

pub const FAMILIES: &[&str] = &["cache_write"];

const BASE: f64 = 500.0;
const EPS: f64 = 1e-3;
/// Pages, and their size.
const CACHE: [usize; 2] = [3, 5];
/// The padding slot, and one that is written twice.
const SLOTS: [i32; 6] = [7, -1, 14, 0, 7, 5];

#[derive(Clone, Copy, Debug)]
struct Case {
    heads: [usize; 2],
    width: usize,
    rotary_width: usize,
    interleaved: bool,
    normalises: bool,
    placement: Placement,
}

impl Case {
    fn reference(&self, x: &Array, weight: &Array, positions: &[u32]) -> Array {
        let (mut y, pairs) = (x.clone(), self.rotary_width / 2);
        for (index, head) in y.values.chunks_mut(self.width).enumerate() {
            if self.normalises {
                let rms = (head.iter().map(|x| x * x).sum::<f64>() / self.width as f64 + EPS).sqrt();
                head.iter_mut().zip(&weight.values).for_each(|(x, weight)| *x *= weight / rms);
            }
            for j in 0..pairs {
                let (sin, cos) = (f64::from(positions[index / x.shape[1]])
                    * BASE.powf(-(j as f64) / pairs as f64))
                .sin_cos();
                let [a, b] = if self.interleaved { [2 * j, 2 * j + 1] } else { [j, j + pairs] };
                (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
            }
        }
        y
    }

    /// With weights of the type `W`.
    fn check<T: Float, W: Float>(&self, coverage: &Coverage) {
        let (stream, tokens, [heads, key_heads]) = (coverage.stream, SLOTS.len(), self.heads);
        let [q, k, v] = [(heads, 1), (key_heads, 2), (key_heads, 3)]
            .map(|(heads, seed)| Array::random::<T>(&[tokens, heads, self.width], seed));
        let (weights, old) = (
            [4, 5].map(|seed| Array::random::<W>(&[self.width], seed)),
            Array::random::<T>(&[CACHE[0], CACHE[1], key_heads, self.width], 6),
        );
        let [mut y, placed_k, placed_v, mut keys, mut values] =
            [&q, &k, &v, &old, &old].map(|array| Placed::<T>::new(stream, array, self.placement));
        let [q_weight, k_weight] =
            weights.each_ref().map(|weight| Placed::<W>::new(stream, weight, self.placement));
        let positions = [3, 0, 90, 41, 4, 1];
        let (slots, on_device) =
            (stream.upload(&SLOTS, [tokens]).unwrap(), stream.upload(&positions, [tokens]).unwrap());
        let rope = Rope::new(BASE)
            .positions(&on_device)
            .rotary_width(self.rotary_width)
            .interleaved(self.interleaved);
        let op = CacheWrite::new(&slots).rope(rope);
        let op = if self.normalises { op.qk_norm(EPS, q_weight.view(), k_weight.view()) } else { op };
        coverage.run(|| {
            op.forward_into(
                stream,
                InPlace,
                placed_k.view(),
                placed_v.view(),
                y.view_mut(),
                (keys.view_mut(), values.view_mut()),
            )
        });

        let (tolerance, context) =
            (Tolerance::of::<T>(4.0), format!("{self:?} in {} on {}", T::DTYPE, stream.device()));
        y.read(stream).assert_close(&self.reference(&q, &weights[0], &positions), tolerance, &context);
        let written = |new: &Array| {
            let (mut cache, row) = (old.clone(), key_heads * self.width);
            for (token, slot) in SLOTS.into_iter().enumerate().filter(|(_, slot)| *slot >= 0) {
                cache.values[slot as usize * row..][..row].copy_from_slice(&new.values[token * row..][..row]);
            }
            cache
        };
        keys.read(stream).assert_close(
            &written(&self.reference(&k, &weights[1], &positions)),
            tolerance,
            &context,
        );
        assert_eq!(values.read(stream).values, written(&v).values, "{context}");
    }
}

#[test]
fn every_kernel_matches_the_reference() {
    fn each_packing<T: Float>(coverage: &Coverage) {
        let case = Case {
            heads: [4, 2],
            width: 48,
            rotary_width: 48,
            interleaved: false,
            normalises: true,
            placement: Placement::Padded,
        };
        case.check::<T, T>(coverage);
        Case { interleaved: true, width: 56, rotary_width: 32, ..case }.check::<T, T::Accumulator>(coverage);
        Case { width: 75, rotary_width: 70, ..case }.check::<T, T>(coverage);
        Case { heads: [40, 9], width: 256, rotary_width: 256, normalises: false, ..case }
            .check::<T, T>(coverage);
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| for_each_float!(each_packing(coverage)));
}

#[test]
fn a_head_s_squares_may_leave_the_range() -> Result<()> {
    for (stream, size) in
        streams().iter().flat_map(|stream| [(stream, 1e19), (stream, 1e38), (stream, 1e-30)])
    {
        let x = stream.upload(&[3.0, -3.0, 1.0, 2.0].map(|value: f32| value * size), [1, 1, 4])?;
        let (slots, ones) = (stream.upload(&[0u32], [1])?, stream.upload(&[1.0f32; 4], [4])?);
        let (mut keys, mut values) = (stream.zeros([1, 1, 1, 4])?, stream.zeros([1, 1, 1, 4])?);
        let y = CacheWrite::new(&slots).qk_norm(0.0, &ones, &ones).forward(
            stream,
            &x,
            &x,
            &x,
            (&mut keys, &mut values),
        )?;
        assert!((stream.download(&y)?[0] - 3.0 / 5.75f32.sqrt()).abs() < 1e-5, "at {size}");
    }
    Ok(())
}

#[test]
fn it_is_one_launch_in_which_the_last_token_of_a_slot_stays_and_a_bad_slot_is_reported() -> Result<()> {
    for stream in streams() {
        let tokens = 300;
        let x = stream.upload(&Vec::from_iter((0..tokens).map(|token| token as f32)), [tokens, 1, 1])?;
        let mut slots = Vec::from_iter((0..tokens as u32).map(|token| token % 3));
        (slots[298], slots[299]) = (u32::MAX, 4);
        let slots = stream.upload(&slots, [tokens])?;
        let (mut keys, mut values) = (stream.zeros([2, 2, 1, 1])?, stream.zeros([2, 2, 1, 1])?);
        let mut write = || CacheWrite::new(&slots).forward(&stream, &x, &x, &x, (&mut keys, &mut values));
        assert_eq!(stream.plan(&mut write)?.kernels().count(), 1);
        let y = write()?;
        assert_out_of_range(&stream, ["cache_write", "slots"], 4, 4);
        assert_eq!(stream.download(&y)?, stream.download(&x)?);
        assert_eq!([stream.download(&keys)?, stream.download(&values)?], [[297.0, 295.0, 296.0, 0.0]; 2]);
    }
    Ok(())
}

#[test]
fn bad_arguments_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let zeros = |shape: &[usize]| stream.zeros::<f16>(shape).unwrap();
    let (slots, few, weight, short) =
        (stream.zeros::<u32>([3])?, stream.zeros::<u32>([2])?, zeros(&[8]), zeros(&[4]));
    let (op, q, k, cache) = (CacheWrite::new(&slots), &[3, 4, 8][..], &[3, 2, 8][..], &[5, 16, 2, 8][..]);
    for (op, [q, k, keys, values], operand) in [
        (op, [&[3, 32][..], k, cache, cache], "q"),
        (op, [q, &[2, 2, 8], cache, cache], "k"),
        (op, [q, k, &[80, 2, 8], cache], "key_cache"),
        (op, [q, k, cache, &[5, 16, 2, 4]], "value_cache"),
        (CacheWrite::new(&few), [q, k, cache, cache], "slots"),
        (op.rope(Rope::new(1e4).positions(&few)), [q, k, cache, cache], "positions"),
        (op.rope(Rope::new(1e4).rotary_width(10)), [q, k, cache, cache], "rotary_width"),
        (op.qk_norm(-1.0, &weight, &weight), [q, k, cache, cache], "eps"),
        (op.qk_norm(0.0, &weight, &short), [q, k, cache, cache], "k_weight"),
    ] {
        let result =
            op.forward(&stream, &zeros(q), &zeros(k), &zeros(k), (&mut zeros(keys), &mut zeros(values)));
        assert_refused(result, "cache_write", operand);
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_heads_in_any_layout(heads in (1usize..6, 1usize..4), pairs in 0usize..5, rest in 0usize..20, flags: [bool; 2], placement in any_placement()) {
        let (rotary_width, [interleaved, normalises]) = (16 * pairs, flags);
        let case = Case { heads: heads.into(), width: (rotary_width + rest / 2 * rest).max(1), rotary_width, interleaved, normalises, placement };
        streams().iter().for_each(|stream| case.check::<bf16, f32>(&Coverage::new(stream)));
    }
}
