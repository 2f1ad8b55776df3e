//! The ways to lay a row over threads, as plain data that the host chooses among.

use super::reduce::reduction_shared_bytes;
use crate::element::Type;
use warpsmith_simt::warp::WARP_SIZE;
use warpsmith_simt::{Arch, Bounds};

const MAX_THREADS: u32 = 512;
/// The most threads in a block that caches its row.
pub const CACHE_THREADS: u32 = 256;
/// The most blocks in a cluster.
pub const MAX_CLUSTER: u32 = 16;

/// The most warps in a team.
pub(super) const fn most_warps(clustered: bool, cached: bool) -> u32 {
    (if cached { CACHE_THREADS } else { MAX_THREADS }) / WARP_SIZE * if clustered { MAX_CLUSTER } else { 1 }
}

/// Where a row stays between the passes over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residence {
    /// In one block's registers.
    Block,
    /// In a cluster of blocks: in their shared memory if the kernel has only that row to hold, and
    /// otherwise in their registers.
    Cluster,
    /// In memory, read again by each pass. This takes any width.
    Streamed,
}

/// One compiled form of a row kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// Whether a thread moves its packs of 16 bytes as they are, which needs aligned rows. Otherwise a block's row is
    /// *ragged*, and its packs are cut from aligned ones. A wider row's elements are *spread* out, so that a warp's
    /// accesses to single ones are adjacent.
    pub packed: bool,
    /// Where the row stays.
    pub residence: Residence,
    /// How it spends its registers.
    pub budget: Budget,
    /// The packs that a thread has room for, if not as many as its budget says.
    slots: Option<usize>,
    ragged: bool,
}

/// How a kernel spends its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// Registers that a thread has for the widened values of one row: usually, and if it is loaded
    /// two values to a register.
    registers_a_row: [usize; 2],
    one_row: bool,
    /// Whether each team takes many rows.
    pub persistent: bool,
    /// Whether one block's loads should prefetch a later row. That slows a kernel that streams two inputs.
    pub prefetches: bool,
    /// The most threads in a block. With `blocks_per_sm`, this caps a thread's registers.
    pub threads: u32,
    blocks_per_sm: u32,
    /// The most threads for a streamed row, of which each has several packs of every operand on their way.
    streamed_threads: u32,
}

impl Budget {
    /// For a kernel that holds one row: 80 registers.
    pub const ONE_ROW: Self = Self { registers_a_row: [32; 2], one_row: true, ..Self::FUSED.prefetching() };
    /// For a kernel that adds several rows up, and then holds one: 80 registers.
    pub const SUM_OF_ROWS: Self = Self { registers_a_row: [16, 32], streamed_threads: 256, ..Self::FUSED };
    /// For a kernel that holds two: 64 registers.
    pub const TWO_ROWS: Self = Self {
        registers_a_row: [16; 2],
        one_row: false,
        persistent: false,
        prefetches: false,
        threads: MAX_THREADS,
        blocks_per_sm: 2,
        streamed_threads: MAX_THREADS,
    };
    /// For a kernel that holds two, and has more to keep track of: 80 registers.
    pub const FUSED: Self = Self { threads: 384, streamed_threads: 384, ..Self::TWO_ROWS };
    /// For a kernel that holds two, and has much to work out for each thread: 128 registers.
    pub const TWO_LONG_ROWS: Self = Self { registers_a_row: [16, 32], blocks_per_sm: 1, ..Self::TWO_ROWS };
    /// For a kernel that holds three or more: 128 registers.
    pub const MANY_ROWS: Self = Self { blocks_per_sm: 1, ..Self::TWO_ROWS };
    /// For a persistent kernel that holds two rows and two of column sums: 128 registers.
    pub const COLUMN_SUMS: Self = Self { persistent: true, blocks_per_sm: 1, ..Self::TWO_ROWS };

    /// The same, for a kernel that streams one input.
    pub const fn prefetching(self) -> Self {
        Self { prefetches: true, ..self }
    }

    /// The same, for a kernel that only reads.
    pub const fn without_prefetch(self) -> Self {
        Self { prefetches: false, ..self }
    }

