//! `fid_nic`: the hardware behind an answer (fi_nic(3)).

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use libfabric_sys::*;
use weft_os::Nic;

use crate::boundary::{put, put_text, status, string};
use crate::object::{table, unknown_command};

/// C sees `head`, whose pointers lead to the other fields.
#[repr(C)]
struct Object {
    head: fid_nic,
    device: fi_device_attr,
    bus: fi_bus_attr,
    link: fi_link_attr,
    _texts: Vec<CString>,
    nic: Nic,
}

static OPS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: Some(close),
    bind: None,
    control: Some(control),
    ops_open: None,
    tostr: Some(describe),
    ops_set: None,
};

/// A new object, which `fi_freeinfo` closes.
pub fn allocate(nic: Nic) -> *mut fid_nic {
    let mut texts = Vec::new();
    let mut keep = |text: Option<&str>| {
        let Some(text) = text.and_then(|text| CString::new(text).ok()) else {
            return ptr::null_mut();
        };
        texts.push(text);
        texts.last().map_or(ptr::null_mut(), |text| text.as_ptr().cast_mut())
    };
    let of_pci = |file| nic.pci.and_then(|pci| pci.attribute(file));
    let device = fi_device_attr {
        name: keep(Some(&nic.name)),
        device_id: keep(of_pci("device").as_deref()),
        device_version: keep(of_pci("revision").as_deref()),
        vendor_id: keep(of_pci("vendor").as_deref()),
        driver: keep(nic.driver.as_deref()),
        firmware: keep(nic.firmware.as_deref()),
    };
    let bus = nic.pci.map_or_else(fi_bus_attr::default, |pci| fi_bus_attr {
        bus_type: FI_BUS_PCI,
        attr: fi_pci_attr {
            domain_id: pci.domain,
            bus_id: pci.bus,
            device_id: pci.device,
            function_id: pci.function,
        },
    });
    let link = fi_link_attr {
        address: keep(nic.link_address.as_deref()),
        mtu: nic.mtu,
        speed: nic.bits_per_second as usize,
        state: if nic.is_up { FI_LINK_UP } else { FI_LINK_DOWN },
        network_type: keep(nic.network_type),
    };
    let fid = fid { fclass: FI_CLASS_NIC, context: ptr::null_mut(), ops: table(&OPS) };
    let head = fid_nic { fid, ..Default::default() };
    let object = Box::into_raw(Box::new(Object { head, device, bus, link, _texts: texts, nic }));
    // SAFETY: it has just been allocated, and stays where it is.
    unsafe {
        (*object).head.device_attr = &raw mut (*object).device;
        (*object).head.bus_attr = &raw mut (*object).bus;
        (*object).head.link_attr = &raw mut (*object).link;
    }
    object.cast()
}

/// # Safety
///
/// `handle` must be from [`allocate`], and not be used again.
pub unsafe extern "C" fn close(handle: fid_t) -> c_int {
    // SAFETY: the caller vouches for it.
    drop(unsafe { Box::from_raw(handle.cast::<Object>()) });
    0
}

unsafe extern "C" fn control(handle: fid_t, command: c_int, argument: *mut c_void) -> c_int {
    status(|| match command {
        // SAFETY: by the contract.
        FI_DUP => unsafe {
            let out = argument.cast::<*mut fid_nic>();
            // This refuses a null `out` before there is anything to leak.
            put(out, ptr::null_mut())?;
            put(out, allocate((*handle.cast::<Object>()).nic.clone()))
        },
        _ => Err(unknown_command(command)),
    })
}

/// `fi_tostr` passes its whole text so far, and the room behind that.
unsafe extern "C" fn describe(handle: *const fid, buffer: *mut c_char, room: usize) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let Object { device, link, nic, .. } = &*handle.cast::<Object>();
        let text = |text| string(text).map_or("(null)".into(), |text| text.to_string_lossy());
        let mut lines = vec![
            "device_attr:".into(),
            format!("    name: {}", text(device.name)),
            format!("    device_id: {}", text(device.device_id)),
            format!("    device_version: {}", text(device.device_version)),
            format!("    vendor_id: {}", text(device.vendor_id)),
            format!("    driver: {}", text(device.driver)),
            format!("    firmware: {}", text(device.firmware)),
            "bus_attr:".into(),
            format!("    bus_type: FI_BUS_{}", if nic.pci.is_some() { "PCI" } else { "UNKNOWN" }),
        ];
        lines.extend(nic.pci.map(|pci| format!("    pci: {pci}")));
        lines.extend([
            "link_attr:".into(),
            format!("    address: {}", text(link.address)),
            format!("    mtu: {}", link.mtu),
            format!("    speed: {}", link.speed),
            format!("    state: FI_LINK_{}", if nic.is_up { "UP" } else { "DOWN" }),
            format!("    network_type: {}", text(link.network_type)),
        ]);
        if !buffer.is_null() {
            let end = buffer.add(libc::strlen(buffer));
            put_text(&format!("    nic:\n        {}\n", lines.join("\n        ")), end, room);
        }
        Ok(())
    })
}
