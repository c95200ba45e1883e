//! Passes two descriptors from one process to another, and has the kernel say who sent them.

use std::ffi::{c_int, c_void};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use super::{check, libc};

const SO_PASSCRED: c_int = 16;
const SCM_RIGHTS: c_int = 1;
const SCM_CREDENTIALS: c_int = 2;
const MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;

/// `msghdr`.
#[repr(C)]
struct Message {
    address: [usize; 2],
    data: *mut c_void,
    data_count: usize,
    control: *mut c_void,
    control_length: usize,
    flags: c_int,
}

/// `cmsghdr`, with room for `N` numbers.
#[repr(C)]
struct Control<const N: usize> {
    length: usize,
    kind: [c_int; 2],
    values: [c_int; N],
}

impl<const N: usize> Control<N> {
    fn new(kind: c_int, values: [c_int; N]) -> Self {
        Self { length: 16 + 4 * N, kind: [libc::SOL_SOCKET, kind], values }
    }
}

fn message<D, C>(data: &mut D, control: &mut C) -> Message {
    let (data, control) = (std::ptr::from_mut(data).cast(), std::ptr::from_mut(control).cast());
    Message {
        address: [0; 2],
        data,
        data_count: 1,
        control,
        control_length: size_of::<C>(),
        flags: 0,
    }
}

unsafe extern "C" {
    fn sendmsg(fd: c_int, message: *const Message, flags: c_int) -> i64;
    fn recvmsg(fd: c_int, message: *mut Message, flags: c_int) -> i64;
}

/// Has the kernel say who sent each datagram.
pub fn identify_senders(socket: &UnixDatagram) -> io::Result<()> {
    let (fd, on) = (socket.as_raw_fd(), [1i32]);
    // SAFETY: this option reads one int.
    check(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, SO_PASSCRED, on.as_ptr().cast(), 4) })
        .map(drop)
}

/// Sends `bytes`, with this process's standard input and output.
pub fn send_standard_streams(socket: &UnixDatagram, bytes: &[u8]) -> io::Result<()> {
    let (mut data, mut rights) = (IoSlice::new(bytes), Control::new(SCM_RIGHTS, [0, 1]));
    // SAFETY: an `IoSlice` is an iovec, and both it and `rights` outlive the call.
    check(unsafe { sendmsg(socket.as_raw_fd(), &message(&mut data, &mut rights), 0) }).map(drop)
}

/// Waits for a datagram. Gives its length, its sender's process id, and up to two descriptors.
pub fn receive_streams(
    socket: &UnixDatagram,
    buffer: &mut [u8],
) -> io::Result<(usize, i32, Vec<OwnedFd>)> {
    #[repr(C)]
    struct Controls(Control<3>, Control<2>);
    // Credentials always come first. The kernel closes any descriptors that do not fit.
    let mut controls = Controls(Control::new(0, [0; 3]), Control::new(0, [-1; 2]));
    let mut data = IoSliceMut::new(buffer);
    let mut message = message(&mut data, &mut controls);
    // SAFETY: the kernel writes no more than the lengths that `message` gives.
    let length = check(unsafe { recvmsg(socket.as_raw_fd(), &mut message, MSG_CMSG_CLOEXEC) })?;
    let Controls(credentials, rights) = controls;
    let count = if rights.kind[1] == SCM_RIGHTS { rights.length.saturating_sub(16) / 4 } else { 0 };
    // SAFETY: the kernel has just made these descriptors, so nothing else owns them.
    let streams = rights.values.iter().take(count).map(|fd| unsafe { OwnedFd::from_raw_fd(*fd) });
    let sender = if credentials.kind[1] == SCM_CREDENTIALS { credentials.values[0] } else { 0 };
    Ok((length as usize, sender, streams.collect()))
}
