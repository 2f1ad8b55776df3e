//! What all three norms refuse.

use crate::support::{assert_refused, streams};
use warpsmith::*;

#[test]
fn a_refused_forward_pass_writes_nothing() -> Result<()> {
    for stream in streams() {
        let (x, mut y) = (stream.zeros::<f32>([2, 4])?, stream.upload(&[7.0f32; 8], [2, 4])?);
        let (short, half) = (stream.zeros::<f32>([3])?, stream.zeros::<f16>([4])?);
        let layer = LayerNorm::new(1e-5);
        for eps in [-1e-5, f64::NAN, f64::INFINITY] {
            assert_refused(RmsNorm::new(eps).forward_into(&stream, &x, &mut y), "rms_norm", "eps");
        }
        for axes in [0, 3, usize::MAX] {
            assert_refused(layer.axes(axes).forward_into(&stream, &x, &mut y), "layer_norm", "axes");
            assert_refused(layer.axes(axes).forward_saving(&stream, &x), "layer_norm", "axes");
        }
        for groups in [0, 3, 8, usize::MAX] {
            assert_refused(
                GroupNorm::new(groups, 1e-5).forward_into(&stream, &x, &mut y),
                "group_norm",
                "groups",
            );
        }
        assert_refused(GroupNorm::new(1, 1e-5).forward(&stream, &short), "group_norm", "x");
        assert_refused(layer.forward_into(&stream, x.t(), &mut y), "layer_norm", "y");
        assert_refused(layer.weight(&short).forward_into(&stream, &x, &mut y), "layer_norm", "weight");
        assert_refused(layer.weight(&half).forward_into(&stream, &x, &mut y), "layer_norm", "weight");
        assert_refused(layer.bias(&x).forward_into(&stream, &x, &mut y), "layer_norm", "bias");

        let rows = |count| stream.zeros::<f32>([count]);
        for (mean, rstd, operand) in [(None, 2, "mean"), (Some(3), 2, "mean"), (Some(2), 1, "rstd")] {
            let mut statistics = NormStatistics::new(mean.map(rows).transpose()?, rows(rstd)?);
            assert_refused(
                layer.forward_saving_into(&stream, &x, &mut y, &mut statistics),
                "layer_norm",
                operand,
            );
        }
        assert_eq!(stream.download(&y)?, [7.0; 8]);
    }
    Ok(())
}

#[test]
fn a_refused_backward_pass_writes_nothing() -> Result<()> {
    for stream in streams() {
        let (x, mut dx) = (stream.zeros::<f32>([2, 4])?, stream.upload(&[7.0f32; 8], [2, 4])?);
        let (mut short, mut double) = (stream.zeros::<f32>([3])?, stream.zeros::<f64>([4])?);
        let mut spare = stream.zeros::<f32>([2, 4])?;
        let norm = RmsNorm::new(1e-5);
        let (_, statistics) = norm.forward_saving(&stream, &x)?;
        let refuses = |dy: Input<f32>, statistics, gradients: NormGradientsMut<f32>, operand| {
            assert_refused(
                norm.backward_into(&stream, dy, &x, statistics, gradients),
                "rms_norm_backward",
                operand,
            );
        };
        let (dy, none) = (Input::from(&x), NormGradientsMut::new);
        refuses(x.t().into(), &statistics, none().dx(&mut dx), "dy");
        refuses(InPlace.into(), &statistics, none(), "dy");
        refuses(dy, &statistics, none().dx(dx.view_mut().t()), "dx");
        refuses(dy, &statistics, none().dx(&mut dx).dweight(&mut short), "dweight");
        refuses(dy, &statistics, none().dx(&mut dx).dbias(&mut double), "dbias");
        refuses(dy, &statistics, none().dx(&mut dx).dresidual(&mut spare), "dresidual");
        let (_, centred) = LayerNorm::new(1e-5).forward_saving(&stream, &x)?;
        refuses(dy, &centred, none().dx(&mut dx), "mean");
        let (_, other_rows) = norm.forward_saving(&stream, x.t())?;
        refuses(dy, &other_rows, none().dx(&mut dx), "rstd");
        assert_eq!(stream.download(&dx)?, [7.0; 8]);
    }
    Ok(())
}
