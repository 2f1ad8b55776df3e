//! Shows what one kernel compiles to.

use crate::assemble::{self, Assembler};
use crate::process::{Run, print};
use crate::toolchain;
use crate::workspace::Workspace;
use anyhow::{Result, bail};
use std::fs;
use std::process::Command;

const MOST_SUGGESTIONS: usize = 40;

pub fn show(workspace: &Workspace, kernel: &str, arch: Option<&str>) -> Result<()> {
    let modules = assemble::modules(workspace)?;
    let Some(module) = modules.iter().find(|module| module.name == kernel) else {
        let names: Vec<&str> = modules.iter().map(|module| module.name.as_str()).collect();
        let nearest = nearest(kernel, &names);
        let shown = &nearest[..nearest.len().min(MOST_SUGGESTIONS)];
        bail!(
            "no entry is called `{kernel}`. The nearest ({} of {}):\n  {}",
            shown.len(),
            nearest.len(),
            shown.join("\n  ")
        );
    };
    // What that GPU would load.
    let overlapping = arch.filter(|arch| !arch.starts_with("sm_8")).map(|_| module.overlapping());
    let module = overlapping.as_ref().unwrap_or(module);
    let ptx = fs::read_to_string(&module.path)?;
    let arch = arch.map_or_else(|| assemble::target(&ptx), Ok)?;
    let cubin = workspace.scratch.join("inspected.cubin");
    let report = Assembler::find(workspace)?.assemble(module, arch, &cubin)?;
    let nvdisasm = toolchain::cuda_program(workspace, "nvdisasm", "cuda-nvdisasm")?;
    let sass = Command::new(nvdisasm).arg("--print-code").arg(&cubin).read()?;

    // Every module declares the array once; ptxas does not count it, since the launch gives its size.
    let shared = match ptx.matches("shared_memory").count() {
        0 | 1 => "none",
        _ => "dynamic, as much as the launch's `Geometry::shared_bytes`",
    };
    let bounds: Vec<&str> = ptx
        .lines()
        .filter(|line| line.starts_with(".maxntid") || line.starts_with(".minnctapersm"))
        .collect();
    // The summary comes last, where it stays on the screen.
    print(&format!(
        "==== PTX ({})\n{ptx}\n==== SASS for {arch}\n{sass}\n\n==== Resources\n{report}launch bounds: {}\nshared memory: {shared}",
        module.path.display(),
        bounds.join("; ")
    ))
}

/// The names that share the most runs of three letters with the words of `query`, which survives a typing slip,
/// a missing word and words in another order.
fn nearest<'a>(query: &str, names: &[&'a str]) -> Vec<&'a str> {
    let runs: Vec<&[u8]> =
        query.split('_').flat_map(|word| word.as_bytes().windows(word.len().clamp(1, 3))).collect();
    let score = |name: &str| {
        runs.iter().filter(|&&run| name.as_bytes().windows(run.len()).any(|own| own == run)).count()
    };
    let best = names.iter().map(|name| score(name)).max();
    names.iter().copied().filter(|name| Some(score(name)) == best).collect()
}

#[cfg(test)]
mod tests {
    use super::nearest;

    #[test]
    fn suggestions_survive_slips_and_missing_words() {
        let names = ["rms_norm_bf16_wide", "rms_norm_f32_wide", "softmax_bf16_wide", "softmax_f32_wide"];
        assert_eq!(nearest("sofmax", &names), names[2..]);
        assert_eq!(nearest("f32_rms", &names), ["rms_norm_f32_wide"]);
        assert_eq!(nearest("", &names), names);
    }
}
