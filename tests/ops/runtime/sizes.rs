//! Shapes that are vast or empty get an answer at once: a plan, or a refusal.

use crate::support::{seeded, streams};
use proptest::prelude::*;
use proptest::sample::select;
use warpsmith::*;

/// Gives the number of elements in its results, and of ids, which are checked even where the rows are empty.
type Op = fn(&Stream, [usize; 4]) -> Result<usize>;

/// Each op with its backward pass, on tensors of these sizes.
#[rustfmt::skip]
fn ops<T: Float>() -> Vec<(&'static str, Op)> {
    macro_rules! ops {
        ($(|$s:ident, $sizes:pat_param| $body:expr;)*) => { vec![$((stringify!($body), (|$s, $sizes| Ok($body)) as Op)),*] };
    }
    macro_rules! both_passes {
        ($s:ident, $norm:expr, $x:expr) => {{
            let (norm, x) = ($norm, $x);
            let (y, statistics) = norm.forward_saving($s, &x)?;
            let dweight = norm.backward($s, &y, &x, &statistics)?.dweight.map_or(0, |it| it.len());
            y.len() + statistics.rstd.len() + dweight
        }};
    }
    ops! {
        |s, [a, b, ..]| LayerNorm::new(1e-5).forward(s, &s.empty::<T>([a, b])?)?.len();
        |s, [a, b, c, _]| GroupNorm::new(1, 1e-5).forward(s, &s.empty::<T>([a, b, c])?)?.len();
        |s, [a, b, ..]| { let w = s.empty::<T>([b])?; both_passes!(s, RmsNorm::new(1e-5).weight(&w), s.empty::<T>([a, b])?) };
        |s, [a, b, c, _]| { let w = s.empty::<T>([b])?; both_passes!(s, GroupNorm::new(b.max(1), 1e-5).weight(&w), s.empty::<T>([a, b, c])?) };
        |s, [a, b, ..]| { let x = s.empty::<T>([a, b])?; RmsNorm::new(1e-5).residual().forward(s, &x, &x)?.len() };
        |s, [a, b, c, _]| LayerNorm::new(1e-5).embedding(&s.empty::<T>([a, b])?).forward(s, &s.empty::<u32>([c])?)?.len() + c;
        |s, [a, b, c, d]| { let y = softmax(s, &s.empty::<T>([a, b, c])?, d % 3)?; log_softmax_backward(s, &y, &y, d % 3)?.len() };
        |s, sizes| { let y = MaskedSoftmax::new().causal(true).forward(s, &s.empty::<T>(sizes)?)?; MaskedSoftmax::new().backward(s, &y, &y)?.len() };
        |s, [a, b, ..]| CrossEntropy::new().ignore_index(0).forward_backward(s, &s.empty::<T>([a, b])?, &s.empty::<u32>([a])?)?.dlogits.len() + 1;
        |s, [a, b, c, d]| matmul(s, &s.empty::<T>([a, b, c])?, &s.empty::<T>([a, c, d])?)?.len();
        |s, [a, b, c, d]| Matmul::new().tf32(true).forward(s, s.empty::<T>([a, 2, c, b])?.t(), s.empty::<T>([a, 1, d, c])?.t())?.len();
        |s, [a, b, c, d]| { let x = s.empty::<T>([a, b, d])?; Matmul::new().activation_backward(Activation::Gelu, &x).forward(s, &s.empty::<T>([a, b, c])?, &s.empty::<T>([c, d])?)?.len() };
        |s, [a, b, c, d]| {
            let (q, k) = (s.empty::<bf16>([a, b, c, 64])?, s.empty::<bf16>([a, b, d, 64])?);
            let (y, lse) = Attention::new().causal(true).forward_saving(s, &q, &k, &k)?;
            Attention::new().backward(s, &y, &q, &k, &k, &y, &lse)?.dk.len() + y.len()
        };
        |s, [a, b, c, d]| sum(s, &s.empty::<T>([a, b, c])?, d % 3)?.len();
        |s, [a, b, c, d]| argmax::<T, i64>(s, &s.empty::<T>([a, b, c])?, d % 3)?.len();
        |s, [a, b, ..]| GlobalNorm::new().include(s.empty::<T>([a, b])?.t()).forward(s)?.len();
        |s, sizes| copy(s, s.empty::<T>(sizes)?.permute([3, 1, 0, 2])?)?.len();
        |s, [a, b, c, _]| gated_silu(s, &add(s, &s.empty::<T>([a, 1, c])?, &s.empty::<T>([b, c])?)?, &s.empty::<T>([a, b, c])?)?.len();
        |s, [a, b, ..]| Dropout::new(0.5, Philox::new(1, 2)).forward_saving(s, &s.empty::<T>([a, b])?)?.0.len();
        |s, sizes| Rope::new(1e4).forward(s, &s.empty::<T>(sizes)?)?.len();
        |s, [a, b, c, _]| embedding(s, &s.empty::<T>([a, b])?, &s.empty::<u32>([c])?)?.len() + c;
        |s, [a, b, c, _]| embedding_backward(s, &s.empty::<T>([c, b])?, &s.empty::<u32>([c])?, a)?.len() + c;
        |s, [a, b, c, _]| { let mut table = s.empty::<T>([a, b])?; write_rows(s, &s.empty::<T>([c, b])?, &s.empty::<u32>([c])?, &mut table)?; c };
        |s, sizes @ [.., c, d]| { let window = Window::new([1, 1]); col2im(s, &im2col(s, &s.empty::<T>(sizes)?, window)?, window, [c, d])?.len() };
    }
}

