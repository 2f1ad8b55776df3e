//! Streams never race. A GPU shows a missing wait by a wrong value, and the executor reports it.

use super::keep_busy;
use crate::support::streams;
use std::time::Duration;
use warpsmith::*;

const LEN: usize = 1000;

/// Runs `test` with a busy stream and an idle one. It runs twice, since compiling a kernel may wait for both.
pub fn with_slow_and_quick(test: impl Fn(&Stream, &Stream) -> Result<()>) -> Result<()> {
    for slow in streams() {
        let quick = slow.device().stream()?;
        (0..2).try_for_each(|_| test(&slow, &quick))?;
    }
    Ok(())
}

#[test]
fn a_read_waits_for_a_slow_producer() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let mut x = quick.zeros::<f32>([2])?;
        // Each turn needs a wait of its own.
        for (index, want) in [(0, [0.0, 1.0]), (1, [1.0, 0.0])] {
            fill(quick, 0.0, &mut x)?;
            keep_busy(slow)?;
            fill(slow, f32::NEG_INFINITY, x.view_mut().select(0, index)?)?;
            assert_eq!(quick.download(&softmax(quick, &x, 0)?)?, want);
        }
        keep_busy(slow)?;
        fill(slow, 5.0, &mut x)?;
        assert_eq!(quick.download(&x)?, [5.0; 2]);
        Ok(())
    })
}

#[test]
fn a_write_waits_for_every_slow_reader() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let (mut x, third) = (quick.upload(&[1; LEN], [LEN])?, slow.device().stream()?);
        keep_busy(slow)?;
        let (late, early) = (copy(slow, &x)?, copy(&third, &x)?);
        quick.upload_into(&[2; LEN], &mut x)?;
        keep_busy(slow)?;
        let later = copy(slow, &x)?;
        fill(quick, 3, &mut x)?;
        for (tensor, want) in [(x, 3), (early, 1), (late, 1), (later, 2)] {
            assert_eq!(quick.download(&tensor)?, [want; LEN]);
        }
        Ok(())
    })
}

#[test]
fn a_write_waits_for_a_slow_writer() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let mut x = quick.zeros::<i32>([LEN])?;
        keep_busy(slow)?;
        fill(slow, 1, &mut x)?;
        fill(quick, 2, &mut x)?;
        assert_eq!(slow.download(&x)?, [2; LEN]);
        Ok(())
    })
}

#[test]
fn memory_that_another_stream_reads_is_not_reused_early() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let x = quick.upload(&[1; LEN], [LEN])?;
        keep_busy(slow)?;
        let y = copy(slow, &x)?;
        drop(x);
        let reused = quick.upload(&[2; LEN], [LEN])?;
        assert_eq!([slow.download(&y)?, quick.download(&reused)?], [[1; LEN], [2; LEN]]);
        Ok(())
    })
}

#[test]
fn reused_memory_waits_for_its_pool_s_stream_on_any_other() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let old = slow.upload(&[1; LEN], [LEN])?;
        keep_busy(slow)?;
        let y = copy(slow, &old)?;
        drop(old);
        let mut reused = slow.empty::<i32>([LEN])?;
        fill(quick, 2, &mut reused)?;
        assert_eq!([slow.download(&y)?, quick.download(&reused)?], [[1; LEN], [2; LEN]]);
        Ok(())
    })
}

#[test]
fn a_write_passes_on_the_order_of_the_uses_before_it() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let (mut x, others) = (slow.zeros::<i32>([LEN])?, [(); 20].map(|()| slow.device().stream().unwrap()));
        keep_busy(slow)?;
        fill(slow, 1, x.view_mut().slice(0, ..LEN / 2)?)?;
        for other in &others {
            fill(other, 1, x.view_mut().slice(0, LEN / 2..)?)?;
        }
        let copies: Vec<_> = others.iter().map(|other| copy(other, &x)).collect::<Result<_>>()?;
        fill(quick, 2, &mut x)?;
        copies.iter().for_each(|copy| assert_eq!(quick.download(copy).unwrap(), [1; LEN]));
        Ok(())
    })
}

/// No memory checker, the executor included, may take a row's neighbour for a part of it.
#[test]
fn threads_write_interleaved_rows_of_one_tensor() -> Result<()> {
    const WIDTH: usize = 16_387;
    for stream in streams() {
        let mut x = stream.zeros::<f32>([2, 2, WIDTH])?;
        let (left, right) = x.view_mut().split_at(1, 1)?;
        std::thread::scope(|scope| {
            for (half, own) in [left, right].map(|half| (half, stream.device().stream().unwrap())) {
                scope.spawn(move || softmax_into(&own, InPlace, 2, half).unwrap());
            }
        });
        assert!(stream.download(&x)?.iter().all(|y| (y * WIDTH as f32 - 1.0).abs() < 1e-5));
    }
    Ok(())
}

#[test]
fn a_tensor_outlives_the_busy_stream_that_made_it() -> Result<()> {
    for stream in streams() {
        let maker = stream.device().stream()?;
        let made = std::thread::spawn(move || {
            let mut x = maker.zeros::<i32>([LEN])?;
            keep_busy(&maker)?;
            fill(&maker, 4, &mut x).map(|()| x)
        });
        assert_eq!(stream.download(&made.join().unwrap()?)?, [4; LEN]);
    }
    Ok(())
}

#[test]
fn events_order_streams_and_time_them() -> Result<()> {
    with_slow_and_quick(|slow, quick| {
        let start = slow.record_event()?;
        keep_busy(slow)?;
        let end = slow.record_event()?;
        quick.wait_for(&end)?;
        quick.record_event()?.synchronize()?;
        assert!(start.is_reached()? && end.is_reached()?);
        assert!(end.elapsed_since(&start)? > Duration::ZERO);
        assert_eq!(start.elapsed_since(&end)?, Duration::ZERO);
        Ok(())
    })
}
