//! One input file: where it is, what tells it from others, and how much of it is written.

use std::cell::{OnceCell, RefCell};
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_delta::store::Store;
use differential_deltalake_formats::{self as formats, Extent, FileOptions};
use tempfile::{NamedTempFile, TempPath};
use xxhash_rust::xxh3::Xxh3;

use super::lease::{self, OpenWriter};
use super::remote;

/// How many of its first bytes a file can be found by.
const HEAD: u64 = 4096;

/// What tells that a file has not changed, without reading it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub size: u64,
    /// Nanoseconds since 1970.
    pub modified: u64,
    /// When its bytes or metadata last changed. Unlike `modified`, no program can set that.
    pub changed: Option<u64>,
    /// Its inode and time of birth, which it keeps when it is renamed.
    pub id: Option<String>,
    pub etag: Option<String>,
}

fn nanoseconds(time: io::Result<SystemTime>) -> Option<u64> {
    Some(time.ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_nanos() as u64)
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        let stamp =
            Self { size: metadata.len(), modified: nanoseconds(metadata.modified()).unwrap_or(0), ..Self::default() };
        #[cfg(unix)]
        let stamp = {
            use std::os::unix::fs::MetadataExt;
            let changed =
                (metadata.ctime() as u64).wrapping_mul(1_000_000_000).wrapping_add(metadata.ctime_nsec() as u64);
            let id = nanoseconds(metadata.created()).map(|born| format!("{:x}:{born:x}", metadata.ino()));
            Self { changed: Some(changed), id, ..stamp }
        };
        stamp
    }
}

pub enum Origin {
    Local(PathBuf),
    /// Standard input, if it has no path.
    Pipe(Option<PathBuf>),
    /// With its path in the store.
    Remote(Store, String),
}

pub struct InputFile {
    pub origin: Origin,
    /// As the user knows it, for messages.
    pub shown: String,
    pub stamp: Stamp,
    /// Which of the input's arguments named it, and how many folders below that it lies.
    pub argument: usize,
    pub depth: usize,
    /// Whether a follower has seen it stay the same.
    pub has_settled: bool,
    /// Whether a program is still writing it.
    pub is_open: bool,
    /// How many of its bytes can be loaded: all, or the whole lines of an open file.
    pub length: u64,
    name: OnceCell<Option<String>>,
    hash: OnceCell<String>,
    /// A local copy of what is no local file, since a file is read more than once.
    copy: RefCell<Option<TempPath>>,
}

impl InputFile {
    pub fn new(origin: Origin, shown: String, stamp: Stamp) -> Self {
        let length = if let Origin::Pipe(_) = origin { u64::MAX } else { stamp.size };
        let (argument, depth, has_settled, is_open, name, hash, copy) = Default::default();
        Self { origin, shown, stamp, argument, depth, has_settled, is_open, length, name, hash, copy }
    }

    /// What the table knows it by: its absolute path or its URL. `None` for a pipe.
    pub fn name(&self) -> Option<&str> {
        let name = || match &self.origin {
            Origin::Local(path) => Some(spelled(path.canonicalize().as_ref().unwrap_or(path))),
            Origin::Pipe(_) => None,
            Origin::Remote(..) => Some(self.shown.clone()),
        };
        self.name.get_or_init(name).as_deref()
    }

    pub fn open(&self) -> Result<File> {
        let unreadable = |cause| unreadable(&self.shown, &cause);
        let no_room = |cause: io::Error| {
            error!(Storage, "cannot keep {} in a temporary file ({cause}); check TMPDIR", self.shown)
        };
        if let Origin::Local(path) = &self.origin {
            return File::open(path).map_err(unreadable);
        } else if let Some(copy) = &*self.copy.borrow() {
            return File::open(copy).map_err(no_room);
        }
        let mut copy = NamedTempFile::new().map_err(no_room)?;
        match &self.origin {
            Origin::Remote(store, path) => remote::download(store, path, self, copy.as_file_mut())?,
            Origin::Pipe(Some(path)) => {
                _ = io::copy(&mut File::open(path).map_err(unreadable)?, &mut copy).map_err(no_room)?
            }
            _ => _ = io::copy(&mut io::stdin().lock(), &mut copy).map_err(no_room)?,
        }
        File::open(self.copy.borrow_mut().insert(copy.into_temp_path())).map_err(no_room)
    }

    /// Frees the copy of a remote file.
    pub fn release(&self) {
        if let Origin::Remote(..) = self.origin {
            self.copy.take();
        }
    }

