//! What needs a kernel of its own: reboots, older kernels, other kinds of device, and arm64.
//! The tests run virtual machines under qemu, so they are slow. See mk/boot.mk.

mod vm;

mod devices;
mod kernels;
mod reboot;