fn check(stream: &Stream, sizes: [usize; 4]) {
    for (text, op) in [ops::<bf16>(), ops::<f32>()].concat() {
        let mut results = 0;
        let planned =
            std::panic::AssertUnwindSafe(|| stream.plan(|| op(stream, sizes).map(|len| results = len)));
        match std::panic::catch_unwind(planned).unwrap_or_else(|_| panic!("{sizes:?} in {text}")) {
            Ok(plan) => assert!(results > 0 || plan.kernels().count() == 0, "{sizes:?} in {text}: {plan:?}"),
            Err(error) => {
                assert!(matches!(error, Error::InvalidArgument { .. }), "{sizes:?} in {text}: {error}")
            }
        }
    }
}

fn size() -> impl Strategy<Value = usize> {
    let vast = (0..42u32, 0..3usize).prop_map(|(power, beyond)| (1 << power) + beyond - 1);
    prop_oneof![select(&[0, 1, 2, 8, 256][..]), vast]
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn any_plan_is_made_or_refused_and_launches_nothing_for_no_result(sizes in [size(), size(), size(), size()]) {
        [Device::cpu(), Device::cpu().portable()].iter().for_each(|device| check(&device.stream().unwrap(), sizes));
    }
}

#[test]
fn strides_beyond_a_tensor_map_take_the_portable_kernels() -> Result<()> {
    for s in &streams() {
        let plan = s.plan(|| {
            matmul(s, &s.empty::<bf16>([2, 1 << 19, 1 << 20])?, &s.empty::<bf16>([2, 1 << 20, 256])?)?;
            let x = s.empty::<bf16>([2, 64, 1 << 26, 128])?;
            let (y, lse) = Attention::new().forward_saving(s, &x, &x, &x)?;
            Attention::new().backward(s, &y, &x, &x, &x, &y, &lse)
        })?;
        assert!(
            plan.kernels().count() >= 4 && !plan.kernels().any(|name| name.contains("hopper")),
            "{plan:?}"
        );
    }
    Ok(())
}

#[test]
fn empty_rows_are_no_work_however_many_or_long() -> Result<()> {
    for s in &streams() {
        let (x, norm) = (s.empty::<f32>([1, 0, 1 << 32])?, GroupNorm::new(1, 1e-5));
        let (y, statistics) = norm.forward_saving(s, &x)?;
        assert!(norm.backward(s, &y, &x, &statistics)?.dx.is_empty());
        assert!(s.download(&statistics.rstd)?[0].is_nan());
        assert!(LayerNorm::new(1e-5).forward(s, &s.empty::<f32>([1 << 33, 0])?)?.is_empty());
        s.synchronize()?;
    }
    Ok(())
}
