//! Lists the files that a job's arguments name: paths, folders, globs, URLs and pipes.

use std::fs;
use std::path::{Path, PathBuf};

use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::options::spell;
use differential_deltalake_delta::log;

use super::file_log::FileLog;
use super::input_file::{FileOrigin, FileSignature, InputFile, path_text, unreadable};
use super::left_out::SkipReason;
use super::remote;
use crate::settings::Settings;

/// The folder that holds an argument's files, named as in the file log.
pub struct InputRoot {
    pub folder: String,
    /// Whether the argument also covers subfolders.
    pub is_deep: bool,
}

#[derive(Default)]
pub struct FoundFiles {
    pub files: Vec<InputFile>,
    /// One for each argument.
    pub roots: Vec<InputRoot>,
    pub left_out: Vec<(String, SkipReason)>,
    /// The files that are skipped because they are empty.
    pub empty: Vec<InputFile>,
    /// The symbolic links that lead nowhere, each with its error.
    pub broken_links: Vec<(InputFile, Error)>,
}

/// Hidden files, markers such as `_SUCCESS`, backups, and files that are still being written.
pub fn is_hidden(name: &str) -> bool {
    const ENDS: [&str; 10] =
        ["~", ".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".inprogress", ".swp", "._copying_"];
    name.starts_with('.')
        || (name.starts_with('_') && !name.contains('='))
        || name.starts_with("~$")
        || ENDS.iter().any(|end| name.to_ascii_lowercase().ends_with(end))
}

pub fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

pub fn bad_glob(text: &str, cause: glob::PatternError) -> Error {
    error!(Options, "{text} is neither a file nor a pattern ({cause}); correct it")
}

/// Compares paths folder by folder in natural order, in which `2.csv` comes before `10.csv`.
pub fn natural_order(a: &str, b: &str) -> std::cmp::Ordering {
    let mut parts = a.split('/').zip(b.split('/')).map(|(a, b)| natord::compare(a, b).then_with(|| a.cmp(b)));
    parts.find(|order| order.is_ne()).unwrap_or_else(|| a.cmp(b))
}

pub fn refuse_table(folder: impl std::fmt::Display) -> Error {
    error!(Options, "{folder} is a Delta table, which must be the only input; load it by itself")
}

/// Converts a `file://` URL to a path, and leaves anything else unchanged.
fn local(path: &Path) -> PathBuf {
    let url = path.to_str().filter(|text| text.starts_with("file://")).and_then(|text| url::Url::parse(text).ok());
    url.and_then(|url| url.to_file_path().ok()).unwrap_or(path.into())
}

pub fn is_pipe(path: &Path) -> bool {
    path.as_os_str() == "-" || fs::metadata(local(path)).is_ok_and(|own| !own.is_file() && !own.is_dir())
}

pub fn is_table(path: &Path, settings: &Settings) -> Result<bool> {
    match local(path) {
        url if url.to_string_lossy().contains("://") => remote::is_table(&url.to_string_lossy(), settings),
        path => Ok(settings.is_in_catalog(&path.to_string_lossy()) || path.join(log::FOLDER).is_dir()),
    }
}

struct FileLister {
    /// The job's own table and rejects file, which may lie among its inputs.
    own: Vec<PathBuf>,
    found: FoundFiles,
}

/// Lists the files in the order of the arguments. Those of a folder or glob are in natural order, without empty files.
///
/// An argument may name nothing if it names some file of `archived`.
pub fn find(
    arguments: &[PathBuf],
    settings: &Settings,
    archived: Option<&FileLog>,
    follow: bool,
) -> Result<FoundFiles> {
    let own = [local(settings.sink.location.path().as_ref())].into_iter().chain(settings.files.rejects.clone());
    let mut lister =
        FileLister { own: own.filter_map(|path| path.canonicalize().ok()).collect(), found: FoundFiles::default() };
    for (argument, path) in arguments.iter().map(|path| local(path)).enumerate() {
        let (text, before) = (path.to_string_lossy().into_owned(), lister.found.files.len());
        if !text.contains("://") {
            lister.found.roots.push(root(&path));
        }
        let is_archived =
            || archived.is_some_and(|file_log| names_any(&path, file_log.current().map(|(name, _)| name)));
        let must_match = match fs::metadata(&path) {
            _ if text.contains("://") => {
                remote::find(&text, settings, &mut lister.found)?;
                true
            }
            Err(_) if is_glob(&text) => {
                lister.pattern(&text)?;
                true
            }
            Ok(metadata) if metadata.is_dir() && text != "-" => {
                lister.folder(&path, 0)?;
                false
            }
            Ok(metadata) if metadata.is_file() && text != "-" => {
                lister.found.files.push(InputFile::new(
                    FileOrigin::Local(path.clone()),
                    path_text(&path),
                    metadata.into(),
                ));
                false
            }
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound && is_archived() => false,
            Err(cause) if text != "-" => return Err(unreadable(text, cause)),
            _ if follow => bail!(
                Options,
                "{} watches for new files, and {text} is a pipe; leave it out",
                spell("`Sql::follow_until`")
            ),
            _ => {
                let (path, shown) =
                    if text == "-" { (None, "standard input".into()) } else { (Some(path.clone()), text.clone()) };
                lister.found.files.push(InputFile::new(FileOrigin::Pipe(path), shown, FileSignature::default()));
                false
            }
        };
        if must_match && !follow && lister.found.files.len() == before && !is_archived() {
            bail!(Data, "no file is at {}; check the path", differential_deltalake_core::options::without_login(&text));
        }
        for file in &mut lister.found.files[before..] {
            file.argument = argument;
        }
    }
    Ok(lister.found)
}

/// Whether a file, folder, pattern or URL covers one of the `names` of loaded files.
pub fn names_any<'a>(argument: &Path, mut names: impl Iterator<Item = &'a str>) -> bool {
    let argument = &local(argument);
    let resolve = |folder: &Path| {
        let resolved = Path::new(".").join(folder).canonicalize().ok()?;
        Some(path_text(&resolved.join(argument.strip_prefix(folder).ok()?)))
    };
    let text = argument.to_string_lossy();
    let whole = argument.ancestors().filter(|_| !text.contains("://")).find_map(resolve).unwrap_or(text.into());
    let pattern = glob::Pattern::new(&whole).ok();
    let is_named =
        |name: &str| Path::new(name).starts_with(&whole) || pattern.as_ref().is_some_and(|own| own.matches(name));
    names.any(is_named)
}

