//! A GPU's primary context, and what the GPU can do.

use super::machine::{Attribute, Machine};
use super::module::Function;
use super::table::{AttributeValue, Driver, Handle, LaunchAttribute, LaunchConfig, checked};
use crate::backend::Properties;
use crate::{DeviceMemory, Result};
use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use warpsmith_simt::tma::{TensorLayout, TensorMap};
use warpsmith_simt::{Arch, Capabilities, Dim3, Geometry};

pub const LAUNCH_CLUSTER_DIMENSION: u32 = 4;
pub const LAUNCH_OVERLAPS_PREVIOUS: u32 = 6;

/// The driver sizes clusters for a given kernel, so this stands in for all.
const EMPTY_KERNEL: &str =
    ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n";

impl LaunchAttribute {
    pub(super) fn new(id: u32, words: &[u32]) -> Self {
        let mut value = AttributeValue([0; 16]);
        value.0[..words.len()].copy_from_slice(words);
        Self { id, value }
    }

    pub(super) fn cluster(blocks: u32) -> Self {
        Self::new(LAUNCH_CLUSTER_DIMENSION, &[blocks, 1, 1])
    }
}

impl LaunchConfig {
    pub(super) fn new(geometry: Geometry, attributes: &[LaunchAttribute], stream: Handle) -> Self {
        let (grid, block) = (axes(geometry.grid), axes(geometry.block));
        let (attributes, attribute_count) = (attributes.as_ptr(), attributes.len() as u32);
        Self { grid, block, shared_bytes: geometry.shared_bytes, stream, attributes, attribute_count }
    }
}

/// It is never released.
pub struct Context {
    pub(super) driver: &'static Driver,
    pub(super) handle: Handle,
    /// The driver's CUDA version.
    pub(super) version: u32,
    /// Whether memory can come and go in a stream's order. Some virtual GPUs lack that.
    pub(super) has_memory_pools: bool,
    /// Whether a kernel starts before the previous one ends, and waits for it on the device.
    pub overlaps_launches: bool,
    pub properties: Properties,
}

