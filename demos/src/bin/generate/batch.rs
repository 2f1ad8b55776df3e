//! All that changes from one step to the next. It is one tensor, so a step takes one upload and one graph.

use std::iter::repeat_n;
use warpsmith::{Result, Tensor, View};

/// The tokens in a page.
pub const PAGE: usize = 16;

/// One request's part in a step.
pub struct Part<'a> {
    pub ids: &'a [u32],
    /// The position of the first.
    pub start: usize,
    pub pages: &'a [usize],
    pub seed: u64,
}

/// The sizes of a step, with their padding.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sizes {
    pub tokens: usize,
    pub sequences: usize,
    /// Those of the longest request.
    pub pages: usize,
}

pub struct Batch<'a> {
    pub ids: View<'a, i64>,
    pub positions: View<'a, i64>,
    pub slots: View<'a, i64>,
    pub offsets: View<'a, i64>,
    pub lengths: View<'a, i64>,
    pub last_tokens: View<'a, i64>,
    pub seeds: View<'a, i64>,
    pub page_table: View<'a, i64>,
}

impl Sizes {
    /// The lengths of a batch's fields, in their order.
    fn fields(self) -> [usize; 8] {
        let Self { tokens, sequences, pages } = self;
        [tokens, tokens, tokens, sequences + 1, sequences, sequences, sequences, sequences * pages]
    }

    /// The contents of a batch. A padding token has the slot -1, and a padding sequence no tokens.
    pub fn encode(self, parts: &[Part]) -> Vec<i64> {
        let [mut ids, mut positions, mut slots, mut lengths, mut last_tokens, mut seeds, mut table] =
            [const { Vec::new() }; _];
        let mut offsets = vec![0];
        for part in parts {
            let places = part.start..part.start + part.ids.len();
            ids.extend(part.ids.iter().map(|&id| i64::from(id)));
            positions.extend(places.clone().map(|position| position as i64));
            slots.extend(
                places.clone().map(|position| (part.pages[position / PAGE] * PAGE + position % PAGE) as i64),
            );
            offsets.push(ids.len() as i64);
            lengths.push(places.end as i64);
            last_tokens.push(ids.len() as i64 - 1);
            seeds.push(part.seed.cast_signed());
            table.extend(
                part.pages.iter().map(|&page| page as i64).chain(repeat_n(-1, self.pages - part.pages.len())),
            );
        }
        let end = ids.len() as i64;
        let padded = [
            (ids, 0),
            (positions, 0),
            (slots, -1),
            (offsets, end),
            (lengths, 0),
            (last_tokens, 0),
            (seeds, 0),
            (table, -1),
        ];
        padded
            .into_iter()
            .zip(self.fields())
            .flat_map(|((field, padding), len)| field.into_iter().chain(std::iter::repeat(padding)).take(len))
            .collect()
    }

    pub fn decode(self, contents: &Tensor<i64>) -> Result<Batch<'_>> {
        let (mut fields, mut rest) = ([contents.view(); 8], contents.view());
        for (field, len) in fields.iter_mut().zip(self.fields()) {
            (*field, rest) = rest.split_at(0, len)?;
        }
        let [ids, positions, slots, offsets, lengths, last_tokens, seeds, table] = fields;
        let page_table = table.reshape([self.sequences, self.pages])?;
        Ok(Batch { ids, positions, slots, offsets, lengths, last_tokens, seeds, page_table })
    }
}
