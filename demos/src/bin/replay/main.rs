//! Runs ops on tensors from safetensors files, and saves the results. `docs/demos.md` has the format.

mod case;
mod elementwise;
mod movement;
mod norms;
mod ops;
mod training;
mod vision;

use anyhow::{Context, Result, bail, ensure};
use case::{Case, Refusal};
use clap::Parser;
use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use warpsmith::{DType, Device, Float, Stream, bf16, f16};
use warpsmith_demos::{DeviceOption, TensorFile, note, report};

/// Runs one op for each case file, and writes its results to a file of the same name
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    device: DeviceOption,
    /// The folder for the results, made if it is missing
    out_dir: PathBuf,
    /// Safetensors files, each with an op and its inputs
    #[arg(required = true, value_name = "CASE")]
    cases: Vec<PathBuf>,
}

fn main() -> ExitCode {
    replay_all(&Options::parse()).unwrap_or_else(report)
}

/// A case that fails is reported at once, and the others still run.
fn replay_all(Options { device, out_dir, cases }: &Options) -> Result<ExitCode> {
    let device = device.open()?;
    fs::create_dir_all(out_dir).with_context(|| format!("cannot make the folder {}", out_dir.display()))?;
    let mut status = ExitCode::SUCCESS;
    for (case, result) in cases.iter().zip(result_paths(out_dir, cases)?) {
        if let Err(error) = replay(&device, case).and_then(|file| file.write(&result)) {
            status = report(error.context(case.display().to_string()));
        }
    }
    Ok(status)
}

/// Where each case's results go. No result may replace a case, or another result.
fn result_paths(out_dir: &Path, cases: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let inputs: HashSet<_> = cases.iter().filter_map(|case| case.canonicalize().ok()).collect();
    let results: Vec<_> =
        cases.iter().map(|case| out_dir.join(case.file_name().unwrap_or_default())).collect();
    let mut taken = HashSet::new();
    for result in &results {
        let is_input = result.canonicalize().is_ok_and(|path| path.is_file() && inputs.contains(&path));
        ensure!(!is_input, "a result would overwrite the case {}: choose another folder", result.display());
        ensure!(taken.insert(result), "two cases would both write {}: rename one", result.display());
    }
    Ok(results)
}

/// A problem that the library refuses has a result too: the message. Only a faulty file is an error.
fn replay(device: &Device, path: &Path) -> Result<TensorFile> {
    let (stream, file) = (device.stream()?, TensorFile::read(path)?);
    let outcome = match case::float_type(&file)? {
        DType::F16 => run::<f16>(&stream, &file),
        DType::Bf16 => run::<bf16>(&stream, &file),
        DType::F32 => run::<f32>(&stream, &file),
        DType::F64 => run::<f64>(&stream, &file),
        other => bail!("the type {other} is not supported"),
    };
    match outcome {
        Err(error) if error.is::<warpsmith::Error>() || error.is::<Refusal>() => {
            note(format!("{}: refused: {error:#}", path.display()));
            Ok(TensorFile { metadata: [("error".into(), format!("{error:#}"))].into(), ..Default::default() })
        }
        outcome => outcome,
    }
}

fn run<T: Float>(stream: &Stream, file: &TensorFile) -> Result<TensorFile> {
    let case = Case::<T>::upload(stream, file)?;
    ops::run(stream, &case)?;
    case.finish()
}
