//! Passes on what happens to the RDMA device.

use weftline_verbs::DeviceEvent;

use super::{ContextState, Control, Network};
use crate::Event;
use crate::mailbox::{MAX_UNREAD, Mail};

impl<N: Network> Control<N> {
    pub(super) fn read_device_events(&mut self) {
        let Ok(opened) = self.shared.device.clone() else { return };
        let all_news = opened.read_events();
        // One may have been about a queue pair, which its context must look into.
        self.shared.desks.iter().for_each(|desk| desk.alarm.ring());
        for news in all_news {
            self.sessions.values_mut().for_each(|session| session.choice.stale = true);
            // A driver may report one change of its port several times.
            let is_up = news == DeviceEvent::PortUp;
            let of_port = is_up || news == DeviceEvent::PortDown;
            if of_port && std::mem::replace(&mut self.port_is_up, is_up) == is_up {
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
            for (state, desk) in self.contexts.iter().zip(&self.shared.desks) {
                if matches!(state, ContextState::Open(_)) && desk.mail.len() < MAX_UNREAD {
                    desk.deliver(Mail::Device(event.clone()));
                }
            }
        }
    }
}
