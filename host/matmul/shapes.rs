//! What the factors of a product must be, and the shape of its result.

use crate::{DType, Error, Result};
use warpsmith_runtime::kit::{Call, Dims, Operand, broadcast_shapes};

/// A weight of a linear layer, as errors speak of it.
#[derive(Clone, Copy)]
pub struct WeightShape<'a> {
    name: &'static str,
    shape: &'a [usize],
    /// Whether it is `[k, n]`, and not `[n, k]`.
    is_transposed: bool,
}

impl<'a> WeightShape<'a> {
    /// That of an `[n, k]`.
    pub fn by_rows(name: &'static str, shape: &'a [usize]) -> Self {
        Self { name, shape, is_transposed: false }
    }

    /// That of a `[k, n]`.
    pub fn by_columns(name: &'static str, shape: &'a [usize]) -> Self {
        Self { name, shape, is_transposed: true }
    }

    /// The shape of its product with `a`. With so many `groups`, it has a matrix for each.
    pub fn result(self, op: &'static str, a: &[usize], groups: Option<usize>) -> Result<Dims> {
        let (rows, &k) = match (a.split_last(), groups) {
            (Some((k, rows @ [_])), _) | (Some((k, rows @ [_, ..])), None) => (rows, k),
            (_, None) => return Err(Error::invalid(op, "a", "at least two axes", Dims::from(a))),
            (_, Some(_)) => return Err(Error::invalid(op, "a", "a shape [rows, k]", Dims::from(a))),
        };
        match self.shape.split_last_chunk::<2>() {
            Some((batch, sides))
                if batch == groups.as_slice() && sides[usize::from(!self.is_transposed)] == k =>
            {
                Ok(rows.iter().copied().chain([sides[usize::from(self.is_transposed)]]).collect())
            }
            _ => {
                let sides = if self.is_transposed { format!("{k}, n") } else { format!("n, {k}") };
                let expected = match groups {
                    Some(groups) => format!(
                        "a shape [{groups}, {sides}], since there are {groups} groups and a has {a:?}"
                    ),
                    None => format!("a shape [{sides}], since a has {a:?}"),
                };
                Err(Error::invalid(op, self.name, expected, Dims::from(self.shape)))
            }
        }
    }
}

pub fn expect_16_bits(call: &Call, operand: &Operand) -> Result<()> {
    match operand.dtype {
        DType::F16 | DType::Bf16 => Ok(()),
        other => Err(call.invalid(operand.name, "f16 or bf16", other)),
    }
}

pub fn result_shape(op: &'static str, a: &Dims, b: &Dims) -> Result<Dims> {
    let too_few = |name, shape| Error::invalid(op, name, "at least two axes", shape);
    let (a_batch, &[m, k]) = a.split_last_chunk().ok_or_else(|| too_few("a", a))?;
    let (b_batch, &[b_rows, n]) = b.split_last_chunk().ok_or_else(|| too_few("b", b))?;
    if b_rows != k {
        return Err(Error::invalid(op, "b", format!("{k} rows, since a has {a}"), b));
    }
    let unfit = || Error::invalid(op, "b", format!("leading axes that broadcast with {a_batch:?}"), b);
    let mut shape = broadcast_shapes(a_batch, b_batch).ok_or_else(unfit)?;
    shape.push(m);
    shape.push(n);
    Ok(shape)
}
