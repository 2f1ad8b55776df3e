//! A block's shared memory, with the last write and the reads since for every byte of it.

use super::LANES;
use super::access::Access;
use super::ledger::Ledger;
use super::order::{Stamp, View};
use std::ops::Range;

/// Not 0, so that an address made from nothing is out of bounds.
pub(super) const BASE: u32 = 1024;
/// Ends a list of [`Readers`].
const END: u32 = u32::MAX;

/// Why an access is wrong.
pub(super) enum Hazard {
    OutOfBounds,
    Unwritten,
    /// Nothing orders the access after this write.
    Write(Stamp),
    /// Nothing orders the access after this thread's read.
    Read(usize),
    /// Nothing orders the access after this thread's atomic.
    Atomic(Access, usize),
    /// An asynchronous read is still under way.
    AsyncRead,
}

#[derive(Clone, Copy)]
struct Cell {
    /// The last plain write. Its time is 0 until there is one.
    write: Stamp,
    readers: u32,
    async_reads: u32,
}

/// The lanes of one warp that read a cell at one time: a node in the cell's list.
#[derive(Clone, Copy)]
struct Readers {
    warp: u32,
    time: u32,
    lanes: u32,
    next: u32,
}

pub(super) struct SharedMemory {
    bytes: Vec<u8>,
    cells: Vec<Cell>,
    /// A cell covers `1 << grain` bytes: as many as the narrowest access so far, so wide accesses stay cheap.
    grain: u32,
    nodes: Vec<Readers>,
    free_nodes: Vec<u32>,
    /// The atomic accesses, once there are any.
    pub atomics: Option<Box<Ledger>>,
}

impl SharedMemory {
    pub fn new(len: u32) -> Self {
        let unwritten = Cell { write: Stamp { agent: 0, time: 0 }, readers: END, async_reads: 0 };
        let grain = 4;
        let cells = vec![unwritten; len.div_ceil(1 << grain) as usize];
        Self {
            bytes: vec![u8::MAX; len as usize],
            cells,
            grain,
            nodes: Vec::new(),
            free_nodes: Vec::new(),
            atomics: None,
        }
    }

    #[inline]
    pub fn read(&mut self, address: u32, len: usize, view: &View) -> Result<&[u8], Hazard> {
        for cell in self.cells_of(address, len)? {
            self.check_written(cell, view)?;
            self.add_reader(cell, view);
        }
        self.check_atomics(address, len, Access::Read, view)?;
        Ok(&self.bytes[(address - BASE) as usize..][..len])
    }

    /// A read that lasts until [`end_read`](Self::end_read). Where it `may_be_blank`, unwritten bytes are NaN.
    pub fn begin_read(
        &mut self,
        address: u32,
        len: usize,
        view: &View,
        may_be_blank: bool,
    ) -> Result<&[u8], Hazard> {
        for cell in self.cells_of(address, len)? {
            match self.check_written(cell, view) {
                Err(Hazard::Unwritten) if may_be_blank => {}
                checked => checked?,
            }
            self.cells[cell].async_reads += 1;
        }
        self.check_atomics(address, len, Access::Read, view)?;
        Ok(&self.bytes[(address - BASE) as usize..][..len])
    }

    pub fn end_read(&mut self, address: u32, len: usize, view: &View) {
        for cell in self.cells_again(address, len) {
            self.cells[cell].async_reads -= 1;
            self.add_reader(cell, view);
        }
    }

    /// A write that the thread of `view` issues, and that others may rely on once they know of `stamp`.
    #[inline]
    pub fn write(
        &mut self,
        address: u32,
        len: usize,
        view: &View,
        stamp: Stamp,
    ) -> Result<&mut [u8], Hazard> {
        for cell in self.cells_of(address, len)? {
            self.check_writable(cell, view, true)?;
            self.cells[cell] = Cell { write: stamp, readers: END, async_reads: 0 };
        }
        self.check_atomics(address, len, Access::Write, view)?;
        Ok(&mut self.bytes[(address - BASE) as usize..][..len])
    }

    /// Checks an atomic against the plain accesses. The caller enters it in [`atomics`](Self::atomics).
    pub fn atomic(
        &mut self,
        address: u32,
        len: usize,
        access: Access,
        reads: bool,
        view: &View,
    ) -> Result<&mut [u8], Hazard> {
        for cell in self.cells_of(address, len)? {
            if reads {
                self.check_written(cell, view)?;
            }
            if access.writes() {
                self.check_writable(cell, view, false)?;
            }
            if self.cells[cell].write.time == 0 {
                self.cells[cell].write = Stamp::LONG_AGO;
            }
        }
        Ok(&mut self.bytes[(address - BASE) as usize..][..len])
    }

