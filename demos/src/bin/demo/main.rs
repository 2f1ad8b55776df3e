//! Runs norms, dropout, softmax and matmul forward and backward, checks them, and on a GPU times them.

mod op;
mod reference;
mod speed;

use anyhow::{Result, ensure};
use clap::Parser;
use op::{Inputs, Op};
use std::io::{self, Write};
use std::process::ExitCode;
use warpsmith::{Float, Stream, Tensor, bf16, f16};
use warpsmith_demos::{DeviceOption, report};

/// Not multiples of any tile, so that the edges are checked too.
const CHECKED_SHAPE: [usize; 2] = [70, 200];
/// Each tensor is larger than a GPU's cache.
const TIMED_SHAPE: [usize; 2] = [16384, 4096];
/// For f32, f16 and bf16. The last two are four times the error of one rounding.
const LIMITS: [f64; 3] = [1e-5, 4.0 / 2048.0, 4.0 / 256.0];

/// Checks norms, dropout, softmax and matmul against an f64 reference, and on a GPU times them
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    device: DeviceOption,
    /// The size to time [default: 16384 4096 on a GPU, and no timing on the CPU]
    #[arg(long, num_args = 2, value_names = ["ROWS", "COLUMNS"], action = clap::ArgAction::Set)]
    time: Vec<std::num::NonZeroUsize>,
}

fn main() -> ExitCode {
    run(&Options::parse()).map_or_else(report, |()| ExitCode::SUCCESS)
}

fn run(options: &Options) -> Result<()> {
    let (device, out) = (options.device.open()?, &mut io::stdout());
    let stream = device.stream()?;
    writeln!(out, "warpsmith on {} ({device})", device.name())?;
    check_all(&stream, out)?;
    match options.time[..] {
        [rows, columns] => speed::time_all(&stream, [rows.get(), columns.get()], out),
        _ if device.is_gpu() => speed::time_all(&stream, TIMED_SHAPE, out),
        _ => Ok(()),
    }
}

fn check_all(stream: &Stream, out: &mut impl Write) -> Result<()> {
    let [rows, columns] = CHECKED_SHAPE;
    let cells = |errors: [f64; 3]| errors.map(|error| format!("{error:>10.1e}")).concat();
    writeln!(out, "\nLargest relative error against f64, at {rows} x {columns}")?;
    writeln!(out, "{:20}{:>10}{:>10}{:>10}", "", "f32", "f16", "bf16")?;
    let mut failures = 0;
    for op in Op::ALL {
        let by_type = [errors::<f32>(stream, op)?, errors::<f16>(stream, op)?, errors::<bf16>(stream, op)?];
        for (index, pass) in ["forward", "backward"].into_iter().enumerate() {
            let errors = by_type.map(|passes| passes[index]);
            let is_close = errors.iter().zip(LIMITS).all(|(&error, limit)| error <= limit);
            failures += usize::from(!is_close);
            let verdict = if is_close { "ok" } else { "TOO LARGE" };
            writeln!(out, "{:12}{pass:8}{}  {verdict}", op.name(), cells(errors))?;
        }
    }
    writeln!(out, "{:20}{}", "limit", cells(LIMITS))?;
    ensure!(failures == 0, "{failures} of the passes have an error that is too large");
    Ok(())
}

/// Of the forward pass, and of the worst of the gradients.
fn errors<T: Float>(stream: &Stream, op: Op) -> Result<[f64; 2]> {
    let download = |tensor: &Tensor<T>| -> Result<Vec<f64>> {
        Ok(stream.download(tensor)?.into_iter().map(T::to_f64).collect())
    };
    let inputs = Inputs::random(stream, CHECKED_SHAPE)?;
    let saved = op.forward(stream, &inputs)?;
    let gradients = op.backward(stream, &inputs, &saved)?;

    let (y, expected_gradients) = reference::run(op, &inputs.try_map(download)?);
    let mut worst = 0.0;
    for (index, expected) in expected_gradients.iter().enumerate() {
        worst = relative_error(&download(&gradients[index])?, expected).max(worst);
    }
    Ok([relative_error(&download(&saved.y)?, &y), worst])
}

/// The largest over the elements. Values near 0 are judged on the scale of the typical one.
fn relative_error(found: &[f64], expected: &[f64]) -> f64 {
    let typical = (expected.iter().map(|value| value * value).sum::<f64>() / expected.len() as f64).sqrt();
    let errors =
        found.iter().zip(expected).map(|(found, exact)| (found - exact).abs() / (exact.abs() + typical));
    errors.map(|error| if error.is_nan() { f64::INFINITY } else { error }).fold(0.0, f64::max)
}
