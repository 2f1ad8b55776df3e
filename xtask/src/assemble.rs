//! Assembles PTX with ptxas, which tells with no GPU whether a kernel stays in its registers.

use crate::process::Run;
use crate::toolchain;
use crate::workspace::{Driver, KIT_TESTS, Workspace};
use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The entries that may spill a few registers: the parts that their names have, and why.
const ALLOWED: &[(&[&str], &str)] = &[
    (&["attention_", "_tall128"], "the sums and the scores take 192 registers"),
    (&["attention_planned_d"], "the sums leave no registers for the loop over the tasks, around the sweep"),
    (
        &["attention_planned_", "_head64"],
        "three blocks keep enough keys in flight, and have 168 registers each",
    ),
    (
        &["conv_gradient_", "_square"],
        "the sums and the factors leave few registers for finding each row's pixel",
    ),
    (&["group_norm_"], "each pack, or each element of an odd channel, finds and loads a weight of its own"),
    (&["norm_", "_f64_"], "each value takes two registers"),
    (&["norm_backward_"], "column sums fill the registers"),
    (&["residual_dropout_norm_", "_cluster"], "two rows and the generator fill the 80 registers"),
];
/// The most that those may spill. Spills of this size stay in the L1 cache.
const MOST_SPILLED_BYTES: u32 = 96;

const NO_LOCAL_MEMORY: &str = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";

/// One entry's PTX file.
pub struct Module {
    pub name: String,
    pub path: PathBuf,
}

impl Module {
    /// Its text for a GPU whose launches overlap.
    pub fn overlapping(&self) -> Self {
        let out = self.path.ancestors().nth(2).unwrap_or(&self.path);
        Self {
            name: self.name.clone(),
            path: out.join("overlapping-ptx").join(&self.name).with_extension("ptx"),
        }
    }
}

/// Every entry, built from the current source, in the order of their names.
pub fn modules(workspace: &Workspace) -> Result<Vec<Module>> {
    let mut cargo = toolchain::cargo(workspace, Driver::Dynamic)?;
    let build = workspace.build(cargo.args(["check", "--package", KIT_TESTS]), Driver::Dynamic)?;
    let folders = build.out_folders.values().map(|out| out.join("ptx")).filter(|folder| folder.is_dir());
    let mut modules = Vec::new();
    for file in folders.map(fs::read_dir).collect::<Result<Vec<_>, _>>()?.into_iter().flatten() {
        let path = file?.path();
        modules.push(Module { name: path.file_stem().unwrap_or_default().to_string_lossy().into(), path });
    }
    ensure!(!modules.is_empty(), "the build wrote no PTX");
    modules.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(modules)
}

/// The GPU that `ptx` was compiled for.
pub fn target(ptx: &str) -> Result<&str> {
    ptx.lines().find_map(|line| line.strip_prefix(".target ")).context("the PTX names no target")
}

pub struct Assembler {
    ptxas: PathBuf,
    version: String,
    reports: PathBuf,
}

impl Assembler {
    pub fn find(workspace: &Workspace) -> Result<Self> {
        let ptxas = toolchain::cuda_program(workspace, "ptxas", "cuda-nvcc-tools")?;
        let reports = workspace.scratch.join("assembled");
        fs::create_dir_all(&reports)?;
        Ok(Self { version: Command::new(&ptxas).arg("--version").read()?, ptxas, reports })
    }

    /// Writes `cubin`, and returns ptxas's report.
    pub fn assemble(&self, module: &Module, arch: &str, cubin: &Path) -> Result<String> {
        let mut ptxas = Command::new(&self.ptxas);
        let output =
            ptxas.args(["--verbose", "--gpu-name", arch, "-o"]).arg(cubin).arg(&module.path).output()?;
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(output.status.success(), "ptxas refused it:\n{report}");
        Ok(report)
    }

    /// The report for the module's own target. Most changes leave most entries as they were, so it is cached.
    fn report(&self, module: &Module) -> Result<String> {
        let ptx = fs::read_to_string(&module.path)?;
        let mut hasher = DefaultHasher::new();
        (&self.version, &ptx).hash(&mut hasher);
        let cached = self.reports.join(format!("{}-{:016x}", module.name, hasher.finish()));
        if let Ok(report) = fs::read_to_string(&cached) {
            return Ok(report);
        }
        // The report takes its name only once it is whole.
        let draft = cached.with_extension(std::process::id().to_string());
        let report = self.assemble(module, target(&ptx)?, &draft)?;
        fs::write(&draft, &report)?;
        fs::rename(draft, cached)?;
        Ok(report)
    }
}