    /// Dates a write that was in flight.
    pub fn end_write(&mut self, address: u32, len: usize, stamp: Stamp) {
        let cells = self.cells_again(address, len);
        self.cells[cells].iter_mut().for_each(|cell| cell.write = stamp);
    }

    /// Whether nothing has overwritten the write of `stamp`.
    pub fn still_holds(&self, address: u32, len: usize, stamp: Stamp) -> bool {
        self.cells[self.cells_again(address, len)].iter().all(|cell| cell.write == stamp)
    }

    #[inline]
    fn cells_of(&mut self, address: u32, len: usize) -> Result<Range<usize>, Hazard> {
        if address < BASE || (address - BASE) as usize + len > self.bytes.len() {
            return Err(Hazard::OutOfBounds);
        }
        let grain = (address as usize | len).trailing_zeros();
        if grain < self.grain {
            self.refine(grain);
        }
        Ok(self.cells_again(address, len))
    }

    /// The cells of a range that [`cells_of`](Self::cells_of) has accepted.
    #[inline]
    fn cells_again(&self, address: u32, len: usize) -> Range<usize> {
        let start = (address - BASE) as usize;
        start >> self.grain..(start + len) >> self.grain
    }

    #[cold]
    fn refine(&mut self, grain: u32) {
        let (cells, nodes) = (std::mem::take(&mut self.cells), std::mem::take(&mut self.nodes));
        self.free_nodes.clear();
        for cell in cells {
            for _ in 0..1 << (self.grain - grain) {
                let (mut old, mut readers) = (cell.readers, END);
                while let Some(&node) = nodes.get(old as usize) {
                    (old, readers) = (node.next, self.new_node(Readers { next: readers, ..node }));
                }
                self.cells.push(Cell { readers, ..cell });
            }
        }
        self.grain = grain;
    }

    #[inline]
    fn check_written(&self, cell: usize, view: &View) -> Result<(), Hazard> {
        match self.cells[cell].write {
            Stamp::LONG_AGO => Ok(()),
            Stamp { time: 0, .. } => Err(Hazard::Unwritten),
            write if !view.knows(write) => Err(Hazard::Write(write)),
            _ => Ok(()),
        }
    }

    /// Checks a plain access against the atomic ones.
    #[inline]
    fn check_atomics(&mut self, address: u32, len: usize, access: Access, view: &View) -> Result<(), Hazard> {
        let Some(ledger) = &mut self.atomics else { return Ok(()) };
        let range = u64::from(address)..u64::from(address) + len as u64;
        let checked = ledger.check(access, &range, |_, stamp| view.knows(stamp));
        checked.map_err(|conflict| Hazard::Atomic(conflict.access, conflict.stamp.agent as usize))?;
        if access == Access::Write {
            ledger.overwrite(&range);
        }
        Ok(())
    }

    #[inline]
    fn add_reader(&mut self, cell: usize, view: &View) {
        let (warp, lane) = (view.now.agent / LANES as u32, 1 << (view.now.agent % LANES as u32));
        let (time, first) = (view.now.time, self.cells[cell].readers);
        let mut next = first;
        while let Some(node) = self.nodes.get_mut(next as usize) {
            if node.warp == warp && node.time == time {
                node.lanes |= lane;
                return;
            }
            // This read comes after that one, so whatever is ordered after this read is after both.
            if node.warp == warp && (node.time <= view.met || node.lanes == lane) {
                (node.time, node.lanes) = (time, lane);
                return;
            }
            next = node.next;
        }
        self.cells[cell].readers = self.new_node(Readers { warp, time, lanes: lane, next: first });
    }

    /// A writer must know of the last write and of all reads since. It `frees` their list if it will stand for them.
    #[inline]
    fn check_writable(&mut self, cell: usize, view: &View, frees: bool) -> Result<(), Hazard> {
        let Cell { write, readers: mut next, async_reads } = self.cells[cell];
        if write.time != 0 && !view.knows(write) {
            return Err(Hazard::Write(write));
        }
        if async_reads != 0 {
            return Err(Hazard::AsyncRead);
        }
        while let Some(&node) = self.nodes.get(next as usize) {
            let mut lanes = node.lanes;
            while lanes != 0 {
                let agent = node.warp * LANES as u32 + lanes.trailing_zeros();
                if !view.knows(Stamp { agent, time: node.time }) {
                    return Err(Hazard::Read(agent as usize));
                }
                lanes &= lanes - 1;
            }
            if frees {
                self.free_nodes.push(next);
            }
            next = node.next;
        }
        Ok(())
    }

    fn new_node(&mut self, node: Readers) -> u32 {
        let Some(index) = self.free_nodes.pop() else {
            self.nodes.push(node);
            return self.nodes.len() as u32 - 1;
        };
        self.nodes[index as usize] = node;
        index
    }
}
