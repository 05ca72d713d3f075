//! Detects whether another program has a file open for writing. Linux refuses a read lease on such a file.

use std::fs::{File, Metadata};
use std::io;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub enum OpenWriter {
    Gone,
    Present,
    /// Only a file's owner gets a lease, and only on a local disk.
    Unknown,
}

/// Also returns the file's metadata as of the check, because a writer may have finished just before it.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "no safe interface has leases")]
pub fn writer(file: &File) -> io::Result<(OpenWriter, Metadata)> {
    use std::os::fd::AsRawFd;

    const F_SETSIG: libc::c_int = 10;
    /// NFS, SMB in three versions, FUSE, 9P, Ceph, Lustre and GPFS. Their writers may be on other machines.
    const SHARED: [u32; 9] =
        [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x6573_5546, 0x0102_1997, 0x00c3_6400, 0x0bd0_0bd0, 0x4750_4653];
    let descriptor = file.as_raw_fd();
    // SAFETY: the descriptor is open, and these commands take an integer.
    let control = |command, argument: libc::c_int| unsafe { libc::fcntl(descriptor, command, argument) } == 0;
    // SAFETY: zeros are a valid `statfs`, and the call writes only within it.
    let kind = unsafe {
        let mut about: libc::statfs = std::mem::zeroed();
        (libc::fstatfs(descriptor, &mut about) == 0).then_some(about.f_type as u32)
    };
    // A writer that comes during the lease raises SIGIO, which would end the process. SIGURG is ignored by default.
    if kind.is_none_or(|kind| SHARED.contains(&kind)) || !control(F_SETSIG, libc::SIGURG) {
        return Ok((OpenWriter::Unknown, file.metadata()?));
    } else if !control(libc::F_SETLEASE, libc::F_RDLCK) {
        let is_open = io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock;
        return Ok((if is_open { OpenWriter::Present } else { OpenWriter::Unknown }, file.metadata()?));
    }
    let metadata = file.metadata();
    control(libc::F_SETLEASE, libc::F_UNLCK);
    Ok((OpenWriter::Gone, metadata?))
}

#[cfg(not(target_os = "linux"))]
pub fn writer(file: &File) -> io::Result<(OpenWriter, Metadata)> {
    Ok((OpenWriter::Unknown, file.metadata()?))
}
