//! Where an endpoint's time and chance come from: the host, or a simulation.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

#[derive(Clone)]
pub(crate) enum Platform {
    Real,
    #[cfg(feature = "sim")]
    Simulated(crate::sim::Seat),
}

impl Platform {
    #[inline]
    pub(crate) fn is_real(&self) -> bool {
        matches!(self, Self::Real)
    }

    /// The time since some fixed moment.
    pub(crate) fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        match self {
            Self::Real => START.elapsed(),
            #[cfg(feature = "sim")]
            Self::Simulated(seat) => seat.network().now(),
        }
    }

    /// Random bytes. On a real host they are fit for secrets.
    pub(crate) fn random<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        match self {
            Self::Real => getrandom::fill(&mut bytes).expect("Linux has a source of random bytes"),
            #[cfg(feature = "sim")]
            Self::Simulated(seat) => seat.network().fill(&mut bytes),
        }
        bytes
    }

    /// A context has polled, and has `found` something or not. That is a simulation's step.
    #[inline(always)]
    pub(crate) fn polled(&self, _found: bool) {
        #[cfg(feature = "sim")]
        if let Self::Simulated(seat) = self {
            seat.polled(_found);
        }
    }

    /// Whether the process has been killed, so that a context must send nothing as it is dropped.
    pub(crate) fn is_dead(&self) -> bool {
        match self {
            Self::Real => false,
            #[cfg(feature = "sim")]
            Self::Simulated(seat) => seat.is_dead(),
        }
    }
}
