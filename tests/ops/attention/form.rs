//! The ways in which one side's sequences can lie in a tensor.

use crate::support::Array;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

/// The tokens before the first packed sequence, and after the last.
const MARGINS: [usize; 2] = [2, 3];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Dense,
    Packed,
    /// With pages of this size.
    Paged(usize),
}

/// Where a form has the rows of a dense `[batch, heads, positions, ..]`.
pub struct Arrangement {
    form: Form,
    /// The token or the slot of each position of each sequence, if it has one.
    places: Vec<Vec<Option<usize>>>,
    tokens: usize,
    /// The offsets, or the page table.
    pub ids: (Vec<i32>, Vec<usize>),
}

impl Arrangement {
    /// Each sequence has the positions up to the end of its range, but no pages before its start.
    pub fn new(form: Form, positions: usize, needed: &[std::ops::Range<usize>]) -> Self {
        let (mut places, batches) = (vec![vec![None; positions]; needed.len()], needed.len());
        let (tokens, ids) = match form {
            Form::Dense => (0, Default::default()),
            Form::Packed => {
                let mut offsets = vec![MARGINS[0] as i32];
                for (places, needed) in places.iter_mut().zip(needed) {
                    let start = offsets[offsets.len() - 1] as usize;
                    (0..needed.end).for_each(|position| places[position] = Some(start + position));
                    offsets.push((start + needed.end) as i32);
                }
                (offsets[batches] as usize + MARGINS[1], (offsets, vec![batches + 1]))
            }
            Form::Paged(size) => {
                let row = positions.div_ceil(size);
                let (mut free, mut table) = (Vec::from_iter(0..batches * row + 1), vec![-1; batches * row]);
                free.shuffle(&mut SmallRng::seed_from_u64(1));
                for (batch, needed) in needed.iter().enumerate() {
                    let first = needed.start / size * size;
                    for (position, place) in (first..needed.end).zip(&mut places[batch][first..]) {
                        let entry = batch * row + position / size;
                        (table[entry], *place) =
                            (free[entry] as i32, Some(free[entry] * size + position % size));
                    }
                }
                (free.len() * size, (table, vec![batches, row]))
            }
        };
        Self { form, places, tokens, ids }
    }

    /// How many positions the weights of a batch have on this side, and where a sequence has its first.
    pub fn among_weights(&self, batch: usize) -> [usize; 2] {
        match self.form {
            Form::Dense => [self.places[batch].len(), 0],
            Form::Packed => [self.tokens, self.ids.0[batch] as usize],
            Form::Paged(size) => [self.ids.1[1] * size, 0],
        }
    }

    pub fn shape(&self, dense: &[usize]) -> Vec<usize> {
        match self.form {
            Form::Dense => dense.to_vec(),
            Form::Packed => [&[self.tokens, dense[1]], &dense[3..]].concat(),
            Form::Paged(size) => [&[self.tokens / size, size, dense[1]], &dense[3..]].concat(),
        }
    }

    /// `dense` in this form, with `filler` in all other rows.
    pub fn pack(&self, dense: &Array, filler: f64) -> Array {
        let shape = self.shape(&dense.shape);
        let mut packed = Array::new(&shape, vec![filler; shape.iter().product()]);
        self.pairs(&dense.shape).for_each(|(from, to)| packed.values[to] = dense.values[from]);
        packed
    }

    /// The reverse, over `dense`. All other rows must hold `filler`.
    #[track_caller]
    pub fn unpack(&self, mut packed: Array, mut dense: Array, filler: f64) -> Array {
        for (to, from) in self.pairs(&dense.shape.clone()) {
            dense.values[to] = std::mem::replace(&mut packed.values[from], filler);
        }
        assert!(
            packed.values.iter().all(|&value| value == filler),
            "a row outside the sequences is not {filler}"
        );
        dense
    }

    /// The index of each element in a `dense` shape, and in this form.
    fn pairs(&self, dense: &[usize]) -> impl Iterator<Item = (usize, usize)> {
        let (heads, positions, width) = (dense[1], dense[2], dense[3..].iter().product::<usize>());
        (0..dense.iter().product()).filter_map(move |index: usize| {
            let (row, column) = (index / width, index % width);
            let (batch, head) = (row / positions / heads, row / positions % heads);
            match self.form {
                Form::Dense => Some((index, index)),
                _ => Some((index, (self.places[batch][row % positions]? * heads + head) * width + column)),
            }
        })
    }
}
