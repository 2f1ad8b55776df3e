//! GPUs and drivers that are not at hand, posed by a fake driver.

use super::driver::fake::{DRIVER, LOG, POSE, Pose};
use super::{Gpu, Machine};
use crate::kernels::copy::FILL;
use crate::kit::{Module, Parameters};
use crate::launch::team::Team;
use crate::{Device, DeviceMemory, Error, Result, fill};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::channel;
use std::time::Duration;
use warpsmith_blocks::element::Type;
use warpsmith_blocks::kernel::Kernel;
use warpsmith_blocks::row::{Budget, Mapping, Residence};
use warpsmith_blocks::walk::Width;
use warpsmith_simt::{Arch, Capabilities, Entry, Geometry};

fn open(pose: Pose, may_overlap: bool) -> Result<Device> {
    /// Each is a device of its own, and none is a real one.
    static ORDINAL: AtomicUsize = AtomicUsize::new(1000);
    POSE.set(pose);
    let gpu: &Gpu =
        Box::leak(Box::new(Gpu::new(&DRIVER, ORDINAL.fetch_add(1, Ordering::Relaxed), may_overlap)?));
    LOG.take();
    Ok(Device::intern(gpu, gpu.properties().clone()))
}

/// Launches a kernel as if on rows that take the largest cluster, and gives the log since the device was opened.
fn wide_rows(device: &Device) -> Result<Vec<String>> {
    let mappings = [Mapping::new(true, Residence::Block, Budget::ONE_ROW)].into_iter();
    let Team { mapping, threads, blocks } =
        Team::choose(151_936, true, Type::Bf16, mappings, device.capabilities());
    // The fake driver runs nothing, so any PTX will do.
    let entry =
        Box::leak(Box::new(Entry { bounds: mapping.bounds(), ..*FILL.get(Type::U8, Width::Packed).entry() }));
    let stream = device.stream()?;
    let mut y = stream.empty::<u8>([4])?;
    stream.call("rows", |call| {
        call.output("y", &mut y)?;
        // SAFETY: nothing runs.
        unsafe { call.launch(Kernel::new(entry), Geometry::new(blocks, threads).with_cluster(blocks), &0u64) }
    })?;
    drop((y, stream));
    Ok(LOG.take())
}

#[track_caller]
fn assert_has(log: &[String], call: &str) {
    assert!(log.iter().any(|line| line == call), "no `{call}` in {log:?}");
}

#[test]
fn an_old_driver_or_gpu_is_refused_with_what_is_needed() {
    let refusal = |pose| open(pose, true).unwrap_err().to_string();
    let message = refusal(Pose { version: 11080, ..Pose::H100 });
    assert!(message.contains("CUDA 11.8") && message.contains("install driver 530"), "{message}");
    assert!(refusal(Pose { version: 12000, ..Pose::H100 }).contains("CUDA 12.0"));
    assert!(open(Pose { version: 12010, ..Pose::H100 }, true).is_ok());
    let message = refusal(Pose { sm: [7, 5], ..Pose::H100 });
    assert!(message.contains("Fake is sm_75") && message.contains("sm_80 or later"), "{message}");
}

#[test]
fn only_a_machine_with_no_gpu_has_no_best_one() {
    let best = |pose| {
        POSE.set(pose);
        Machine::start(&DRIVER).and_then(|machine| Ok((machine.gpu_count, machine.best()?)))
    };
    let failing = |status, version| Pose { failure: ("cuInit", status), version, ..Pose::H100 };
    // No device, the same under an old driver, and the toolkit's stub.
    for pose in
        [failing(100, 13000), failing(100, 11040), failing(34, 0), Pose { gpus: Some(&[]), ..Pose::H100 }]
    {
        assert_eq!(best(pose).unwrap(), (0, None));
        assert!(matches!(open(pose, true), Err(Error::NoGpu { .. })));
    }
    // A library that does not match the kernel's module, and a failure with no name.
    for status in [803, 999] {
        assert!(matches!(best(failing(status, 13000)), Err(Error::Driver { call: "cuInit", .. })));
    }
    for status in [0, 803] {
        assert!(matches!(best(failing(status, 11040)), Err(Error::DriverTooOld { major: 11, minor: 4 })));
    }
    for (gpus, ordinal) in [
        (&[(9, 132), (9, 132)][..], 0),
        (&[(8, 28), (9, 132), (8, 108)], 1),
        (&[(7, 80), (8, 28)], 1),
        // Opening it then says that it is too old.
        (&[(7, 80)], 0),
    ] {
        assert_eq!(best(Pose { gpus: Some(gpus), ..Pose::H100 }).unwrap(), (gpus.len(), Some(ordinal)));
    }
    assert!(!LOG.take().contains(&"cuDevicePrimaryCtxRetain".into()));
}

#[test]
fn a_gpu_tells_its_size() -> Result<()> {
    let device = open(Pose::H100, true)?;
    assert_eq!((device.name(), device.multiprocessors()), ("Fake", 78));
    assert_eq!(device.memory()?, Some(DeviceMemory { free_bytes: 1 << 35, total_bytes: 1 << 36 }));
    Ok(())
}