// SAFETY: the driver's contexts are thread-safe, and the handle is only ever read.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(machine: &Machine, ordinal: usize, may_overlap: bool) -> Result<Self> {
        let (&Machine { driver, version, .. }, card) = (machine, machine.card(ordinal)?);
        let ask = |attribute| card.ask(attribute);
        let arch = match card.compute_capability()? {
            (8, _) => Arch::Sm80,
            // Code for sm_90a runs on no later GPU, and all of ours loads through tensor maps.
            (9, 0) if ask(Attribute::HasTensorMaps)? == 1 => Arch::Sm90a,
            _ => Arch::Sm90,
        };
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        unsafe { checked!(driver, cuDevicePrimaryCtxRetain(&mut handle, card.device))? };
        let mut context = Self {
            driver,
            handle,
            version,
            has_memory_pools: ask(Attribute::HasMemoryPools)? == 1,
            overlaps_launches: may_overlap && arch >= Arch::Sm90,
            properties: Properties {
                name: card.name()?,
                ordinal: Some(ordinal),
                capabilities: Capabilities {
                    arch,
                    cluster_blocks: 1,
                    shared_bytes: ask(Attribute::MostSharedBytes)?,
                },
                multiprocessors: ask(Attribute::Multiprocessors)?,
                multiprocessor_shared_bytes: ask(Attribute::MostSharedBytes)? + (1 << 10),
                cache_bytes: ask(Attribute::CacheBytes)? as usize,
                memory_bytes: card.memory_bytes()?,
            },
        };
        context.bind();
        if arch >= Arch::Sm90 && ask(Attribute::HasClusters)? == 1 {
            context.properties.capabilities.cluster_blocks = context.largest_cluster()?;
        }
        Ok(context)
    }

    /// Of blocks that each take a whole multiprocessor, so that any kernel's cluster of this size fits.
    fn largest_cluster(&self) -> Result<u32> {
        let empty = self.load(EMPTY_KERNEL, "empty")?;
        // A refusal here shows in the answers below.
        _ = self.allow_large_clusters(empty);
        let fits = |&blocks: &u32| {
            let shared_bytes = self.properties.capabilities.shared_bytes;
            let geometry = Geometry::new(blocks, 1024).with_cluster(blocks).with_shared_bytes(shared_bytes);
            self.resident_blocks(empty, geometry).is_ok_and(|resident| resident > 0)
        };
        let largest = [16, 8, 4, 2].into_iter().find(fits).unwrap_or(1);
        // SAFETY: it was never launched.
        unsafe { self.unload(empty) };
        Ok(largest)
    }

    /// Makes this the calling thread's context. A failure shows in the call that follows.
    pub fn bind(&self) {
        // SAFETY: the context is live.
        unsafe { (self.driver.cuCtxSetCurrent)(self.handle) };
    }

    pub fn memory(&self) -> Result<DeviceMemory> {
        self.bind();
        let (mut free_bytes, mut total_bytes) = (0, 0);
        // SAFETY: the call writes two sizes.
        unsafe { checked!(self.driver, cuMemGetInfo_v2(&mut free_bytes, &mut total_bytes))? };
        Ok(DeviceMemory { free_bytes, total_bytes })
    }

    pub fn resident_blocks(&self, function: Function, geometry: Geometry) -> Result<u32> {
        self.bind();
        let (mut count, cluster) = (0, [LaunchAttribute::cluster(geometry.cluster)]);
        // SAFETY: the function is loaded, and each call writes one integer.
        unsafe {
            if geometry.cluster > 1 {
                let config = LaunchConfig::new(geometry, &cluster, null_mut());
                checked!(self.driver, cuOccupancyMaxActiveClusters(&mut count, function.handle, &config))?;
                return Ok(count as u32 * geometry.cluster);
            }
            let (threads, shared) = (geometry.block.count() as c_int, geometry.shared_bytes as usize);
            checked!(
                self.driver,
                cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut count, function.handle, threads, shared)
            )?;
        }
        Ok(count as u32 * self.properties.multiprocessors)
    }

    pub fn tensor_map(&self, layout: &TensorLayout) -> Result<TensorMap> {
        const NO_INTERLEAVE: u32 = 0;
        const SWIZZLE_128_BYTES: u32 = 3;
        const L2_PROMOTION_128_BYTES: u32 = 2;
        const L2_PROMOTION_256_BYTES: u32 = 3;
        const FILL_ZEROS: u32 = 0;
        #[repr(C, align(128))]
        struct Aligned(TensorMap);

        self.bind();
        // Copies only move bits, and the unsigned types of 1, 2 and 4 bytes are numbered 0, 1 and 2.
        let element = layout.element_bytes.ilog2();
        let (tile, steps) = ([layout.tile[0], layout.tile[1], layout.tile[2], 1], [1; 4]);
        // A row of a tile that straddles two lines would bring in four.
        let promotion = if layout.strides[0].is_multiple_of(128) {
            L2_PROMOTION_256_BYTES
        } else {
            L2_PROMOTION_128_BYTES
        };
        let mut map = Aligned(TensorMap([0; 16]));
        if let Some(windows) = layout.windows {
            let ([first, last], steps) = (
                [windows.first, windows.last].map(|corner| corner.map(i32::from)),
                [1, windows.strides[0], windows.strides[1], 1],
            );
            // SAFETY: the arrays have the lengths that rank 4 asks for, and the map is aligned.
            let status = unsafe {
                (self.driver.cuTensorMapEncodeIm2col)(
                    (&raw mut map).cast(),
                    element,
                    4,
                    layout.address,
                    layout.sizes.as_ptr(),
                    layout.strides.as_ptr(),
                    first.as_ptr(),
                    last.as_ptr(),
                    tile[0],
                    tile[1],
                    steps.as_ptr(),
                    NO_INTERLEAVE,
                    SWIZZLE_128_BYTES,
                    promotion,
                    FILL_ZEROS,
                )
            };
            return self.driver.check("cuTensorMapEncodeIm2col", status).map(|()| map.0);
        }
        // SAFETY: the arrays have the lengths that rank 4 asks for, and the map is aligned.
        let status = unsafe {
            (self.driver.cuTensorMapEncodeTiled)(
                (&raw mut map).cast(),
                element,
                4,
                layout.address,
                layout.sizes.as_ptr(),
                layout.strides.as_ptr(),
                tile.as_ptr(),
                steps.as_ptr(),
                NO_INTERLEAVE,
                SWIZZLE_128_BYTES,
                promotion,
                FILL_ZEROS,
            )
        };
        self.driver.check("cuTensorMapEncodeTiled", status).map(|()| map.0)
    }
}

pub(super) fn axes(Dim3 { x, y, z }: Dim3) -> [u32; 3] {
    [x, y, z]
}

/// What the driver wrote into a zeroed `buffer`.
pub(super) fn text(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}
