//! Inputs that norms elsewhere have got wrong, each with its right answer.

use crate::support::{Array, Tolerance, assert_ends_in, huge, huge_batch_ending_in, lone_sample, streams};
use warpsmith::*;

/// For answers that are written to seven digits.
const PRINTED: Tolerance = Tolerance { relative: 0.0, absolute: 2e-6 };

#[test]
fn variance_counts_no_padding_and_survives_a_large_mean() {
    let rows: [(&[f32], &[f64]); 2] = [
        (&[1.0, 2.0, 3.0], &[-1.224736, 0.0, 1.224736]),
        (&[40000.0, 40001.0, 40002.0, 40003.0], &[-1.341635, -0.447212, 0.447212, 1.341635]),
    ];
    for stream in streams() {
        for (x, want) in rows {
            let x = stream.upload(x, [1, 1, x.len()]).unwrap();
            let want = Array::new(x.shape(), want.to_vec());
            for y in [LayerNorm::new(1e-5).forward(&stream, &x), GroupNorm::new(1, 1e-5).forward(&stream, &x)]
            {
                Array::download(&stream, &y.unwrap()).assert_close(&want, PRINTED, "y");
            }
        }
    }
}

#[test]
fn a_wide_row_survives_a_large_mean_and_an_outlier() {
    for stream in streams() {
        for (width, mean, first) in [(16_384, 40_000.0, 1.0), (16_386, 40_000.0, 1.0), (16_386, 0.0, 1e4)] {
            let mut x = [mean + 1.0, mean - 1.0].repeat(width / 2);
            x[..2].copy_from_slice(&[mean + first, mean - first]);
            let x = stream.upload(&Array::new(&[width], x).elements::<f32>(), [1, width]).unwrap();
            let (_, statistics) = LayerNorm::new(0.0).forward_saving(&stream, &x).unwrap();
            let variance = ((width - 2) as f64 + 2.0 * first * first) / width as f64;
            let rstd = f64::from(stream.download(&statistics.rstd).unwrap()[0]);
            assert!((rstd * variance.sqrt() - 1.0).abs() < 1e-5, "{width}, {mean}: {rstd}");
        }
    }
}

#[test]
fn squares_of_f16_do_not_overflow() {
    for stream in streams() {
        let x = stream
            .upload(&[300.0, -300.0].repeat(4).into_iter().map(f16::from_f32).collect::<Vec<_>>(), [1, 1, 8])
            .unwrap();
        let results = [
            RmsNorm::new(1e-6).forward(&stream, &x),
            LayerNorm::new(1e-6).forward(&stream, &x),
            GroupNorm::new(1, 1e-6).forward(&stream, &x),
        ];
        for y in results {
            assert_eq!(stream.download(&y.unwrap()).unwrap(), [f16::ONE, f16::NEG_ONE].repeat(4));
        }
    }
}

#[test]
fn nan_and_infinity_stay_in_their_own_row() {
    let (nan, inf) = (f64::NAN, f64::INFINITY);
    for stream in streams() {
        let x = Array::new(&[4, 2], vec![nan, 1.0, 3.0, -3.0, inf, 1.0, 0.0, 0.0]);
        let x = stream.upload(&x.elements::<f32>(), [4, 2]).unwrap();
        let check = |y: Result<Tensor<f32>>, want: [f64; 8]| {
            Array::download(&stream, &y.unwrap()).assert_close(
                &Array::new(&[4, 2], want.into()),
                PRINTED,
                "y",
            );
        };
        check(RmsNorm::new(0.0).forward(&stream, &x), [nan, nan, 1.0, -1.0, nan, 0.0, nan, nan]);
        check(LayerNorm::new(1e-9).forward(&stream, &x), [nan, nan, 1.0, -1.0, nan, nan, 0.0, 0.0]);
    }
}

#[test]
fn every_row_reaches_the_bias_gradient() {
    for stream in streams() {
        // One more than a block holds, and more than a grid's second axis does.
        for rows in [1025, 70_000] {
            let x = stream.upload(&[1.0f32, 3.0, 1.0, 3.0].repeat(rows), [rows, 4]).unwrap();
            let ones = stream.upload(&[1.0f32; 4], [4]).unwrap();
            let norm = LayerNorm::new(0.0).bias(&ones);
            let (y, statistics) = norm.forward_saving(&stream, &x).unwrap();
            let want = Array::new(&[rows, 4], [0.0, 2.0].repeat(2 * rows));
            Array::download(&stream, &y).assert_close(&want, PRINTED, "y");
            let gradients =
                norm.backward(&stream, ones.broadcast([rows, 4]).unwrap(), &x, &statistics).unwrap();
            assert_eq!(stream.download(&gradients.dbias.unwrap()).unwrap(), [rows as f32; 4]);
            assert!(gradients.dweight.is_none());
        }
    }
}

#[test]
fn rows_of_no_elements_give_empty_results() {
    for stream in streams() {
        let (x, weight) = (stream.zeros::<f32>([3, 0]).unwrap(), stream.zeros::<f32>([0]).unwrap());
        let norm = LayerNorm::new(1e-5).weight(&weight);
        let (y, statistics) = norm.forward_saving(&stream, &x).unwrap();
        let gradients = norm.backward(&stream, &y, &x, &statistics).unwrap();
        assert_eq!([y.shape(), gradients.dx.shape()], [[3, 0]; 2]);
        assert_eq!((statistics.rstd.shape(), gradients.dweight.unwrap().shape()), (&[3][..], &[0][..]));
        stream.synchronize().unwrap();
    }
}

#[test]
fn a_flat_weight_spans_several_axes() {
    for stream in streams() {
        let x = stream.upload(&[2.0f32; 6], [1, 2, 3]).unwrap();
        let weight = stream.upload(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [6]).unwrap();
        let y = RmsNorm::new(0.0).axes(2).weight(&weight).forward(&stream, &x).unwrap();
        let y = Array::download(&stream, y.reshape([6]).unwrap());
        y.assert_close(&Array::download(&stream, &weight), PRINTED, "y");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn huge_batch_gives_its_last_row_as_that_row_alone() {
    huge(|stream| {
        let row = lone_sample(stream, &[4096]);
        let x = huge_batch_ending_in(stream, &row);

        let norm = RmsNorm::new(1e-6).weight(row.select(0, 0).unwrap());
        let (want_y, want_statistics) = norm.forward_saving(stream, &row).unwrap();
        let want = norm.backward(stream, &want_y, &row, &want_statistics).unwrap();
        let (mut y, statistics) = norm.forward_saving(stream, &x).unwrap();
        assert_ends_in(stream, &y, &want_y);

        // Every other row is zero, and adds nothing to the weight's gradient.
        let mut dweight = stream.zeros::<f16>([4096]).unwrap();
        let gradients = NormGradientsMut::new().dx(&mut y).dweight(&mut dweight);
        norm.backward_into(stream, InPlace, &x, &statistics, gradients).unwrap();
        assert_ends_in(stream, &y, &want.dx);
        assert!(stream.download(&dweight).unwrap() == stream.download(&want.dweight.unwrap()).unwrap());
    });
}
