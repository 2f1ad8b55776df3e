//! The embedded PTX: a module for each entry, compiled by the driver on first use.

use super::driver::{Context, Function};
use super::named;
use crate::Result;
use cust::module::Module;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{PoisonError, RwLock};
use warpsmith_simt::{Arch, Entry};

/// Each entry's name and its place in `DEFLATED`, sorted by name.
static TABLE: &[(&str, Range<usize>)] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));
static DEFLATED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/modules.bin"));

pub struct Modules {
    /// By the entry's address.
    loaded: RwLock<HashMap<usize, Function>>,
    shared_memory_limit: i32,
}

impl Modules {
    pub fn new(shared_memory_limit: i32) -> Self {
        Self { loaded: RwLock::default(), shared_memory_limit }
    }

    pub fn function(&self, context: &Context, entry: &'static Entry) -> Result<Function> {
        let key = std::ptr::from_ref(entry).addr();
        if let Some(function) = self.loaded.read().unwrap_or_else(PoisonError::into_inner).get(&key) {
            return Ok(*function);
        }
        // Compiling holds no lock, so other threads keep launching.
        context.bind();
        let text = if context.overlaps_launches { for_overlap(&ptx(entry)) } else { ptx(entry) };
        let module = named("cuModuleLoadData", Module::from_ptx(text, &[]))?;
        let function = Function(named("cuModuleGetFunction", module.get_function(entry.name))?.to_raw());
        context.lift_limits(function, self.shared_memory_limit, entry.bounds.arch == Arch::Sm90)?;
        let mut loaded = self.loaded.write().unwrap_or_else(PoisonError::into_inner);
        Ok(*loaded.entry(key).or_insert_with(|| {
            std::mem::forget(module);
            function
        }))
    }
}

fn ptx(entry: &Entry) -> String {
    let index =
        TABLE.binary_search_by_key(&entry.name, |(name, _)| name).expect("the build compiles every entry");
    let text = miniz_oxide::inflate::decompress_to_vec(&DEFLATED[TABLE[index].1.clone()]);
    String::from_utf8(text.expect("the build deflated it")).expect("PTX is ASCII")
}

/// Enables a portable module's wait for the previous kernel, which sm_80 has no instruction for.
fn for_overlap(ptx: &str) -> String {
    ptx.replacen(".target sm_80", ".target sm_90", 1).replacen("//sm_90 ", "", 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_listed_entries_are_the_compiled_ones() {
        let mut listed: Vec<_> = warpsmith_kernels::entries().map(|entry| entry.name).collect();
        listed.sort_unstable();
        assert_eq!(listed, TABLE.iter().map(|(name, _)| *name).collect::<Vec<_>>());
    }

    #[test]
    fn every_kernel_that_overlaps_another_waits_for_it() {
        for entry in warpsmith_kernels::entries() {
            let ptx = for_overlap(&ptx(entry));
            assert!(ptx.lines().any(|line| line.starts_with("griddepcontrol.wait;")), "{}", entry.name);
            assert!(ptx.contains(".target sm_90"), "{}", entry.name);
        }
    }

    #[test]
    fn each_module_has_its_entry_s_target_and_bounds() {
        for entry in warpsmith_kernels::entries() {
            let target = if entry.bounds.arch == Arch::Sm90 { ".target sm_90a" } else { ".target sm_80" };
            let (ptx, bounds) = (ptx(entry), format!(".maxntid {},", entry.bounds.threads));
            assert!(ptx.contains(target) && ptx.contains(&bounds), "{}", entry.name);
        }
    }
}
