//! Streams and memory that are shared with other libraries. Here warpsmith itself, or the host, plays the other one.

mod with_cudarc;
#[cfg(feature = "cuda")]
mod with_cust;

use super::keep_busy;
use super::order::with_slow_and_quick;
use crate::support::{assert_refused, streams};
use std::ptr::null_mut;
use std::sync::Arc;
use warpsmith::*;

const LEN: usize = 1000;

/// Runs `work` on the lent memory as another library would: on the same stream, unknown to the tensor.
fn as_a_stranger<R>(
    stream: &Stream,
    loan: Loan<f32>,
    work: impl FnOnce(&mut Tensor<f32>) -> Result<R>,
) -> Result<R> {
    // SAFETY: the tests lend `LEN` dense elements, and this tensor is gone before the loan.
    let mut alias = unsafe { stream.wrap_memory(loan.as_ptr(), [LEN], ())? };
    keep_busy(stream)?;
    work(&mut alias)
}

#[test]
fn the_executor_works_in_borrowed_host_memory_at_any_alignment() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let values = Vec::from_iter((0..72).map(|i| (i * i % 13) as f32));
    for shift in 0..4 {
        let (input, mut output) = (&values[shift..][..64], [f32::NAN; 72]);
        // SAFETY: both outlive their tensors, and `input` is only read.
        let (x, mut y) = unsafe {
            let x = stream.wrap_memory(input.as_ptr().cast_mut(), [64], ())?;
            (x, stream.wrap_memory(output[shift..].as_mut_ptr(), [8, 8], ())?)
        };
        let norm = LayerNorm::new(1e-5);
        norm.forward_into(&stream, x.strided([8, 8], [1, 8], 0)?, &mut y)?;
        drop(y);
        let want = norm.forward(&stream, stream.upload(input, [8, 8])?.t())?;
        assert_eq!(output[shift..][..64], stream.download(&want)?);
        assert_eq!(output.iter().filter(|value| value.is_nan()).count(), 8);
    }
    Ok(())
}

#[test]
fn an_owner_is_dropped_after_the_last_tensor_or_graph_that_needs_it() -> Result<()> {
    for theirs in streams() {
        let (of_stream, of_memory) = (Arc::new(()), Arc::new(()));
        let kept = || [&of_stream, &of_memory].map(|owner| Arc::strong_count(owner) > 1);
        let buffer = theirs.upload(&[4.0f32; LEN], [LEN])?;
        let loan = theirs.lend(&buffer)?;
        // SAFETY: `theirs` and the loan outlive all that is made here, which only reads the buffer.
        let (stream, x) = unsafe {
            let stream = theirs.device().wrap_stream(theirs.raw_handle(), of_stream.clone())?;
            let x = stream.wrap_memory(loan.as_ptr(), [LEN], of_memory.clone())?;
            (stream, x)
        };
        assert_eq!(stream.raw_handle(), theirs.raw_handle());
        let (graph, y) = stream.capture(|| sqrt(&stream, &x))?;
        drop(x);
        graph.replay(&stream)?;
        assert_eq!((stream.download(&y)?, kept()), (vec![2.0; LEN], [true, true]));
        drop((graph, stream));
        assert_eq!(kept(), [true, false]);
        drop(y);
        assert_eq!(kept(), [false, false]);
        // The handle was not destroyed.
        theirs.synchronize()?;
    }
    Ok(())
}

#[test]
fn a_loan_is_ordered_as_an_op_is() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let mut x = quick.zeros::<f32>([LEN])?;
        keep_busy(slow)?;
        fill(slow, 1.0, &mut x)?;
        let loan = quick.lend(&x)?;
        // SAFETY: the tensor is only read, and is gone before the loan.
        assert_eq!(quick.download(&unsafe { quick.wrap_memory(loan.as_ptr(), [LEN], ())? })?, [1.0; LEN]);
        drop(loan);

        // `quick` catches up with `slow` after the loan begins, and must do so again after it ends.
        let loan = slow.lend_mut(&mut x)?;
        quick.download(&slow.zeros::<f32>([1])?)?;
        as_a_stranger(slow, loan, |x| fill(slow, 2.0, x))?;
        assert_eq!(quick.download(&x)?, [2.0; LEN]);

        let late = as_a_stranger(slow, slow.lend(&x)?, |x| copy(slow, &*x))?;
        drop(x);
        let reused = quick.upload(&[3.0f32; LEN], [LEN])?;
        assert_eq!([slow.download(&late)?, quick.download(&reused)?], [[2.0; LEN], [3.0; LEN]]);
        Ok(())
    })
}

#[test]
fn wrapped_memory_changes_hands_in_the_order_of_its_stream() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let mut buffer = slow.zeros::<f32>([LEN])?;
        keep_busy(slow)?;
        fill(slow, 1.0, &mut buffer)?;
        let early = as_a_stranger(slow, slow.lend(&buffer)?, |x| copy(quick, &*x))?;
        let late =
            as_a_stranger(quick, quick.lend(&buffer)?, |x| keep_busy(slow).and_then(|()| copy(slow, &*x)))?;
        fill(quick, 2.0, &mut buffer)?;
        assert_eq!([quick.download(&early)?, quick.download(&late)?], [[1.0; LEN]; 2]);
        Ok(())
    })
}

#[test]
fn a_replay_is_refused_while_it_would_conflict_with_a_loan() -> Result<()> {
    for stream in streams() {
        let (mut x, mut y) = (stream.upload(&[1, 2], [2])?, stream.zeros::<i32>([2, 2])?);
        let (graph, ()) = stream.capture(|| copy_into(&stream, &x, y.view_mut().select(0, 0)?))?;
        let other = stream.device().stream()?;
        for replaying in [&stream, &other] {
            let refused = |loan: Loan<i32>| {
                assert_refused(graph.replay(replaying), "replay", "graph");
                drop(loan);
            };
            refused(stream.lend(&y)?);
            refused(stream.lend_mut(y.view_mut().select(1, 1)?)?);
            refused(stream.lend_mut(&mut x)?);
        }
        assert_eq!(stream.download(&y)?, [0; 4]);
        let _harmless = (stream.lend(&x)?, stream.lend(y.select(0, 1)?)?);
        graph.replay(&other)?;
        assert_eq!(stream.download(&y)?, [1, 2, 0, 0]);
    }
    Ok(())
}

#[test]
fn bad_handles_pointers_and_loans_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let mut words = [0u32; 2];
    // SAFETY: each is refused, or has no elements.
    unsafe {
        assert_refused(stream.device().wrap_stream(words.as_mut_ptr().cast(), ()), "wrap_stream", "handle");
        assert_refused(stream.wrap_memory(null_mut::<f32>(), [1], ()), "wrap_memory", "pointer");
        assert_refused(stream.wrap_memory(words.as_mut_ptr().byte_add(1), [1], ()), "wrap_memory", "pointer");
        assert_refused(stream.wrap_memory(words.as_mut_ptr(), [1; 9], ()), "wrap_memory", "shape");
        let empty = stream.wrap_memory(null_mut::<f32>(), [3, 0], ())?;
        assert_eq!(stream.download(&sum(&stream, &empty, 1)?)?, [0.0; 3]);
    }
    let x = stream.zeros::<f32>([2])?;
    assert_refused(stream.device().portable().stream()?.lend(&x), "lend", "view");
    let captured = stream.capture(|| stream.lend(&x).map(drop));
    assert!(matches!(captured, Err(Error::NotCapturable { op: "lend", .. })), "{captured:?}");
    Ok(())
}
