use crate::support::{DEVICES, closed_pipe, exits_with, fails_saying, program};

#[test]
fn checks_and_times_both_passes_of_every_family() {
    for device in *DEVICES {
        let table = exits_with(0, program("demo").args(["--device", device, "--time", "8", "16"])).stdout;
        for op in ["rms_norm", "layer_norm", "dropout", "softmax", "matmul"] {
            let rows = table.lines().filter(|line| line.starts_with(op));
            let last_words: Vec<_> = rows.filter_map(|row| row.split_whitespace().last()).collect();
            let unit = if op == "matmul" { "TFLOP/s" } else { "GB/s" };
            assert_eq!(last_words, ["ok", "ok", unit, unit], "{table}");
        }
    }
}

#[test]
fn a_closed_output_is_an_error_and_no_panic() {
    exits_with(1, program("demo").stdout(closed_pipe()).stderr(closed_pipe()));
}

#[test]
fn refuses_devices_that_do_not_exist() {
    for name in ["", "tpu", "cpu:0", "cuda:", "cuda:-1", "cpu-sm90", "-sm80"] {
        fails_saying("unknown device", program("demo").arg(format!("--device={name}")));
    }
    fails_saying("GPU", program("demo").arg("--device=cuda:4096"));
}
