//! Timing by graph replay, which leaves the host's share of a call out.

use crate::op::{Inputs, Op};
use anyhow::Result;
use std::io::Write;
use warpsmith::{Stream, bf16};

const WARM_UP_REPLAYS: u32 = 5;
const TIMED_REPLAYS: u32 = 20;

pub fn time_all(stream: &Stream, [rows, columns]: [usize; 2], out: &mut impl Write) -> Result<()> {
    let inputs = Inputs::random(stream, [rows, columns])?;
    writeln!(out, "\nSpeed in bf16 at {rows} x {columns} (matmul: by {columns} x {columns})")?;
    let gigabytes = (rows * columns * size_of::<bf16>()) as f64 / 1e9;
    let teraflop = 2.0 * (rows * columns) as f64 * columns as f64 / 1e12;
    for op in Op::ALL {
        let saved = op.forward::<bf16>(stream, &inputs)?;
        let forward = seconds(stream, || op.forward(stream, &inputs))?;
        let backward = seconds(stream, || op.backward(stream, &inputs, &saved))?;
        // The products of each pass, or the large tensors that it must read or write.
        let (work, unit) = match op {
            Op::Matmul => ([teraflop, 2.0 * teraflop], "TFLOP/s"),
            Op::Dropout => ([2.0 * gigabytes; 2], "GB/s"),
            _ => ([2.0 * gigabytes, 3.0 * gigabytes], "GB/s"),
        };
        for (pass, seconds, work) in [("forward", forward, work[0]), ("backward", backward, work[1])] {
            writeln!(
                out,
                "{:12}{pass:8}{:>10.1} us{:>10.1} {unit}",
                op.name(),
                seconds * 1e6,
                work / seconds
            )?;
        }
    }
    Ok(())
}

/// The mean time that the device takes for `calls`.
fn seconds<R>(stream: &Stream, calls: impl FnOnce() -> warpsmith::Result<R>) -> Result<f64> {
    let (graph, _results) = stream.capture(calls)?;
    let replay = |times| (0..times).try_for_each(|_| graph.replay(stream));
    replay(WARM_UP_REPLAYS)?;
    let start = stream.record_event()?;
    replay(TIMED_REPLAYS)?;
    Ok(stream.record_event()?.elapsed_since(&start)?.as_secs_f64() / f64::from(TIMED_REPLAYS))
}