fn root(path: &Path) -> InputRoot {
    let (folder, is_deep): (PathBuf, _) = match path.canonicalize() {
        Ok(file) if file.is_file() => (file.parent().unwrap_or(&file).into(), false),
        Ok(folder) => (folder, true),
        Err(_) => (path.iter().take_while(|part| !is_glob(&part.to_string_lossy())).collect(), true),
    };
    InputRoot { folder: path_text(&Path::new(".").join(&folder).canonicalize().unwrap_or(folder)), is_deep }
}

impl FileLister {
    fn pattern(&mut self, text: &str) -> Result<()> {
        let paths = glob::glob(text).map_err(|cause| bad_glob(text, cause))?;
        let paths = paths.map(|path| path.map_err(|cause| unreadable(cause.path().to_owned().display(), cause.into())));
        let mut paths = paths.collect::<Result<Vec<_>>>()?;
        let fixed = Path::new(text).iter().take_while(|part| !is_glob(&part.to_string_lossy())).count();
        let is_own =
            |path: &Path| path.canonicalize().is_ok_and(|path| self.own.iter().any(|own| path.starts_with(own)));
        let is_hidden = |path: &Path| path.iter().skip(fixed).any(|part| is_hidden(&part.to_string_lossy()));
        paths.retain(|path| !is_own(path));
        let hidden = paths.extract_if(.., |path| is_hidden(path));
        self.found.left_out.extend(hidden.map(|path| (path_text(&path), SkipReason::Hidden)));
        paths.sort_by(|a, b| natural_order(&a.to_string_lossy(), &b.to_string_lossy()));
        // A matched folder is listed recursively, so drop the matches inside it.
        paths.dedup_by(|later, earlier| later.starts_with(earlier));
        for path in paths {
            self.entry(path.iter().count().saturating_sub(fixed + 1), path)?;
        }
        Ok(())
    }

    fn folder(&mut self, path: &Path, depth: usize) -> Result<()> {
        const MAX_DEPTH: usize = 32;
        if path.join(log::FOLDER).exists() {
            return Err(refuse_table(path.display()));
        } else if depth > MAX_DEPTH {
            bail!(Data, "{} is more than {MAX_DEPTH} folders deep; remove the link that makes a loop", path.display());
        }
        let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let mut names: Vec<std::ffi::OsString> = entries.map_err(|cause| unreadable(path.display(), cause))?;
        // The folder was just read, so this fails only if it has vanished since. Its entries are then skipped too.
        let real = path.canonicalize().unwrap_or_default();
        names.retain(|name| !self.own.contains(&real.join(name)));
        let hidden = names.extract_if(.., |name| is_hidden(&name.to_string_lossy()));
        self.found.left_out.extend(hidden.map(|name| (path_text(&path.join(name)), SkipReason::Hidden)));
        names.sort_by(|a, b| natural_order(&a.to_string_lossy(), &b.to_string_lossy()).then_with(|| a.cmp(b)));
        for name in names {
            self.entry(depth, path.join(name))?;
        }
        Ok(())
    }

    /// `depth` is how many folders lie between the argument and `path`.
    fn entry(&mut self, depth: usize, path: PathBuf) -> Result<()> {
        match fs::metadata(&path) {
            // The file was renamed or removed after the listing.
            Err(_) if !path.is_symlink() && path.try_exists().is_ok_and(|exists| !exists) => {}
            Err(cause) if path.is_symlink() => {
                let (error, shown) = (unreadable(path.display(), cause), path_text(&path));
                let file = InputFile::new(FileOrigin::Local(path), shown, FileSignature::default());
                self.found.broken_links.push((file, error));
            }
            Err(cause) => return Err(unreadable(path.display(), cause)),
            Ok(metadata) if metadata.is_dir() => self.folder(&path, depth + 1)?,
            Ok(metadata) if metadata.is_file() && metadata.len() > 0 => {
                let shown = path_text(&path);
                let mut file = InputFile::new(FileOrigin::Local(path), shown, metadata.into());
                file.depth = depth;
                self.found.files.push(file);
            }
            Ok(metadata) if metadata.is_file() => {
                self.found.left_out.push((path_text(&path), SkipReason::Empty));
                self.found.empty.push(InputFile::new(
                    FileOrigin::Local(path.clone()),
                    path_text(&path),
                    metadata.into(),
                ));
            }
            Ok(_) => {}
        }
        Ok(())
    }
}
