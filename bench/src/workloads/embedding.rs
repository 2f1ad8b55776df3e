//! Reading and writing a table's rows at random ids. The shape is `[tokens, rows of the table, width]`.

use super::{Workload, workload};
use crate::check::{Checker, samples, zip_with};
use crate::data::Data;
use anyhow::Result;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use std::collections::HashSet;
use warpsmith::{Float, Tensor, embedding_backward_into, embedding_into, write_rows};

/// The ids, and the bytes of the table that they never touch.
fn random_ids<T>(data: &mut Data, shape: &[usize]) -> Result<(Tensor<u32>, usize)> {
    let mut random = SmallRng::seed_from_u64(0);
    let ids: Vec<u32> = (0..shape[0]).map(|_| random.random_range(0..shape[1] as u32)).collect();
    let untouched_rows = shape[1] - ids.iter().collect::<HashSet<_>>().len();
    Ok((data.upload(&ids)?, untouched_rows * shape[2] * size_of::<T>()))
}

pub struct Lookup<T> {
    pub table: Tensor<T>,
    pub ids: Tensor<u32>,
    pub y: Tensor<T>,
}

impl<T: Float> Lookup<T> {
    pub fn new(data: &mut Data, shape: &[usize]) -> Result<Self> {
        let (table, (ids, untouched)) = (data.input(&shape[1..])?, random_ids::<T>(data, shape)?);
        data.bytes_read -= untouched;
        Ok(Self { table, ids, y: data.output(&[shape[0], shape[2]])? })
    }

    /// `reference` takes a token's place, and its row of the table.
    pub fn check(
        &self,
        checker: &mut Checker,
        reference: impl Fn(&Checker, usize, Vec<f64>) -> Result<Vec<f64>>,
    ) -> Result<()> {
        let ids = checker.stream.download(&self.ids)?;
        samples(ids.len()).into_iter().try_for_each(|token| {
            let expected = reference(checker, token, checker.row(&self.table, ids[token] as usize)?)?;
            checker.expect_row("y", &self.y, token, &expected)
        })
    }
}

pub fn forward<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    workload(
        Lookup::<T>::new(data, shape)?,
        |stream, Lookup { table, ids, y }| embedding_into(stream, &*table, &*ids, y),
        |checker, lookup| lookup.check(checker, |_, _, row| Ok(row)),
    )
}

/// The places in `ids` of each `id`.
fn tokens_with(ids: &[u32], id: usize) -> impl Iterator<Item = usize> {
    (0..ids.len()).filter(move |&token| ids[token] as usize == id)
}

pub fn backward<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    let (rows, width) = (shape[1], shape[2]);
    workload(
        (
            data.input::<T>(&[shape[0], width])?,
            random_ids::<T>(data, shape)?.0,
            data.output::<T>(&shape[1..])?,
        ),
        |stream, (dy, ids, dtable)| embedding_backward_into(stream, &*dy, &*ids, dtable),
        move |checker, (dy, ids, dtable)| {
            let ids = checker.stream.download(ids)?;
            let used = samples(ids.len()).into_iter().map(|token| ids[token] as usize);
            used.chain(samples(rows)).try_for_each(|row| {
                let mut sum = vec![0.0; width];
                for token in tokens_with(&ids, row) {
                    sum = zip_with(&sum, &checker.row(dy, token)?, |sum, dy| sum + dy);
                }
                checker.expect_row("dtable", dtable, row, &sum)
            })
        },
    )
}

/// Of several rows with one id, only the last need be read.
pub fn write<T: Float>(data: &mut Data, shape: &[usize]) -> Result<Workload> {
    let (ids, untouched) = random_ids::<T>(data, shape)?;
    let table = data.output::<T>(&shape[1..])?;
    data.bytes_written -= untouched;
    let moved = data.bytes_read + data.bytes_written;
    let rows = data.input::<T>(&[shape[0], shape[2]])?;
    data.bytes_read = moved;
    workload(
        (rows, ids, table),
        |stream, (rows, ids, table)| write_rows(stream, &*rows, &*ids, table),
        |checker, (rows, ids, table)| {
            let ids = checker.stream.download(ids)?;
            samples(ids.len()).into_iter().try_for_each(|token| {
                let row = ids[token] as usize;
                let last = tokens_with(&ids, row).fold(token, usize::max);
                checker.expect_row("table", table, row, &checker.row(rows, last)?)
            })
        },
    )
}