/// The lines of a report that tell of local memory, or of an instruction that will not run as it is written.
fn faults(report: &str) -> Result<Vec<&str>> {
    ensure!(
        report.contains("stack frame"),
        "ptxas reported no stack frame, not even an empty one:\n{report}"
    );
    // Serialised `wgmma` and an ignored `setmaxnreg` come as mere information, with a code such as (C7510).
    let is_warning =
        |line: &str| ["ptxas warning", "(C7", "Performance Loss"].iter().any(|mark| line.contains(mark));
    let is_fault =
        |line: &&str| is_warning(line) || (line.contains("stack frame") && *line != NO_LOCAL_MEMORY);
    Ok(report.lines().map(str::trim).filter(is_fault).collect())
}

/// Whether `fault` is a small stack frame that holds spills, and no array.
fn is_small_spill(fault: &str) -> bool {
    let bytes = |what: &str| fault.split(", ").find_map(|part| part.strip_suffix(what)?.parse::<u32>().ok());
    let sizes = bytes(" bytes stack frame").zip(bytes(" bytes spill stores"));
    // Frames are whole multiples of 8 bytes.
    sizes.is_some_and(|(frame, spilled)| frame <= MOST_SPILLED_BYTES && frame < spilled + 8)
}

/// Assembles every entry, and fails on each fault that is not [`ALLOWED`].
pub fn check_all(workspace: &Workspace) -> Result<()> {
    let (modules, assembler) = (modules(workspace)?, Assembler::find(workspace)?);
    let check = |module: &Module| {
        let mut refused = Vec::new();
        for fault in faults(&assembler.report(module)?)?.into_iter().map(str::to_owned) {
            let allowance =
                ALLOWED.iter().find(|(parts, _)| parts.iter().all(|part| module.name.contains(part)));
            match allowance.filter(|_| is_small_spill(&fault)) {
                Some((_, reason)) => eprintln!("{}: {fault} (allowed: {reason})", module.name),
                None => refused.push(fault),
            }
        }
        ensure!(refused.is_empty(), "{}", refused.join("; "));
        Ok(())
    };
    let failures: Vec<String> = modules
        .par_iter()
        .with_max_len(1)
        .filter_map(|module| check(module).err().map(|error| format!("{}: {error:#}", module.name)))
        .collect();
    ensure!(
        failures.is_empty(),
        "{} of {} entries have faults:\n{}",
        failures.len(),
        modules.len(),
        failures.join("\n")
    );
    eprintln!("Assembled {} entries.", modules.len());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(frame: &str, remark: &str) -> String {
        format!(
            "{remark}\nptxas info    : Function properties for warning_f32\n    {frame}\n\
             ptxas info    : Used 32 registers, used 1 barriers\n"
        )
    }

    #[test]
    fn a_clean_report_has_no_fault() {
        assert!(faults(&report(NO_LOCAL_MEMORY, "")).unwrap().is_empty());
    }

    #[test]
    fn local_memory_is_a_fault() {
        for frame in [
            "40 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads",
            "0 bytes stack frame, 8 bytes spill stores, 8 bytes spill loads",
        ] {
            assert_eq!(faults(&report(frame, "")).unwrap(), [frame]);
        }
    }

    #[test]
    fn only_a_small_spill_can_be_allowed() {
        let allowed = |frame, spilled| {
            super::is_small_spill(&format!(
                "{frame} bytes stack frame, {spilled} bytes spill stores, 4 bytes spill loads"
            ))
        };
        assert!(allowed(8, 4) && allowed(96, 120));
        assert!(!allowed(104, 104) && !allowed(40, 0) && !allowed(40, 8));
        assert!(!super::is_small_spill("ptxas info    : (C7508) 'setmaxnreg' ignored"));
    }

    #[test]
    fn warnings_are_faults_at_any_level() {
        for remark in [
            "ptxas warning : Value of threads per SM for entry k is out of range. .minnctapersm will be ignored",
            "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized",
            "ptxas info    : (C7508) Potential Performance Loss: 'setmaxnreg' ignored",
        ] {
            assert_eq!(faults(&report(NO_LOCAL_MEMORY, remark)).unwrap(), [remark]);
        }
    }

    #[test]
    fn a_report_in_an_unknown_form_does_not_pass() {
        assert!(faults("").is_err());
    }
}
