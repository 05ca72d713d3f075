//! Lists and downloads input files in an object store.

use std::fs::File;
use std::io::Write;

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_delta::store::{Store, is_transient};
use differential_deltalake_delta::{log, runtime};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::input_file::{FileOrigin, FileSignature, InputFile};
use super::left_out::SkipReason;
use super::listing::{FoundFiles, InputRoot, bad_glob, is_glob, is_hidden, natural_order, refuse_table};
use crate::settings::Settings;

/// A file is fetched in parts of this size, four at a time.
const PART_BYTES: u64 = 8 << 20;

pub fn is_table(url: &str, settings: &Settings) -> Result<bool> {
    let location = settings.location(url);
    let look = || {
        let store = Store::open(&location)?;
        Ok(!store.block(store.list(log::FOLDER, 1, |_| true))?.is_empty())
    };
    Ok(!url.contains(['*', '[']) && runtime::on_own_thread(look).map_err(|error| error.at(&location))?)
}

/// Adds the file at a URL, the files below it, or those that match it as a glob, in natural order.
pub fn find(url: &str, settings: &Settings, found: &mut FoundFiles) -> Result<()> {
    let parts: Vec<_> = url.trim_end_matches('/').split('/').collect();
    // A glob can begin only after the scheme and the bucket. A question mark begins a query, which the store refuses.
    let fixed =
        parts.iter().skip(3).position(|part| is_glob(part) && !part.contains('?')).map_or(parts.len(), |at| at + 3);
    let (folder, pattern) = (parts[..fixed].join("/"), parts[fixed..].join("/"));
    let pattern = (!pattern.is_empty())
        .then(|| glob::Pattern::new(&pattern).map_err(|cause| bad_glob(url, cause)))
        .transpose()?;
    let table = settings.sink.location.path().trim_end_matches('/');
    let listed = runtime::on_own_thread(|| {
        if pattern.is_none()
            && parts.len() > 3
            && !url.contains('?')
            && let Some(file) = one(&parts, settings)?
        {
            let folder = file.shown.rsplit_once('/').map_or("", |(folder, _)| folder).into();
            return Ok((vec![file], InputRoot { folder, is_deep: false }, Vec::new()));
        }
        let store = Store::open(&settings.location(&folder))?;
        let list = || store.objects.list(None).try_collect::<Vec<_>>();
        let all = store.block(store.retry(is_transient, list)).map_err(|cause| store.failure("list", "it", cause))?;
        let options = glob::MatchOptions { require_literal_separator: true, ..Default::default() };
        let (mut files, mut left_out) = (Vec::new(), Vec::new());
        // Some stores list folders as empty objects.
        for meta in all.into_iter().filter(|meta| meta.size > 0) {
            let (path, shown) = (meta.location.to_string(), format!("{folder}/{}", meta.location));
            let is_matched = |pattern: &glob::Pattern| {
                path.match_indices('/')
                    .map(|(at, _)| at)
                    .chain([path.len()])
                    .any(|end| pattern.matches_with(&path[..end], options))
            };
            if shown.strip_prefix(table).is_some_and(|rest| rest.starts_with('/'))
                || !pattern.as_ref().is_none_or(is_matched)
            {
                continue;
            } else if let Some((other, _)) = shown.split_once(&format!("/{}/", log::FOLDER)) {
                return Err(refuse_table(other));
            } else if path.split('/').any(is_hidden) {
                left_out.push((shown, SkipReason::Hidden));
                continue;
            }
            let mut file = file(&store, &folder, meta);
            file.depth = path.matches('/').count();
            files.push(file);
        }
        files.sort_by(|a, b| natural_order(&a.shown, &b.shown));
        let folder = percent_encoding::percent_decode_str(&folder).decode_utf8_lossy().into_owned();
        Ok((files, InputRoot { folder, is_deep: true }, left_out))
    });
    let (files, root, left_out) = listed.map_err(|error| error.at(settings.location(url)))?;
    found.files.extend(files);
    found.roots.push(root);
    found.left_out.extend(left_out);
    Ok(())
}

/// The file that a URL's `parts` name, if they name one.
fn one(parts: &[&str], settings: &Settings) -> Result<Option<InputFile>> {
    let (folder, name) = (parts[..parts.len() - 1].join("/"), parts[parts.len() - 1]);
    let store = Store::open(&settings.location(&folder))?;
    let path = Path::from_url_path(name)
        .map_err(|cause| error!(Options(cause), "it is no file's name ({cause}); correct it"))?;
    match store.block(store.retry(is_transient, || store.objects.head(&path))) {
        Ok(meta) => Ok((meta.size > 0).then(|| file(&store, &folder, ObjectMeta { location: path, ..meta }))),
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        Err(cause) => Err(store.failure("look for", name, cause)),
    }
}

fn file(store: &Store, folder: &str, meta: ObjectMeta) -> InputFile {
    // A listing and a HEAD request differ in the time's precision, and in some stores in the ETag's quotes.
    let (modified, etag) = (meta.last_modified.timestamp().max(0) as u64 * 1_000_000_000, meta.e_tag);
    // Decode the folder, so that a file has the same name through whichever folder it is reached.
    let decoded = percent_encoding::percent_decode_str(folder).decode_utf8_lossy();
    let signature = FileSignature {
        size: meta.size,
        modified,
        etag: etag.map(|etag| etag.trim_matches('"').into()),
        ..FileSignature::default()
    };
    InputFile::new(
        FileOrigin::Remote { store: store.clone(), folder: folder.into(), path: meta.location.to_string() },
        format!("{decoded}/{}", meta.location),
        signature,
    )
}

/// Downloads a file, and fails if it has changed since it was listed.
pub fn download(store: &Store, path: &str, file: &InputFile, into: &mut File) -> Result<()> {
    let (FileSignature { size, etag, .. }, shown, changed) = (&file.signature, &file.shown, file.changed());
    let location =
        Path::parse(path).map_err(|cause| error!(Data(cause), "cannot read {shown} ({cause}); rename it"))?;
    let part = async |start: u64| {
        let get = || async {
            let options =
                GetOptions { range: Some((start..(start + PART_BYTES).min(*size)).into()), ..GetOptions::default() };
            let reply = store.objects.get_opts(&location, options).await?;
            let is_same = reply.meta.size == *size
                && reply
                    .meta
                    .e_tag
                    .as_deref()
                    .zip(etag.as_deref())
                    .is_none_or(|(now, was)| now.trim_matches('"') == was);
            Ok((is_same, reply.bytes().await?))
        };
        let (is_same, bytes) =
            store.retry(is_transient, get).await.map_err(|cause| store.failure("read", shown, cause))?;
        if is_same { Ok(bytes) } else { Err(changed.clone()) }
    };
    runtime::on_own_thread(|| {
        let mut parts =
            std::pin::pin!(futures::stream::iter((0..*size).step_by(PART_BYTES as usize)).map(&part).buffered(4));
        while let Some(bytes) = store.block(parts.try_next())? {
            into.write_all(&bytes).map_err(|cause| {
                error!(Storage(cause), "cannot keep {shown} in a temporary file ({cause}); check TMPDIR")
            })?;
        }
        Ok(())
    })
}
