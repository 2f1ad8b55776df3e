//! Rows whose plain sums go wrong: constant ones, and those whose squares leave the type's range.

use crate::support::{Array, Tolerance, bits, for_each_float, is_quick, streams};
use warpsmith::*;

/// A width for each way in which teams share warps, blocks and clusters. The last ones are cached or streamed.
fn widths(stream: &Stream) -> Vec<usize> {
    let wide: &[usize] = if is_quick(stream) { &[1536, 4096, 50_257, 131_072, 600_001] } else { &[] };
    [&[7, 40, 768, 1001, 16_392], wide].concat()
}

fn upload<T: Float>(stream: &Stream, array: &Array) -> Tensor<T> {
    stream.upload(&array.elements::<T>(), &array.shape).unwrap()
}

/// Every op that standardises the rows of `x` about their means, with nothing added to them.
fn centred_norms<T: Float>(stream: &Stream, eps: f64, x: &Tensor<T>) -> Result<[Tensor<T>; 4]> {
    let (norm, [rows, width]) = (LayerNorm::new(eps), [x.shape()[0], x.shape()[1]]);
    let ids = stream.upload(&Vec::from_iter(0..rows as u32), [rows])?;
    Ok([
        norm.forward(stream, x)?,
        norm.residual().forward_saving(stream, x, &stream.zeros(x.shape())?)?.y,
        norm.embedding(x).forward(stream, &ids)?,
        GroupNorm::new(1, eps).forward(stream, x.reshape([rows, 1, width])?)?.into_shape(x.shape())?,
    ])
}

/// A power of two near the top of `T`'s range.
fn vast<T: Float>() -> f64 {
    2f64.powi(match T::DTYPE {
        DType::F16 => 13,
        DType::F64 => 1021,
        _ => 125,
    })
}

#[test]
fn a_constant_row_gives_exactly_zero() {
    fn check<T: Float>(stream: &Stream, width: usize) {
        const EPS: f64 = 1e-12;
        let constants = Array::new(&[3], vec![2.1, -1234.567, 3.3 * vast::<T>()]).rounded::<T>();
        let rows = constants.values.iter().flat_map(|&constant| vec![constant; width]).collect();
        let (x, context) =
            (upload::<T>(stream, &Array::new(&[3, width], rows)), format!("{width} of {}", T::DTYPE));
        let (y, statistics) = LayerNorm::new(EPS).forward_saving(stream, &x).unwrap();
        let others = (width < 2000 || is_quick(stream)).then(|| centred_norms(stream, EPS, &x).unwrap());
        for y in others.into_iter().flatten().chain([y]) {
            assert!(Array::download(stream, &y).values.iter().all(|&y| y == 0.0), "{context}");
        }
        assert_eq!(Array::download(stream, &statistics.mean.unwrap()).values, constants.values, "{context}");
        let rstd = Array::download(stream, &statistics.rstd);
        rstd.assert_close(&constants.map(|_| 1e6), Tolerance::of::<T::Accumulator>(0.0), &context);
    }
    for stream in streams() {
        widths(&stream).into_iter().for_each(|width| for_each_float!(check(&stream, width)));
    }
}

#[test]
fn scaling_a_row_to_either_end_of_the_range_changes_nothing_but_its_statistics() {
    fn check<T: Float>(stream: &Stream, width: usize) {
        let row =
            Array::random::<T>(&[1, width], 1).map(|x| (x.clamp(-3.0, 3.0) * 16.0).round() / 16.0 + 2.0);
        let dy = Array::random::<T>(&[1, width], 2);
        let scales = [1.0, vast::<T>(), vast::<T>().sqrt().log2().ceil().exp2() * 4.0, 4096.0 / vast::<T>()];
        // Rows that share a block with a slow one must keep their bits.
        let rows = scales.iter().flat_map(|scale| row.map(|x| x * scale).values).collect();
        let (x, context) =
            (upload::<T>(stream, &Array::new(&[4, width], rows)), format!("{width} of {}", T::DTYPE));
        let dy = upload::<T>(stream, &dy);
        macro_rules! compare {
            ($norm:expr) => {{
                let (y, statistics) = $norm.forward_saving(stream, &x).unwrap();
                let alone = $norm.forward(stream, x.slice(0, ..1).unwrap()).unwrap();
                assert!(bits(stream, y.slice(0, ..1).unwrap()) == bits(stream, &alone), "{context}");
                let dx =
                    $norm.backward(stream, dy.broadcast([4, width]).unwrap(), &x, &statistics).unwrap().dx;
                let of_row = |all: &Tensor<T>, index| Array::download(stream, all.select(0, index).unwrap());
                let twice = |scale| Tolerance {
                    relative: 2.0 * Tolerance::of::<T>(scale).relative,
                    ..Tolerance::of::<T>(scale)
                };
                let rstd = Array::download(stream, &statistics.rstd).values;
                for (index, scale) in scales.into_iter().enumerate() {
                    of_row(&y, index).assert_close(&of_row(&y, 0), twice(1.0), &context);
                    of_row(&dx, index).assert_close(
                        &of_row(&dx, 0).map(|dx| dx / scale),
                        twice(1.0 / scale),
                        &context,
                    );
                    assert!((rstd[index] * scale / rstd[0] - 1.0).abs() < 1e-5, "{context}: {rstd:?}");
                }
            }};
        }
        compare!(RmsNorm::new(0.0));
        compare!(LayerNorm::new(0.0));
    }
    for stream in streams() {
        for width in widths(&stream) {
            check::<bf16>(&stream, width);
            if width < 2000 || is_quick(&stream) {
                check::<f32>(&stream, width);
                check::<f64>(&stream, width);
            }
        }
    }
}

#[test]
fn squares_and_differences_beyond_the_range() -> Result<()> {
    let printed = Tolerance { relative: 1e-5, absolute: 0.0 };
    for stream in streams() {
        let x = upload::<bf16>(&stream, &Array::new(&[1, 4], vec![3e19, -3e19, 1e19, 2e19]));
        assert_eq!(stream.download(&RmsNorm::new(1e-6).forward(&stream, &x)?)?[0], bf16::from_f32(1.2504));

        // The last element is 4e38 from the mean.
        let x = stream.upload(&[3e38f32, 3e38, -3e38], [1, 3])?;
        let want = Array::new(&[1, 3], vec![0.5f64.sqrt(), 0.5f64.sqrt(), -2f64.sqrt()]);
        for y in centred_norms(&stream, 1e-5, &x)? {
            Array::download(&stream, &y).assert_close(&want, printed, "y");
        }
        let ones = stream.upload(&[1.0f32; 3], [1, 3])?;
        let norm = LayerNorm::new(1e-5).weight(ones.select(0, 0)?);
        let dweight =
            norm.backward(&stream, &ones, &x, &norm.forward_saving(&stream, &x)?.1)?.dweight.unwrap();
        Array::download(&stream, dweight.reshape([1, 3])?).assert_close(&want, printed, "dweight");

        // Both the squares and `eps` are too small for f32.
        let y = RmsNorm::new(3e-50).forward(&stream, &stream.upload(&[1e-25f32], [1])?)?;
        Array::download(&stream, &y).assert_close(&Array::new(&[1], vec![0.5]), printed, "y");
    }
    Ok(())
}
