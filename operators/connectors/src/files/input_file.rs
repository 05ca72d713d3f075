//! One input file: its location, its identity, and how much of it has been written.

use std::cell::{OnceCell, RefCell};
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_delta::store::Store;
use differential_deltalake_formats::{self as formats, Extent, FileOptions, Messages};
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};
use xxhash_rust::xxh3::Xxh3;

use super::lease::{self, OpenWriter};
use super::remote;
use crate::settings::Settings;

/// How many of a file's first bytes are hashed to recognize it after a move.
const HEAD_BYTES: u64 = 4096;

/// The metadata that shows whether a file has changed, without reading it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileSignature {
    pub size: u64,
    /// Nanoseconds since 1970.
    pub modified: u64,
    /// When its bytes or metadata last changed. Unlike `modified`, no program can set that.
    pub changed: Option<u64>,
    /// Its inode and creation time, which survive a rename.
    pub id: Option<String>,
    pub etag: Option<String>,
}

impl FileSignature {
    /// When the file got its present bytes and place.
    pub fn arrived(&self) -> u64 {
        self.changed.unwrap_or(0).max(self.modified)
    }

    /// When its first bytes may have been written.
    pub fn began(&self) -> u64 {
        let born = self.id.as_ref().and_then(|id| u64::from_str_radix(id.split_once(':')?.1, 16).ok());
        born.filter(|born| *born > 0).unwrap_or(u64::MAX).min(self.modified)
    }
}

fn nanoseconds(time: io::Result<SystemTime>) -> Option<u64> {
    Some(time.ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_nanos() as u64)
}

impl From<Metadata> for FileSignature {
    fn from(metadata: Metadata) -> Self {
        let signature =
            Self { size: metadata.len(), modified: nanoseconds(metadata.modified()).unwrap_or(0), ..Self::default() };
        #[cfg(unix)]
        let signature = {
            use std::os::unix::fs::MetadataExt;
            let changed =
                (metadata.ctime() as u64).wrapping_mul(1_000_000_000).wrapping_add(metadata.ctime_nsec() as u64);
            let id = nanoseconds(metadata.created()).map(|born| format!("{:x}:{born:x}", metadata.ino()));
            Self { changed: Some(changed), id, ..signature }
        };
        signature
    }
}

pub enum FileOrigin {
    Local(PathBuf),
    /// A named pipe, or standard input if there is no path.
    Pipe(Option<PathBuf>),
    /// The store of the folder with this URL, and the file's path in it.
    Remote {
        store: Store,
        folder: String,
        path: String,
    },
}

pub struct InputFile {
    pub origin: FileOrigin,
    /// The path or URL as the user knows it, for messages.
    pub shown: String,
    pub signature: FileSignature,
    /// The index of the argument that named the file, and how many folders below that argument it lies.
    pub argument: usize,
    pub depth: usize,
    /// Whether the file watcher has seen it stay unchanged for long enough.
    pub has_settled: bool,
    /// Whether a program is still writing it.
    pub is_open: bool,
    /// How many of its bytes can be loaded: all, or the whole lines of an open file.
    pub length: u64,
    /// The records that it holds, if it is a part of a topic.
    pub messages: Option<Arc<Messages>>,
    name: OnceCell<Option<String>>,
    hash: OnceCell<String>,
    /// A temporary copy of a pipe or a remote file, because a file is read more than once.
    copy: RefCell<Option<TempPath>>,
}

impl InputFile {
    pub fn new(origin: FileOrigin, shown: String, signature: FileSignature) -> Self {
        let length = if let FileOrigin::Pipe(_) = origin { u64::MAX } else { signature.size };
        let (argument, depth, has_settled, is_open, name, hash, copy) = Default::default();
        Self {
            origin,
            shown,
            signature,
            argument,
            depth,
            has_settled,
            is_open,
            length,
            messages: None,
            name,
            hash,
            copy,
        }
    }

    /// Some records of a topic, whose text is in `copy`. Like a pipe, it is not in the file log.
    pub fn of_messages(shown: String, copy: TempPath, messages: Arc<Messages>) -> Self {
        let pipe = Self::new(FileOrigin::Pipe(None), shown, FileSignature::default());
        Self { messages: Some(messages), copy: Some(copy).into(), ..pipe }
    }

