//! Global memory: races between blocks, and with the stream's previous kernel.

use crate::{Args, EARLY, LEN, is, launch, me, run, run_cluster, slot};
use warpsmith_simt::cpu::FaultKind::*;
use warpsmith_simt::{Capabilities, Geometry, async_copy, cluster, thread};

#[test]
fn two_blocks_race_on_a_byte_whichever_runs_first() {
    type Touch = fn(&Args);
    let (read, write): (Touch, Touch) =
        (|args| _ = args.output.offset(3).load(), |args| args.output.offset(3).store(1));
    let write_a_byte: Touch = |args| args.output.cast::<u8>().offset(15).store(1);
    let copy: Touch = |args| async_copy::copy(slot(0), args.output.offset(3), 4);
    for (first, second, blamed, words) in [
        (write, write, 17, "offset 12 in an output, where block 2 writes"),
        (write, write_a_byte, 17, "offset 15 in an output, where block 2 writes"),
        (write, read, 17, "a read at"),
        (read, write_a_byte, 2, "where block 17 writes"),
        (copy, write, 2, "a read at"),
    ] {
        let outcome = run(20, 64, |args| {
            is(2, 5).then(|| first(args));
            is(17, 40).then(|| second(args));
        });
        outcome.fails(GlobalRace, (blamed, 0), words);
    }
}

#[test]
fn blocks_may_share_reads_a_word_s_bytes_and_a_cluster_s_barrier() {
    let outcome = run(4, 32, |args| {
        args.output.offset(1).load();
        (me() == 0).then(|| args.output.cast::<u8>().offset(thread::block_idx_x() as usize).store(1));
    });
    outcome.gives([0x0101_0101]);
    let outcome = run_cluster(2, 32, |args| {
        is(0, 0).then(|| args.output.store(7));
        cluster::sync();
        is(1, 0).then(|| args.output.offset(1).store(args.output.load()));
    });
    outcome.gives([7, 7]);
}

#[test]
fn a_prefetch_a_report_and_the_stray_bytes_of_a_copy_race_with_nothing() {
    let outcome = run(16, 32, |args| {
        args.output.prefetch_if(true);
        args.output.offset(4).cast().store_contended([5, 6]);
        is(0, 0).then(|| args.output.store(9));
        if is(1, 0) {
            async_copy::copy_tail(slot(0).cast(), args.output.cast(), 4);
            async_copy::commit();
            async_copy::wait::<0>();
            args.output.offset(8).store(slot(0).load());
        }
    });
    outcome.gives([9, 0, 0, 0, 5, 0, 6, 0, u32::MAX]);
    run(1, 32, |args| args.input.offset(LEN).prefetch_if(true)).fails(OutOfBounds, (0, 0), "offset 4096");
}

#[test]
fn a_kernel_that_starts_early_touches_no_global_memory_before_its_wait() {
    let early = |body: &(dyn Fn(&Args) + Sync)| {
        launch(&EARLY, Geometry::new(2, 64).with_shared_bytes(16), Capabilities::HOPPER, body)
    };
    let accesses: [fn(&Args); 3] = [
        |args| _ = args.input.load(),
        |args| args.output.store(0),
        |args| async_copy::copy(slot(0), args.input, 4),
    ];
    for access in accesses {
        let outcome = early(&|args| {
            is(1, 33).then(|| access(args));
            thread::wait_for_previous_kernel();
        });
        outcome.fails(EarlyAccess, (1, 33), "before the thread's `wait_for_previous_kernel`");
    }
    early(&|_| _ = (thread::block_idx_x() == 0).then(thread::wait_for_previous_kernel)).fails(
        EarlyAccess,
        (1, 0),
        "no thread",
    );
    run_cluster(1, 32, |_| thread::wait_for_previous_kernel()).fails(Misuse, (0, 0), "`waits_itself`");
    let outcome = early(&|args| {
        is(0, 0).then(|| slot(0).store(1));
        args.input.prefetch_if(true);
        thread::wait_for_previous_kernel();
        args.emit(me());
    });
    outcome.gives((0..128).map(|i| i % 64));
    let read_early = |index: usize| {
        early(&|args| {
            let word = args.input.offset(index).load();
            thread::wait_for_previous_kernel();
            args.emit(word);
        })
    };
    read_early(crate::READY).gives([crate::READY as u32; 128]);
    read_early(crate::READY + 1).fails(EarlyAccess, (0, 0), "before the thread's");
    early(&|args| args.input.offset(LEN).prefetch_if(true)).fails(OutOfBounds, (0, 0), "offset 4096");
}
