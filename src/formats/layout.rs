use super::{Dtype, StateFormat};
use crate::rules::{Kind, Structure};

/// How one class of tensors is stored. Its state is a list of planes: arrays with one entry an
/// element. The CPU and checkpoints keep each plane whole; the GPU interleaves them in tiles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub weights: Dtype,
    pub gradient: Dtype,
    pub planes: Vec<Plane>,
    pub remainder: Remainder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Plane {
    /// The state value of this slot.
    F32(usize),
    Bf16(usize),
    /// The moments of this slot and the next: 10 bits of mean square below 6 of ratio, or 11 below
    /// a [`Remainder::Packed`].
    Moments(usize),
    /// The mean in a byte, directly after a `Moments` plane whose high bits hold the remainder.
    Ratio,
    /// A [`Remainder::Whole`].
    Remainder,
}

/// The bits that a weight has beyond its own type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Remainder {
    /// None: a 16-bit weight is rounded stochastically.
    None,
    /// 16, in a plane of their own.
    Whole,
    /// 5, rounded stochastically, in the `Moments` plane.
    Packed,
}

impl Plane {
    /// The bytes in one entry.
    pub fn size(self) -> usize {
        match self {
            Self::F32(_) => 4,
            Self::Bf16(_) | Self::Moments(_) | Self::Remainder => 2,
            Self::Ratio => 1,
        }
    }
}

impl Layout {
    /// The most planes: one for each state value, and the remainder.
    pub const MAX_PLANES: usize = crate::rules::MAX_STATE + 1;

    /// Without `packs`, a compact format keeps each moment as it keeps any other value.
    pub fn new(
        structure: &Structure,
        weights: Dtype,
        gradient: Dtype,
        format: StateFormat,
        packs: bool,
    ) -> Self {
        let compact = format != StateFormat::Full;
        let moments = structure.moments.filter(|_| compact && packs);
        let remainder = match moments {
            _ if weights == Dtype::F32 || format == StateFormat::Minimal => Remainder::None,
            Some(_) => Remainder::Packed,
            None => Remainder::Whole,
        };
        let mut planes = Vec::new();
        for (slot, &(_, kind)) in structure.slots.iter().enumerate() {
            planes.extend(match kind {
                None => None,
                _ if moments == Some(slot) => Some(Plane::Moments(slot)),
                _ if moments.is_some_and(|mean| mean + 1 == slot) => {
                    (remainder == Remainder::Packed).then_some(Plane::Ratio)
                }
                Some(Kind::Plain | Kind::Squares) if compact => Some(Plane::Bf16(slot)),
                Some(_) => Some(Plane::F32(slot)),
            });
        }
        planes.extend((remainder == Remainder::Whole).then_some(Plane::Remainder));
        Self { weights, gradient, planes, remainder }
    }

    /// The bytes of state for one element.
    pub fn bytes(&self) -> usize {
        self.planes.iter().map(|plane| plane.size()).sum()
    }

    /// The slot of the mean, where the moments are packed.
    pub fn moments(&self) -> Option<usize> {
        self.planes.iter().find_map(|plane| if let Plane::Moments(slot) = plane { Some(*slot) } else { None })
    }

    /// The plane that holds the remainder.
    pub fn remainder_plane(&self) -> Option<usize> {
        self.planes.iter().position(|plane| {
            matches!(
                (self.remainder, plane),
                (Remainder::Whole, Plane::Remainder) | (Remainder::Packed, Plane::Moments(_))
            )
        })
    }

    /// Whether everything is f32, so that nothing needs decoding.
    pub fn is_plain(&self) -> bool {
        (self.weights, self.gradient) == (Dtype::F32, Dtype::F32)
            && self.planes.iter().all(|plane| matches!(plane, Plane::F32(_)))
    }

    /// The largest weight that is stored without rounding up to infinity.
    pub fn weight_limit(&self) -> f32 {
        let beyond = match self.remainder {
            Remainder::None => 0,
            Remainder::Whole => 0x7ff8,
            Remainder::Packed => 0x7800,
        };
        match self.weights {
            Dtype::F32 => f32::MAX,
            Dtype::Bf16 => f32::from_bits(half::bf16::MAX.to_f32().to_bits() + beyond),
            Dtype::F16 => f32::from_bits(half::f16::MAX.to_f32().to_bits() + (beyond >> 3)),
        }
    }

    /// The least size of a state value that might be rounded up to infinity.
    pub fn state_limit(&self) -> f32 {
        if self.moments().is_some() { super::moments::SQUARES_TOP } else { super::STATE_LIMIT }
    }
}
