//! The table of libibverbs' functions, loaded at run time or filled by the linker.
//!
//! Posting and polling are not in it: the header inlines them as calls through `context->ops`.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use super::types::*;
use crate::Error;

macro_rules! table {
    (
        required { $($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)* }
        newer { $($new:ident: fn($($new_argument:ty),*) -> $new_result:ty;)* }
    ) => {
        /// The functions of libibverbs that the transport calls.
        pub struct Library {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub(crate) $new: Option<unsafe extern "C" fn($($new_argument),*) -> $new_result>,)*
        }

        #[cfg(not(feature = "link-ibverbs"))]
        fn fill() -> Result<Library, libloading::Error> {
            // SAFETY: the library's initialisers are harmless, it is never unloaded, and each
            // symbol is given the signature that the header declares.
            unsafe {
                let object = std::mem::ManuallyDrop::new(libloading::Library::new("libibverbs.so.1")?);
                Ok(Library {
                    $($name: *object.get(stringify!($name).as_bytes())?,)*
                    $($new: object.get(stringify!($new).as_bytes()).ok().map(|symbol| *symbol),)*
                })
            }
        }

        #[cfg(feature = "link-ibverbs")]
        #[allow(clippy::missing_transmute_annotations, reason = "the fields give the types")]
        fn fill() -> Result<Library, libloading::Error> {
            use std::mem::transmute;
            // SAFETY: the signatures differ only in the names of types, and `layout` checks those.
            unsafe {
                Ok(Library {
                    $($name: transmute(ibverbs_sys::$name as *const ()),)*
                    $($new: transmute(ibverbs_sys::$new as *const ()),)*
                })
            }
        }
    };
}

table! {
    required {
        ibv_fork_init: fn() -> c_int;
        ibv_get_device_list: fn(*mut c_int) -> *mut *mut RawDevice;
        ibv_free_device_list: fn(*mut *mut RawDevice);
        ibv_open_device: fn(*mut RawDevice) -> *mut Context;
        ibv_close_device: fn(*mut Context) -> c_int;
        ibv_query_device: fn(*mut Context, *mut DeviceAttr) -> c_int;
        ibv_query_port: fn(*mut Context, u8, *mut PortAttr) -> c_int;
        ibv_query_gid: fn(*mut Context, u8, c_int, *mut RawGid) -> c_int;
        ibv_get_async_event: fn(*mut Context, *mut AsyncEvent) -> c_int;
        ibv_ack_async_event: fn(*mut AsyncEvent);
        ibv_alloc_pd: fn(*mut Context) -> *mut Pd;
        ibv_dealloc_pd: fn(*mut Pd) -> c_int;
        ibv_reg_mr: fn(*mut Pd, *mut c_void, usize, c_int) -> *mut Mr;
        ibv_dereg_mr: fn(*mut Mr) -> c_int;
        ibv_create_comp_channel: fn(*mut Context) -> *mut CompChannel;
        ibv_destroy_comp_channel: fn(*mut CompChannel) -> c_int;
        ibv_get_cq_event: fn(*mut CompChannel, *mut *mut Cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events: fn(*mut Cq, u32);
        ibv_create_cq: fn(*mut Context, c_int, *mut c_void, *mut CompChannel, c_int) -> *mut Cq;
        ibv_destroy_cq: fn(*mut Cq) -> c_int;
        ibv_create_srq: fn(*mut Pd, *mut SrqInitAttr) -> *mut Srq;
        ibv_destroy_srq: fn(*mut Srq) -> c_int;
        ibv_create_qp: fn(*mut Pd, *mut QpInitAttr) -> *mut Qp;
        ibv_modify_qp: fn(*mut Qp, *mut QpAttr, c_int) -> c_int;
        ibv_query_qp: fn(*mut Qp, *mut QpAttr, c_int, *mut QpInitAttr) -> c_int;
        ibv_destroy_qp: fn(*mut Qp) -> c_int;
        ibv_create_ah: fn(*mut Pd, *mut AhAttr) -> *mut Ah;
        ibv_destroy_ah: fn(*mut Ah) -> c_int;
        ibv_wc_status_str: fn(u32) -> *const c_char;
    }
    newer {
        _ibv_query_gid_ex: fn(*mut Context, u32, u32, *mut GidEntry, u32, usize) -> c_int;
        ibv_is_fork_initialized: fn() -> c_int;
        ibv_reg_dmabuf_mr: fn(*mut Pd, u64, usize, u64, c_int, c_int) -> *mut Mr;
    }
}

impl Library {
    /// The host's libibverbs.
    pub fn system() -> Result<&'static Self, Error> {
        static SYSTEM: OnceLock<Result<Library, String>> = OnceLock::new();
        let loaded = SYSTEM.get_or_init(|| {
            fill().inspect(Self::protect_from_fork).map_err(|error| error.to_string())
        });
        loaded.as_ref().map_err(|cause| Error::Library(cause.clone()))
    }

    /// On older kernels a fork would move registered pages from under the NIC.
    fn protect_from_fork(&self) {
        // SAFETY: neither function takes an argument.
        let failed = unsafe {
            self.ibv_is_fork_initialized.is_none_or(|state| state() != FORK_UNNEEDED)
                && (self.ibv_fork_init)() != 0
        };
        if failed {
            tracing::warn!("ibv_fork_init failed: do not fork while RDMA is in use");
        }
    }

    /// A failed completion, in words.
    pub(crate) fn describe(&self, completion: &Wc) -> String {
        // SAFETY: the function returns a static string for every value.
        let text = unsafe { std::ffi::CStr::from_ptr((self.ibv_wc_status_str)(completion.status)) };
        let (text, vendor) = (text.to_string_lossy(), completion.vendor_err);
        match completion.status {
            WC_RETRY_EXC_ERR => format!("its NIC does not answer ({text}); check the RDMA path"),
            WC_WR_FLUSH_ERR => "the queue pair failed".to_owned(),
            _ => format!("the NIC reported \"{text}\" (vendor error {vendor:#x})"),
        }
    }
}

impl std::fmt::Debug for Library {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Library")
    }
}
