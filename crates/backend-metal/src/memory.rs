//! How much memory a GPU has left, which wgpu doesn't say.

use anyhow::{Context, Result};

/// What Metal advises one process to stay under, less what this one holds.
#[cfg(target_vendor = "apple")]
pub(crate) fn free(_: &wgpu::Adapter, device: &wgpu::Device) -> Result<u64> {
    use objc2_metal::MTLDevice;

    // SAFETY: the device is only queried, and never destroyed.
    let device = unsafe { device.as_hal::<wgpu::hal::api::Metal>() }.context("the device is not Metal's")?;
    let device = device.raw_device();
    Ok(device.recommendedMaxWorkingSetSize().saturating_sub(device.currentAllocatedSize() as u64))
}

/// What is left of the largest local heap's budget, or its whole size where the driver keeps no budget.
#[cfg(not(target_vendor = "apple"))]
pub(crate) fn free(adapter: &wgpu::Adapter, _: &wgpu::Device) -> Result<u64> {
    use ash::vk;

    // SAFETY: the adapter is only queried, and never destroyed.
    let adapter =
        unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }.context("the adapter is not Vulkan's")?;
    let budgeted = adapter.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default();
    if budgeted {
        properties = properties.push_next(&mut budget);
    }
    let instance = adapter.shared_instance().raw_instance();
    // SAFETY: the device is this instance's, and having subgroups means Vulkan 1.1, which has this call.
    unsafe {
        instance.get_physical_device_memory_properties2(adapter.raw_physical_device(), &mut properties)
    };
    let memory = properties.memory_properties;
    let (index, heap) = largest_local_heap(&memory).context("the GPU has no memory of its own")?;
    if !budgeted {
        return Ok(heap.size);
    }
    Ok(budget.heap_budget[index].saturating_sub(budget.heap_usage[index]))
}

/// The largest heap in the GPU's own memory, and its index.
#[cfg(not(target_vendor = "apple"))]
fn largest_local_heap(
    memory: &ash::vk::PhysicalDeviceMemoryProperties,
) -> Option<(usize, &ash::vk::MemoryHeap)> {
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(ash::vk::MemoryHeapFlags::DEVICE_LOCAL));
    local.max_by_key(|(_, heap)| heap.size)
}
