//! The embedded PTX: a module for each entry, compiled by the driver on first use.

use super::driver::{Context, Function};
use crate::Result;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{PoisonError, RwLock};
use warpsmith_simt::Entry;

/// Sorted by name: each entry's name, and the places in `DEFLATED` of its module's head, of the head for a GPU whose
/// launches overlap, and of the body that follows either.
static TABLE: &[(&str, [Range<usize>; 3])] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));
static DEFLATED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/modules.bin"));

#[derive(Default)]
pub struct Modules {
    /// By the entry's address.
    loaded: RwLock<HashMap<usize, Function>>,
}

impl Modules {
    pub fn function(&self, context: &Context, entry: &'static Entry) -> Result<Function> {
        let key = std::ptr::from_ref(entry).addr();
        if let Some(function) = self.loaded.read().unwrap_or_else(PoisonError::into_inner).get(&key) {
            return Ok(*function);
        }
        // Compiling holds no lock, so other threads keep launching.
        let own = context.load(ptx(entry, context.overlaps_launches), entry.name)?;
        let mut is_first = false;
        let first =
            *self.loaded.write().unwrap_or_else(PoisonError::into_inner).entry(key).or_insert_with(|| {
                is_first = true;
                own
            });
        if !is_first {
            // SAFETY: another thread's copy is the one in use.
            unsafe { context.unload(own) };
        }
        Ok(first)
    }
}

fn ptx(entry: &Entry, overlapping: bool) -> String {
    let index =
        TABLE.binary_search_by_key(&entry.name, |(name, _)| name).expect("the build compiles every entry");
    let (_, [head, overlapping_head, body]) = &TABLE[index];
    let inflate = |place: &Range<usize>| {
        miniz_oxide::inflate::decompress_to_vec(&DEFLATED[place.clone()]).expect("the build deflated it")
    };
    let text = [if overlapping { overlapping_head } else { head }, body].map(inflate).concat();
    String::from_utf8(text).expect("PTX is ASCII")
}

#[cfg(test)]
mod tests {
    use super::*;
    use warpsmith_simt::Arch;

    #[test]
    fn the_listed_entries_are_the_compiled_ones() {
        let mut listed: Vec<_> = warpsmith_kernels::entries().map(|entry| entry.name).collect();
        listed.sort_unstable();
        assert_eq!(listed, TABLE.iter().map(|(name, _)| *name).collect::<Vec<_>>());
    }

    #[test]
    fn every_kernel_that_overlaps_another_waits_for_it() {
        for entry in warpsmith_kernels::entries() {
            let ptx = ptx(entry, true);
            let (before, _) = ptx.split_once("\ngriddepcontrol.wait;").expect(entry.name);
            let is_prompt = ![".global", "bra", "$L"].iter().any(|word| before.contains(word));
            assert!(is_prompt || entry.bounds.waits_itself, "{}", entry.name);
            assert!(ptx.contains(".target sm_90"), "{}", entry.name);
            assert!(!ptx.contains(".nc."), "{}", entry.name);
        }
    }

    #[test]
    fn each_module_has_its_entry_s_target_and_bounds() {
        for entry in warpsmith_kernels::entries() {
            let target = match entry.bounds.arch {
                Arch::Sm80 => ".target sm_80\n",
                Arch::Sm90 => ".target sm_90\n",
                Arch::Sm90a => ".target sm_90a\n",
            };
            let (ptx, bounds) = (ptx(entry, false), format!(".maxntid {},", entry.bounds.threads));
            assert!(ptx.contains(target) && ptx.contains(&bounds), "{}", entry.name);
        }
    }
}
