//! Starting the ranks of a test.

use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};
use warpsmith::{Device, Result, Stream};
use warpsmith_nccl::{Communicator, World};

pub const TIMEOUT: Duration = Duration::from_secs(20);
const ON_GPU: &str = "WARPSMITH_TEST_RANKS_ON_GPU";

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Runs `test` in so many processes, which must all succeed.
pub fn on_ranks(size: usize, test: impl FnOnce(&Stream, Communicator) -> Result<()>) {
    if let Ok(on_gpu) = env::var(ON_GPU) {
        let device = if on_gpu == "true" { Device::cuda(0).unwrap() } else { Device::cpu() };
        let ranks = Communicator::new(&device, &World::from_env().unwrap().timeout(TIMEOUT)).unwrap();
        return test(&device.stream().unwrap(), ranks).unwrap();
    }
    let mut back_ends =
        Vec::from_iter(warpsmith_testing::streams().iter().map(|stream| stream.device().is_gpu()));
    back_ends.dedup();
    for on_gpu in back_ends {
        let port = free_port();
        let start = |rank: usize| {
            let mut process = Command::new(env::current_exe().unwrap());
            process
                .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
                .env(ON_GPU, on_gpu.to_string());
            process.envs(
                [("RANK", rank), ("WORLD_SIZE", size), ("MASTER_PORT", port.into())]
                    .map(|(name, value)| (name, value.to_string())),
            );
            // NCCL lets ranks share a GPU only if it takes them for different hosts.
            process.envs([
                ("MASTER_ADDR", "127.0.0.1"),
                ("NCCL_SOCKET_IFNAME", "lo"),
                ("NCCL_IB_DISABLE", "1"),
            ]);
            process
                .env("NCCL_HOSTID", format!("host{rank}"))
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        };
        let processes = Vec::from_iter((0..size).map(start));
        let outputs =
            Vec::from_iter(processes.into_iter().map(|process| process.wait_with_output().unwrap()));
        let printed = String::from_iter(
            outputs.iter().flat_map(|it| [&it.stdout, &it.stderr]).map(|it| String::from_utf8_lossy(it)),
        );
        assert_eq!(printed.matches("running 1 test").count(), size, "{printed}");
        assert!(outputs.iter().all(|output| output.status.success()), "on the GPU: {on_gpu}\n{printed}");
    }
}
