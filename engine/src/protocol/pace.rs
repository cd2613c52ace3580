//! Whether bulk data should move in short steps, so as not to hold up short traffic.

/// How many steps stay short after short traffic was last seen.
const SHORT_STEPS: u8 = u8::MAX;
/// Steps that are at most this many rounds apart are one run.
const RUN_GAP: u32 = 4;

#[derive(Default)]
pub(super) struct Pace {
    /// The short frames since the last step.
    frames: u8,
    short_steps: u8,
    /// The round of the last step.
    stepped_in: u32,
}

impl Pace {
    #[inline(always)]
    pub(super) fn note_short_frame(&mut self) {
        self.frames = self.frames.saturating_add(1);
    }

    /// Returns whether the step that is about to be taken should be a short one.
    pub(super) fn step(&mut self, round: u32) -> bool {
        let in_a_run = round.wrapping_sub(self.stepped_in) <= RUN_GAP;
        // One frame between two runs waited for neither. Most often it is what asked for the second.
        let shares = std::mem::take(&mut self.frames) > u8::from(!in_a_run);
        self.short_steps = if shares { SHORT_STEPS } else { self.short_steps.saturating_sub(1) };
        self.stepped_in = round;
        self.short_steps > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_frame_before_each_run_leaves_its_steps_long() {
        let mut pace = Pace::default();
        for run in 1..4 {
            pace.note_short_frame();
            assert!((0..10).all(|step| !pace.step(run * 100 + step)));
        }
    }

    #[test]
    fn a_frame_during_a_run_shortens_steps_for_a_while() {
        let mut pace = Pace::default();
        assert!(!pace.step(100));
        pace.note_short_frame();
        assert_eq!((101..1000).take_while(|&round| pace.step(round)).count(), 255);
    }

    #[test]
    fn several_frames_before_a_run_shorten_its_first_step() {
        let mut pace = Pace::default();
        (0..256).for_each(|_| pace.note_short_frame());
        assert!(pace.step(100));
    }
}
