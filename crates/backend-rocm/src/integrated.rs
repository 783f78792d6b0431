//! The free memory of an integrated GPU, as the kernel's driver reports it.
//!
//! Such a GPU has the VRAM that its firmware set aside, and GTT, which is a share of the host's memory. HIP
//! reports only one or the other.

use std::fs;
use std::path::Path;

/// Its free VRAM, and as much of its free GTT as the host can spare. `root` holds `sys` and `proc`.
pub(crate) fn free_bytes(root: &Path, pci_bus_id: &str) -> Option<u64> {
    let device = root.join("sys/bus/pci/devices").join(pci_bus_id.to_lowercase());
    let vram = free_in_pool(&device, "vram")?;
    let gtt = free_in_pool(&device, "gtt")?;
    Some(vram + gtt.min(host_available(root)?))
}

fn free_in_pool(device: &Path, pool: &str) -> Option<u64> {
    let total = read_number(&device.join(format!("mem_info_{pool}_total")))?;
    let used = read_number(&device.join(format!("mem_info_{pool}_used")))?;
    Some(total.saturating_sub(used))
}

fn read_number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

fn host_available(root: &Path) -> Option<u64> {
    let text = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let (_, rest) = text.split_once("MemAvailable:")?;
    let kib: u64 = rest.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_integrated_gpu_has_its_vram_and_the_gtt_that_the_host_can_spare() {
        let root = tempfile::tempdir().unwrap();
        let device = root.path().join("sys/bus/pci/devices/0000:c5:00.0");
        fs::create_dir_all(&device).unwrap();
        fs::create_dir_all(root.path().join("proc")).unwrap();
        for (name, gib) in [("vram_total", 4u64), ("vram_used", 1), ("gtt_total", 64), ("gtt_used", 2)] {
            fs::write(device.join(format!("mem_info_{name}")), format!("{}\n", gib << 30)).unwrap();
        }
        let with_host = |gib: u64, bus| {
            let text = format!("MemTotal: 1 kB\nMemAvailable:   {} kB\n", gib << 20);
            fs::write(root.path().join("proc/meminfo"), text).unwrap();
            free_bytes(root.path(), bus).map(|bytes| bytes >> 30)
        };
        assert_eq!(with_host(100, "0000:C5:00.0"), Some(3 + 62));
        assert_eq!(with_host(10, "0000:c5:00.0"), Some(3 + 10));
        assert_eq!(with_host(10, "0000:03:00.0"), None);
    }
}