    /// The file's name in the file log: its absolute path or its URL. `None` for a pipe.
    pub fn name(&self) -> Option<&str> {
        let name = || match &self.origin {
            FileOrigin::Local(path) => Some(path_text(path.canonicalize().as_ref().unwrap_or(path))),
            FileOrigin::Pipe(_) => None,
            FileOrigin::Remote { .. } => Some(self.shown.clone()),
        };
        self.name.get_or_init(name).as_deref()
    }

    pub fn open(&self) -> Result<File> {
        let unreadable = |cause| unreadable(&self.shown, cause);
        let no_room = |cause: io::Error| {
            error!(Storage(cause), "cannot keep {} in a temporary file ({cause}); check TMPDIR", self.shown)
        };
        if let FileOrigin::Local(path) = &self.origin {
            return File::open(path).map_err(unreadable);
        } else if let Some(copy) = &*self.copy.borrow() {
            return File::open(copy).map_err(no_room);
        }
        let mut copy = NamedTempFile::new().map_err(no_room)?;
        match &self.origin {
            FileOrigin::Remote { store, path, .. } => remote::download(store, path, self, copy.as_file_mut())?,
            FileOrigin::Pipe(Some(path)) => {
                _ = io::copy(&mut File::open(path).map_err(unreadable)?, &mut copy).map_err(no_room)?
            }
            _ => _ = io::copy(&mut io::stdin().lock(), &mut copy).map_err(no_room)?,
        }
        File::open(self.copy.borrow_mut().insert(copy.into_temp_path())).map_err(no_room)
    }

    /// Frees the copy of a remote file.
    pub fn release(&self) {
        if let FileOrigin::Remote { .. } = self.origin {
            self.copy.take();
        }
    }

    /// Checks whether a program is still writing the file. Where the system cannot tell, an unterminated last line
    /// counts as whole once the file has stayed unchanged for `settle` since it was `found`.
    pub fn check_open_writer(&mut self, options: &FileOptions, settle: Duration, found: Instant) -> Result<()> {
        let FileOrigin::Local(_) = self.origin else { return Ok(()) };
        let (file, unreadable) = (Arc::new(self.open()?), |cause| unreadable(&self.shown, cause));
        let (writer, metadata) = lease::writer(&file).map_err(unreadable)?;
        let signature = FileSignature::from(metadata);
        let age = nanoseconds(Ok(SystemTime::now())).unwrap_or(0).saturating_sub(signature.modified);
        let has_settled = (self.has_settled && signature == self.signature) || Duration::from_nanos(age) >= settle;
        let (mut is_open, mut length) = (writer == OpenWriter::Present, signature.size);
        if is_open || (writer == OpenWriter::Unknown && !has_settled) {
            let is_plain = formats::is_plain_text(&file, options.encoding)?;
            let whole = if is_plain { whole_lines(&file, signature.size).map_err(unreadable)? } else { 0 };
            if !is_open && whole < signature.size {
                std::thread::sleep(settle.saturating_sub(if signature == self.signature {
                    found.elapsed()
                } else {
                    Duration::ZERO
                }));
                is_open = FileSignature::from(file.metadata().map_err(unreadable)?) != signature;
            }
            length = if is_open { whole } else { length };
        }
        (self.signature, self.is_open, self.length) = (signature, is_open, length);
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

    /// The hash of the file's first `length` bytes, as they are now.
    pub fn hash_of(&self, length: u64) -> Result<String> {
        digest(self.open()?.take(length)).map_err(|cause| unreadable(&self.shown, cause))
    }

    /// The hash of the first `length` decompressed bytes, and whether more follow. `None` if the file is damaged.
    pub fn hash_of_content(&self, length: u64) -> Result<Option<(String, bool)>> {
        let (mut bytes, _) = formats::decompressed(&Arc::new(self.open()?), self.length)?;
        Ok(digest((&mut bytes).take(length)).and_then(|hash| Ok((hash, bytes.read(&mut [0])? > 0))).ok())
    }

    /// The first decompressed bytes, and whether the file is compressed.
    pub fn head(&self) -> Result<(Vec<u8>, bool)> {
        let ((bytes, is_compressed), mut head) =
            (formats::decompressed(&Arc::new(self.open()?), self.length)?, Vec::new());
        // A read error is ignored here, because schema inference reports a damaged file.
        _ = bytes.take(HEAD_BYTES).read_to_end(&mut head);
        Ok((head, is_compressed))
    }

    /// Refuses a file whose bytes are no longer those that were hashed. It may have grown.
    pub fn check_unchanged(&self) -> Result<()> {
        let FileOrigin::Local(path) = &self.origin else { return Ok(()) };
        let is_untouched = fs::metadata(path).is_ok_and(|metadata| FileSignature::from(metadata) == self.signature);
        let is_same = || self.hash_of(self.length).ok().as_ref() == self.hash.get() && self.hash.get().is_some();
        if is_untouched || is_same() { Ok(()) } else { Err(self.changed()) }
    }

    pub fn changed(&self) -> Error {
        error!(Data, "{} changed while it was being loaded; load it once it is complete", self.shown).retryable(true)
    }
}

/// What another worker needs to find a file, and to know that it has the same bytes.
#[derive(Clone, Serialize, Deserialize)]
pub struct SharedFile {
    /// For a remote file, the URL of the folder that `path` starts from.
    folder: Option<String>,
    path: String,
    shown: String,
    signature: FileSignature,
    length: u64,
    hash: String,
}

impl SharedFile {
    /// `None` for a pipe.
    pub fn of(file: &InputFile) -> Option<Self> {
        let (folder, path) = match &file.origin {
            FileOrigin::Remote { folder, path, .. } => (Some(folder.clone()), path.clone()),
            FileOrigin::Local(path) => (None, path.canonicalize().ok()?.to_str()?.into()),
            FileOrigin::Pipe(_) => return None,
        };
        let InputFile { shown, signature, length, hash, .. } = file;
        Some(Self {
            folder,
            path,
            shown: shown.clone(),
            signature: signature.clone(),
            length: *length,
            hash: hash.get()?.clone(),
        })
    }

