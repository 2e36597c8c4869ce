//! Which of a machine's adapters a rank takes.

use fusestep::wgpu::{Backend, DeviceType};
use fusestep::{Gpu, Result};

pub(crate) fn open(rank_on_machine: usize) -> Result<Gpu> {
    let adapters = Gpu::adapters()?;
    let infos = adapters.iter().map(|adapter| adapter.get_info());
    let kinds: Vec<_> = infos.map(|info| (info.device_type, info.backend)).collect();
    match choose(&kinds, rank_on_machine) {
        Some(index) => Gpu::open(&adapters[index], adapters[index].limits()),
        // Its error says what to install.
        None => Gpu::new(),
    }
}

/// Keeps to one back end, because each of them lists the same cards.
fn choose(kinds: &[(DeviceType, Backend)], turn: usize) -> Option<usize> {
    let slowness = |device| match device {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    };
    let best = kinds.iter().min_by_key(|(device, backend)| (slowness(*device), *backend == Backend::Gl))?;
    (0..kinds.len()).filter(|index| kinds[*index] == *best).cycle().nth(turn)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_the_best_cards_in_turn() {
        let kinds = [
            (DeviceType::Cpu, Backend::Vulkan),
            (DeviceType::DiscreteGpu, Backend::Gl),
            (DeviceType::DiscreteGpu, Backend::Vulkan),
            (DeviceType::IntegratedGpu, Backend::Vulkan),
            (DeviceType::DiscreteGpu, Backend::Vulkan),
        ];
        assert_eq!([0, 1, 2].map(|turn| choose(&kinds, turn)), [Some(2), Some(4), Some(2)]);
        assert_eq!(choose(&[], 0), None);
    }
}