    /// Finds out whether it is still being written. Where the system cannot tell, a last line with no end counts as
    /// whole once the file has stayed the same for `settle`, from when it was `found`.
    pub fn look_for_writer(&mut self, options: &FileOptions, settle: Duration, found: Instant) -> Result<()> {
        let Origin::Local(_) = self.origin else { return Ok(()) };
        let (file, unreadable) = (Arc::new(self.open()?), |cause| unreadable(&self.shown, &cause));
        let (writer, metadata) = lease::writer(&file).map_err(unreadable)?;
        let stamp = Stamp::from(metadata);
        let age = nanoseconds(Ok(SystemTime::now())).unwrap_or(0).saturating_sub(stamp.modified);
        let has_settled = (self.has_settled && stamp == self.stamp) || Duration::from_nanos(age) >= settle;
        let (mut is_open, mut length) = (writer == OpenWriter::Present, stamp.size);
        if is_open || (writer == OpenWriter::Unknown && !has_settled) {
            let is_plain = formats::is_plain_text(&file, options.encoding)?;
            let whole = if is_plain { whole_lines(&file, stamp.size).map_err(unreadable)? } else { 0 };
            if !is_open && whole < stamp.size {
                std::thread::sleep(settle.saturating_sub(if stamp == self.stamp {
                    found.elapsed()
                } else {
                    Duration::ZERO
                }));
                is_open = Stamp::from(file.metadata().map_err(unreadable)?) != stamp;
            }
            length = if is_open { whole } else { length };
        }
        (self.stamp, self.is_open, self.length) = (stamp, is_open, length);
        Ok(())
    }

    /// The XXH3-128 of the bytes that can be loaded.
    pub fn hash(&self) -> Result<&str> {
        if let Some(hash) = self.hash.get() {
            return Ok(hash);
        }
        let hash = self.hash_of(self.length)?;
        Ok(self.hash.get_or_init(|| hash))
    }

    /// That of its first `length` bytes, as they are now.
    pub fn hash_of(&self, length: u64) -> Result<String> {
        digest(self.open()?.take(length)).map_err(|cause| unreadable(&self.shown, &cause))
    }

    /// That of the first `length` bytes that it holds, if it is sound, and whether more follow.
    pub fn hash_of_content(&self, length: u64) -> Result<Option<(String, bool)>> {
        let (mut bytes, _) = formats::decompressed(&Arc::new(self.open()?), self.length)?;
        Ok(digest((&mut bytes).take(length)).and_then(|hash| Ok((hash, bytes.read(&mut [0])? > 0))).ok())
    }

    /// The first bytes that it holds, and whether it is compressed.
    pub fn head(&self) -> Result<(Vec<u8>, bool)> {
        let ((bytes, is_compressed), mut head) =
            (formats::decompressed(&Arc::new(self.open()?), self.length)?, Vec::new());
        // The survey tells of a file that is damaged.
        _ = bytes.take(HEAD).read_to_end(&mut head);
        Ok((head, is_compressed))
    }

    /// Refuses a file whose bytes are no longer those that were hashed. It may have grown.
    pub fn check_unchanged(&self) -> Result<()> {
        let Origin::Local(path) = &self.origin else { return Ok(()) };
        let is_untouched = fs::metadata(path).is_ok_and(|metadata| Stamp::from(metadata) == self.stamp);
        let is_same = || self.hash_of(self.length).ok().as_ref() == self.hash.get() && self.hash.get().is_some();
        if is_untouched || is_same() { Ok(()) } else { Err(self.changed()) }
    }

    pub fn changed(&self) -> Error {
        error!(Data, "{} changed while it was being loaded; load it once it is complete", self.shown)
    }
}

/// Some of a file's bytes.
#[derive(Clone)]
pub struct FileRange {
    pub file: Rc<InputFile>,
    pub extent: Extent,
    /// The epoch of the epoch column up to which its rows are in the table already.
    pub through: Option<u64>,
    /// The name under which the file was first loaded, if it has moved since.
    pub was: Option<String>,
}

impl FileRange {
    pub fn whole(file: Rc<InputFile>) -> Self {
        Self { extent: (0..file.length).into(), file, through: None, was: None }
    }
}

/// The length of a file up to its last line end.
fn whole_lines(mut file: &File, size: u64) -> io::Result<u64> {
    let mut end = size;
    while end > 0 {
        let (start, mut bytes) = (end.saturating_sub(1 << 16), Vec::new());
        file.seek(SeekFrom::Start(start))?;
        file.take(end - start).read_to_end(&mut bytes)?;
        if let Some(at) = memchr::memrchr2(b'\n', b'\r', &bytes) {
            return Ok(start + at as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}

pub fn hash_bytes(bytes: &[u8]) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(bytes))
}

fn digest(bytes: impl Read) -> io::Result<String> {
    let (mut hasher, mut reader) = (Xxh3::new(), BufReader::with_capacity(1 << 18, bytes));
    loop {
        let bytes = reader.fill_buf()?;
        let length = bytes.len();
        if length == 0 {
            return Ok(format!("{:032x}", hasher.digest128()));
        }
        hasher.update(bytes);
        reader.consume(length);
    }
}

/// A path as text. Bytes that are not UTF-8 are escaped, so that two names stay two.
pub fn spelled(path: &Path) -> String {
    path.as_os_str()
        .as_encoded_bytes()
        .utf8_chunks()
        .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
        .collect()
}

pub fn unreadable(name: impl std::fmt::Display, cause: &io::Error) -> Error {
    error!(Data, "cannot read {name}: {cause}; check the path and its permissions")
}
