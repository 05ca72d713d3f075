//! Temporary files for what does not fit in memory.
//!
//! The files have no name, so the system frees them however the process ends.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::rc::{Rc, Weak};

use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_engine::writer::buffer::{Spill, Spilled};

/// The size at which a new file starts. A file is freed only once all of it is read back, so a long backlog uses
/// several.
const FILE_SIZE: u64 = 256 << 20;

#[derive(Default)]
pub struct TemporaryFiles {
    file: Weak<File>,
    size: u64,
}

impl Spill for TemporaryFiles {
    fn put(&mut self, bytes: Vec<u8>) -> Result<Spilled<Vec<u8>>> {
        let file = match self.file.upgrade().filter(|_| self.size < FILE_SIZE) {
            Some(file) => file,
            None => Rc::new(tempfile::tempfile().map_err(failure)?),
        };
        let (start, length) = ((&*file).seek(SeekFrom::End(0)).map_err(failure)?, bytes.len());
        (&*file).write_all(&bytes).map_err(failure)?;
        (self.file, self.size) = (Rc::downgrade(&file), start + length as u64);
        Ok(Rc::new(move || {
            let mut bytes = vec![0; length];
            (&*file).seek(SeekFrom::Start(start)).and_then(|_| (&*file).read_exact(&mut bytes)).map_err(failure)?;
            Ok(bytes)
        }))
    }
}

fn failure(cause: io::Error) -> Error {
    error!(
        Storage(cause),
        "updates past `memory_limit` cannot be kept in {} ({cause}); point TMPDIR at a disk with room, or raise the limit",
        std::env::temp_dir().display()
    )
}