#[test]
fn each_gpu_gets_the_kernels_and_the_clusters_that_it_can_run() -> Result<()> {
    for (sm, arch, cluster_blocks, kibibytes, launched) in [
        ([9, 0], Arch::Sm90a, 16, 227, 16),
        ([9, 0], Arch::Sm90a, 8, 227, 8),
        ([9, 0], Arch::Sm90a, 4, 227, 4),
        // Half the row is more than its shared memory.
        ([12, 0], Arch::Sm90, 2, 99, 1),
        ([9, 0], Arch::Sm90a, 1, 227, 1),
        ([10, 0], Arch::Sm90, 16, 227, 16),
        ([12, 0], Arch::Sm90, 8, 99, 8),
        ([8, 0], Arch::Sm80, 1, 163, 1),
        ([8, 9], Arch::Sm80, 1, 99, 1),
    ] {
        let device = open(Pose { sm, cluster_blocks, shared_bytes: kibibytes << 10, ..Pose::H100 }, true)?;
        let shared_bytes = (kibibytes as u32) << 10;
        assert_eq!(
            device.shared().properties.capabilities,
            Capabilities { arch, cluster_blocks, shared_bytes }
        );
        assert_has(
            &wide_rows(&device)?,
            &format!("cuLaunchKernelEx in {launched}, overlapping: {}", sm[0] >= 9),
        );
    }
    Ok(())
}

#[test]
fn launches_and_graphs_overlap_only_with_the_wait_and_unless_that_is_switched_off() -> Result<()> {
    for (version, may_overlap, module, edge) in [
        (13000, true, "cuModuleLoadDataEx with a wait", "an overlapping edge"),
        (12020, true, "cuModuleLoadDataEx with a wait", "an edge"),
        (13000, false, "cuModuleLoadDataEx", "an edge"),
    ] {
        let device = open(Pose { version, ..Pose::H100 }, may_overlap)?;
        let stream = device.stream()?;
        let mut x = stream.zeros::<f32>([4])?;
        stream.capture(|| (0..2).try_for_each(|_| fill(&stream, 1.0, &mut x)))?;
        let log = wide_rows(&device)?;
        let launches =
            [1, 16].map(|cluster| format!("cuLaunchKernelEx in {cluster}, overlapping: {may_overlap}"));
        [module, edge, &launches[0], &launches[1]].into_iter().for_each(|call| assert_has(&log, call));
    }
    Ok(())
}

#[test]
fn without_memory_pools_a_segment_is_freed_once_its_stream_is_idle() -> Result<()> {
    let log = wide_rows(&open(Pose { has_memory_pools: false, ..Pose::H100 }, true)?)?;
    assert_has(&log, "cuMemAlloc");
    assert_eq!(log[log.len() - 2..], ["cuStreamSynchronize", "cuMemFree"]);
    Ok(())
}

#[test]
fn any_status_of_any_call_comes_out_in_the_driver_s_own_words() {
    let calls = [
        "cuInit",
        "cuDeviceGetCount",
        "cuDeviceGet",
        "cuDeviceGetAttribute",
        "cuDevicePrimaryCtxRetain",
        "cuModuleLoadDataEx",
        "cuModuleGetFunction",
        "cuStreamCreate",
        "cuLaunchKernelEx",
    ];
    for (call, status) in
        calls.into_iter().flat_map(|call| [46, 221, 222, 223, 4321].map(|status| (call, status)))
    {
        let outcome =
            open(Pose { failure: (call, status), ..Pose::H100 }, true).and_then(|device| wide_rows(&device));
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(&format!("{call} failed: NAME_{status}: text {status}")), "{message}");
        assert_eq!(message.ends_with("\nits log"), call == "cuModuleLoadDataEx", "{message}");
    }
}

#[test]
fn one_thread_s_compile_does_not_hold_up_another_s_replay() -> Result<()> {
    static COMPILER: Barrier = Barrier::new(2);
    let device = open(Pose::H100, true)?;
    let stream = device.stream()?;
    let (graph, _) = stream.capture(|| stream.zeros::<f32>([4]))?;
    let (replayed, outcome) = channel();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // It meets the test as the compile starts, and again to end it.
            POSE.set(Pose { while_compiling: || (0..2).for_each(|_| _ = COMPILER.wait()), ..Pose::H100 });
            wide_rows(&device).unwrap();
        });
        COMPILER.wait();
        scope.spawn(move || replayed.send(graph.replay(&stream)));
        let outcome = outcome.recv_timeout(Duration::from_secs(30));
        COMPILER.wait();
        outcome.expect("the replay waited for the compile")
    })
}

#[test]
fn foreign_work_never_overlaps_and_its_capture_always_ends() -> Result<()> {
    let device = open(Pose::H100, true)?;
    let (stream, function) = (device.stream()?, Module::from_ptx(&device, "text")?.function("k")?);
    let mut x = stream.empty::<f32>([4])?;
    stream.capture(|| {
        fill(&stream, 1.0, &mut x)?;
        // SAFETY: nothing runs.
        stream.call("theirs", |call| unsafe {
            call.launch_foreign(&function, Geometry::new(1, 1), Parameters::new())
        })?;
        fill(&stream, 2.0, &mut x)
    })?;
    let log = LOG.take();
    let steps =
        log.iter().skip_while(|line| *line != "begin capture").filter(|line| !line.starts_with("cuModule"));
    let launch = "cuLaunchKernelEx in 1, overlapping: false";
    assert!(
        steps.take(6).eq(["begin capture", launch, "end capture", "a child graph", "an edge", "an edge"]),
        "{log:?}"
    );

    let failing = || {
        stream.call("theirs", |call| {
            // SAFETY: it enqueues nothing.
            unsafe { call.enqueue(|_| Err("its words")) };
            Ok(())
        })
    };
    assert!(stream.capture(failing).unwrap_err().to_string().contains("its words"));
    assert_has(&LOG.take(), "end capture");
    Ok(())
}
