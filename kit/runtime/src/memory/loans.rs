//! The parts of a storage that are lent to other libraries. A borrow keeps ops off them, but not a graph.

use super::Access;
use crate::lock;
use std::ops::Range;
use std::sync::Mutex;

/// The elements that some work uses, from the first to the last, and likewise those that it writes.
#[derive(Clone, Default, PartialEq)]
pub struct Touched {
    used: Range<usize>,
    written: Range<usize>,
}

impl Touched {
    pub fn with(self, elements: Range<usize>, access: Access) -> Self {
        let widened = |range: Range<usize>| match range {
            _ if elements.is_empty() => range,
            _ if range.is_empty() => elements.clone(),
            _ => range.start.min(elements.start)..range.end.max(elements.end),
        };
        let written = if access == Access::Write { widened(self.written) } else { self.written };
        Self { used: widened(self.used), written }
    }

    pub fn len(&self) -> usize {
        self.used.len()
    }

    pub fn access(&self) -> Access {
        if self.written.is_empty() { Access::Read } else { Access::Write }
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        let overlap = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
        overlap(&self.written, &other.used) || overlap(&self.used, &other.written)
    }
}

#[derive(Default)]
pub struct Loans(Mutex<Vec<Touched>>);

impl Loans {
    pub fn begin(&self, loan: Touched) {
        lock(&self.0).push(loan);
    }

    pub fn end(&self, loan: &Touched) {
        let mut loans = lock(&self.0);
        let index = loans.iter().position(|other| other == loan).expect("the loan began");
        loans.swap_remove(index);
    }

    pub fn conflict_with(&self, work: &Touched) -> bool {
        lock(&self.0).iter().any(|loan| loan.conflicts_with(work))
    }
}
