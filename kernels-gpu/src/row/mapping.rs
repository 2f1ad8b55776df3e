//! The ways to lay a row over threads, as plain data that the host chooses among.

use crate::element::Type;
use warpsmith_simt::{Arch, Bounds};

/// The most threads in a block.
pub const MAX_THREADS: u32 = 512;
/// The most blocks in a cluster.
pub const MAX_CLUSTER: u32 = 16;

/// Where a row stays between the passes over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residence {
    /// In one block's registers.
    Block,
    /// In the registers of a cluster of blocks, on Hopper.
    Cluster,
    /// In memory, read again by each pass. This takes any width.
    Streamed,
}

/// One compiled form of a row kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// Whether a thread takes 16 adjacent bytes at a time, which needs aligned rows. Otherwise its
    /// elements are spread out, so that a warp's accesses to single elements are adjacent.
    pub packed: bool,
    /// Where the row stays.
    pub residence: Residence,
    /// The kernel's budget, which all its mappings share.
    pub budget: Budget,
}

/// How a kernel spends its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// Registers that a thread has for the widened values of one row.
    registers_a_row: usize,
    /// The most threads in a block. With `blocks_per_sm`, this caps a thread's registers.
    pub threads: u32,
    blocks_per_sm: u32,
}

impl Budget {
    /// For a kernel that holds one row: 80 registers.
    pub const ONE_ROW: Self = Self { registers_a_row: 32, threads: 384, blocks_per_sm: 2 };
    /// For a kernel that holds two: 64 registers.
    pub const TWO_ROWS: Self = Self { registers_a_row: 16, threads: MAX_THREADS, blocks_per_sm: 2 };
    /// For a kernel that holds two, and has more to keep track of: 80 registers.
    pub const FUSED: Self = Self { registers_a_row: 16, threads: 384, blocks_per_sm: 2 };
    /// For a persistent kernel that holds two rows and two of column sums: 128 registers.
    pub const COLUMN_SUMS: Self = Self { registers_a_row: 16, threads: MAX_THREADS, blocks_per_sm: 1 };

    /// How many packs of a row a thread can hold.
    pub const fn slots(self, element: Type) -> usize {
        self.registers_a_row * size_of::<u32>() / element.real().size() / element.lanes()
    }
}

impl Mapping {
    /// Every mapping of a kernel.
    pub const fn all(budget: Budget) -> [Self; 6] {
        [
            Self { packed: true, residence: Residence::Block, budget },
            Self { packed: true, residence: Residence::Cluster, budget },
            Self { packed: true, residence: Residence::Streamed, budget },
            Self { packed: false, residence: Residence::Block, budget },
            Self { packed: false, residence: Residence::Cluster, budget },
            Self { packed: false, residence: Residence::Streamed, budget },
        ]
    }

    /// Whether a team spans blocks.
    pub const fn is_clustered(self) -> bool {
        matches!(self.residence, Residence::Cluster)
    }

    /// How many packs of a row a thread holds.
    pub const fn held_slots(self, element: Type) -> usize {
        if matches!(self.residence, Residence::Streamed) { 0 } else { self.budget.slots(element) }
    }

    /// The launch bounds.
    pub const fn bounds(self) -> Bounds {
        let arch = if self.is_clustered() { Arch::Sm90 } else { Arch::Sm80 };
        Bounds { arch, threads: self.budget.threads, blocks_per_sm: self.budget.blocks_per_sm }
    }
}
