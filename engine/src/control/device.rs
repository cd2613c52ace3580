//! Passes on what happens to an RDMA device, to the contexts that are on it.

use std::sync::Arc;

use weftline_verbs::{Device, DeviceEvent};

use super::{ContextState, Control, Network};
use crate::Event;
use crate::mailbox::{MAX_UNREAD, Mail};

impl<N: Network> Control<N> {
    /// The device of a context that has opened.
    pub(super) fn device_of(&self, context: u16) -> Result<Arc<Device>, String> {
        self.shared.device(self.seats[usize::from(context)].expect("the context has opened"))
    }

    pub(super) fn read_device_events(&mut self) {
        for (index, device) in (0..).zip(self.shared.devices.clone().unwrap_or_default()) {
            self.read_events_of(index, &device);
        }
    }

    fn read_events_of(&mut self, index: u8, opened: &Device) {
        let all_news = opened.read_events();
        // One may have been about a queue pair, which its context must look into.
        self.shared.desks.iter().for_each(|desk| desk.alarm.ring());
        for news in all_news {
            self.sessions.values_mut().for_each(|session| session.choice.stale = true);
            // A driver may report one change of its port several times.
            let is_up = news == DeviceEvent::PortUp;
            let of_port = is_up || news == DeviceEvent::PortDown;
            let was_up = &mut self.port_is_up[usize::from(index)];
            if of_port && std::mem::replace(was_up, is_up) == is_up {
                continue;
            }
            let device = opened.port().device.clone();
            let event = match news {
                DeviceEvent::PortDown => Event::PortDown { device },
                DeviceEvent::PortUp => Event::PortUp { device },
                DeviceEvent::Failed(reason) => {
                    Event::DeviceFailed { device, reason: reason.into() }
                }
            };
            match news {
                DeviceEvent::PortUp => tracing::info!("{event}"),
                _ => tracing::warn!("{event}"),
            }
            let contexts = self.contexts.iter().zip(&self.shared.desks).zip(&self.seats);
            for ((state, desk), _) in contexts.filter(|it| *it.1 == Some(index)) {
                if matches!(state, ContextState::Open(_)) && desk.mail.len() < MAX_UNREAD {
                    desk.deliver(Mail::Device(event.clone()));
                }
            }
        }
    }
}