    /// Fails if this process does not have the file, or has other bytes at its path.
    pub fn find(self, settings: &Settings) -> Result<InputFile> {
        let Self { folder, path, shown, signature, length, hash } = self;
        let origin = match folder {
            Some(folder) => FileOrigin::Remote { store: Store::open(&settings.location(&folder))?, folder, path },
            None => FileOrigin::Local(path.into()),
        };
        let mut file = InputFile { length, hash: hash.clone().into(), ..InputFile::new(origin, shown, signature) };
        if let FileOrigin::Local(path) = &file.origin {
            // A copy on another machine has another signature, and one worker hashes it for all of its process.
            static LAST_MATCH: Mutex<Option<(String, FileSignature)>> = Mutex::new(None);
            let mut last_match = LAST_MATCH.lock().unwrap_or_else(PoisonError::into_inner);
            let here =
                Some((hash, FileSignature::from(fs::metadata(path).map_err(|cause| unreadable(&file.shown, cause))?)));
            if *last_match != here {
                file.check_unchanged()?;
            }
            *last_match = here;
            file.signature = last_match.clone().unwrap_or_default().1;
        }
        Ok(file)
    }
}

/// A range of a file's bytes that is loaded as a unit.
#[derive(Clone)]
pub struct FileRange {
    pub file: Rc<InputFile>,
    pub extent: Extent,
    /// With an epoch column, the last epoch whose rows are in the table already.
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

/// A path as text. Bytes that are not UTF-8 are escaped, so that different names stay different.
pub fn path_text(path: &Path) -> String {
    path.as_os_str()
        .as_encoded_bytes()
        .utf8_chunks()
        .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
        .collect()
}

pub fn unreadable(name: impl std::fmt::Display, cause: io::Error) -> Error {
    let may_pass = cause.kind() != io::ErrorKind::PermissionDenied;
    error!(Data(cause), "cannot read {name}: {cause}; check the path and its permissions").retryable(may_pass)
}
