//! Assembles the text that each GPU from Hopper on really loads, and checks in its machine code that nothing reads
//! global memory ahead of the wait for the previous kernel.

use crate::assemble::{self, Assembler, Module};
use crate::toolchain;
use crate::workspace::Workspace;
use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

const GPUS: [&str; 3] = ["sm_90", "sm_100", "sm_120"];
/// `griddepcontrol.wait`.
const WAIT: &str = "ACQBULK";
/// How the opcodes that reach global memory start.
const GLOBAL_ACCESSES: [&str; 9] =
    ["LDG", "STG", "LD.", "ST.", "ATOMG", "REDG", "UTMALDG", "UTMASTG", "UBLKCP"];

pub enum Entries {
    /// And of each target: the shortest.
    OneOfEachFamily,
    All,
}

pub fn check(workspace: &Workspace, entries: Entries) -> Result<()> {
    let mut chosen = BTreeMap::new();
    for module in assemble::modules(workspace)? {
        let ptx = fs::read_to_string(&module.path)?;
        let group = match entries {
            Entries::OneOfEachFamily => family(&module.name),
            Entries::All => &module.name,
        };
        let key = (group.to_owned(), assemble::target(&ptx)?.to_owned());
        if chosen.get(&key).is_none_or(|(len, _)| ptx.len() < *len) {
            chosen.insert(key, (ptx.len(), module.overlapping()));
        }
    }
    let mut jobs: Vec<(&Module, &str)> = Vec::new();
    for ((_, target), (_, module)) in &chosen {
        let gpus: &[&str] = if target == "sm_90a" { &["sm_90a"] } else { &GPUS };
        jobs.extend(gpus.iter().map(|gpu| (module, *gpu)));
    }

    let (assembler, folder) = (Assembler::find(workspace)?, tempfile::tempdir()?);
    let nvdisasm = toolchain::cuda_program(workspace, "nvdisasm", "cuda-nvdisasm")?;
    let check = |&(module, gpu): &(&Module, &str)| {
        let cubin = folder.path().join(format!("{}-{gpu}", module.name));
        assembler.assemble(module, gpu, &cubin)?;
        // Its output is taken whole, since without the slow dataflow analysis it warns of every indirect branch.
        let sass = Command::new(&nvdisasm).args(["--print-code", "--no-dataflow"]).arg(&cubin).output()?;
        ensure!(sass.status.success(), "nvdisasm: {}", String::from_utf8_lossy(&sass.stderr));
        check_sass(&String::from_utf8_lossy(&sass.stdout))
    };
    let checked = |job: &(&Module, &str)| check(job).with_context(|| format!("{} for {}", job.0.name, job.1));
    jobs.par_iter().with_max_len(1).try_for_each(checked)?;
    eprintln!(
        "Assembled {} entries for {}, with no access ahead of the wait.",
        chosen.len(),
        GPUS.join(", ")
    );
    Ok(())
}

/// The part of an entry's name before its element type.
fn family(name: &str) -> &str {
    let types = ["_f16_", "_bf16_", "_f32_", "_f64_", "_u8_", "_u16_", "_u32_", "_u64_", "_e4m3_", "_e5m2_"];
    &name[..types.iter().filter_map(|element| name.find(element)).min().unwrap_or(name.len())]
}

fn check_sass(sass: &str) -> Result<()> {
    let instructions =
        sass.lines().filter_map(|line| line.split_once("*/")).map(|(_, instruction)| instruction);
    let opcodes: Vec<&str> =
        instructions.filter_map(|text| text.split_whitespace().find(|word| !word.starts_with('@'))).collect();
    let wait = opcodes.iter().position(|opcode| opcode.starts_with(WAIT)).context("it never waits")?;
    for (index, opcode) in opcodes.iter().enumerate() {
        if GLOBAL_ACCESSES.iter().any(|start| opcode.starts_with(start)) {
            ensure!(index > wait, "`{opcode}` comes before the wait");
            ensure!(!opcode.contains(".CONSTANT"), "`{opcode}` is outside the memory model");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check_sass;

    #[test]
    fn an_early_or_read_only_load_is_found_and_so_is_a_missing_wait() {
        let passes = |lines: &[&str]| {
            check_sass(&lines.iter().map(|line| format!("  /*0010*/  {line} ;\n")).collect::<String>())
                .is_ok()
        };
        assert!(passes(&["LDC R1, c[0x0][0x28]", "ACQBULK", "@P0 LDG.E R0, desc[UR4][R2.64]"]));
        assert!(!passes(&["@P0 LDG.E R0, desc[UR4][R2.64]", "ACQBULK"]));
        assert!(!passes(&["ACQBULK", "LDG.E.CONSTANT R0, desc[UR4][R2.64]"]));
        assert!(!passes(&["LDC R1, c[0x0][0x28]"]));
    }
}
