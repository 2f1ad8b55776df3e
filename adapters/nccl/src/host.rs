//! The transfers of the CPU executor, over the mesh. Like the executor, they are for tests, and slow.

use crate::mesh::{Channel, Mesh};
use crate::transfer::{Buffer, Transfer};
use crate::{Failure, Reduce};
use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use warpsmith::{DType, Float, bf16, f16};

/// # Safety
///
/// The buffers are in the host's memory, and nothing else touches them meanwhile.
pub unsafe fn run(mesh: &Mesh, transfer: Transfer) -> Result<(), Failure> {
    // SAFETY: the caller's promise.
    let read =
        |x: Buffer| unsafe { std::slice::from_raw_parts(x.pointer().cast::<u8>(), x.bytes()) }.to_vec();
    let write = |y: Buffer, bytes: &[u8]| {
        // SAFETY: the caller's promise, and the bytes are a copy.
        unsafe { std::slice::from_raw_parts_mut(y.pointer().cast::<u8>(), y.bytes()) }.copy_from_slice(bytes);
    };
    let receive = |from, like: Buffer| match mesh.receive(Channel::Tensors, from)? {
        bytes if bytes.len() == like.bytes() => Ok(bytes),
        bytes => Err(mesh.state().fail_here(&format!(
            "expected {} bytes from rank {from}, found {}",
            like.bytes(),
            bytes.len()
        ))),
    };
    let gather = |x: Buffer| {
        (0..mesh.size()).for_each(|to| mesh.send(Channel::Tensors, to, read(x)));
        (0..mesh.size()).map(|from| receive(from, x)).collect::<Result<Vec<_>, _>>()
    };
    mesh.state().check()?;
    match transfer {
        Transfer::AllReduce(reduce, x, y) => write(y, &combine(reduce, x.dtype, &gather(x)?)),
        Transfer::ReduceScatter(reduce, x, y) => {
            write(y, &combine(reduce, x.dtype, &gather(x)?)[mesh.rank() * y.bytes()..][..y.bytes()]);
        }
        Transfer::AllGather(x, y) => write(y, &gather(x)?.concat()),
        Transfer::Broadcast { root, buffer } => write(buffer, &gather(buffer)?[root]),
        Transfer::Exchange { sent, received } => {
            if let Some((x, to)) = sent {
                mesh.send(Channel::Tensors, to, read(x));
            }
            if let Some((y, from)) = received {
                write(y, &receive(from, y)?);
            }
        }
    }
    Ok(())
}

fn combine(reduce: Reduce, dtype: DType, ranks: &[Vec<u8>]) -> Vec<u8> {
    match dtype {
        DType::F16 => floats::<f16>(reduce, ranks),
        DType::Bf16 => floats::<bf16>(reduce, ranks),
        DType::F32 => floats::<f32>(reduce, ranks),
        DType::F64 => floats::<f64>(reduce, ranks),
        DType::U8 => integers(reduce, ranks, u8::wrapping_add),
        DType::U32 => integers(reduce, ranks, u32::wrapping_add),
        DType::I32 => integers(reduce, ranks, i32::wrapping_add),
        DType::I64 => integers(reduce, ranks, i64::wrapping_add),
        _ => unreachable!("the call has refused other types"),
    }
}

fn floats<T: Float>(reduce: Reduce, ranks: &[Vec<u8>]) -> Vec<u8> {
    let divisor = if reduce == Reduce::Mean { ranks.len() as f64 } else { 1.0 };
    let join = match reduce {
        Reduce::Sum | Reduce::Mean => |a: f64, b: f64| a + b,
        Reduce::Min => f64::min,
        Reduce::Max => f64::max,
    };
    across(ranks, T::to_f64, join, |all| T::from_f64(all / divisor))
}

fn integers<T: Pod + Ord>(reduce: Reduce, ranks: &[Vec<u8>], add: fn(T, T) -> T) -> Vec<u8> {
    let join = match reduce {
        Reduce::Sum | Reduce::Mean => add,
        Reduce::Min => T::min,
        Reduce::Max => T::max,
    };
    across(ranks, |value| value, join, |all| all)
}

/// Joins the ranks' elements in their order.
fn across<T: Pod, W>(
    ranks: &[Vec<u8>],
    widen: fn(T) -> W,
    join: fn(W, W) -> W,
    round: impl Fn(W) -> T,
) -> Vec<u8> {
    let ranks: Vec<Vec<T>> = ranks.iter().map(|bytes| pod_collect_to_vec(bytes)).collect();
    let joined =
        |i: usize| round(ranks[1..].iter().fold(widen(ranks[0][i]), |all, rank| join(all, widen(rank[i]))));
    cast_slice(&(0..ranks[0].len()).map(joined).collect::<Vec<T>>()).to_vec()
}
