use crate::support::{assert_refused, on_each_device, on_each_gpu};
use candle_core::DType::{BF16, F16, F32, F64, U32};
use candle_core::{DType, Device, Tensor};
use warpsmith_candle::{flash_attn, loss::cross_entropy, ops};

fn zeros_on(device: &Device) -> impl Fn(&[usize], DType) -> Tensor {
    |shape, dtype| Tensor::zeros(shape, dtype, device).unwrap()
}

#[test]
fn norms_name_the_operand_at_fault() {
    on_each_device(|device| {
        let zeros = zeros_on(device);
        let (x, weight) = (zeros(&[2, 4], F32), zeros(&[4], F32));
        assert_refused(
            ops::rms_norm(&zeros(&[4], U32), &weight, 0.1),
            "rms_norm: x: expected f16, bf16, f32 or f64, found u32",
        );
        assert_refused(ops::rms_norm(&zeros(&[], F32), &weight, 0.1), "rms_norm: x: expected an axis");
        assert_refused(
            ops::rms_norm(&x, &zeros(&[4], F64), 0.1),
            "rms_norm: weight: expected f32, found f64",
        );
        assert_refused(ops::rms_norm(&x, &zeros(&[5], F32), 0.1), "rms_norm: weight: expected shape [4]");
        assert_refused(ops::rms_norm(&x, &weight, -1.), "rms_norm: eps");
        assert_refused(
            ops::layer_norm(&x, &weight, &zeros(&[4], F16), 0.1),
            "layer_norm: bias: expected f32, found f16",
        );
        assert_refused(ops::layer_norm(&x, &weight, &x, 0.1), "layer_norm: bias: expected shape [4]");
        Ok(())
    });
}

#[test]
fn softmax_and_dropout_name_the_operand_at_fault() {
    let _turn = crate::dropout::turn();
    on_each_device(|device| {
        let zeros = zeros_on(device);
        let x = zeros(&[2, 4], F32);
        assert_refused(ops::softmax(&x, 2), "softmax: dimension index 2 out of range");
        assert_refused(ops::softmax_last_dim(&zeros(&[], F32)), "softmax: dimension index -1 out of range");
        assert_refused(
            ops::log_softmax(&zeros(&[1; 9], F32), 0),
            "log_softmax: x: expected at most 8 axes, found 9",
        );
        assert_refused(ops::dropout(&zeros(&[2], U32), 0.5), "dropout: x: expected f16");
        for p in [-0.1, 1.1, f32::NAN] {
            assert_refused(ops::dropout(&x, p), "dropout: p: expected a probability");
        }
        let endless = zeros(&[1, 1], F32).broadcast_as((1 << 31, 1 << 31))?;
        assert_refused(ops::softmax(&endless, 1), "softmax: result: expected one that fits in memory");
        Ok(())
    });
}

#[test]
fn cross_entropy_names_the_operand_at_fault() {
    on_each_device(|device| {
        let zeros = zeros_on(device);
        let (logits, targets) = (zeros(&[2, 4], F32), zeros(&[2], U32));
        assert_refused(
            cross_entropy(&zeros(&[2, 1, 4], F32), &targets),
            "logits: expected shape [rows, classes]",
        );
        assert_refused(cross_entropy(&zeros(&[2, 4], U32), &targets), "logits: expected f16");
        assert_refused(
            cross_entropy(&logits, &zeros(&[2], F32)),
            "targets: expected u8, u32, i32 or i64, found f32",
        );
        assert_refused(cross_entropy(&logits, &zeros(&[3], U32)), "targets: expected shape [2]");
        assert_refused(cross_entropy(&zeros(&[2, 0], F32), &targets), "targets: expected none");
        Ok(())
    });
}

#[test]
fn attention_names_the_operand_at_fault() {
    on_each_device(|device| {
        let zeros = zeros_on(device);
        let with = |q: &Tensor, k: &Tensor, v: &Tensor| flash_attn(q, k, v, 1., false);
        let q = &zeros(&[1, 5, 4, 8], F16);
        for (x, message) in [
            (zeros(&[1, 5, 4, 8], F32), "flash_attn: q: expected f16 or bf16, found f32"),
            (zeros(&[5, 4, 8], F16), "flash_attn: q: expected shape [batch, queries, heads, size]"),
            (zeros(&[1, 5, 4, 264], F16), "q: expected a head size that is a multiple of 8, from 8 to 256"),
        ] {
            assert_refused(with(&x, &x, &x), message);
        }
        for (x, message) in [
            (zeros(&[1, 5, 4, 8], BF16), "flash_attn: k: expected f16, found bf16"),
            (zeros(&[2, 5, 4, 8], F16), "flash_attn: k: expected shape [1, keys, key heads, 8]"),
            (zeros(&[1, 5, 3, 8], F16), "k: expected a number of heads that divides q's 4"),
            (zeros(&[1, 5, 0, 8], F16), "k: expected a number of heads that divides q's 4"),
        ] {
            assert_refused(with(q, &x, &x), message);
        }
        assert_refused(with(q, q, &zeros(&[1, 6, 4, 8], F16)), "flash_attn: v: expected shape [1, 5, 4, 8]");
        assert_refused(flash_attn(q, q, q, f32::NAN, false), "scale");
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn inputs_on_two_devices() {
    on_each_gpu(|gpu| {
        // To candle, the same GPU opened again is another device.
        for other in [Device::Cpu, Device::new_cuda(0)?] {
            let (here, there) = (zeros_on(gpu)(&[4], F32), zeros_on(&other)(&[4], F32));
            assert_refused(ops::rms_norm(&here, &there, 0.1), "device mismatch in rms_norm");
            assert_refused(ops::rms_norm(&there, &here, 0.1), "device mismatch in rms_norm");
        }
        Ok(())
    });
}