    /// A ragged row costs each thread more to set up, and twice the registers to load. Of several rows it therefore gets
    /// more 16-bit packs.
    const fn ragged(self) -> Self {
        let registers = self.registers_a_row[0];
        let in_pairs = if self.one_row { registers } else { registers * 3 / 2 };
        let threads = if self.persistent { MAX_THREADS * 3 / 4 } else { MAX_THREADS };
        Self { registers_a_row: [registers, in_pairs], threads, ..self.with_most_registers() }
    }

    const fn with_most_registers(self) -> Self {
        Self { threads: MAX_THREADS, blocks_per_sm: 1, ..self }
    }
}

impl Mapping {
    /// The mapping of a kernel with this `budget`. A persistent cluster waits on every trip with nothing else to run, so
    /// its threads have twice the work and the registers.
    pub const fn new(packed: bool, residence: Residence, mut budget: Budget) -> Self {
        if budget.persistent && matches!(residence, Residence::Cluster) {
            (budget.registers_a_row, budget.threads) = ([32; 2], budget.threads / 2);
        }
        if matches!(residence, Residence::Streamed) {
            (budget.threads, budget.blocks_per_sm) = (budget.streamed_threads, 1);
        }
        let ragged = !packed && matches!(residence, Residence::Block);
        Self { packed, residence, budget: if ragged { budget.ragged() } else { budget }, slots: None, ragged }
    }

    /// A block's row that is spread. A persistent kernel can load that ahead, which it cannot afford for a ragged one.
    pub const fn spread(budget: Budget) -> Self {
        Self { packed: false, ..Self::new(true, Residence::Block, budget) }
    }

    /// The same, with room for so many packs of any type. A narrow row then has a team that it nearly fills.
    pub const fn with_slots(mut self, slots: usize) -> Self {
        if slots > self.slots(Type::Bf16) || self.budget.persistent {
            self.budget = self.budget.with_most_registers();
        }
        Self { slots: Some(slots), ..self }
    }

    /// Whether [`with_slots`](Self::with_slots) made it.
    pub const fn is_resized(self) -> bool {
        self.slots.is_some()
    }

    /// Whether rows start and end anywhere, and leave through a window in shared memory.
    pub const fn is_ragged(self) -> bool {
        self.ragged
    }

    /// Whether a team spans blocks.
    pub const fn is_clustered(self) -> bool {
        matches!(self.residence, Residence::Cluster)
    }

    /// Whether the row stays in shared memory.
    pub const fn is_cached(self) -> bool {
        self.is_clustered() && self.budget.one_row
    }

    /// How many packs of a row a thread has room for.
    pub const fn slots(self, element: Type) -> usize {
        if let Some(slots) = self.slots {
            return slots;
        }
        let is_in_pairs = (self.packed || self.is_ragged()) && element.size() == 2;
        self.budget.registers_a_row[is_in_pairs as usize] * size_of::<u32>()
            / element.real().size()
            / element.lanes()
    }

    /// How many packs of a row a thread holds in registers.
    pub const fn held_slots(self, element: Type) -> usize {
        if matches!(self.residence, Residence::Streamed) || self.is_cached() {
            0
        } else {
            self.slots(element)
        }
    }

    /// Whether [`Row::dot_and_sum_by_segment`](super::Row::dot_and_sum_by_segment) works.
    pub const fn sums_segments(self, element: Type) -> bool {
        self.packed && self.held_slots(element) > 0
    }

    /// The shared memory that reductions use. A cached row, or column sums, come after it.
    pub const fn reduction_bytes(self) -> u32 {
        reduction_shared_bytes(most_warps(self.is_clustered(), self.is_cached()))
    }

    /// The launch bounds.
    pub const fn bounds(self) -> Bounds {
        let arch = if self.is_clustered() { Arch::Sm90 } else { Arch::Sm80 };
        let (threads, blocks_per_sm) = if self.is_cached() {
            (CACHE_THREADS, 4)
        } else {
            (self.budget.threads, self.budget.blocks_per_sm)
        };
        Bounds::new(arch, threads, blocks_per_sm)
    }
}
